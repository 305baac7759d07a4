"""A draft's view of the target's hidden states, kept by slot beside the target's KV."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from specdecode_runtime.engine.batch import build_batch
from specdecode_runtime.engine.request import Request
from specdecode_runtime.engine.span import Span, slot_of
from specdecode_runtime.engine.target import Target
from specdecode_runtime.speculative.drafter import Kept
from specdecode_runtime.speculative.progress import Progress

# Tokens a step that the target may compute again, for a draft that arrived after they did.
_REPLAY_TOKENS = {"cpu": 16, "cuda": 256}


class FeatureStore:
    def __init__(
        self,
        target: Target,
        taps: Sequence[int],
        fuse: Callable[[list[Tensor]], Tensor],
        width: int,
    ) -> None:
        self.known = Progress(target.pool)
        self._target = target
        self._taps = taps
        self._fuse = fuse
        self._rows = target.cache.tensor.new_empty(target.slots, width)
        self._gap_ends: dict[Request, int] = {}
        """Where the features start again, for a request that has a gap."""

    def read(self, slots: Sequence[int]) -> Tensor:
        return self._rows.index_select(0, self._indexes(slots)).float()

    def write(self, slots: Tensor, features: Tensor) -> None:
        self._rows.index_copy_(0, slots, features.to(self._rows.dtype))

    def observe(self, kept: Sequence[Kept], taps: Mapping[int, Tensor]) -> None:
        rows: list[int] = []
        slots: list[int] = []
        size = self._target.pool.page_size
        for each in kept:
            request, end = each.request, each.start + len(each.rows)
            rows += each.rows
            slots += (slot_of(request.pages, size, index) for index in range(each.start, end))
            if self.known[request] >= each.start:
                self.known[request] = end
            else:
                self._gap_ends.setdefault(request, each.start)
        indexes = self._indexes(rows)
        states = [taps[tap].index_select(0, indexes) for tap in self._taps]
        self.write(self._indexes(slots), self._fuse(states))

    def replay(self, requests: Sequence[Request]) -> None:
        """Fills some of the gaps. The target writes its KV again, with the same bits."""
        target, spans = self._target, []
        budget = _REPLAY_TOKENS[self._rows.device.type]
        for request in requests:
            start, gap_end = self.known[request], self._gap_ends.get(request, request.computed)
            if budget and start < gap_end:
                end = min(gap_end, start + budget)
                budget -= end - start
                spans.append(Span(request.tokens[start:end], start, request.pages))
                self.known[request] = request.computed if end == gap_end else end
                if end == gap_end:
                    self._gap_ends.pop(request, None)
        if spans:
            batch = build_batch(spans, target.pool.page_size, self._rows.device)
            taps = target.model.forward(batch, target.cache, self._taps).taps
            self.write(batch.layout.slots, self._fuse([taps[tap] for tap in self._taps]))

    def forget(self, request: Request) -> None:
        self.known.forget(request)
        self._gap_ends.pop(request, None)

    def _indexes(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._rows.device)

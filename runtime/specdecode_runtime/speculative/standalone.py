"""Drafts with a small language model that has its own embedding and head."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from specdecode_control.policy import Band
from specdecode_runtime.cache.storage import KvStorage
from specdecode_runtime.engine.batch import build_batch
from specdecode_runtime.engine.request import Request, Work
from specdecode_runtime.engine.span import Span, compaction
from specdecode_runtime.engine.target import Target
from specdecode_runtime.models.decoder import Decoder
from specdecode_runtime.sampling.draws import build_draws
from specdecode_runtime.speculative.growth import Growth
from specdecode_runtime.speculative.progress import Progress
from specdecode_runtime.speculative.tree import NO_TREE, Tree

# Tokens a step that a late draft may spend catching up, so that it never stalls the streams.
_CATCH_UP_TOKENS = 256
# The target takes the draft's favourite more often than the draft's own softmax says.
_SHARPNESS = 1.5


class StandaloneDrafter:
    def __init__(self, model: Decoder, cache: KvStorage, target: Target) -> None:
        self._model = model
        self._cache = cache
        self._page_size = target.pool.page_size
        self._target_vocab = target.model.config.vocab_size
        self._progress = Progress(target.pool)
        self._growths: dict[Request, Growth] = {}

    def propose(self, plan: Sequence[Work], band: Band) -> list[Tree]:
        spans = self._catch_up(plan)
        self._growths = {work.request: Growth(work, band) for work in spans if spans[work].outputs}
        growing = list(self._growths.values())
        level = list(spans.values())
        while level:
            logits = self._forward(level)
            if growing:
                self._grow(growing, logits, band)
            growing = [growth for growth in growing if growth.frontier]
            level = [growth.span() for growth in growing]
        return [
            self._growths[work.request].tree() if work.request in self._growths else NO_TREE
            for work in plan
        ]

    def observe(self, plan: Sequence[Work]) -> None:
        """Keeps the draft KV of the nodes that were accepted."""
        moves = []
        for request, growth in self._growths.items():
            start = growth.work.end
            places = growth.places_of(request.tokens[start:-1])
            moves += compaction(request.pages, self._page_size, start, places)
            self._progress[request] = start + len(places)
        self._cache.move(moves)
        self._growths = {}

    def release(self, request: Request, *, finished: bool) -> None:
        self._progress.forget(request)

    def flush(self) -> None:
        """The draft's KV lives in the target's pages, and goes with them."""

    def _catch_up(self, plan: Sequence[Work]) -> dict[Work, Span]:
        """Keeps pace with the target's prefill, and makes up some of any backlog."""
        limit = len(self._model.heads.rotation)
        budget = _CATCH_UP_TOKENS
        spans = {}
        for work in plan:
            request = work.request
            if len(request.tokens) + work.depth > limit:
                continue
            start = self._progress[request]
            backlog = min(max(work.start - start, 0), max(budget, 1))
            budget -= backlog
            end = start + backlog + work.end - work.start
            self._progress[request] = end
            drafts = bool(work.depth) and end == work.end
            spans[work] = Span(request.tokens[start:end], start, request.pages, outputs=int(drafts))
        return spans

    def _forward(self, spans: Sequence[Span]) -> Tensor:
        model = self._model
        vocab = model.config.vocab_size
        if vocab < self._target_vocab:  # The target's padding has no embedding here.
            spans = [replace(s, tokens=[t if t < vocab else 0 for t in s.tokens]) for s in spans]
        batch = build_batch(spans, self._page_size, model.kernels.device)
        logits = model.logits(model.forward(batch, self._cache).index_select(0, batch.output_rows))
        return logits[:, : self._target_vocab].contiguous()

    def _grow(self, growths: Sequence[Growth], logits: Tensor, band: Band) -> None:
        """Ranks with the noise that the target will draw, so that sampling keeps its acceptance."""
        kernels = self._model.kernels
        rows = [
            (growth.work.request.job.sampling, growth.work.end + growth.level)
            for growth in growths
            for _ in growth.frontier
        ]
        chosen = kernels.choose(logits, build_draws(rows, kernels.device), band.top_k, _SHARPNESS)
        tokens, shares = (tensor.tolist() for tensor in chosen)
        start = 0
        for growth in growths:
            end = start + len(growth.frontier)
            growth.grow(tokens[start:end], shares[start:end])
            start = end

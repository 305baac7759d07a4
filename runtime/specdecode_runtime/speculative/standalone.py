"""Drafts with a small language model that has its own embedding and head."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from specdecode_runtime.cache.storage import KvStorage
from specdecode_runtime.engine.batch import build_batch
from specdecode_runtime.engine.request import Work
from specdecode_runtime.engine.span import Span, compaction
from specdecode_runtime.engine.target import Target
from specdecode_runtime.models.decoder import Decoder
from specdecode_runtime.speculative.drafter import Kept
from specdecode_runtime.speculative.growth import Growth
from specdecode_runtime.speculative.head import DraftHead
from specdecode_runtime.speculative.model_drafter import ModelDrafter


class StandaloneDrafter(ModelDrafter):
    _catch_up_tokens = 64

    def __init__(self, model: Decoder, head: DraftHead, cache: KvStorage, target: Target) -> None:
        super().__init__(head, target.pool, len(model.heads.rotation))
        self._model = model
        self._cache = cache
        self._lacks_padding = model.config.vocab_size < target.model.config.vocab_size

    def observe(self, kept: Sequence[Kept], taps: Mapping[int, Tensor]) -> None:
        """Keeps the draft KV of the nodes that were accepted."""
        moves = []
        for request, growth in self._growths.items():
            start = growth.work.end
            places = growth.places_of(request.tokens[start:-1])
            moves += compaction(request.pages, self._page_size, start, places)
            self._progress[request] = start + len(places)
        self._cache.move(moves)
        self._growths = {}

    def _pass(self, level: int, chains: Mapping[Work, Span], growing: Sequence[Growth]) -> Tensor:
        spans = [growth.span() for growth in growing] if level else list(chains.values())
        if self._lacks_padding:
            vocab = self._model.config.vocab_size
            spans = [replace(s, tokens=[t if t < vocab else 0 for t in s.tokens]) for s in spans]
        batch = build_batch(spans, self._page_size, self._model.kernels.device)
        return self._model.forward(batch, self._cache).last.index_select(0, batch.output_rows)

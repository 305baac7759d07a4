"""Drafts with a network that reads the target's features. See models/eagle.py for the pairing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from specdecode_kernels.interface import Heads, Linear
from specdecode_runtime.cache.storage import KvStorage
from specdecode_runtime.engine.batch import Batch, build_batch
from specdecode_runtime.engine.request import Request, Work
from specdecode_runtime.engine.span import Span, slot_of
from specdecode_runtime.engine.target import Target
from specdecode_runtime.models.eagle import FeatureNetwork
from specdecode_runtime.speculative.drafter import Kept
from specdecode_runtime.speculative.features import FeatureStore
from specdecode_runtime.speculative.growth import Growth
from specdecode_runtime.speculative.head import DraftHead
from specdecode_runtime.speculative.model_drafter import ModelDrafter


@dataclass(frozen=True)
class FeatureModel:
    network: FeatureNetwork
    taps: tuple[int, ...]
    embedding: Linear
    heads: Heads
    head: DraftHead
    cache: KvStorage


class _FeatureDrafter(ModelDrafter):
    """Draft KV of tree nodes is never kept: accepted tokens run again on the real features."""

    _catch_up_tokens = 1024

    def __init__(self, model: FeatureModel, target: Target) -> None:
        super().__init__(model.head, target.pool, len(model.heads.rotation))
        self.taps = model.taps
        self._model = model
        self._features = FeatureStore(
            target, model.taps, model.network.fuse, model.embedding.inputs
        )

    def replays(self, plan: Sequence[Work]) -> list[Work]:
        return self._features.gaps(
            [work.request for work in plan if work.depth and self._fits(work)]
        )

    def observe(self, kept: Sequence[Kept], taps: Mapping[int, Tensor]) -> None:
        self._features.observe(kept, taps)

    def release(self, request: Request, *, finished: bool) -> None:
        super().release(request, finished=finished)
        self._features.forget(request)

    def _readable(self, work: Work) -> int:
        known = self._features.known[work.request]
        return min(known + 1, work.end) if known else 0

    def _run(
        self, spans: Sequence[Span], sources: Sequence[Sequence[int]], step: int
    ) -> tuple[Batch, Tensor]:
        """`sources` gives, for each token of each span, the KV entry whose feature it reads."""
        model, kernels, size = self._model, self._head.kernels, self._page_size
        batch = build_batch(spans, size, kernels.device)
        features = self._features.read(
            [
                slot_of(span.pages, size, max(entry, 0))
                for span, entries in zip(spans, sources, strict=True)
                for entry in entries
            ]
        )
        attend = kernels.plan_attention(model.heads, batch.layout, model.cache.tensor)
        states = model.network(model.embedding.rows(batch.token_ids), features, attend, step)
        return batch, states.index_select(0, batch.output_rows)


class EagleDrafter(_FeatureDrafter):
    """A node's output stands in for its feature, in its slot, until the target supplies that."""

    def _pass(self, level: int, chains: Mapping[Work, Span], growing: Sequence[Growth]) -> Tensor:
        spans = [growth.span() for growth in growing] if level else list(chains.values())
        batch, states = self._run(spans, [span.predecessors() for span in spans], level)
        self._features.write(batch.layout.slots.index_select(0, batch.output_rows), states)
        return states


class MultiLayerDrafter(_FeatureDrafter):
    """Each layer has its own KV, so each reads the new tokens and all of the tree so far."""

    def __init__(self, model: FeatureModel, target: Target) -> None:
        super().__init__(model, target)
        self._min_passes = self._max_depth = len(model.cache.tensor)

    def _pass(self, level: int, chains: Mapping[Work, Span], growing: Sequence[Growth]) -> Tensor:
        trees = {growth.work: growth for growth in growing}
        spans = [
            trees[work].span_after(chain) if work in trees else replace(chain, outputs=0)
            for work, chain in chains.items()
        ]
        sources = [[position - level - 1 for position in span.positions()] for span in spans]
        return self._run(spans, sources, level)[1]

"""Drafts with a network that reads the target's hidden states, as EAGLE and MTP do.

At each position, such a network takes the token's embedding and the feature of the position before.
A feature is the target's auxiliary hidden states, combined into one vector, and features.py stores
one for each KV slot. The networks themselves are in models/drafts/.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from specdecode_kernels.interface import Linear
from specdecode_runtime.core.batch import Batch
from specdecode_runtime.core.request import Request, ScheduledRequest
from specdecode_runtime.kv_cache.sizing import CacheSize
from specdecode_runtime.kv_cache.storage import KvStorage
from specdecode_runtime.layers.planner import AttentionPlanner
from specdecode_runtime.models.drafts.network import DraftNetwork
from specdecode_runtime.runner.graphs.replay import DraftPass, GraphCapture
from specdecode_runtime.runner.target import Target
from specdecode_runtime.speculative.base import VerifiedStep
from specdecode_runtime.speculative.drafters.autoregressive import AutoregressiveDrafter
from specdecode_runtime.speculative.drafters.features import FeatureStore
from specdecode_runtime.speculative.drafters.head import DraftHead
from specdecode_runtime.speculative.drafters.tree_builder import TreeBuilder


@dataclass(frozen=True)
class FeatureModel:
    network: DraftNetwork
    aux_layers: tuple[int, ...]
    embedding: Linear
    attention: AttentionPlanner
    head: DraftHead
    cache: KvStorage


def _forward(model: FeatureModel, features: FeatureStore, step: int, batch: Batch) -> Tensor:
    assert batch.sources is not None
    [attend] = model.attention.plan(batch.layout, model.cache)
    embedded = model.embedding.rows(batch.token_ids)
    return model.network(embedded, features.read(batch.sources), attend, step)


class _FeatureDrafter(AutoregressiveDrafter):
    """The draft KV of tree nodes is never kept, since it came from guessed features. Accepted
    tokens are read again with the target's."""

    def __init__(
        self, model: FeatureModel, target: Target, capture: GraphCapture | None, steps: int = 1
    ) -> None:
        """`steps` counts the draft steps that have weights of their own."""
        super().__init__(model.head, target.pool, model.attention.positions)
        self.aux_layers = model.aux_layers
        width = model.embedding.inputs
        self._features = FeatureStore(target, model.aux_layers, model.network.combine, width)
        self._model = model
        self._record(target, capture, steps)
        if target.ranks.device.type == "cuda":  # Compiles its kernels here, and not in a step.
            state = torch.zeros(1, target.model.config.hidden_size, device=target.ranks.device)
            model.network.combine([state] * len(model.aux_layers))

    def replays(self, scheduled: Sequence[ScheduledRequest]) -> list[ScheduledRequest]:
        drafting = (item for item in scheduled if item.depth and self._fits(item))
        return self._features.gaps([i.request for i in drafting if i.request in self._excerpts])

    def observe(self, step: VerifiedStep) -> None:
        super().observe(step)
        self._features.observe(step)

    def release(self, request: Request, *, finished: bool) -> None:
        super().release(request, finished=finished)
        self._features.release(request)

    def resize(self, target: Target, capture: GraphCapture | None) -> None:
        self._model.cache.allocate(CacheSize(target.cache.size.tokens))
        self._features.resize()
        self._record(target, capture, len(self._steps))

    def _record(self, target: Target, capture: GraphCapture | None, steps: int) -> None:
        model, width = self._model, self._model.embedding.inputs
        self._steps = [
            DraftPass(partial(_forward, model, self._features, step), width, target, capture)
            for step in range(steps)
        ]

    def _readable(self, item: ScheduledRequest) -> int:
        known = self._features.known(item.request)
        return min(known + 1, item.end) if known else 0


class EagleDrafter(_FeatureDrafter):
    """Runs one network for every level. The network's output for a node is written to the node's
    slot, where it stands in for the feature until the target has computed the real one."""

    def _pass(self, level: int, builder: TreeBuilder) -> Tensor:
        spans = [each.span() for each in builder.growing] if level else [*builder.chains.values()]
        batch = builder.build(spans)
        states = self._steps[0](batch)
        self._features.write(batch.layout.slots.index_select(0, batch.output_rows), states)
        return states


class MultiLayerDrafter(_FeatureDrafter):
    """Runs another layer for each level. Each has its own KV, so each reads both the new tokens and
    all of the tree so far."""

    def __init__(self, model: FeatureModel, target: Target, capture: GraphCapture | None) -> None:
        super().__init__(model, target, capture, len(model.cache.specs))
        self._min_passes = self._max_depth = len(self._steps)

    def _pass(self, level: int, builder: TreeBuilder) -> Tensor:
        growing = {each.item: each for each in builder.growing}
        spans = [
            growing[item].span_after(chain) if item in growing else replace(chain, outputs=0)
            for item, chain in builder.chains.items()
        ]
        return self._steps[level](builder.build(spans, lag=level + 1))

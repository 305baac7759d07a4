"""Drafts a block in one pass, and grows a tree from it.

A step has two parts. The first turns the target's new hidden states into the draft's context keys.
The second runs each request's block, whose keys take the slots from the anchor on, and are
overwritten later. To attention, a block is a tree in which every slot is an ancestor of all.

The tree then grows level by level, with no further pass. A node's children are the best tokens of
the next slot, after DSpark has added the Markov bias of that node's own token.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from specdecode_kernels.interface import Linear
from specdecode_kernels.trees.interface import DraftTrees
from specdecode_runtime.core.batch import Batch, build_batch
from specdecode_runtime.core.request import Request, ScheduledRequest
from specdecode_runtime.core.span import Span
from specdecode_runtime.core.streams import integers
from specdecode_runtime.kv_cache.sizing import CacheSize
from specdecode_runtime.kv_cache.storage import KvStorage
from specdecode_runtime.layers.planner import AttentionPlanner
from specdecode_runtime.models.drafts.block import BlockNetwork, ConfidenceHead, MarkovHead
from specdecode_runtime.models.drafts.block_config import BlockLayout
from specdecode_runtime.runner.graphs.replay import DraftPass, GraphCapture
from specdecode_runtime.runner.target import Target
from specdecode_runtime.speculative.base import Drafter, DraftStep, Proposal, VerifiedStep
from specdecode_runtime.speculative.drafters.features import FeatureStore
from specdecode_runtime.speculative.drafters.head import DraftHead
from specdecode_runtime.speculative.drafters.progress import Progress
from specdecode_runtime.speculative.drafters.tree_builder import TreeBuilder

# Context costs two small matrices a layer, so a step can make up much of it.
_CATCH_UP_TOKENS = 4096
_LEAST_SHARE = 1e-4


@dataclass(frozen=True)
class BlockModel:
    layout: BlockLayout
    network: BlockNetwork
    embedding: Linear
    head: DraftHead
    markov: MarkovHead | None
    confidence: ConfidenceHead | None
    attention: AttentionPlanner
    cache: KvStorage


def _store_context(model: BlockModel, features: FeatureStore, batch: Batch) -> Tensor:
    [store] = model.attention.plan_stores(batch.layout, model.cache)
    model.network.store_context(rows := features.read(batch.layout.slots), store)
    return rows[:, :1]  # A graph must have a result.


def _run_block(model: BlockModel, batch: Batch) -> Tensor:
    """The batch has each block as a chain."""
    chain, layout = batch.layout, model.layout
    whole = replace(chain, ancestors=(chain.ancestors != 0) * ((1 << layout.block_size) - 1))
    kinds = [index in layout.causal_layers for index in range(layout.config.layers)]
    plans = {
        is_causal: model.attention.plan(chain if is_causal else whole, model.cache)[0]
        for is_causal in sorted(set(kinds))
    }
    return model.network(model.embedding.rows(batch.token_ids), [plans[kind] for kind in kinds])


class BlockDrafter(Drafter):
    def __init__(self, model: BlockModel, target: Target, capture: GraphCapture | None) -> None:
        layout, width, device = model.layout, model.embedding.inputs, target.ranks.device
        self.aux_layers, self.room = layout.aux_layers, layout.block_size - 1
        self._model = model
        self._page_size = target.pool.page_size
        self._progress = Progress(target.pool)
        self._features = FeatureStore(target, layout.aux_layers, model.network.combine, width)
        self._record(target, capture)
        self._masks = DraftTrees(
            torch.full((1, self.room), layout.mask_token, device=device),
            torch.arange(-1, self.room - 1, device=device)[None],
            torch.ones(1, self.room, device=device),
            levels=self.room,
        )

    def propose(self, step: DraftStep) -> Proposal | None:
        if not (ready := self._catch_up(step)):
            return None
        blocks, size = self._blocks(step, ready), self._model.layout.block_size
        states = self._run(blocks).view(len(ready), size, -1)
        trees = self._grow(step, ready, blocks.token_ids[::size].contiguous(), states)
        return trees and replace(trees, passes=[1] * len(ready))

    def replays(self, scheduled: Sequence[ScheduledRequest]) -> list[ScheduledRequest]:
        return self._features.gaps([item.request for item in scheduled if item.depth])

    def observe(self, step: VerifiedStep) -> None:
        self._features.observe(step)

    def release(self, request: Request, *, finished: bool) -> None:
        self._features.release(request)
        self._progress.forget(request)

    def resize(self, target: Target, capture: GraphCapture | None) -> None:
        self._model.cache.allocate(CacheSize(target.cache.size.tokens))
        self._features.resize()
        self._record(target, capture)

    def _record(self, target: Target, capture: GraphCapture | None) -> None:
        model, width = self._model, self._model.embedding.inputs
        self._store = DraftPass(partial(_store_context, model, self._features), 1, target, capture)
        self._run = DraftPass(partial(_run_block, model), width, target, capture)

    def _catch_up(self, step: DraftStep) -> list[ScheduledRequest]:
        """Stores missing context. Gives the requests that want a tree, and now lack none."""
        budget, spans, ready, prompt_tokens = _CATCH_UP_TOKENS, [], [], 0
        for item in step.scheduled:
            request = item.request
            start, pace = self._progress[request], item.end - item.start + self.room
            end = max(min(self._features.known(request), start + pace + budget), start)
            budget -= max(end - start - pace, 0)
            prompt_tokens += max(min(end, len(request.spec.prompt)) - start, 0)
            self._progress[request] = end
            if item.depth and end == request.computed:
                ready.append(item)
                # The step in flight may move the anchor this far. The block overwrites any excess.
                end = request.longest - 1
            if end > start:
                spans.append(Span([0] * (end - start), start, request.pages))
        self.is_behind = len(ready) < sum(item.depth > 0 for item in step.scheduled)
        if spans:
            with step.prompt_reading.timing(prompt_tokens) if prompt_tokens else nullcontext():
                self._store(build_batch(spans, self._page_size, step.in_flight.device))
        return ready

    def _blocks(self, step: DraftStep, ready: Sequence[ScheduledRequest]) -> Batch:
        in_flight, size, spans = step.in_flight, self._model.layout.block_size, []
        for item in ready:
            request, link = item.request, in_flight.link(item.request, 0, moves_along=True)
            anchor = 0 if request.ahead else request.tokens[-1]
            spans.append(Span([anchor] * size, item.start, request.pages, size, link))
        batch = build_batch(spans, self._page_size, in_flight.device)
        batch = in_flight.complete(batch, self._masks)
        # The anchor joins the masks' chain as its first node, so that it can see them.
        batch.layout.ancestors.mul_(2).add_(1)
        batch.layout.tree_starts.sub_(1)
        return batch

    def _grow(
        self, step: DraftStep, ready: Sequence[ScheduledRequest], anchors: Tensor, states: Tensor
    ) -> Proposal | None:
        """`states` is [requests, slots, hidden]."""
        model, head, first = self._model, self._model.head, self._model.layout.first_slot
        depth = min(max(item.depth for item in ready), model.layout.depth)
        states = states[:, first : first + depth].flatten(0, 1).contiguous()
        logits = head.linear(states)
        roots = {item: Span((), item.end, (), outputs=1) for item in ready}
        # A further level takes no pass, so only the node prices can stop the tree.
        band = replace(step.band, step_price=None)
        builder = TreeBuilder(replace(step, band=band), roots, depth, self._page_size)
        for level in range(depth):
            if not builder.growing:
                break
            trees = builder.tree_of_each_node()
            rows = integers([tree * depth + level for tree in trees], step.in_flight.device)
            own_logits, previous = logits.index_select(0, rows), None
            if model.markov:
                previous = model.markov.embedding.rows(builder.node_tokens() if level else anchors)
                own_logits = model.markov.bias(previous, residual=own_logits)
            tokens, shares = head.choose(own_logits, builder.sampling(), step.band.top_k)
            if model.confidence:
                shares = _with_confidence(shares, model.confidence(states[rows], previous))
            builder.grow((tokens, shares))
        return builder.proposal()


def _with_confidence(shares: Tensor, log_odds: Tensor) -> Tensor:
    """The best child's log-odds become the mean of its own and the confidence head's. Its siblings
    keep their proportions in what is left. The tree policy calibrates the result."""
    best = shares[:, :1].clamp(_LEAST_SHARE, 1 - _LEAST_SHARE)
    joined = ((best.logit() + log_odds) / 2).sigmoid()
    return torch.cat([joined, shares[:, 1:] * ((1 - joined) / (1 - best))], 1)

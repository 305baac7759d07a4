"""Grows a step's trees level by level, on the device, from a draft model's best guesses.

This is EAGLE-2's dynamic tree. A node's score is the product of the draft's probabilities along its
path. The frontier is the best `top_k` nodes of the newest level, and the next pass expands those.
The tree that is proposed is the best nodes of all levels. Nodes that were expanded have draft KV,
in the slots after the request's text, in the order of their columns.

The host knows only how many nodes each frontier has at most, so it lays out placeholder tokens that
the device fills in. With an early exit it also reads the scores after each level, and leaves out
the nodes and the requests that no longer pay.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from specdecode_kernels.interface import SamplingMetadata
from specdecode_kernels.trees.interface import ROOT, DraftTrees
from specdecode_runtime.core.batch import Batch, build_batch
from specdecode_runtime.core.request import Request, ScheduledRequest
from specdecode_runtime.core.span import Link, Span
from specdecode_runtime.core.streams import integers
from specdecode_runtime.sampling.metadata import sampling_metadata
from specdecode_runtime.speculative.base import DraftStep, Proposal


@dataclass(slots=True)
class Frontier:
    """The nodes of one tree whose children come next. At first that is the root alone."""

    item: ScheduledRequest
    link: Link
    depth: int
    """How deep the tree may get."""
    pages: Sequence[int]
    skipped: int
    """The tokens of the request that the draft has left out, as have `pages` and `link`."""
    column: int = ROOT
    """The column of the frontier's first node, among the nodes that have draft KV."""
    count: int = 1
    passes: int = 0
    size: int = 0
    """The most nodes that the tree can have by now."""

    @property
    def text_end(self) -> int:
        return self.item.end - self.skipped

    @property
    def next_column(self) -> int:
        return self.column + self.count

    def span(self) -> Span:
        """The draft model's work on the frontier."""
        cached = self.text_end + self.column
        return Span([0] * self.count, cached, self.pages, self.count, self.link)

    def span_after(self, chain: Span) -> Span:
        """As `span`, for a draft layer that has read neither `chain` nor any of the tree."""
        return replace(chain, tokens=[*chain.tokens, *[0] * self.next_column], outputs=self.count)


class TreeBuilder:
    def __init__(
        self,
        step: DraftStep,
        chains: Mapping[ScheduledRequest, Span],
        depth: int,
        page_size: int,
        skipped: Mapping[ScheduledRequest, int] | None = None,
    ) -> None:
        """`chains` holds the known tokens that lack draft KV. Those with an output get a tree.

        `skipped` is for a draft that reads excerpts, along which the chains then count.
        """
        self.chains = dict(chains)
        """With room for as many tokens as the step in flight may add."""
        self.frontiers: list[Frontier] = []
        self._step = step
        self._page_size = page_size
        in_flight, band = step.in_flight, step.band
        for item, chain in chains.items():
            if chain.outputs:
                link = in_flight.link(item.request, len(self.frontiers), moves_along=False)
                gap = skipped[item] if skipped else 0
                link = link._replace(known=link.known - gap)
                tokens = [*chain.tokens, *[0] * item.request.ahead]
                self.chains[item] = replace(chain, tokens=tokens, link=link)
                moving = link._replace(moves_along=True)
                self.frontiers.append(
                    Frontier(item, moving, min(item.depth, depth), chain.pages, gap)
                )
        self.growing = list(self.frontiers)
        self._best = self.expanded = in_flight.no_trees
        # A node needs a column for its child too, so a tree of one node expands none.
        self._width = min(band.top_k, band.draft_tokens - 2)
        if count := len(self.frontiers):
            device, room = in_flight.device, max(each.item.room for each in self.frontiers)
            self._best = DraftTrees.blank(count, band.draft_tokens - 1, 0, device)
            self.expanded = DraftTrees.blank(count, room, 0, device)
            self._columns = torch.full((count, max(self._width, 1)), ROOT, device=device)

    def build(self, spans: Sequence[Span], lag: int = 0) -> Batch:
        """The batch for one pass of the draft model. `TreeKernels.lay_out` explains `lag`."""
        in_flight = self._step.in_flight
        batch = build_batch(spans, self._page_size, in_flight.device)
        if any(span.outputs and span.link and not span.link.moves_along for span in spans):
            requests = self._request_of_each_node()
            if (counts := in_flight.counts(requests)) is not None:
                # These spans end in rows for the tokens that turned out not to be accepted.
                most = integers([request.ahead for request in requests], in_flight.device)
                batch.output_rows.sub_(most - counts)
        return in_flight.complete(batch, self.expanded, lag)

    def sampling(self) -> SamplingMetadata:
        """The target's sampling settings and noise at the positions of the frontiers' children."""
        in_flight, requests = self._step.in_flight, self._request_of_each_node()
        rows = [(each.sampling, len(each.tokens) + self._best.levels) for each in requests]
        return sampling_metadata(rows, in_flight.device, in_flight.counts(requests))

    def grow(self, guesses: tuple[Tensor, Tensor]) -> None:
        """Adds a level, from the tokens and probabilities of each frontier node's children."""
        step, places, first_row = self._step, [], 0
        for each in self.frontiers:
            places.append((first_row, each.count, each.column, each.next_column))
            first_row += each.count
        device, kernels = step.in_flight.device, step.in_flight.kernels
        self._best, self._columns = kernels.grow(
            self._best, self._columns, guesses, self.expanded, integers(places, device)
        )
        self.expanded = replace(self.expanded, levels=self._best.levels)
        for each in self.growing:
            each.passes += 1
            each.size = min(each.size + each.count * step.band.top_k, step.band.draft_tokens - 1)
            each.column = each.next_column
            is_done = each.passes == each.depth
            each.count = 0 if is_done else min(self._width, each.item.room - each.column)
        if step.early_exit and any(each.count for each in self.growing):
            requests = [each.item.request for each in self.frontiers]
            worthwhile = step.early_exit(step, requests, self._best, self._columns)
            for each, count in zip(self.frontiers, worthwhile, strict=True):
                each.count = min(each.count, count)
        self.growing = [each for each in self.growing if each.count]

    def proposal(self) -> Proposal | None:
        if not self.frontiers:
            return None
        return Proposal(
            trees=self._best,
            requests=[each.item.request for each in self.frontiers],
            sizes=[each.size for each in self.frontiers],
            passes=[each.passes for each in self.frontiers],
        )

    def tree_of_each_node(self) -> list[int]:
        """For each node of the frontiers, its row among the trees."""
        return [each.link.tree for each in self.growing for _ in range(each.count)]

    def node_tokens(self) -> Tensor:
        """The token of each node of the frontiers, below the root. An empty place gets zero."""
        tokens = self.expanded.tokens
        firsts = ((each.link.tree * tokens.shape[1] + each.column, each) for each in self.growing)
        places = [first + index for first, each in firsts for index in range(each.count)]
        return tokens.take(integers(places, tokens.device)).clamp_(min=0)

    def _request_of_each_node(self) -> list[Request]:
        return [each.item.request for each in self.growing for _ in range(each.count)]

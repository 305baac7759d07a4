"""Grows a dynamic tree level by level, from a draft model's best guesses."""

from collections.abc import Sequence

from specdecode_control.policy import Band
from specdecode_runtime.engine.request import Work
from specdecode_runtime.engine.span import Span
from specdecode_runtime.speculative.tree import Tree


class Growth:
    """A node scores the product of the draft's probabilities along its path. Each level expands
    the best `top_k` of the last level's candidates, and the best of all make up the tree."""

    def __init__(self, work: Work, band: Band, depth: int) -> None:
        self.work = work
        self.level = 0
        self.frontier = [0]
        """The nodes whose children come next."""
        self.expanded: list[int] = []
        """The nodes that have draft KV, in slot order."""
        self._band = band
        self._depth = depth
        self._tokens: list[int] = []
        self._parents: list[int] = []
        self._scores = [1.0]

    def grow(self, tokens: Sequence[Sequence[int]], shares: Sequence[Sequence[float]]) -> None:
        """Takes each frontier node's children, and moves the frontier down."""
        first_new = len(self._scores)
        for parent, row, row_shares in zip(self.frontier, tokens, shares, strict=True):
            for token, share in zip(row, row_shares, strict=True):
                if token >= 0:
                    self._tokens.append(token)
                    self._parents.append(parent)
                    self._scores.append(self._scores[parent] * min(share, 1.0))
        self.level += 1
        # A child ranks below its parent, so only these nodes can have one in the final tree.
        hopeful = [node for node in self._best(self._band.draft_tokens - 2) if node >= first_new]
        width = min(self._band.top_k, self.work.room - len(self.expanded))
        self.frontier = hopeful[:width] if self.level < self._depth else []
        self.expanded += self.frontier

    def span(self) -> Span:
        """The draft model's work on the frontier."""
        cached = self.work.end + len(self.expanded) - len(self.frontier)
        return self._span([], self.frontier, cached)

    def span_after(self, chain: Span) -> Span:
        """The work of a layer that has seen neither `chain` nor any of the tree."""
        return self._span(chain.tokens, self.expanded, chain.cached)

    def tree(self) -> Tree:
        return self._candidates().best(self._band.draft_tokens - 1)

    def places_of(self, tokens: Sequence[int]) -> list[int]:
        """Where the draft's KV holds a leading part of `tokens`, as places in `expanded`."""
        candidates = self._candidates()
        places, node = [], 0
        for token in tokens:
            child = candidates.child_with(node, token)
            if child is None or child not in self.expanded:
                break
            places.append(self.expanded.index(child))
            node = child
        return places

    def _span(self, chain: Sequence[int], nodes: Sequence[int], cached: int) -> Span:
        places = {node: place for place, node in enumerate(self.expanded)}
        return Span(
            [*chain, *(self._tokens[node - 1] for node in nodes)],
            cached,
            self.work.request.pages,
            [places.get(self._parents[node - 1], -1) for node in self.expanded],
            len(self.frontier),
        )

    def _candidates(self) -> Tree:
        return Tree(self._tokens, self._parents, self._scores[1:])

    def _best(self, count: int) -> list[int]:
        nodes = range(1, len(self._scores))
        return sorted(nodes, key=self._scores.__getitem__, reverse=True)[:count]

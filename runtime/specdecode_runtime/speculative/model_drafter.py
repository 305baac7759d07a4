"""What all draft models do alike: catch up with the text, then grow a tree level by level."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from torch import Tensor

from specdecode_control.policy import MAX_STEPS, Band
from specdecode_runtime.cache.pages import PagePool
from specdecode_runtime.engine.request import Request, Work
from specdecode_runtime.engine.span import Span
from specdecode_runtime.sampling.draws import build_draws
from specdecode_runtime.speculative.drafter import Drafter
from specdecode_runtime.speculative.growth import Growth
from specdecode_runtime.speculative.head import DraftHead
from specdecode_runtime.speculative.patience import Patience
from specdecode_runtime.speculative.progress import Progress
from specdecode_runtime.speculative.tree import NO_TREE, Tree

# Enough to make up for another draft's turn in a few steps, however large the batch.
_CATCH_UP_TOKENS_A_REQUEST = 8


class ModelDrafter(Drafter):
    _catch_up_tokens: int
    """What a late draft may make up in one step, so that it never stalls the streams."""
    _min_passes = 1
    _max_depth = MAX_STEPS

    def __init__(self, head: DraftHead, pool: PagePool, positions: int) -> None:
        self._head = head
        self._page_size = pool.page_size
        self._positions = positions
        self._progress = Progress(pool)
        self._growths: dict[Request, Growth] = {}

    def propose(
        self, plan: Sequence[Work], band: Band, patience: Patience | None = None
    ) -> list[Tree]:
        """Without `patience`, every tree is grown to its full depth."""
        fitting = [work for work in plan if self._fits(work)]
        chains = self._catch_up(fitting)
        self._growths = {
            work.request: Growth(work, band, min(work.depth, self._max_depth), patience)
            for work, chain in chains.items()
            if chain.outputs
        }
        self.is_behind = any(work.depth and work.request not in self._growths for work in fitting)
        growing, level = list(self._growths.values()), 0
        while growing or (chains and level < self._min_passes):
            states = self._pass(level, chains, growing)
            if growing:
                self._grow(growing, states, band)
            growing, level = [growth for growth in growing if growth.frontier], level + 1
        return [
            self._growths[work.request].tree() if work.request in self._growths else NO_TREE
            for work in plan
        ]

    def release(self, request: Request, *, finished: bool) -> None:
        self._progress.forget(request)
        self._growths.pop(request, None)

    @abstractmethod
    def _pass(self, level: int, chains: Mapping[Work, Span], growing: Sequence[Growth]) -> Tensor:
        """Runs the model, and gives a state for each frontier node of `growing`.

        `chains` holds the committed tokens that have no draft KV yet.
        """

    def _readable(self, work: Work) -> int:
        """How many of the request's tokens the draft has all the inputs for."""
        return work.end

    def _fits(self, work: Work) -> bool:
        return len(work.request.tokens) + work.depth <= self._positions

    def _catch_up(self, plan: Sequence[Work]) -> dict[Work, Span]:
        """Keeps pace with the target, and makes up some of any backlog."""
        budget = max(self._catch_up_tokens, _CATCH_UP_TOKENS_A_REQUEST * len(plan))
        chains = {}
        for work in plan:
            request = work.request
            start, readable = self._progress[request], self._readable(work)
            pace = work.end - work.start + work.depth
            extra = min(max(readable - start - pace, 0), budget)
            budget -= extra
            if (end := min(readable, start + pace + extra)) > start:
                self._progress[request] = end
                drafts = int(work.depth > 0 and end == work.end)
                chains[work] = Span(request.tokens[start:end], start, request.pages, (), drafts)
        return chains

    def _grow(self, growths: Sequence[Growth], states: Tensor, band: Band) -> None:
        rows = [
            (growth.work.request.job.sampling, growth.work.end + growth.level)
            for growth in growths
            for _ in growth.frontier
        ]
        guesses = self._head.guess(states, build_draws(rows, states.device), band.top_k)
        tokens, shares = (tensor.tolist() for tensor in guesses)
        start = 0
        for growth in growths:
            end = start + len(growth.frontier)
            growth.grow(tokens[start:end], shares[start:end])
            start = end

"""The loop of every draft model that guesses one level of the tree in each forward pass.

The draft reads a prompt only once the request has its first token, so it never delays that. Under a
tuned policy it reads only the prompts that will pay (reading.py), and of a long one only the tail
(excerpts.py). What it is behind by, it reads within a budget for each step. A request gets a tree
only once the draft has reached the end of its text.

The first pass of a step extends the draft's KV over the newest tokens, and gives the root's
children. Each later pass reads the newest nodes, and gives theirs.

The draft's KV uses the target's slot numbers, so it needs no allocator of its own, and a
prefix-cache hit brings the draft's state too.
"""

from abc import abstractmethod
from collections.abc import Mapping

from torch import Tensor

from specdecode_control.policy import MAX_STEPS
from specdecode_runtime.core.request import Request, ScheduledRequest
from specdecode_runtime.core.span import Span
from specdecode_runtime.kv_cache.pages import PagePool
from specdecode_runtime.speculative.base import Drafter, DraftStep, Proposal, VerifiedStep
from specdecode_runtime.speculative.drafters.excerpts import Excerpt, Excerpts
from specdecode_runtime.speculative.drafters.head import DraftHead
from specdecode_runtime.speculative.drafters.reading import ReadingPolicy
from specdecode_runtime.speculative.drafters.tree_builder import TreeBuilder
from specdecode_runtime.speculative.probes import ProbingBand

# Enough to make up for another draft's turn in a few steps, however large the batch.
_CATCH_UP_TOKENS_A_REQUEST = 8

_Wanted = Mapping[ScheduledRequest, Excerpt]


class AutoregressiveDrafter(Drafter):
    _min_passes = 1
    _max_depth = MAX_STEPS

    def __init__(self, head: DraftHead, pool: PagePool, positions: int) -> None:
        self._head = head
        self._page_size = pool.page_size
        self._positions = positions
        self._excerpts = Excerpts(pool)
        self._reading = ReadingPolicy()
        self._builder: TreeBuilder | None = None
        """Of this step, until it has been observed."""

    def propose(self, step: DraftStep) -> Proposal | None:
        wanted = self._wanted(step)
        budget = max(int(step.pace.draft_tokens), _CATCH_UP_TOKENS_A_REQUEST * len(wanted))
        if prompts := self._prompts(wanted, budget):
            tokens = sum(len(span.tokens) for span in prompts.values())
            with step.prompt_reading.timing(tokens):
                self._draft(step, prompts)
            budget -= tokens
        self._builder = self._draft(step, self._newest(wanted, budget))
        return self._builder.proposal()

    def observe(self, step: VerifiedStep) -> None:
        """The first pass also read the tokens that were in flight, and the host now has those."""
        builder, self._builder = self._builder, None
        for frontier in builder.frontiers if builder else ():
            if frontier.item.request in step.rows:
                self._excerpts.mark_read(self._excerpts[frontier.item.request], frontier.text_end)

    def release(self, request: Request, *, finished: bool) -> None:
        self._excerpts.forget(request)
        if finished:
            self._reading.note_answer(request)

    @abstractmethod
    def _pass(self, level: int, builder: TreeBuilder) -> Tensor:
        """Runs the model, and gives a state for each frontier node of the growing trees."""

    def _readable(self, item: ScheduledRequest) -> int:
        """How many of the request's tokens the draft has all the inputs for."""
        return item.end

    def _fits(self, item: ScheduledRequest) -> bool:
        """Whether the deepest node would stand within the context, where the rotary table ends."""
        return len(item.request.tokens) + item.request.ahead + item.depth <= self._positions

    def _draft(self, step: DraftStep, chains: Mapping[ScheduledRequest, Span]) -> TreeBuilder:
        skipped = {item: self._excerpts[item.request].skipped for item in chains}
        builder = TreeBuilder(step, chains, self._max_depth, self._page_size, skipped)
        level = 0
        while builder.growing or (chains and level < self._min_passes):
            states = self._pass(level, builder)
            if builder.growing:
                builder.grow(self._head.guess(states, builder.sampling(), step.band.top_k))
            level += 1
        return builder

    def _wanted(self, step: DraftStep) -> _Wanted:
        """The requests that the draft works for in this step."""
        excerpts, reading, wanted = self._excerpts, self._reading, {}

        def planned(request: Request) -> Excerpt:
            return excerpts.plan(request, reading.tail(request, step))

        items = [item for item in step.scheduled if item.depth and self._fits(item)]
        for item in items:
            excerpt = planned(item.request)
            if reading.pays(item.request, excerpts.unread(excerpt), step):
                wanted[item] = excerpts.adopt(excerpt)
        # A draft that never read again would never be found to be faster than was measured.
        if items and not wanted and isinstance(step.band, ProbingBand):
            item = max(items, key=lambda item: reading.answer_time(item.request, step))
            wanted[item] = excerpts.adopt(planned(item.request))
        return wanted

    def _prompts(self, wanted: _Wanted, budget: int) -> dict[ScheduledRequest, Span]:
        """Prompts get a pass of their own, so that the tuner can tell what they cost."""
        spans = {}
        for item, excerpt in wanted.items():
            start, prompt = self._excerpts.read_up_to(excerpt), len(item.request.spec.prompt)
            end = min(excerpt.length_of(min(self._readable(item), prompt)), start + budget)
            if end - start > item.depth:
                budget -= end - start
                spans[item] = excerpt.span(start, end)
                self._excerpts.mark_read(excerpt, end)
        return spans

    def _newest(self, wanted: _Wanted, budget: int) -> dict[ScheduledRequest, Span]:
        """The tokens that the first pass reads: as many as a step can add, and some of any backlog.

        A span has an output if it reaches the end of the text, and so is the root of a tree.
        """
        chains, self.is_behind = {}, False
        for item, excerpt in wanted.items():
            request, start = item.request, self._excerpts.read_up_to(excerpt)
            known = excerpt.length_of(min(item.end, len(request.tokens)))
            readable = min(excerpt.length_of(self._readable(item)), known)
            usual = 1 + item.depth
            extra = min(max(readable - start - usual, 0), budget)
            budget -= extra
            end = min(readable, start + usual + extra)
            drafts = end == known and end + request.ahead > start
            self.is_behind |= not drafts
            if end > start or drafts:
                chains[item] = excerpt.span(start, end, int(drafts))
                self._excerpts.mark_read(excerpt, end)
        return chains

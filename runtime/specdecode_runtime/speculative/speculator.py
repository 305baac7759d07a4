"""Stands between the engine and its drafters, so that a drafter's fault costs only speed."""

import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor

from specdecode_control.drafts import NO_DRAFTS, Draft, Drafts
from specdecode_control.policy import NO_SPECULATION, Band
from specdecode_control.stats import DraftState
from specdecode_runtime.engine.request import Request, Work
from specdecode_runtime.speculative.agenda import Agenda, Brief
from specdecode_runtime.speculative.drafter import Drafter, Kept
from specdecode_runtime.speculative.judge import Judge
from specdecode_runtime.speculative.tree import NO_TREE, Tree

_log = logging.getLogger(__name__)

WINDOW_STEPS = 16


def _turns(drafts: Drafts) -> Iterator[Draft]:
    """Whole steps, since two drafts in one batch would hide what each costs. The order is random,
    so that no rhythm in the traffic favours one, but it is the same on every rank."""
    order = random.Random(0)
    while True:
        for draft in order.sample(drafts.all, len(drafts.all)):
            yield from [draft] * WINDOW_STEPS


class Speculator:
    def __init__(self) -> None:
        self.policy = NO_SPECULATION
        self.state = DraftState(active=NO_DRAFTS)
        self.resident: dict[Draft, Drafter] = {}
        self.current = NO_DRAFTS.stable
        """The draft whose turn this step is."""
        self.brief = Brief(NO_SPECULATION.bands[0], NO_SPECULATION.bands[0])
        self.judge = Judge()
        self.catches_up = False
        """Whether this step's draft has yet to make up for the other's turn."""
        self._agendas = {False: Agenda(), True: Agenda()}
        self._turns = _turns(NO_DRAFTS)

    @property
    def taps(self) -> set[int]:
        return {tap for drafter in self.resident.values() for tap in drafter.taps}

    def missing(self, drafts: Drafts) -> list[Draft]:
        """Those that `install` needs a drafter for. The others keep theirs, with its state."""
        return [draft for draft in drafts.all if draft not in (*self.resident, NO_DRAFTS.stable)]

    def install(self, drafts: Drafts, loaded: Mapping[Draft, Drafter]) -> None:
        known = {**self.resident, **loaded}
        self.resident = {draft: known[draft] for draft in drafts.all if draft != NO_DRAFTS.stable}
        self.state = DraftState(active=drafts)
        self._turns = _turns(drafts)

    def begin_step(self, batch_size: int) -> Band:
        """Gives the bounds of what will be drafted."""
        previous, self.current = self.current, next(self._turns)
        drafter, candidate = self.resident.get(self.current), self.state.active.candidate
        is_candidate, is_behind = self.current == candidate, bool(drafter and drafter.is_behind)
        self.catches_up = bool(candidate) and (
            self.current != previous or (self.catches_up and is_behind)
        )
        policy = self.policy if drafter else NO_SPECULATION
        band = policy.band_for(batch_size, candidate=is_candidate)
        self.brief = self._agendas[is_candidate].next(band, is_behind)
        return self.brief.drafts

    def propose(self, plan: Sequence[Work]) -> list[Tree]:
        """Gives the trees to verify."""
        band = self.brief.drafts
        if band.depth:
            with self._guard(self.current):
                trees = self.resident[self.current].propose(plan, band)
                for work, tree in zip(plan, trees, strict=True):
                    if work.depth:
                        self.judge.enter(self.current.name, work, band.top_k, tree)
                return [tree.worth_verifying(self.brief.verifies) for tree in trees]
        return [NO_TREE] * len(plan)

    def replays(self, plan: Sequence[Work]) -> list[Work]:
        if drafter := self.resident.get(self.current):
            with self._guard(self.current):
                return drafter.replays(plan)
        return []

    def observe(self, kept: Sequence[Kept], taps: Mapping[int, Tensor]) -> None:
        for each in kept:
            self.judge.follow(each.request)
        for draft, drafter in self.resident.items():
            with self._guard(draft):
                drafter.observe(kept, taps)

    def release(self, request: Request, *, finished: bool) -> None:
        self.judge.forget(request)
        for draft, drafter in self.resident.items():
            with self._guard(draft):
                drafter.release(request, finished=finished)

    def flush(self) -> None:
        for draft, drafter in self.resident.items():
            with self._guard(draft):
                drafter.flush()

    @contextmanager
    def _guard(self, draft: Draft) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _log.exception("%s failed, so decoding goes on without it", draft.name)
            failed = self.state.active
            survivor = next((other for other in failed.all if other != draft), NO_DRAFTS.stable)
            self.install(Drafts(stable=survivor), {})
            message = f"DrafterCrashed: {draft.name} raised {error!r}"
            self.state = replace(self.state, failed=failed, error=message)

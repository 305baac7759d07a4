"""Chooses which draft speculates in each step, and how large its trees may be.

An engine has a stable draft, and during a rollout also a candidate. The two take turns of
`STEPS_PER_TURN` steps for each pipeline stage, so that both are timed on the same traffic. The
policy gives a band of tree bounds for the step's batch size, and the draft's probe schedule now and
then widens it.

Every call on a drafter passes through here, so that a drafter's fault costs only speed: the draft
is dropped on all tensor ranks, and decoding goes on without it.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from specdecode_control.drafts import NO_DRAFTS, Draft, Drafts
from specdecode_control.policy import NO_SPECULATION, Band
from specdecode_control.stats import DraftState
from specdecode_runtime.core.in_flight import InFlightTokens
from specdecode_runtime.core.ledger import Ledger
from specdecode_runtime.core.pace import Pace
from specdecode_runtime.core.request import Request, ScheduledRequest
from specdecode_runtime.core.tree import NO_TREE
from specdecode_runtime.distributed.groups import Group
from specdecode_runtime.runner.graphs.replay import GraphCapture
from specdecode_runtime.runner.target import Target
from specdecode_runtime.speculative.acceptance import AcceptanceTracker, DraftRecord
from specdecode_runtime.speculative.base import DraftStep, PromptReading, VerifiedStep
from specdecode_runtime.speculative.ensemble import Ensemble
from specdecode_runtime.speculative.faults import Faults
from specdecode_runtime.speculative.probes import ProbeSchedule, StepConfig
from specdecode_runtime.speculative.tree_policy import MergedTrees

_Result = TypeVar("_Result")

STEPS_PER_TURN = 16


def _turns(drafts: Drafts, steps: int) -> Iterator[Draft]:
    """Yields each step's draft.

    A turn is whole steps, since two drafts in one batch would hide what each costs. The order is
    random, so that no rhythm in the traffic favours one draft, but it is the same on every rank.
    """
    order = random.Random(0)
    while True:
        for draft in order.sample(drafts.all, len(drafts.all)):
            yield from [draft] * steps


@dataclass(frozen=True, kw_only=True)
class Speculation:
    """One step's drafting."""

    draft: Draft
    config: StepConfig
    catches_up: bool
    """Whether the draft is still reading the tokens that it missed during the other's turn."""
    observers: Mapping[Draft, Ensemble]
    """Those that are resident, and so get the hidden states that they need from the pass."""
    prompt_reading: PromptReading
    merged: MergedTrees | None = None
    replays: Sequence[ScheduledRequest] = ()

    def passes(self, item: ScheduledRequest) -> int:
        """The drafting that the tuner charges the request for. N-gram alone counts as one pass."""
        if not self.draft.algorithm.needs_model:
            return min(item.depth, 1)
        row = self.merged.rows.get(item.request) if self.merged else None
        return self.merged.passes[row] if self.merged and row is not None else 0


class Speculator:
    def __init__(self, ledger: Ledger, tensor: Group, stages: int = 1) -> None:
        self.policy = NO_SPECULATION
        self.state = DraftState(active=NO_DRAFTS)
        self.resident: dict[Draft, Ensemble] = {}
        self.current = self._upcoming = NO_DRAFTS.stable
        """The draft whose turn this step is."""
        self._config = StepConfig(NO_SPECULATION.bands[0], NO_SPECULATION.bands[0])
        self._tracker = AcceptanceTracker(ledger)
        self._stages = stages
        self._catches_up = False
        self._steps_of_turn = 0
        self._probes = {False: ProbeSchedule(), True: ProbeSchedule()}
        """By whether the draft is the candidate."""
        self._turns = _turns(NO_DRAFTS, STEPS_PER_TURN)
        self._faults = Faults(tensor)
        self._is_alone = tensor.size == 1
        self._crashes: list[tuple[Draft, str]] = []

    @property
    def aux_layers(self) -> set[int]:
        return {layer for ensemble in self.resident.values() for layer in ensemble.aux_layers}

    @property
    def room(self) -> int:
        return max((each.model.room for each in self.resident.values() if each.model), default=0)

    def missing(self, drafts: Drafts) -> list[Draft]:
        """The drafts that must be loaded for `install`. The others keep their drafters and
        state."""
        return [draft for draft in drafts.all if draft not in (*self.resident, NO_DRAFTS.stable)]

    def install(self, drafts: Drafts, loaded: Mapping[Draft, Ensemble]) -> None:
        known = {**self.resident, **loaded}
        for retired in self.resident.keys() - set(drafts.all):
            self._faults.forget(retired)
        self.resident = {draft: known[draft] for draft in drafts.all if draft != NO_DRAFTS.stable}
        self.state = DraftState(active=drafts)
        self._turns = _turns(drafts, STEPS_PER_TURN * self._stages)
        self._upcoming = next(self._turns)

    def drop(self, draft: Draft, cause: str) -> None:
        """Goes on with the other draft, or with none."""
        if draft in self.resident:
            failed = self.state.active
            survivor = next((other for other in failed.all if other != draft), NO_DRAFTS.stable)
            self.install(Drafts(stable=survivor), {})
            message = f"DrafterCrashed: {draft.name} raised {cause}"
            self.state = replace(self.state, failed=failed, error=message)

    def take_crashes(self) -> list[tuple[Draft, str]]:
        """The drafts that have failed here since the last call, each with the cause."""
        crashes, self._crashes = self._crashes, []
        return crashes

    def needs_latest_tokens(self, batch_size: int) -> bool:
        """Whether the next step drafts with n-gram alone. Most of its rows would be masked if it
        did not see the latest tokens, so it is worth waiting for those."""
        draft = self._upcoming
        return not draft.algorithm.needs_model and self._band(draft, batch_size).depth > 0

    def begin_step(self, batch_size: int) -> Band:
        """Moves on to the next step's draft, and gives the bounds of its trees."""
        previous, self.current, self._upcoming = self.current, self._upcoming, next(self._turns)
        ensemble, candidate = self.resident.get(self.current), self.state.active.candidate
        is_behind = bool(ensemble and ensemble.is_behind)
        self._steps_of_turn = self._steps_of_turn + 1 if self.current == previous else 1
        self._catches_up = bool(candidate) and (
            self._steps_of_turn <= self._stages or (self._catches_up and is_behind)
        )
        if batch_size:  # A probe would learn nothing from an empty step.
            probes = self._probes[self.current == candidate]
            self._config = probes.next(self._band(self.current, batch_size), is_behind)
        return self._config.drafts

    def propose(
        self,
        scheduled: Sequence[ScheduledRequest],
        in_flight: InFlightTokens,
        pace: Pace,
        *,
        may_read: bool,
    ) -> Speculation:
        band, ensemble = self._config.drafts, self.resident.get(self.current)
        merged, replays = None, list[ScheduledRequest]()
        reading = PromptReading(in_flight.device)
        if ensemble and band.depth:
            step = DraftStep(
                scheduled=scheduled,
                band=band,
                in_flight=in_flight,
                may_read=may_read,
                prompt_reading=reading,
                pace=pace,
            )
            may_replay = scheduled if pace.prompt_tokens else ()
            answer = self._call_together(
                lambda: (ensemble.propose(step), ensemble.replays(may_replay))
            )
            merged, replays = answer or (None, [])
        return Speculation(
            draft=self.current,
            config=self._config,
            catches_up=self._catches_up,
            observers=self.resident,
            prompt_reading=reading,
            merged=merged,
            replays=replays,
        )

    def observe(self, speculation: Speculation, step: VerifiedStep) -> None:
        """A draft may have come or gone while the pass went round the pipeline."""
        for draft, ensemble in speculation.observers.items():
            if self.resident.get(draft) is ensemble:
                self._call_alone(draft, ensemble.observe, step)

    def learn(self, speculation: Speculation, committed: Sequence[ScheduledRequest]) -> None:
        """Compares what was drafted with the tokens that have just been committed."""
        draft, merged = speculation.draft, speculation.merged
        top_k = speculation.config.drafts.top_k
        for item in committed:
            if item.depth:
                row = merged.rows.get(item.request) if merged else None
                tree = merged.on_host[row] if merged and row is not None else NO_TREE
                passes = speculation.passes(item)
                self._tracker.add(DraftRecord(draft.name, item, top_k, tree, passes))
            self._tracker.follow(item.request)
        if merged and (ensemble := self.resident.get(draft)):
            self._call_alone(draft, ensemble.policy.learn, merged, committed)

    def release(self, request: Request, finished: bool) -> None:
        self._tracker.forget(request)
        for draft, ensemble in self.resident.items():
            self._call_alone(draft, ensemble.release, request, finished)
        self._agree()

    def flush(self) -> None:
        for draft, ensemble in self.resident.items():
            self._call_alone(draft, ensemble.flush)
        self._agree()

    def resize(self, target: Target, capture: GraphCapture | None) -> None:
        for draft, ensemble in self.resident.items():
            self._call_alone(draft, ensemble.resize, target, capture)
        self._agree()

    def _band(self, draft: Draft, batch_size: int) -> Band:
        policy = self.policy if draft in self.resident else NO_SPECULATION
        return policy.band_for(batch_size, candidate=draft == self.state.active.candidate)

    def _call_together(self, call: Callable[[], _Result]) -> _Result | None:
        """Makes a call on the current draft whose answer shapes the batch. Either all tensor ranks
        get their answers, or all get None."""
        result, faults = self._faults.run_together(self.current, call, list(self.resident))
        self._drop_all(faults)
        return result

    def _call_alone(self, draft: Draft, call: Callable[..., None], *arguments: object) -> None:
        """Makes a call that holds no collective and gives no answer.

        A vote after each such call would be slow. So with several tensor ranks, a drafter that
        fails in one is left uncalled until the ranks next vote.
        """
        self._faults.run_alone(draft, partial(call, *arguments))
        if self._is_alone and self._faults.has_unreported:
            self._agree()

    def _agree(self) -> None:
        if self.resident:
            self._drop_all(self._faults.agree(list(self.resident)))

    def _drop_all(self, faults: Mapping[Draft, str]) -> None:
        for draft, cause in faults.items():
            self.drop(draft, cause)
            self._crashes.append((draft, cause))

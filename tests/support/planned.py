"""The operator's decisions in a loop with simulated pods, where time costs nothing."""

import random
from dataclasses import replace
from datetime import UTC, datetime

from operator_objects import fleet, pod, resource, stats
from simulator import CPU
from specdecode_control.drafts import NO_DRAFTS, Drafts
from specdecode_control.stats import CONFIDENCE_BINS, DraftState, Slot, StepCost
from specdecode_control.totals import add_costs, add_slots
from specdecode_operator.api.commands import Command
from specdecode_operator.controller.events import command_events, status_events, tuning_event
from specdecode_operator.controller.planner import Planner
from specdecode_operator.controller.status import Observation, build_status
from specdecode_operator.rollout.in_force import stable_drafting
from specdecode_operator.workload.converge import Workload
from specdecode_operator.workload.manifests.children import config_map, stored_drafting

PASS_SECONDS = 5
COPYING, CHAT, NOISE = 0.95, 0.75, 0.02
"""Kinds of traffic, as the chance that a draft's next guess is right."""
_STEPS_A_PASS = 60


def word(draft):
    return (draft.source or draft.algorithm).rpartition("/")[2]


class SimulatedPod:
    """A draft's name says what it does: `missing`, `deadly` and `huge` do not load, and no two
    fit where one is `large`. `poor` guesses badly, and `slow` takes ten times as long."""

    def __init__(self, name, drafting, hardware=CPU):
        self.pod, self.hardware, self.answers = pod(name), hardware, True
        self.reading_share = 0.0
        """The draft's reading of prompts for each token, over a plain step."""
        self._random = random.Random(name)
        self.start(drafting)

    def start(self, drafting):
        calibration = tuple((n, self.hardware.calibrated(n)) for n in (1, 2, 4, 16, 256, 1024))
        self.stats = replace(
            stats(replace(drafting, drafts=NO_DRAFTS), instance=str(self.pod.last_exit_time)),
            hardware=f"knee {self.hardware.knee}",
            calibration=calibration,
        )
        self.take(drafting.drafts, None)

    @property
    def drafts(self):
        return [word(draft) for draft in self.stats.drafts.active.all]

    def take(self, document, now):
        if not isinstance(document, Drafts):
            self.stats = replace(self.stats, policy=document)
            return
        state = self.stats.drafts
        models = {word(each) for each in (*document.all, *state.active.all) if each.source}
        if "deadly" in models:
            self.pod = replace(self.pod, ready=False, last_exit_time=now)
        elif "missing" in models:
            state = replace(state, failed=document, error="ModelNotFound: it is gone")
        elif "huge" in models or ("large" in models and len(models) > 1):
            state = replace(state, failed=document, error="OutOfMemory: it is too large")
        else:
            state = DraftState(active=document)
        self.stats = replace(self.stats, drafts=state)

    def serve(self, traffic):
        """One stream, and chains."""
        seen = self.stats
        for draft in seen.drafts.active.all:
            band = seen.policy.band_for(1, candidate=draft == seen.drafts.active.candidate)
            chance = NOISE if word(draft) == "poor" else traffic
            slots = [_slot(depth + 1, chance) for depth in range(band.probing().depth)]
            cost = self._cost(draft, band.depth, chance)
            seen = replace(
                seen,
                step_costs=add_costs([*seen.step_costs, cost]),
                slots=seen.slots
                | {draft.name: add_slots([*seen.slots.get(draft.name, ()), *slots])},
                generated_tokens=seen.generated_tokens + cost.committed_tokens,
            )
        self.stats = seen

    def _cost(self, draft, depth, chance):
        level = self.hardware.level(1) * (10 if word(draft) == "slow" else 1)
        steps = _STEPS_A_PASS * self._random.lognormvariate(0, 0.03)
        tokens = round(_STEPS_A_PASS * sum(chance**n for n in range(1 + depth)))
        reading = self.reading_share * self.hardware.calibrated(1) if depth else 0
        return StepCost(
            drafter=draft.name,
            batch_size=1,
            tokens=1 + depth,
            draft_steps=depth,
            prefill=False,
            count=_STEPS_A_PASS,
            draft_levels=_STEPS_A_PASS * depth,
            committed_tokens=tokens,
            draft_read_seconds=tokens * reading,
            draft_seconds=steps * depth * level,
            verify_seconds=steps * self.hardware.calibrated(1 + depth),
        )


def _slot(depth, chance):
    slot = Slot(depth=depth, rank=0, trees=_STEPS_A_PASS, drafted=_STEPS_A_PASS)
    at = int(chance**depth * CONFIDENCE_BINS)
    slot.nodes[at], slot.right[at] = _STEPS_A_PASS, round(_STEPS_A_PASS * chance**depth)
    return slot


class Planned:
    def __init__(self, pods=2, **spec):
        self.spec = {"replicas": pods, "tuning": {"intervalSeconds": PASS_SECONDS}} | spec
        self.pods, self.events, self.writes = {}, [], 0
        self.evicted = set()
        self.status = self.config_map = self.command = None
        self._generation, self._clock = 1, 0.0
        self.restart_operator()
        self.run()
        for name in "abcdefgh"[:pods]:
            self.add_pod(name)
        self.run(2)

    @property
    def resource(self):
        body = resource(self.status and self.status.to_json(), self.command, **self.spec)
        return replace(body, generation=self._generation)

    @property
    def rollout(self):
        return self.status.rollout

    @property
    def stored(self):
        return stored_drafting(self.config_map)

    @property
    def drafts(self):
        return [each.drafts for each in self.pods.values()]

    @property
    def reasons(self):
        """Of the Events, without the tuner's."""
        return [event.reason for event in self.events if event.reason != "Tuned"]

    def add_pod(self, name, hardware=CPU):
        self.pods[name] = SimulatedPod(name, self.stored, hardware)

    def restart_operator(self):
        self._planner = Planner(self.resource.status)

    def edit(self, **spec):
        self.spec, self._generation = self.spec | spec, self._generation + 1

    def tell(self, verb):
        self.command = Command(verb, self.rollout.revision).encode()

    def run(self, passes=1, traffic=None):
        for _ in range(passes):
            for each in self.pods.values():
                if traffic and each.pod.ready:
                    each.serve(traffic)
            self._pass()
        return self

    def finish(self, before_each=lambda: None):
        for _ in range(100):
            before_each()
            if not self.run(traffic=CHAT).rollout.is_under_way:
                return self.run(4).rollout
        raise AssertionError(f"the rollout never ended: {self.rollout}")

    def _pass(self):
        self._clock += PASS_SECONDS
        now = datetime.fromtimestamp(self._clock, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        subject, pods = self.resource, self.pods.values()
        reports = {each.pod.name: each.stats for each in pods if each.answers and each.pod.ready}
        seen = replace(fleet([each.pod for each in pods], **reports), evicted=self.evicted)
        stored = stable_drafting(subject, self.config_map)
        desired = self._planner.decide(subject, stored, seen, self._clock, now)
        workload = Workload(total=len(pods), updated=len(pods), ready=len(pods))
        observation = Observation(workload=workload, fleet=seen, desired=desired, admin_errors={})
        written = (
            config_map(subject, desired.stable, "key"),
            build_status(subject, observation, now),
        )
        events = [
            *status_events(subject.status, written[1]),
            *(tuning_event(subject, change) for change in desired.tuning_changes),
            *command_events(subject),
        ]
        self.writes += (written != (self.config_map, self.status)) + len(events)
        self.config_map, self.status = written
        self.events += events
        for name, document in desired.pushes.items():
            self.pods[name].take(document, now)

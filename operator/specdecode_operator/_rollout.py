"""Decides how a change of draft or policy reaches running pods. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from specdecode_control.drafts import Drafts
from specdecode_control.policy import Policy
from specdecode_control.stats import Stats
from specdecode_operator._api import sources
from specdecode_operator._api.resource import Drafting, Resource
from specdecode_operator._api.status import RolloutStatus
from specdecode_operator._pods import Pod


@dataclass(frozen=True, kw_only=True)
class Fleet:
    pods: Sequence[Pod]
    """Those of the spec's target revision that are not ending."""
    template_revision: str
    reports: Mapping[str, Stats]
    """By pod name. A pod that does not serve or did not answer has none."""

    @property
    def current(self) -> list[Pod]:
        """An older pod may lack the claim or token that a new draft needs, so it is let be."""
        return [pod for pod in self.pods if pod.template_revision == self.template_revision]

    @property
    def current_reports(self) -> dict[str, Stats]:
        return {p.name: self.reports[p.name] for p in self.current if p.name in self.reports}

    @property
    def cannot_start(self) -> bool:
        return not any(pod.serves for pod in self.pods) and any(pod.problem for pod in self.pods)

    def all_run(self, drafts: Drafts) -> bool:
        reports = [self.reports.get(pod.name) for pod in self.current if pod.serves]
        return bool(reports) and all(stats and stats.drafts.active == drafts for stats in reports)


@dataclass(frozen=True, kw_only=True)
class Rollout:
    stable: Drafting
    """What the ConfigMap is to hold."""
    pushes: Mapping[str, Drafts | Policy]
    """By pod name."""
    settled: bool
    """Whether no pod is known to have anything left to change."""
    status: RolloutStatus


def plan(resource: Resource, stored: Drafting | None, fleet: Fleet, now: str) -> Rollout:
    wanted = resource.drafting
    reports = fleet.current_reports
    earlier = resource.status.rollout
    if not earlier or earlier.revision != resource.spec_revision:
        earlier = RolloutStatus()
    stable = stored or _running(fleet) or wanted
    # Overlap suits any draft, so an edit to it does not share a candidate's fate.
    stable = replace(stable, policy=replace(stable.policy, overlap=wanted.policy.overlap))

    loaded = fleet.all_run(wanted.drafts)
    failure = _failure(wanted.drafts, earlier.start_time, fleet)
    if earlier.phase == "RolledBack" and not loaded:
        failure = earlier.message
    safe = loaded or stable.drafts == wanted.drafts or not wanted.drafts.stable.source
    # With no pod able to try the draft, the stored one may be what keeps them from starting.
    if not failure and (safe or fleet.cannot_start):
        stable = wanted

    goal = stable if failure else wanted
    steps = {name: _next_push(stats, goal) for name, stats in reports.items()}
    pushes = {name: step for name, step in steps.items() if step}
    loading = any(stats.drafts.loading for stats in reports.values())

    status = RolloutStatus(stable=_describe(stable.drafts))
    if failure or stable != wanted:
        asked = wanted.drafts in pushes.values()
        status = RolloutStatus(
            phase="RolledBack" if failure else "Progressing",
            stable=status.stable,
            candidate=_describe(wanted.drafts),
            revision=resource.spec_revision,
            start_time=earlier.start_time or (now if asked else None),
            message=failure,
        )
    settled = stable == goal and not pushes and not loading
    return Rollout(stable=stable, pushes=pushes, settled=settled, status=status)


def _running(fleet: Fleet) -> Drafting | None:
    """What a lost ConfigMap most likely held."""
    reports = (fleet.reports.get(pod.name) for pod in fleet.pods)
    return next((Drafting(s.drafts.active, s.policy) for s in reports if s), None)


def _failure(wanted: Drafts, start_time: str | None, fleet: Fleet) -> str | None:
    for stats in fleet.current_reports.values():
        if stats.drafts.failed == wanted and not stats.drafts.loading:
            return stats.drafts.error or "the pod gave no reason"
    # A pod that the draft killed restarts with the stable one, and remembers nothing.
    for pod in fleet.current:
        if start_time and (pod.last_exit_time or "") >= start_time:
            return f"the pod {pod.name} died while loading it, perhaps for lack of memory"
    return None


def _next_push(stats: Stats, goal: Drafting) -> Drafts | Policy | None:
    state = stats.drafts
    if state.loading or (state.failed == goal.drafts and state.active != goal.drafts):
        return None
    # Asking for the active drafts again clears an old failure, which would block a later retry.
    if state.active != goal.drafts or state.failed not in (None, goal.drafts):
        return goal.drafts
    return goal.policy if stats.policy != goal.policy else None


def _describe(drafts: Drafts) -> str:
    draft = drafts.stable
    return sources.in_spec(draft.source) if draft.source else draft.algorithm.value

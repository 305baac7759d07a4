"""Turns what was observed into the resource's status. Pure."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from specdecode_control import wire
from specdecode_control.stats import Acceptance
from specdecode_operator._api.resource import Resource
from specdecode_operator._api.spec import Spec
from specdecode_operator._api.status import Condition, SpeculationStatus, Status, TuningStatus
from specdecode_operator._manifests.children import service_url
from specdecode_operator._pods import Finding, root_problem
from specdecode_operator._rollout import Fleet, Rollout
from specdecode_operator._workload import Workload

_MAX_MESSAGE_LENGTH = 2000
_HEALTHY = Finding("AsExpected", "No problem is known.")
_DONE = Finding("Reconciled", "The spec is in force.")


@dataclass(frozen=True, kw_only=True)
class Observation:
    workload: Workload
    fleet: Fleet
    rollout: Rollout
    acceptance: Acceptance
    admin_errors: Mapping[str, str]
    """By pod name, for pods whose admin port keeps failing."""


def report(resource: Resource, seen: Observation, now: str) -> Status:
    tuning = TuningStatus(policy=json.loads(wire.encode(seen.rollout.stable.policy)))
    backends = {stats.kernel_backend for stats in seen.fleet.reports.values()}
    return Status(
        observed_generation=resource.generation,
        # An autoscaler that counted an update's surge would take it for a scale-up.
        replicas=min(seen.workload.total, resource.spec.replicas),
        ready_replicas=seen.workload.ready,
        selector=",".join(f"{key}={value}" for key, value in resource.leader_labels.items()),
        url=service_url(resource),
        kernels=", ".join(sorted(backends)) or resource.status.kernels,
        conditions=_stamp(_judge(resource, seen), resource.status, resource.generation, now),
        speculation=_speculation(resource, tuning, seen),
        tuning=tuning,
        rollout=seen.rollout.status,
    )


def report_blocked(earlier: Status, generation: int, problem: Finding, now: str) -> Status:
    """For a spec that could not be applied. What was last measured stays."""
    verdicts = {
        "Ready": (False, problem),
        "Progressing": (False, problem),
        "Degraded": (True, problem),
    }
    conditions = _stamp(verdicts, earlier, generation, now)
    return earlier.model_copy(update={"observed_generation": generation, "conditions": conditions})


def _judge(resource: Resource, seen: Observation) -> dict[str, tuple[bool, Finding]]:
    blocker = root_problem(seen.fleet.current) or seen.workload.problem
    pending = _pending(resource.spec, seen)
    degraded = blocker or _draft_problem(seen.rollout) or _admin_problem(seen.admin_errors)
    if resource.spec.replicas == 0:
        ready = False, Finding("ScaledToZero", "spec.replicas is 0.")
    elif waiting := blocker or pending:
        ready = False, waiting
    else:
        ready = True, Finding("Serving", "Every pod is up to date and serves.")
    return {
        "Ready": ready,
        "Progressing": (bool(pending and not blocker), blocker or pending or _DONE),
        "Degraded": (bool(degraded), degraded or _HEALTHY),
    }


def _pending(spec: Spec, seen: Observation) -> Finding | None:
    workload, wanted = seen.workload, spec.replicas
    units = "pods" if spec.parallelism.nodes == 1 else f"groups of {spec.parallelism.nodes} pods"
    # The Deployment's counts lag behind its pods, and behind a template that was just applied.
    ready = min(workload.ready, sum(pod.serves for pod in seen.fleet.current))
    progress = f"{ready} of {wanted} {units} are up to date and ready."
    if workload.updated < workload.total:
        return Finding("UpdatingPods", progress)
    if workload.total > wanted:
        return Finding("ScalingDown", f"{workload.total} {units} run, and {wanted} are wanted.")
    if ready < wanted:
        return Finding("StartingPods", progress)
    if not workload.is_observed:
        return Finding("UpdatingPods", progress)
    if wanted and not seen.rollout.settled:
        return Finding("UpdatingSpeculation", "Running pods are taking a new draft or policy.")
    return None


def _draft_problem(rollout: Rollout) -> Finding | None:
    status = rollout.status
    if status.phase != "RolledBack":
        return None
    if status.stable == status.candidate:
        outcome = "Pods that lack it decode without a draft, and try again when they restart."
    else:
        outcome = f"{status.stable} and its settings stay in force."
    return Finding(
        "DraftFailed",
        f"The draft {status.candidate} failed: {status.message}. {outcome} "
        "Correct spec.speculation.",
    )


def _admin_problem(errors: Mapping[str, str]) -> Finding | None:
    if not errors:
        return None
    pod = min(errors)
    return Finding(
        "AdminUnreachable",
        f"The pod {pod} is not measured and misses draft edits: {errors[pod]}. Check that "
        "network policies let the operator reach port 8001.",
    )


def _speculation(resource: Resource, tuning: TuningStatus, seen: Observation) -> SpeculationStatus:
    rate, length = seen.acceptance.rate, seen.acceptance.length
    earlier = resource.status
    same_draft = earlier.rollout and earlier.rollout.stable == seen.rollout.status.stable
    same_settings = earlier.observed_generation == resource.generation and earlier.tuning == tuning
    # With nothing measured since the operator started, its last figures are the best there are.
    if length is None and earlier.speculation and same_draft and same_settings:
        rate, length = earlier.speculation.acceptance_rate, earlier.speculation.accept_length
    running = {s.drafts.active.stable.algorithm for s in seen.fleet.current_reports.values()}
    algorithm = running.pop() if len(running) == 1 else seen.rollout.stable.drafts.stable.algorithm
    return SpeculationStatus(
        algorithm=algorithm.value,
        acceptance_rate=None if rate is None else round(rate, 2),
        accept_length=None if length is None else round(length, 2),
    )


def _stamp(
    verdicts: Mapping[str, tuple[bool, Finding]], earlier: Status, generation: int, now: str
) -> list[Condition]:
    since = {(c.type, c.status == "True"): c.last_transition_time for c in earlier.conditions or []}
    return [
        Condition(
            type=kind,
            status="True" if holds else "False",
            reason=finding.reason,
            message=finding.message[:_MAX_MESSAGE_LENGTH],
            observed_generation=generation,
            last_transition_time=since.get((kind, holds), now),
        )
        for kind, (holds, finding) in verdicts.items()
    ]

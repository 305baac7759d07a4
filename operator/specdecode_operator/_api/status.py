"""What the operator reports, and all that it must remember."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from specdecode_operator._api.schema import ApiModel, FreeForm

Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]
"""RFC 3339 in UTC, so that times compare as text."""


class _Report(ApiModel):
    # An operator that was rolled back must still read what a newer one wrote.
    model_config = ConfigDict(extra="ignore")


class Condition(_Report):
    type: str
    """Ready, Progressing or Degraded."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The cause, as one word."""
    message: str
    """The cause, and the remedy if one is needed."""
    observed_generation: int
    """The generation that this was found for."""
    last_transition_time: Time
    """When status last changed."""


class SpeculationStatus(_Report):
    algorithm: str | None = None
    """The algorithm in force."""
    acceptance_rate: float | None = None
    """The share of recently drafted tokens that were accepted. Absent until measured."""
    accept_length: float | None = None
    """Tokens committed for each recent verification, counting the target's own."""


class TuningStatus(_Report):
    policy: FreeForm | None = None
    """The draft tree's bounds, for each band of batch sizes, and the overlap thresholds."""


class RolloutStatus(_Report):
    phase: Literal["Stable", "Progressing", "RolledBack"] = "Stable"
    """RolledBack means that the candidate failed to load. A change to the spec retries it."""
    stable: str | None = None
    """The draft that new pods start with."""
    candidate: str | None = None
    """The draft that is loading, or that failed."""
    revision: str | None = None
    """A digest of the spec that asked for the candidate."""
    start_time: Time | None = None
    """When pods were first asked to load the candidate."""
    message: str | None = None
    """Why the candidate failed."""


class Status(_Report):
    observed_generation: int | None = None
    """The generation that this status describes."""
    replicas: int | None = None
    """Replicas that exist, without an update's surge."""
    ready_replicas: int | None = None
    """Replicas whose pods are all ready."""
    selector: str | None = None
    """Selects one pod of each replica: the one that takes its requests."""
    url: str | None = None
    """The Service's address inside the cluster."""
    kernels: str | None = None
    """The kernel back ends that the pods run, such as cpu/avx512."""
    conditions: (
        Annotated[
            list[Condition],
            Field(
                json_schema_extra={
                    "x-kubernetes-list-type": "map",
                    "x-kubernetes-list-map-keys": ["type"],
                }
            ),
        ]
        | None
    ) = None
    """Ready, Progressing and Degraded."""
    speculation: SpeculationStatus | None = None
    """How well drafting goes, over all pods."""
    tuning: TuningStatus | None = None
    """The draft settings in force."""
    rollout: RolloutStatus | None = None
    """How far a change of draft has come."""

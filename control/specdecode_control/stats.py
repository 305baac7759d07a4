"""The body of `GET /stats`. Counters only grow while `instance` stays the same.

Those of a draft or a kind of step that has not been seen for long are dropped. If it comes back,
they start from zero under another epoch.
"""

from dataclasses import dataclass, field
from typing import Literal

from specdecode_control._document import Report
from specdecode_control.drafts import Drafts
from specdecode_control.policy import Policy

CONFIDENCE_BINS = 10
EARLIER = "(earlier)"
"""Stands for the drafter in the step costs that hold the totals of all that were dropped."""


@dataclass(kw_only=True)
class Acceptance(Report):
    """How one drafter's trees fared."""

    drafts: int = 0
    """Trees asked for, counting those that came back empty."""
    draft_tokens: int = 0
    accepted_tokens: int = 0
    offered: list[list[int]] = field(default_factory=list)
    """`[depth - 1][sibling rank]`: how often verification reached such a node's parent."""
    accepted: list[list[int]] = field(default_factory=list)
    """`[depth - 1][sibling rank]`: how often it then took that node."""

    @property
    def rate(self) -> float | None:
        return self.accepted_tokens / self.draft_tokens if self.draft_tokens else None

    @property
    def length(self) -> float | None:
        """Tokens committed for each verification, counting the target's own."""
        return 1 + self.accepted_tokens / self.drafts if self.drafts else None


@dataclass(kw_only=True)
class Slot(Report):
    """Counts for one place in a drafter's trees, which is a depth and a rank. It is no KV slot.

    The trees are taken before pruning, and marked against the text that followed.
    """

    depth: int
    rank: int
    """Among the nodes of that depth, likeliest first."""
    trees: int = 0
    """The trees whose bounds allowed a node at this place."""
    drafted: int = 0
    """The trees for which the drafter ran a pass for this depth."""
    nodes: list[int] = field(default_factory=lambda: [0] * CONFIDENCE_BINS)
    """The nodes that stood here, by the confidence in their whole path, in equal bins from 0 to
    1."""
    right: list[int] = field(default_factory=lambda: [0] * CONFIDENCE_BINS)
    """Those of `nodes` whose path the text then took."""


@dataclass(kw_only=True)
class StepCost(Report):
    """The time spent on steps of one kind.

    The fields up to `epoch` say which kind, with large sizes rounded into buckets. The rest are
    sums over its steps.
    """

    drafter: str
    batch_size: int
    tokens: int
    """With experts on several ranks, those of the busiest."""
    draft_steps: int
    top_k: int = 1
    prefill: bool
    """Whether these steps also read prompts, on any rank."""
    catch_up: bool = False
    """Whether the draft also made up what it had missed during the other draft's turn."""
    probe: bool = False
    splittable: bool = False
    overlapped: bool = False
    overlap_trial: bool = False
    epoch: int = 0
    """Two readings of one kind of step can be subtracted only if this is the same."""

    count: int = 0
    probes_begun: int = 0
    draft_levels: int = 0
    """The passes of the draft model, summed over the requests."""
    committed_tokens: int = 0
    draft_seconds: float = 0.0
    draft_read_tokens: int = 0
    draft_read_seconds: float = 0.0
    """The draft model's reading of prompts, which `draft_seconds` leaves out."""
    verify_seconds: float = 0.0
    communication_seconds: float = 0.0
    """The part of all three that was spent waiting on other ranks."""

    @property
    def only_decodes(self) -> bool:
        """Whether the time is that of drafting and verifying alone."""
        return not (self.prefill or self.catch_up)


@dataclass(frozen=True, kw_only=True)
class DraftState(Report):
    """The body of `GET /drafts`."""

    active: Drafts
    loading: Drafts | None = None
    failed: Drafts | None = None
    """The last drafts asked for, if they failed to load or broke while running."""
    error: str | None = None
    """Why they failed, as `Reason: message`."""


@dataclass(frozen=True, kw_only=True)
class CaptureState(Report):
    """Of a server that keeps a sample of its traffic."""

    tokens: int = 0
    """The output tokens that it has written since it started."""
    dropped_samples: int = 0
    stored_bytes: int = 0
    """In its folder, from every server that writes there."""
    error: str | None = None
    """Why it writes nothing now, as `Reason: message`."""


@dataclass(frozen=True, kw_only=True)
class Stats(Report):
    version: Literal[1] = 1
    instance: str
    device: str
    kernel_backend: str
    """Such as `cpu/avx512` or `reference`."""
    hardware: str = ""
    """The GPU's name, or the processor's with its usable cores."""
    fallbacks: tuple[str, ...]
    """Why a faster back end is not in use."""
    drafts: DraftState
    policy: Policy
    requests_running: int
    requests_waiting: int
    requests_received: int = 0
    """Completion requests that have ended, whatever their status. The API process counts them."""
    requests_refused: int = 0
    """Those of them that got a 429, since the server was full."""
    capture: CaptureState | None = None
    kv_pages_total: int
    kv_pages_used: int
    """Pages that requests hold. Those kept only by the prefix cache count as free."""
    prompt_tokens: int
    cached_prompt_tokens: int
    generated_tokens: int
    preemptions: int
    acceptance: dict[str, Acceptance]
    """By `Draft.name`."""
    step_costs: tuple[StepCost, ...]
    slots: dict[str, tuple[Slot, ...]] = field(default_factory=dict)
    """By `Draft.name`."""
    epochs: dict[str, int] = field(default_factory=dict)
    """By `Draft.name`: the epoch of its `acceptance` and `slots`."""
    calibration: tuple[tuple[int, float], ...] = ()
    """The seconds of the target's pass at some token counts, once they have been measured."""
    runs_ahead: bool = False
    """Whether scheduling is overlapped. Drafting then cannot stop early, nor can rows be pruned."""
    dispatcher: str | None = None
    """With experts on several ranks: how tokens travel."""
    rank_tokens: tuple[int, ...] = ()
    """Tokens that each expert-parallel rank has run through its attention."""
    expert_tokens: tuple[int, ...] = ()
    """Tokens routed to each expert, over all layers. Ranks hold equal shares, in order."""

    def continues(self, earlier: "Stats", drafter: str) -> bool:
        """Whether a drafter's `acceptance` and `slots` include those of an earlier reading."""
        same_epoch = self.epochs.get(drafter) == earlier.epochs.get(drafter)
        return self.instance == earlier.instance and same_epoch

"""All that the tuner has learnt about one drafter on one kind of hardware.

`Evidence` is immutable. `after` gives the evidence that follows a window of steps, by updating the
cost model, the acceptance model and the record of overlap trials. It also keeps the recent
speed-up, which is the time that plain decoding would have taken for the same tokens, over the time
taken.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from specdecode_control.tuning.costs import CostModel, band_of, reading_seconds_a_token
from specdecode_control.tuning.guesses import AcceptanceModel
from specdecode_control.tuning.overlap import OverlapEvidence
from specdecode_control.tuning.roofline import Roofline
from specdecode_control.tuning.window import Window

SPEEDUP_MEMORY_STEPS = 200
"""The speed-up is of the last window, filled up to this many steps from earlier ones."""


@dataclass(frozen=True)
class Evidence:
    costs: CostModel
    guesses: AcceptanceModel = field(default_factory=AcceptanceModel)
    overlap: OverlapEvidence = field(default_factory=OverlapEvidence)
    steps: Mapping[int, int] = field(default_factory=dict)
    """Decoding steps by band, since the start."""
    batch_sizes: Mapping[int, int] = field(default_factory=dict)
    """By band: the commonest size in the last window, for those that it saw."""
    recent_steps: float = 0.0
    """The decoding steps that the speed-up rests on. Older ones count in part."""
    seconds: float = 0.0
    """What those steps took."""
    plain_seconds: float = 0.0
    """What the same tokens would have taken without speculation."""

    @classmethod
    def at_start(
        cls,
        calibration: Sequence[tuple[int, float]],
        overlap_schedule: bool = False,
        one_pass: bool = False,
    ) -> Self:
        return cls(CostModel(Roofline.through(calibration), overlap_schedule, one_pass))

    @property
    def speedup(self) -> float | None:
        return self.plain_seconds / self.seconds if self.seconds else None

    def after(self, window: Window) -> "Evidence":
        decoding = [step for step in window.costs if step.only_decodes]
        costs = self.costs.after([step for step in decoding if not step.overlap_trial])
        costs = costs.after_reading(window.costs, window.tokens_of_others)
        reading = reading_seconds_a_token(window.costs, window.tokens_of_others)
        by_size, steps = Counter[int](), Counter(self.steps)
        seconds = plain_seconds = 0.0
        for step in decoding:
            size = step.batch_size
            by_size[size] += step.count
            steps[band_of(size)] += step.count
            seconds += step.draft_seconds + step.verify_seconds + reading * step.committed_tokens
            plain_seconds += step.committed_tokens / size * costs.verify(size, size)
        kept = self._share_kept(by_size.total(), window)
        return Evidence(
            costs=costs,
            guesses=self.guesses.after(window.slots),
            overlap=self.overlap.after(window.costs),
            steps=steps,
            batch_sizes={band_of(size): size for size, _ in reversed(by_size.most_common())},
            recent_steps=kept * self.recent_steps + by_size.total(),
            seconds=kept * self.seconds + seconds,
            plain_seconds=kept * self.plain_seconds + plain_seconds,
        )

    def _share_kept(self, new_steps: int, window: Window) -> float:
        """The speed-up forgets as the guesses do, or it would lag behind the tuner's reasons."""
        if not new_steps:
            return 1.0
        if self.guesses.has_shifted(window.slots):
            return 0.0
        room = max(SPEEDUP_MEMORY_STEPS - new_steps, 0)
        return min(room / max(self.recent_steps, 1), 1.0)

"""The tuner's cost model: how long drafting and verifying take, by batch size and token count.

  verify seconds = calibrated(tokens) * exp(drift + residual(band, tokens))

The calibrated curve comes from timing the target at start-up. A machine's speed drifts after that,
so times from different windows cannot be compared directly. Each window's times are therefore split
into a drift, which all sizes share, and a residual that is particular to each size. Drafting is
modelled as a share of a plain decoding step, so the drift cancels out of it.

A draft model also reads prompts. That time is spread over the tokens that were committed, so it
counts for much where prompts are long and answers are short.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from specdecode_control.stats import StepCost
from specdecode_control.tuning.estimate import Estimate, Sum, paired
from specdecode_control.tuning.roofline import Roofline

BAND_STARTS = (1, 2, 3, 5, 9, 17, 33, 65, 129)
"""The smallest batch size of each band that the tuner makes."""

# Weights count steps.
_CALIBRATION_WEIGHT = 4.0
_DRIFT_WEIGHT = 1.0
_SIZE_MEMORY = 200.0
_DRAFT_MEMORY = 200.0
_PROBE_MEMORY = 6.0
_READING_MEMORY_TOKENS = 2000.0
# While drafting is paused, the cost of reading fades slowly, so that it is measured again.
_PAUSED_TOKEN_WEIGHT = 0.1
_SMOOTHING = 0.05
_FAR_WEIGHT = 0.5
_SURPRISE = 0.8
_USUAL_DRAFT_SHARE = 0.05


def band_of(batch_size: int) -> int:
    return BAND_STARTS[bisect_right(BAND_STARTS, batch_size) - 1]


def reading_seconds_a_token(steps: Sequence[StepCost], tokens_of_others: int) -> float:
    """What the draft spent on prompts in those steps, for each token of the answers.

    On a canary, a draft reads every prompt but takes turns with another, whose tokens count too.
    """
    tokens = sum(step.committed_tokens for step in steps) + tokens_of_others
    return sum(step.draft_read_seconds for step in steps) / max(tokens, 1)


@dataclass(frozen=True)
class CostModel:
    calibrated: Roofline
    overlap_schedule: bool = False
    """Whether scheduling is overlapped, so that a step's shape is fixed before its trees are known.
    Every level is then drafted, and every place costs a row, even if its node is masked."""
    one_pass: bool = False
    """Whether the first level of drafting pays for all, as with a block draft or n-gram."""
    drift: float = 0.0
    """The log of how much slower the machine now is. Nothing below includes it."""
    sizes: Mapping[tuple[int, int], Estimate] = field(default_factory=dict)
    """By band and token count: the log of the measured time over the calibrated."""
    levels: Mapping[tuple[int, int], Estimate] = field(default_factory=dict)
    """By band and top-k: one level of drafting for all of a batch, over a plain step."""
    probes: Mapping[int, Estimate] = field(default_factory=dict)
    """By band: the drafting of one whole probe, over a plain step."""
    reading: Estimate = field(default_factory=Estimate)
    """The draft's reading of prompts for each committed token, over a plain step of one stream."""

    def verify(self, batch_size: int, tokens: int) -> float:
        """The seconds of the target's pass over so many tokens."""
        residual = self._residual(band_of(batch_size), tokens)
        return self.calibrated(tokens) * math.exp(self.drift + residual)

    def level(self, batch_size: int, top_k: int) -> float:
        """The seconds of drafting one level for a whole batch. For a size that was not measured,
        the nearest that was is scaled along the target's curve."""
        band = band_of(batch_size)

        def widening(start: int, k: int) -> float:
            return self.calibrated(start * k) / self.calibrated(start)

        share = _USUAL_DRAFT_SHARE * widening(band, top_k)
        if self.levels:
            (near, k), estimate = min(
                self.levels.items(),
                key=lambda item: (abs(math.log(item[0][0] / band)), abs(item[0][1] - top_k)),
            )
            share = estimate.value * widening(band, top_k) / widening(near, k)
        return share * self.verify(batch_size, batch_size)

    def own_share_of_level(self, batch_size: int, top_k: int) -> float:
        """The seconds of a level that one request is charged, when it decides whether to draft on.

        It is what would be saved if all requests stopped alike. The time of reading the draft's
        weights is saved only when the last one stops, so little of that counts in a batch.
        """
        rows = batch_size * top_k
        arithmetic = math.log2(self.calibrated(2 * rows) / self.calibrated(rows))
        return self.level(batch_size, top_k) * (arithmetic + (1 - arithmetic) / batch_size**2)

    def reading_seconds(self, batch_size: int) -> float:
        """What reading prompts adds to a step for each token that one of its requests gains."""
        return batch_size * self.reading.value * self.verify(1, 1)

    def after_reading(self, steps: Sequence[StepCost], tokens_of_others: int) -> "CostModel":
        """Learns from steps of all kinds. A probe's reading counts as part of the probe."""
        steps = [step for step in steps if not step.probe]
        seconds = sum(step.draft_read_seconds for step in steps)
        tokens = sum(
            step.committed_tokens * (1 if step.draft_steps else _PAUSED_TOKEN_WEIGHT)
            for step in steps
        )
        if not tokens:
            return self
        share = seconds / (tokens + tokens_of_others) / self.verify(1, 1)
        return replace(self, reading=self.reading.joined(share, tokens, _READING_MEMORY_TOKENS))

    def after(self, steps: Sequence[StepCost]) -> "CostModel":
        """The model after it has learnt from these steps, none of which may have read a prompt."""
        learnt = self._with_verify_times(steps) if steps else self
        levels, probes = dict(self.levels), dict(self.probes)
        sums = defaultdict[tuple[int, int, bool], Sum](Sum)
        for step in steps:
            plain_step = learnt.verify(step.batch_size, step.batch_size)
            count = step.probes_begun if step.probe else step.draft_levels / step.batch_size
            key = band_of(step.batch_size), 0 if step.probe else step.top_k, step.probe
            seconds = step.draft_seconds + step.probe * step.draft_read_seconds
            sums[key].add(seconds / plain_step, count)
        for (band, top_k, is_probe), cost in sums.items():
            if is_probe and cost.count:
                earlier = probes.get(band, Estimate())
                probes[band] = earlier.joined(cost.mean, cost.count, _PROBE_MEMORY)
            elif cost.count >= 1:
                earlier = levels.get((band, top_k), Estimate())
                levels[band, top_k] = earlier.joined(cost.mean, cost.count, _DRAFT_MEMORY)
        return replace(learnt, levels=levels, probes=probes)

    def _with_verify_times(self, steps: Sequence[StepCost]) -> "CostModel":
        """Splits the measured times into the drift and each size's residual.

        The drift is a weighted mean of how far each size is from what was known of it. A size's new
        residual is taken against the drift that the other sizes show, so none confirms itself.
        """
        sums = defaultdict[tuple[int, int], Sum](Sum)
        for step in steps:
            sums[band_of(step.batch_size), step.tokens].add(step.verify_seconds, step.count)
        seen = {
            (band, tokens): Estimate(
                math.log(max(seconds.mean, 1e-9) / self.calibrated(tokens)), seconds.count
            )
            for (band, tokens), seconds in sums.items()
        }
        known = {
            size: self.sizes.get(size) or Estimate(self._residual(*size), _CALIBRATION_WEIGHT)
            for size in seen
        }
        # A size that disagrees with the smallest by more than noise explains was not known at all.
        anchor = min(seen, key=lambda size: size[1])
        anchor_drift = seen[anchor].value - known[anchor].value
        for size, now in seen.items():
            weight = paired(now.weight, seen[anchor].weight)
            surprise = abs(now.value - known[size].value - anchor_drift)
            if surprise > _SURPRISE / math.sqrt(paired(weight, known[size].weight)):
                known[size] = Estimate(now.value - anchor_drift, weight)
        # A size says as much about the drift as is known about that size.
        drift_weights = {size: paired(seen[size].weight, known[size].weight) for size in seen}
        total_weight = _DRIFT_WEIGHT + sum(drift_weights.values())
        weighted = {
            size: weight * (seen[size].value - known[size].value)
            for size, weight in drift_weights.items()
        }
        weighted_total = _DRIFT_WEIGHT * self.drift + sum(weighted.values())
        sizes = dict(self.sizes)
        for size, now in seen.items():
            others = total_weight - drift_weights[size]
            their_drift = (weighted_total - weighted[size]) / others
            sizes[size] = known[size].joined(
                now.value - their_drift, paired(now.weight, others), _SIZE_MEMORY
            )
        # With the sizes settled, the drift is whatever is left over.
        left = sum(now.weight * (now.value - sizes[size].value) for size, now in seen.items())
        return replace(self, drift=left / sum(now.weight for now in seen.values()), sizes=sizes)

    def _residual(self, band: int, tokens: int) -> float:
        """A mean over the calibration and the band's measured sizes. Near ones count most."""
        total, weights = 0.0, _FAR_WEIGHT
        for (other_band, size), estimate in self.sizes.items():
            if other_band == band:
                weight = estimate.weight / (1 + math.log(size / tokens) ** 2 / _SMOOTHING) ** 2
                total, weights = total + weight * estimate.value, weights + weight
        return total / weights

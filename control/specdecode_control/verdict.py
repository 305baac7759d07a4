"""Decides whether a candidate draft is slower than the stable one, from the steps that each ran.

The measure is time per committed token, since a draft can be accepted more often and still cost
more than it saves. It includes what the draft spends on reading prompts.

Times are compared within bands of batch sizes, so that a burst during one
draft's turn favours neither. Steps close in time are not independent, so the interval is a
jackknife over whole samples.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from specdecode_control.stats import StepCost
from specdecode_control.tuning.costs import band_of, reading_seconds_a_token

CONFIDENCE = 0.99
"""High, because the verdict is asked for again after every sample."""
FEWEST_SAMPLES = 6
_STEPS_A_SAMPLE = 15
"""One turn of a draft, less the step that catches up."""


class Effort(NamedTuple):
    """Sums over some decoding steps of one draft."""

    seconds: float = 0.0
    tokens: int = 0
    steps: int = 0
    verifications: int = 0
    """Steps, counted once for each request."""

    def plus(self, other: "Effort", sign: int = 1) -> "Effort":
        return Effort._make(a + sign * b for a, b in zip(self, other, strict=True))


_ByBand: TypeAlias = Mapping[int, Effort]


class Sample(NamedTuple):
    """What both drafts did on one engine, in one stretch of time."""

    stable: _ByBand
    candidate: _ByBand


@dataclass(frozen=True, kw_only=True)
class Comparison:
    ratio: float
    """The candidate's time per token, over the stable draft's."""
    interval: tuple[float, float] | None
    """Of the ratio. None while there are too few samples."""
    tokens: int
    """Of the draft that committed fewer."""
    stable_length: float
    candidate_length: float
    """Tokens committed for each verification."""

    def verdict(self, slowdown: float, min_tokens: int) -> Literal["pass", "slower"] | None:
        """`slowdown` is the share by which the candidate may be slower."""
        if not self.interval or self.tokens < min_tokens:
            return None
        low, high = self.interval
        if high <= 1 + slowdown:
            return "pass"
        return "slower" if low > 1 + slowdown else None


def sample(stable: Sequence[StepCost], candidate: Sequence[StepCost]) -> Sample | None:
    """None until each draft has had a turn."""
    found = Sample(_efforts(stable, candidate), _efforts(candidate, stable))
    is_enough = all(_total(side.values()).steps >= _STEPS_A_SAMPLE for side in found)
    return found if is_enough else None


def compare(samples: Sequence[Sample]) -> Comparison | None:
    """None if the drafts never met in a band."""
    pooled = Sample(_pool(s.stable for s in samples), _pool(s.candidate for s in samples))
    if (estimate := _log_ratio(pooled)) is None:
        return None
    stable, candidate = (_total(side[band] for band in _shared(pooled)) for side in pooled)
    interval = None
    if (margin := _margin(pooled, samples)) is not None:
        interval = math.exp(estimate - margin), math.exp(estimate + margin)
    return Comparison(
        ratio=math.exp(estimate),
        interval=interval,
        tokens=min(stable.tokens, candidate.tokens),
        stable_length=stable.tokens / stable.verifications,
        candidate_length=candidate.tokens / candidate.verifications,
    )


def _efforts(costs: Sequence[StepCost], others: Sequence[StepCost]) -> _ByBand:
    """Catching up is a cost of alternating, which a promoted draft would not pay.

    Prompts are read in steps of any kind, so that time is spread over the tokens of all of them.
    """
    costs = [cost for cost in costs if cost.batch_size > 0]
    reading = reading_seconds_a_token(costs, sum(cost.committed_tokens for cost in others))
    return _pool(
        {
            band_of(cost.batch_size): Effort(
                cost.draft_seconds + cost.verify_seconds + reading * cost.committed_tokens,
                cost.committed_tokens,
                cost.count,
                cost.count * cost.batch_size,
            )
        }
        for cost in costs
        if cost.only_decodes
    )


def _pool(parts: Iterable[_ByBand]) -> _ByBand:
    pooled: defaultdict[int, Effort] = defaultdict(Effort)
    for part in parts:
        for band, effort in part.items():
            pooled[band] = pooled[band].plus(effort)
    return dict(pooled)


def _total(efforts: Iterable[Effort]) -> Effort:
    return Effort._make(map(sum, zip(Effort(), *efforts, strict=True)))


def _shared(pooled: Sample) -> list[int]:
    return [
        band
        for band in pooled.stable.keys() & pooled.candidate.keys()
        if all(min(side[band]) > 0 for side in pooled)
    ]


def _log_ratio(pooled: Sample) -> float | None:
    """What each draft would have taken for the tokens of both, band by band."""
    tokens = {b: pooled.stable[b].tokens + pooled.candidate[b].tokens for b in _shared(pooled)}
    if not tokens:
        return None
    stable, candidate = (
        sum(count * side[band].seconds / side[band].tokens for band, count in tokens.items())
        for side in pooled
    )
    return math.log(candidate / stable)


def _margin(pooled: Sample, samples: Sequence[Sample]) -> float | None:
    """Half the width of the log ratio's confidence interval, by leaving out one sample at a
    time."""

    def without(whole: _ByBand, part: _ByBand) -> _ByBand:
        return {band: effort.plus(part.get(band, Effort()), -1) for band, effort in whole.items()}

    estimates = [_log_ratio(Sample(*map(without, pooled, each))) for each in samples]
    known = [each for each in estimates if each is not None]
    if len(known) < max(len(samples), FEWEST_SAMPLES):
        return None
    freedom = len(known) - 1
    return t_quantile(freedom) * math.sqrt(freedom * statistics.pvariance(known))


def t_quantile(freedom: int) -> float:
    """Student's two-sided quantile for `CONFIDENCE`, by the Cornish-Fisher expansion."""
    z = statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return math.fsum(term / freedom**power for power, term in enumerate(terms))

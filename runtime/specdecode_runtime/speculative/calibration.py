"""Learns, while serving, how far to trust each source's probabilities."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from specdecode_kernels.trees.interface import MAX_SCORE, MIN_SHARE

Claims = Sequence[float]
"""Each source's probability for one token, given its parent. Zero where it has no such guess."""

_FIRST_RATE = 0.25
_LASTING_RATE = 0.03


@dataclass
class _Trust:
    """For one source. The starting values take it at its word."""

    slope: float = 1.0
    bias: float = 0.0
    lessons: int = 0

    def learn(self, odds: float, error: float) -> None:
        """Quickly at first, so that a useless draft is soon found out."""
        self.lessons += 1
        step = error * max(_FIRST_RATE / math.sqrt(self.lessons), _LASTING_RATE)
        self.slope = max(self.slope + step * odds / (1 + abs(odds) / 2), 0.0)
        self.bias += 2 * step


@dataclass
class Estimate:
    """For the children of one node."""

    probabilities: list[float]
    odds: list[list[float | None]] = field(repr=False)
    trusts: list[_Trust] = field(repr=False)

    def learn(self, accepted: int | None) -> None:
        """One gradient step on the log-likelihood of the child that was right, if any was."""
        for child, probability in enumerate(self.probabilities):
            for trust, odds in zip(self.trusts, self.odds[child], strict=True):
                if odds is not None:
                    trust.learn(odds, (child == accepted) - probability)


class Calibration:
    """A softmax over the siblings and "none of these". A child scores the sum, over the sources
    that propose it, of a line through its log-odds against that source's own "none"."""

    def __init__(self, sources: int) -> None:
        self._trusts: defaultdict[Hashable, list[_Trust]] = defaultdict(
            lambda: [_Trust() for _ in range(sources)]
        )

    def estimate(self, siblings: Sequence[Claims], sampled: bool) -> Estimate:
        totals = [sum(column) for column in zip(*siblings, strict=True)]
        # A source that speaks alone earns other trust than one that may be contradicted.
        trusts = self._trusts[sampled, *map(bool, totals)]
        odds = [
            [
                math.log(claim / max(1 - total, MIN_SHARE)) if claim else None
                for claim, total in zip(claims, totals, strict=True)
            ]
            for claims in siblings
        ]
        weights = [math.exp(min(_score(row, trusts), MAX_SCORE)) for row in odds]
        total = 1 + sum(weights)
        return Estimate([weight / total for weight in weights], odds, trusts)

    def line(self, speaking: Sequence[bool], sampled: bool) -> tuple[float, float]:
        """The slope and bias of the one source that speaks, for the device to estimate with."""
        trust = self._trusts[sampled, *speaking][speaking.index(True)]
        return trust.slope, trust.bias


def _score(odds: Sequence[float | None], trusts: Sequence[_Trust]) -> float:
    pairs = zip(odds, trusts, strict=True)
    return sum(trust.slope * value + trust.bias for value, trust in pairs if value is not None)

"""Predicts a band's tokens a second, and finds the best.

At a rate of r tokens a second, a node that adds t seconds to a step pays if its chance of being
accepted is above r·t. That is its price. Better prices give a better rate, so the two are iterated.

For one batch size, a band's rate is its expected tokens a step (guesses.py) over its step time
(costs.py). The search tries each depth and top-k, and adds the places of the tree best first.

Prices work only where the host reads each step's drafts. With overlapped scheduling, a step pays
for all of its rows and levels, so there the size of the band alone decides.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from specdecode_control.policy import Band
from specdecode_control.tuning.costs import CostModel, band_of
from specdecode_control.tuning.guesses import AcceptanceModel, Place, next_chance_after

# Pruning makes an oversized ceiling nearly free. But each node reserves cache, and is a chance for
# a wrong confidence to cost time.
_SIZE_PENALTY = 0.0015
_ITERATIONS = 3
_TOP_KS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)


@dataclass(frozen=True)
class Forecast:
    band: Band
    rate: float
    """Tokens a second of one stream."""
    length: float
    """Tokens a step."""

    @property
    def step_seconds(self) -> float:
        return self.length / self.rate

    @property
    def score(self) -> float:
        """The rate, less a small penalty for size, so that the smaller of two equal bands wins."""
        return self.rate * (1 - _SIZE_PENALTY * math.pow(self.band.draft_tokens - 1, 0.8))


class _Reach(NamedTuple):
    """What is left of one depth when drafting stops early."""

    drafted: float
    """How often a draft model runs for it."""
    kept: float
    """The share of its measured nodes that are still drafted."""


def _never_falling(values: Sequence[float]) -> list[float]:
    """Averages each run that falls, so that a tree can be pruned from its least likely node up."""
    runs: list[list[float]] = []
    for value in values:
        runs.append([value])
        while len(runs) > 1 and sum(runs[-2]) / len(runs[-2]) > sum(runs[-1]) / len(runs[-1]):
            runs[-2:] = [runs[-2] + runs[-1]]
    return [max(sum(run) / len(run), 0) for run in runs for _ in run]


class ThroughputModel:
    """Predicts the speed of any band within the ceiling, at one batch size."""

    def __init__(
        self, costs: CostModel, guesses: AcceptanceModel, batch_size: int, ceiling: Band
    ) -> None:
        self._costs = costs
        self._batch_size = batch_size
        self._ceiling = ceiling
        self._outlooks = guesses.outlooks(ceiling.depth, ceiling.top_k)
        sizes = range(1, ceiling.draft_tokens + 1)
        self.times = list(
            accumulate((costs.verify(batch_size, batch_size * n) for n in sizes), max)
        )
        """Of the target's pass, by each request's nodes below the root."""
        self._seconds_of_node = [after - before for before, after in pairwise(self.times)]
        self.plain_rate = 1 / self.times[0]

    def forecast(self, band: Band) -> Forecast:
        """For a band within the ceiling."""
        plain_step = 0, 1.0, self.times[0]
        _, length, seconds = [plain_step, *self._growing(band)][-1]
        return Forecast(band, length / seconds, length)

    def best(self) -> Forecast:
        """The band with the best score, with the prices that go with its rate."""
        best = self.forecast(self.priced(0, 1, 1, self.plain_rate))
        for _ in range(_ITERATIONS):
            rate = best.rate
            for top_k in {min(k, self._ceiling.top_k) for k in _TOP_KS}:
                for steps in range(1, self._ceiling.depth + 1):
                    band = self.priced(steps, top_k, self._ceiling.draft_tokens, rate)
                    best = max(best, *self._sizes(band), key=lambda each: each.score)
            if best.rate == rate:
                break
        band = best.band
        return self.forecast(self.priced(band.steps, band.top_k, band.draft_tokens, best.rate))

    def priced(self, steps: int, top_k: int, draft_tokens: int, rate: float) -> Band:
        """A band of that size, with the prices that hold at `rate` tokens a second."""
        # A paused band's one price serves its probes.
        extras = _never_falling(self._seconds_of_node[: max(draft_tokens - 1, 1)])
        prices = [round(min(max(rate * extra, 0.01), 1), 2) for extra in extras]
        return Band(
            min_batch_size=band_of(self._batch_size),
            steps=steps,
            top_k=top_k,
            draft_tokens=draft_tokens,
            node_prices=tuple(prices or [1.0]),
            step_price=round(rate * self._costs.own_share_of_level(self._batch_size, top_k), 3),
        )

    def _sizes(self, band: Band) -> Iterator[Forecast]:
        for nodes, length, seconds in self._growing(band):
            sized = Band(steps=band.steps, top_k=band.top_k, draft_tokens=1 + nodes)
            yield Forecast(sized, length / seconds, length)

    def _growing(self, band: Band) -> Iterator[tuple[int, float, float]]:
        """Adds the band's places one by one, best first. Gives their count, tokens and seconds."""
        places: list[Place] = [
            p for p in self._outlooks if p[0] <= band.depth and p[1] < band.top_k
        ]
        level = self._costs.level(self._batch_size, band.top_k)
        reach = {depth: self._reach(band, depth) for depth in range(1, band.depth + 1)}
        places.sort(key=lambda place: -self._outlooks[place].right * reach[place[0]].kept)
        reading = self._costs.reading_seconds(self._batch_size)
        length, seconds = 1.0, self.times[0] + level * sum(each.drafted for each in reach.values())
        for index, place in enumerate(places[: band.draft_tokens - 1]):
            nodes, right = self._outlooks[place].above(band.price(index))
            if self._costs.overlap_schedule:
                nodes, right = 1.0, self._outlooks[place].right
            kept = reach[place[0]].kept
            length += kept * right
            seconds += kept * nodes * self._seconds_of_node[index]
            yield index + 1, length, seconds + length * reading

    def _reach(self, band: Band, depth: int) -> _Reach:
        """A level that is left out saves its time, and loses its tokens.

        The engine drafts a level if next chance * (parent's chance - node price) > step price.
        The evidence may come from a lower step price, or from probes, which never stop early. In a
        batch, little is saved until all have stopped.
        """
        seen = self._outlooks[depth, 0].drafted
        if depth > 1 and self._costs.one_pass:
            return _Reach(0.0, 1.0)
        if (
            depth == 1
            or self._batch_size > 1
            or self._costs.overlap_schedule
            or not band.step_price
        ):
            return _Reach(seen, 1.0)
        next_chance = next_chance_after(self._outlooks[1, 0].right)
        parents = self._outlooks[depth - 1, 0]
        drafted, right = parents.above(band.price(depth - 1) + band.step_price / next_chance)
        if drafted >= seen:
            return _Reach(seen, 1.0)
        # A child can be right only where its parent is.
        return _Reach(drafted, right and right / parents.right_of_likeliest(seen))

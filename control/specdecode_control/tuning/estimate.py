"""A weighted mean that forgets."""

from typing import NamedTuple


class Estimate(NamedTuple):
    value: float = 0.0
    weight: float = 0.0

    def joined(self, value: float, weight: float, most: float) -> "Estimate":
        """Older samples make room, so that the weight stays within `most`."""
        kept = min(self.weight, max(most - weight, most / 4))
        return Estimate((self.value * kept + value * weight) / (kept + weight), kept + weight)


def paired(first: float, second: float) -> float:
    """The weight of a difference between two means, from the weight of each."""
    return first * second / (first + second) if first and second else 0.0

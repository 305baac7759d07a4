"""Works out what some engines did between two readings of their counters.

The counters in `Stats` are cumulative. A window is their difference, for one drafter, added up over
the engines.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from specdecode_control.stats import Slot, Stats, StepCost
from specdecode_control.totals import add_costs, add_slots, costs_since, negated_slot


@dataclass(frozen=True)
class Window:
    """Of one drafter, on one kind of hardware."""

    costs: tuple[StepCost, ...] = ()
    slots: tuple[Slot, ...] = ()
    tokens_of_others: int = 0
    """What other drafters committed on those engines meanwhile."""


def between(readings: Iterable[tuple[Stats | None, Stats]], drafter: str) -> Window:
    """Takes each engine's earlier and later reading. One that restarted counts from zero."""
    costs: list[StepCost] = []
    slots: list[Slot] = []
    for before, after in readings:
        earlier = before.step_costs if before and before.instance == after.instance else ()
        costs += costs_since(earlier, after.step_costs)
        slots += after.slots.get(drafter, ())
        if before and after.continues(before, drafter):
            slots += map(negated_slot, before.slots.get(drafter, ()))
    return Window(
        tuple(cost for cost in add_costs(costs) if cost.drafter == drafter),
        tuple(slot for slot in add_slots(slots) if slot.trees > 0),
        sum(cost.committed_tokens for cost in costs if cost.drafter != drafter),
    )

"""Adds up the counters of ranks or pods."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest

from specdecode_control.stats import Acceptance, StepCost


def add_lists(lists: Iterable[Sequence[int]]) -> list[int]:
    return [sum(column) for column in zip_longest(*lists, fillvalue=0)]


def _add_tables(tables: Iterable[list[list[int]]]) -> list[list[int]]:
    return [add_lists(rows) for rows in zip_longest(*tables, fillvalue=())]


def add_acceptance(parts: Sequence[Acceptance]) -> Acceptance:
    return Acceptance(
        drafts=sum(part.drafts for part in parts),
        draft_tokens=sum(part.draft_tokens for part in parts),
        accepted_tokens=sum(part.accepted_tokens for part in parts),
        offered=_add_tables(part.offered for part in parts),
        accepted=_add_tables(part.accepted for part in parts),
    )


def add_cost(totals: dict[object, StepCost], cost: StepCost) -> None:
    if total := totals.get(cost.kind):
        total.count += cost.count
        total.committed_tokens += cost.committed_tokens
        total.draft_seconds += cost.draft_seconds
        total.verify_seconds += cost.verify_seconds
        total.communication_seconds += cost.communication_seconds
    else:
        totals[cost.kind] = replace(cost)


def add_costs(costs: Iterable[StepCost]) -> tuple[StepCost, ...]:
    """One for each kind of step."""
    totals: dict[object, StepCost] = {}
    for cost in costs:
        add_cost(totals, cost)
    return tuple(totals.values())

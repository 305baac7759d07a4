"""Keeps each draft's acceptance counts and step times, within a size that does not grow with time.

Steps are added up by kind, which is their draft, batch size, token count and the like. A server
that runs for months meets ever more drafts and kinds, so only those that were seen last have
counters. When a kind of step is dropped, its costs move to a few totals under the name `EARLIER`,
so sums over all steps never fall. Counters that come back start from zero under a higher epoch,
which tells readers not to subtract an older reading from them.

Each rank counts into a ledger that it clears after every report. Rank 0 absorbs those reports into
a second ledger, which holds the replica's totals.
"""

from collections import OrderedDict
from dataclasses import dataclass, field, replace

from specdecode_control.stats import EARLIER, Acceptance, Slot, Stats, StepCost
from specdecode_control.totals import add_acceptance, add_cost, add_slots, kind_of

MAX_DRAFTS = 4
"""The stable draft, a candidate, and two that have retired."""
MAX_STEP_KINDS = 2048
"""Each takes about 400 bytes of the JSON of `GET /stats`."""
# Multiples of a power of two add up exactly. Otherwise a sum could fall by a rounding error when
# its terms are regrouped, and Prometheus would read that as a restart.
_TICKS_A_SECOND = 1 << 20


@dataclass
class Account:
    epoch: int
    acceptance: Acceptance = field(default_factory=Acceptance)
    slots: dict[tuple[int, int], Slot] = field(default_factory=dict)
    """By depth and rank."""


class Ledger:
    def __init__(self) -> None:
        self._epoch = 0
        self.clear()

    def clear(self) -> None:
        self._accounts: OrderedDict[str, Account] = OrderedDict()
        self._costs: OrderedDict[object, StepCost] = OrderedDict()
        self._earlier: dict[object, StepCost] = {}

    def account(self, drafter: str) -> Account:
        """The counters of the draft with that name. A new one may push out the least recently
        used."""
        if account := self._accounts.get(drafter):
            self._accounts.move_to_end(drafter)
            return account
        account = self._accounts[drafter] = Account(self._epoch)
        if len(self._accounts) > MAX_DRAFTS:
            retired, _ = self._accounts.popitem(last=False)
            self._epoch += 1
            for kind in [kind for kind, cost in self._costs.items() if cost.drafter == retired]:
                self._fold(kind)
        return account

    def add_step(self, cost: StepCost) -> None:
        cost = replace(
            cost,
            epoch=0,
            draft_seconds=_rounded(cost.draft_seconds),
            draft_read_seconds=_rounded(cost.draft_read_seconds),
            verify_seconds=_rounded(cost.verify_seconds),
            communication_seconds=_rounded(cost.communication_seconds),
        )
        if cost.drafter == EARLIER:
            add_cost(self._earlier, cost)
            return
        self.account(cost.drafter)
        kind = kind_of(cost)
        is_new = kind not in self._costs
        add_cost(self._costs, cost)
        self._costs.move_to_end(kind)
        if is_new:
            self._costs[kind].epoch = self._epoch
        if len(self._costs) > MAX_STEP_KINDS:
            self._epoch += 1
            self._fold(next(iter(self._costs)))

    def absorb(self, stats: Stats) -> None:
        """Adds what another ledger has counted."""
        for drafter, acceptance in stats.acceptance.items():
            account = self.account(drafter)
            account.acceptance = add_acceptance([account.acceptance, acceptance])
        for drafter, slots in stats.slots.items():
            known = self.account(drafter).slots
            for slot in slots:
                place = slot.depth, slot.rank
                [known[place]] = add_slots([slot, known[place]] if place in known else [slot])
        for cost in stats.step_costs:
            self.add_step(cost)

    def entered_in(self, stats: Stats) -> Stats:
        """`stats`, with this ledger's counters filled in. They are shared, and not copied."""
        accounts = self._accounts.items()
        return replace(
            stats,
            acceptance={name: each.acceptance for name, each in accounts if each.acceptance.drafts},
            slots={name: tuple(each.slots.values()) for name, each in accounts if each.slots},
            epochs={name: each.epoch for name, each in accounts},
            step_costs=(*self._earlier.values(), *self._costs.values()),
        )

    def _fold(self, kind: object) -> None:
        """Moves a kind of step into the `EARLIER` totals. Those keep only the two distinctions that
        the metrics make, `prefill` and `overlapped`."""
        total = replace(
            self._costs.pop(kind),
            drafter=EARLIER,
            batch_size=0,
            tokens=0,
            draft_steps=0,
            top_k=1,
            catch_up=False,
            probe=False,
            splittable=False,
            overlap_trial=False,
            epoch=0,
        )
        add_cost(self._earlier, total)


def _rounded(seconds: float) -> float:
    return round(seconds * _TICKS_A_SECOND) / _TICKS_A_SECOND

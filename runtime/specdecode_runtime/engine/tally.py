"""The counters behind `Stats`."""

from collections import defaultdict
from collections.abc import Sequence

from specdecode_control.stats import Acceptance, StepCost
from specdecode_runtime.engine.request import Work
from specdecode_runtime.speculative.tree import Tree


def _bucket(size: int) -> int:
    """Exact up to 16, then four buckets to each doubling."""
    step = 1 << max(size.bit_length() - 3, 0) if size > 16 else 1
    return -(-size // step) * step


def _count(table: list[list[int]], depth: int, rank: int, amount: int) -> None:
    if depth == len(table):
        table.append([])
    if rank == len(table[depth]):
        table[depth].append(0)
    table[depth][rank] += amount


class Tally:
    def __init__(self) -> None:
        self.prompt_tokens = 0
        self.cached_prompt_tokens = 0
        self.generated_tokens = 0
        self.preemptions = 0
        self.acceptance: defaultdict[str, Acceptance] = defaultdict(Acceptance)
        self.step_costs: dict[tuple[str, int, int, int, bool], StepCost] = {}

    def add_tree(self, drafter: str, tree: Tree, path: Sequence[int]) -> None:
        acceptance = self.acceptance[drafter]
        acceptance.drafts += 1
        acceptance.draft_tokens += len(tree)
        acceptance.accepted_tokens += len(path) - 1
        for depth, node in enumerate(path):
            for rank, child in enumerate(tree.children(node)):
                _count(acceptance.offered, depth, rank, 1)
                _count(acceptance.accepted, depth, rank, child in path)

    def add_step(
        self,
        drafter: str,
        plan: Sequence[Work],
        tokens: int,
        *,
        committed: int,
        drafting: float,
        verifying: float,
    ) -> None:
        self.generated_tokens += committed
        depth = max(work.depth for work in plan)
        prefill = any(
            work.start < len(work.request.job.prompt) or work.end - work.start > 1 for work in plan
        )
        key = drafter, _bucket(len(plan)), _bucket(tokens), depth, prefill
        if key not in self.step_costs:
            self.step_costs[key] = StepCost(
                drafter=drafter,
                batch_size=key[1],
                tokens=key[2],
                draft_steps=depth,
                prefill=prefill,
            )
        cost = self.step_costs[key]
        cost.count += 1
        cost.committed_tokens += committed
        cost.draft_seconds += drafting
        cost.verify_seconds += verifying

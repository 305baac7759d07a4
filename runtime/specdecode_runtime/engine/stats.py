"""The counters behind `Stats`."""

from collections.abc import Sequence
from dataclasses import replace

from specdecode_control.stats import Stats, StepCost
from specdecode_control.totals import add_lists
from specdecode_runtime.core.ledger import Ledger
from specdecode_runtime.core.tree import Tree
from specdecode_runtime.engine.pacer import Pacer


def bucket(size: int) -> int:
    """Exact up to 16, then four buckets to each doubling."""
    step = 1 << max(size.bit_length() - 3, 0) if size > 16 else 1
    return (size + step // 2) // step * step


def _count(table: list[list[int]], depth: int, rank: int, amount: int) -> None:
    if depth == len(table):
        table.append([])
    if rank == len(table[depth]):
        table[depth].append(0)
    table[depth][rank] += amount


class StatsCollector:
    def __init__(self, ledger: Ledger) -> None:
        self.prompt_tokens = 0
        self.cached_prompt_tokens = 0
        self.generated_tokens = 0
        self.computed_tokens = 0
        self.pacer = Pacer()
        self._ledger = ledger

    def add_prompt(self, tokens: int, cached: int) -> None:
        self.prompt_tokens += tokens
        self.cached_prompt_tokens += cached

    def add_tree(self, drafter: str, tree: Tree, path: Sequence[int]) -> None:
        acceptance = self._ledger.account(drafter).acceptance
        acceptance.drafts += 1
        acceptance.draft_tokens += len(tree)
        acceptance.accepted_tokens += len(path) - 1
        for depth, node in enumerate(path):
            for rank, child in enumerate(tree.children(node)):
                _count(acceptance.offered, depth, rank, 1)
                _count(acceptance.accepted, depth, rank, child in path)

    def add_step(self, cost: StepCost) -> None:
        self.generated_tokens += cost.committed_tokens
        self.pacer.add_step(cost)
        batch_size, tokens = bucket(cost.batch_size), bucket(cost.tokens)
        if (batch_size, tokens) != (cost.batch_size, cost.tokens):
            cost = replace(cost, batch_size=batch_size, tokens=tokens)
        self._ledger.add_step(cost)


def join_stats(parts: Sequence[Stats]) -> Stats:
    """A replica's stats, from those of its expert-parallel ranks. A `Ledger` adds up the rest."""
    if len(parts) == 1:
        return parts[0]
    return replace(
        parts[0],
        drafts=next((part.drafts for part in parts if part.drafts.failed), parts[0].drafts),
        requests_running=sum(part.requests_running for part in parts),
        requests_waiting=sum(part.requests_waiting for part in parts),
        kv_pages_total=sum(part.kv_pages_total for part in parts),
        kv_pages_used=sum(part.kv_pages_used for part in parts),
        prompt_tokens=sum(part.prompt_tokens for part in parts),
        cached_prompt_tokens=sum(part.cached_prompt_tokens for part in parts),
        generated_tokens=sum(part.generated_tokens for part in parts),
        preemptions=sum(part.preemptions for part in parts),
        rank_tokens=tuple(tokens for part in parts for tokens in part.rank_tokens),
        expert_tokens=tuple(add_lists(part.expert_tokens for part in parts)),
    )

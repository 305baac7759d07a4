"""The one unit of work. Decode is a span of one token, prefill a chain, verification a tree."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Span:
    tokens: Sequence[int]
    cached: int
    """KV entries that come before `tokens`."""
    pages: Sequence[int]
    parents: Sequence[int] = ()
    """Makes the last KV entries a tree, even cached ones. A parent precedes its children, and -1
    hangs a node from the entry before the tree."""
    outputs: int = 0
    """How many of the last tokens need logits."""


def slot_of(pages: Sequence[int], page_size: int, index: int) -> int:
    return pages[index // page_size] * page_size + index % page_size


def compaction(
    pages: Sequence[int], page_size: int, tree_start: int, path: Sequence[int]
) -> list[tuple[int, int]]:
    """The slot moves that turn one path of a tree into a chain."""
    return [
        (
            slot_of(pages, page_size, tree_start + node),
            slot_of(pages, page_size, tree_start + depth),
        )
        for depth, node in enumerate(path)
        if node != depth
    ]

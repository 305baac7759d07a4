"""The sizes for which graphs are captured.

With draft trees, a batch's token count does not follow from its count of sequences, so a bucket
bounds both. The buckets cover every tree size, so a new policy needs no new graph.
"""

from typing import NamedTuple

from specdecode_control.policy import MAX_TREE_NODES
from specdecode_runtime.core.config import MAX_GRAPH_TOKENS

# Padding is free while a pass is bound by reading weights, and at most a third of it beyond.
_TOKENS = 1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, MAX_GRAPH_TOKENS


class Bucket(NamedTuple):
    """The most that each of a pass's micro-batches may hold."""

    micro_batches: int
    tokens: int
    sequences: int


def buckets(max_sequences: int, micro_batches: int = 1) -> list[Bucket]:
    """Smallest first: batch sizes in powers of two, each with trees of up to the largest size."""
    sizes = [1 << power for power in range((max_sequences - 1).bit_length() + 1)]
    most_tokens = MAX_GRAPH_TOKENS // micro_batches
    return [
        Bucket(micro_batches, tokens, sequences)
        for tokens in _TOKENS
        for sequences in sizes
        if sequences // 2 < tokens <= min(sequences * MAX_TREE_NODES, most_tokens)
    ]

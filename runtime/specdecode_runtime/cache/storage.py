"""One model's keys and values. The target and its drafts share slot numbers, but not storage."""

from collections.abc import Sequence

import torch

from specdecode_runtime.checkpoint.config import ModelConfig


def bytes_per_token(config: ModelConfig, dtype: torch.dtype) -> int:
    return config.layers * 2 * config.kv_heads * config.head_dim * dtype.itemsize


class KvStorage:
    def __init__(
        self, config: ModelConfig, slots: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        shape = config.layers, 2, config.kv_heads, slots, config.head_dim
        self.tensor = torch.empty(shape, dtype=dtype, device=device)

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copies each (source, destination) slot. All are read before any is written."""
        if moves:
            sources, destinations = torch.tensor(moves, device=self.tensor.device).T
            self.tensor.index_copy_(3, destinations, self.tensor.index_select(3, sources))

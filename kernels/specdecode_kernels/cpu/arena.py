"""Memory for packed weights, on huge pages where the system has them."""

import mmap
from pathlib import Path

import torch
from torch import Tensor

_CHUNK_BYTES = 64 << 20
_CACHE_LINE = 64
_HAS_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage").exists()


class Arena:
    """Small matrices share huge pages. A chunk is unmapped when its last tensor goes."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        size = -(-size // _CACHE_LINE) * _CACHE_LINE
        if size >= _CHUNK_BYTES // 4:
            return _map(size)
        if size > len(self._free):
            self._free = _map(_CHUNK_BYTES)
        taken, self._free = self._free[:size], self._free[size:]
        return taken


def _map(size: int) -> Tensor:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if _HAS_HUGE_PAGES:
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)

"""sglang-kernel's custom all-reduce: one kernel that reads the other ranks' memory over NVLink.

Each rank shares one allocation with the others, which holds

    [ barrier flags | scratch for the two-stage algorithm | staging buffer ]

A call copies its input to the staging buffer, and the kernel finds every rank's staging buffer
through a row of a table on the device. Each call that a CUDA graph captures takes the table's next
row, which the library leaves for the ranks to fill together afterwards. Here every call reads the
same buffers, so all rows are filled at the start, and a capture needs no exchange between ranks.

The library never gives a row back, though graphs are recorded again whenever the KV cache is
resized. Since the rows are alike and never change, graphs may share them: at the table's end, a new
library state starts again at the first row. A graph holds device addresses and no state, so those
that were recorded earlier stay valid.
"""

from collections.abc import Sequence
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

OPERATIONS = "all_reduce", "dispose", "init_custom_ar", "meta_size", "register_buffer"
RANK_COUNTS = 2, 4, 6, 8
MAX_BYTES = 8 << 20
"""SGLang's own limit, above which it takes NCCL."""

_TYPES = torch.float32, torch.bfloat16, torch.float16
_VECTOR_BYTES = 16
_TABLE_ROWS = 1 << 17


def shared_bytes(library: ModuleType) -> int:
    """What each rank must allocate, and fill with zeros."""
    return int(library.meta_size()) + 2 * MAX_BYTES


class CustomAllReduce:
    """Its order of summation depends on the size, so it is not batch-invariant."""

    def __init__(
        self, library: ModuleType, allocations: Sequence[int], rank: int, device: torch.device
    ) -> None:
        """`allocations` holds the address of each rank's. NVLink must join all their GPUs."""
        staging = [start + shared_bytes(library) - MAX_BYTES for start in allocations]
        self._library, self._staging = library, staging[rank]
        self._table = torch.zeros(_TABLE_ROWS, max(RANK_COUNTS), dtype=torch.int64, device=device)
        # Without `full_nvlink`, a call on more than two ranks would launch nothing.
        self._new_state = partial(
            library.init_custom_ar,
            list(allocations),
            self._table.view(torch.uint8),
            rank,
            full_nvlink=True,
        )
        self._eager_state = self._new_state()
        library.register_buffer(self._eager_state, staging)
        if self._table[0, : len(staging)].tolist() != staging:
            raise RuntimeError(f"sglang-kernel {library.__version__} lays out its table otherwise")
        self._table[1:] = self._table[0]
        # Captures have a state of their own. It needs no `register_buffer`, which copies to the
        # device, so it can be replaced in mid-capture.
        self._capture_state, self._free_rows = self._new_state(), _TABLE_ROWS

    def takes(self, x: Tensor) -> bool:
        return x.dtype in _TYPES and 0 < x.nbytes <= MAX_BYTES and x.nbytes % _VECTOR_BYTES == 0

    def __call__(self, x: Tensor, out: Tensor) -> None:
        """Both are contiguous. All ranks must call it in the same order, and never two at once."""
        state = self._eager_state
        if torch.cuda.is_current_stream_capturing():
            if not self._free_rows:  # The library would read past the table's end.
                self._library.dispose(self._capture_state)
                self._capture_state, self._free_rows = self._new_state(), _TABLE_ROWS
            self._free_rows -= 1
            state = self._capture_state
        self._library.all_reduce(state, x, out, self._staging, MAX_BYTES)

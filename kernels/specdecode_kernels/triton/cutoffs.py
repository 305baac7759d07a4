"""Turns top-k, top-p and min-p into each row's lowest logit, with no sort.

Each is a bisection whose ends snap to the row's own values, so it takes about as many passes as
are needed to tell the cut-off from its neighbours.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdecode_kernels.triton.common import EXACT

_BLOCK = 8192


@triton.jit
def _weigh(row, width, pivot, peak, coldness, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """The count or mass of the logits from `pivot` up, the least of them, and the best below."""
    lanes = tl.arange(0, BLOCK)
    mass = tl.full((BLOCK,), 0.0, tl.float32)
    least = tl.full((BLOCK,), float("inf"), tl.float32)
    below = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, width, BLOCK):
        x = tl.load(row + start + lanes, start + lanes < width, -float("inf"))
        kept = (x >= pivot) & (x > -float("inf"))
        if COUNT:
            mass += tl.where(kept, 1.0, 0.0)
        else:
            mass += tl.where(kept, tl.exp((x - peak) * coldness), 0.0)
        least = tl.minimum(least, tl.where(kept, x, float("inf")))
        below = tl.maximum(below, tl.where(x < pivot, x, -float("inf")))
    return tl.sum(mass), tl.min(least), tl.max(below)


@triton.jit
def _search(row, width, low, peak, coldness, needed, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """The highest logit from which up the count or mass is `needed`, or else `low`."""
    high = peak
    while low < high:
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where((middle > low) & (middle < high), middle, high)
        mass, least, below = _weigh(row, width, pivot, peak, coldness, COUNT, BLOCK)
        low = tl.where(mass >= needed, least, low)
        high = tl.where(mass >= needed, high, below)
    return low


@triton.jit(do_not_specialize=["logits", "cutoffs", "keys", "width"])
def _find_floors(logits, cutoffs, keys, floors, width, BLOCK: tl.constexpr):
    index, rows = tl.program_id(0), tl.num_programs(0)
    temperature = tl.load(cutoffs + index)
    top_p, min_p = tl.load(cutoffs + rows + index), tl.load(cutoffs + 2 * rows + index)
    top_k = tl.load(keys + index)
    has_top_k = (top_k > 0) & (top_k < width)
    floor = tl.full((), -float("inf"), tl.float32)
    if (temperature > 0) & (has_top_k | (top_p < 1) | (min_p > 0)):
        row = logits + index.to(tl.int64) * width
        coldness = tl.minimum(1 / temperature, 3e38)
        _, _, peak = _weigh(row, width, float("inf"), 0.0, 0.0, True, BLOCK)
        if has_top_k:
            _, least, _ = _weigh(row, width, floor, peak, coldness, True, BLOCK)
            floor = _search(row, width, least, peak, coldness, top_k.to(tl.float32), True, BLOCK)
        if top_p < 1:
            mass, least, _ = _weigh(row, width, floor, peak, coldness, False, BLOCK)
            floor = _search(row, width, least, peak, coldness, top_p * mass, False, BLOCK)
        if min_p > 0:
            floor = tl.maximum(floor, peak + temperature * tl.log(min_p))
    tl.store(floors + index, floor)


def find_floors(logits: Tensor, cutoffs: Tensor, keys: Tensor) -> Tensor:
    """All three must be contiguous. A row with no cut-off gets minus infinity."""
    rows, width = logits.shape
    floors = logits.new_empty(rows, dtype=torch.float32)
    _find_floors[(rows,)](logits, cutoffs, keys, floors, width, BLOCK=_BLOCK, num_warps=16, **EXACT)
    return floors

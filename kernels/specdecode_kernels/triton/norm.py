"""RMS norm, a row to a program. It also narrows the row for the matrix that follows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdecode_kernels.interface import Norm
from specdecode_kernels.triton.common import EXACT, dense, padded


@triton.jit
def _rms_norm(x, weight, out, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    channels = tl.arange(0, BLOCK)
    inside = channels < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + channels
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    gains = tl.load(weight + channels, inside, 0.0)
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon) * gains, inside)


def rms_norm(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(rows, width, dtype=dtype)
    if rows:
        _rms_norm[(rows,)](
            dense(x, (rows, width)),
            dense(norm.weight, (width,), torch.float32),
            out,
            float(norm.epsilon),
            WIDTH=width,
            BLOCK=padded(width),
            num_warps=min(max(padded(width) // 512, 1), 16),
            **EXACT,
        )
    return out

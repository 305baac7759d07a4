"""The rounding of a matmul's inputs under `w8a8_int8`."""

from torch import Tensor
from torch.nn.functional import pad

from specdecode_kernels.specs import BLOCK


def through_int8(row: Tensor) -> Tensor:
    """Each `BLOCK` inputs share a scale, so an outlier blurs only its neighbours.

    The scale also keeps the sum of each even input and the next within 127. A processor without
    VNNI adds such a pair's products in 16 bits, and so gets the same integers as one with it.
    """
    pairs = pad(row, (0, -len(row) % BLOCK)).view(-1, BLOCK // 2, 2)
    peaks = pairs.abs().amax(2).maximum(pairs.sum(2).abs()).amax(1)
    scales = (peaks / 127).clamp(min=2.0**-126)[:, None, None]
    return ((pairs * (1 / scales)).round() * scales).flatten()[: len(row)]

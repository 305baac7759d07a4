"""The forms in which an [outputs, inputs] matrix is handed to a back end to be packed.

The form says how the matrix is quantized. The `dtype` that goes with it is always a float type:
that of an unquantized matrix, and on a GPU that of the rows which meet a quantized one. With
g = i // group:

| Scheme | Form | Stands for |
|---|---|---|
| none | `Tensor` | W |
| int8 | `ChannelInt8` | W[o] = round(floats[o] / s) * s, with s = max(abs(floats[o])) / 127 |
| fp8 | `BlockScaled` | W[o, i] = values[o, i] * scales[o, g] |
| int4 | `FourBit` | W[o, i] = (codes[o, i] - zeros[o, g]) * scales[o, g] |
| mxfp4 | `FourBit` | W[o, i] = e2m1(codes[o, i]) * 2 ** (scales[o, g] - 127) |
| nvfp4 | `FourBit` | W[o, i] = e2m1(codes[o, i]) * e4m3(scales[o, g]) * row_scales[o] |

Each row has scales of its own, even where the checkpoint has one for a block of rows or for the
whole tensor. So rows can be picked and joined freely, and a fused matrix keeps every scale of the
projections that it joins.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from specdecode_kernels.specs import BLOCK as BLOCK
from specdecode_kernels.specs import SMALLEST_GROUP, Encoding
from specdecode_kernels.specs import Scheme as Scheme

_log = logging.getLogger(__name__)

SYMMETRIC_ZERO = 8
"""The zero point of an int4 matrix that has none of its own."""
_LARGEST_FP4_GROUP = 32


def unpack_nibbles(codes: Tensor) -> Tensor:
    """From uint8 [..., n] to [..., 2n]. A byte's low half comes first."""
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def pack_nibbles(nibbles: Tensor) -> Tensor:
    even = pad(nibbles, (0, nibbles.shape[-1] % 2))
    return even[..., 0::2] | even[..., 1::2] << 4


def _e2m1(nibbles: Tensor) -> Tensor:
    """Shifted into an fp16, an e2m1 number is 2^14 times too small.

    A table would have to be copied to the device, which a CUDA graph cannot hold.
    """
    bits = nibbles.short()
    return ((bits & 8) << 12 | (bits & 7) << 9).view(torch.float16).float() * 16384


def _for_each_input(per_group: Tensor, group: int, inputs: int) -> Tensor:
    return per_group.repeat_interleave(group, 1)[:, :inputs]


def _groups_of_share(group: int, start: int, stop: int) -> tuple[int, Tensor]:
    """The size of a share's groups, and the group of the whole matrix that each lies in."""
    size = math.gcd(group, start)
    return size, torch.arange(start, stop, size) // group


@dataclass(frozen=True, slots=True)
class BlockScaled:
    """FP8, with a scale for each output and group of inputs."""

    values: Tensor
    """float8_e4m3fn [outputs, inputs]"""
    scales: Tensor
    """fp32 [outputs, groups]. The last group may be short."""
    group: int = BLOCK

    @property
    def inputs(self) -> int:
        return self.values.shape[1]

    @property
    def encoding(self) -> Encoding:
        return Encoding("fp8", self.group)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """By field. Each has a row for each output."""
        return {"values": self.values, "scales": self.scales}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, values=change(self.values), scales=change(self.scales))

    def widened(self) -> Tensor:
        return self.values.float() * _for_each_input(self.scales, self.group, self.inputs)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return self.map(lambda tensor: tensor[rows])

    def cut(self, start: int, stop: int) -> "BlockScaled":
        group, sources = _groups_of_share(self.group, start, stop)
        return BlockScaled(self.values[:, start:stop], self.scales[:, sources], group)


@dataclass(frozen=True, slots=True, kw_only=True)
class FourBit:
    """Two weights in a byte, with a scale for each output and group of inputs."""

    scheme: Literal["int4", "mxfp4", "nvfp4"]
    codes: Tensor
    """uint8 [outputs, ceil(inputs / 2)]. An even input is in a byte's low half."""
    inputs: int
    scales: Tensor
    """[outputs, groups]: floats for int4, or else the bits of e8m0 or e4m3 numbers as uint8."""
    group: int
    zeros: Tensor | None = None
    """uint8 [outputs, groups], for int4 that is not symmetric."""
    row_scales: Tensor | None = None
    """fp32 [outputs], for nvfp4."""

    def __post_init__(self) -> None:
        largest = BLOCK if self.scheme == "int4" else _LARGEST_FP4_GROUP
        if self.group < SMALLEST_GROUP or largest % self.group:
            raise ValueError(f"no kernel takes {self.scheme} in groups of {self.group}")

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.scheme, self.group, self.zeros is not None)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """By field. Each has a row for each output."""
        fields = {name: getattr(self, name) for name in ("codes", "scales", "zeros", "row_scales")}
        return {name: tensor for name, tensor in fields.items() if tensor is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(
            self,
            codes=change(self.codes),
            scales=change(self.scales),
            zeros=None if self.zeros is None else change(self.zeros),
            row_scales=None if self.row_scales is None else change(self.row_scales),
        )

    def widened(self) -> Tensor:
        nibbles = unpack_nibbles(self.codes)[:, : self.inputs]
        if self.scheme == "int4":
            values, scales = nibbles.float(), self.scales.float()
            if self.zeros is None:
                values -= SYMMETRIC_ZERO
            else:
                values -= _for_each_input(self.zeros, self.group, self.inputs)
        else:
            values = _e2m1(nibbles)
            kind = torch.float8_e8m0fnu if self.scheme == "mxfp4" else torch.float8_e4m3fn
            scales = self.scales.view(kind).float()
        if self.row_scales is not None:
            scales = scales * self.row_scales[:, None]
        return values * _for_each_input(scales, self.group, self.inputs)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return self.map(lambda tensor: tensor[rows])

    def cut(self, start: int, stop: int) -> Self:
        group, sources = _groups_of_share(self.group, start, stop)
        return replace(
            self,
            codes=self.codes[:, start // 2 : -(-stop // 2)],
            inputs=stop - start,
            scales=self.scales[:, sources],
            group=group,
            zeros=None if self.zeros is None else self.zeros[:, sources],
        )


@dataclass(frozen=True, slots=True)
class ChannelInt8:
    """A matrix that the back end rounds to int8 as it packs it, with a scale for each output."""

    floats: Tensor
    int8_inputs: bool = False
    """Whether the rows that meet it are rounded too, as reference/int8.py says. Not on a GPU."""

    def rounded(self) -> tuple[Tensor, Tensor]:
        """int8 [outputs, inputs], and fp32 [outputs]."""
        floats = self.floats.float()
        peaks = floats.abs().amax(1)
        scales = torch.where(peaks > 0, peaks / 127, 1)
        return (floats / scales[:, None]).round_().to(torch.int8), scales


@dataclass(frozen=True, slots=True)
class ActOrdered:
    """int4 whose groups are scattered over the inputs, as GPTQ's activation order leaves them.

    No kernel takes it. `sorted` turns it into a `FourBit` and an order in which to feed that.
    """

    codes: Tensor
    """As in `FourBit`."""
    groups: Tensor
    """int64 [inputs]: the column of `scales` and `zeros` that each input uses."""
    scales: Tensor
    zeros: Tensor | None

    @property
    def inputs(self) -> int:
        return len(self.groups)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """By field. Each has a row for each output."""
        zeros = {} if self.zeros is None else {"zeros": self.zeros}
        return {"codes": self.codes, "scales": self.scales} | zeros

    def widened(self) -> Tensor:
        zeros = SYMMETRIC_ZERO if self.zeros is None else self.zeros[:, self.groups]
        values = unpack_nibbles(self.codes)[:, : self.inputs].float() - zeros
        return values * self.scales[:, self.groups]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return replace(self, **{name: tensor[rows] for name, tensor in self.tensors.items()})

    def cut(self, start: int, stop: int) -> Self:
        codes = self.codes[:, start // 2 : -(-stop // 2)]
        return replace(self, codes=codes, groups=self.groups[start:stop])

    def sorted(self) -> tuple[FourBit, Tensor]:
        """A matrix M and an int64 `order`, such that x @ W.T = x[:, order] @ M.T.

        A tensor rank holds an uneven part of every group. Each part is then filled up to whole
        groups of the smallest size, with columns whose weights are zero.
        """
        counts = torch.bincount(self.groups, minlength=self.scales.shape[1])
        size = max(math.gcd(BLOCK, *counts.tolist()), SMALLEST_GROUP)
        pieces = -(-counts // size)
        sources = torch.repeat_interleave(pieces)
        filling = pieces * size - counts
        by_group = self.groups.argsort(stable=True)
        places = torch.arange(self.inputs) + (filling.cumsum(0) - filling)[self.groups[by_group]]
        order = by_group.new_zeros(len(sources) * size).index_copy_(0, places, by_group)

        zeros = None if self.zeros is None else self.zeros[:, sources]
        if zeros is None:
            nibbles = self.codes.new_full((len(self), len(order)), SYMMETRIC_ZERO)
        else:
            nibbles = zeros.repeat_interleave(size, 1)
        nibbles[:, places] = unpack_nibbles(self.codes)[:, by_group]
        matrix = FourBit(
            scheme="int4",
            codes=pack_nibbles(nibbles),
            inputs=len(order),
            scales=self.scales[:, sources],
            group=size,
            zeros=zeros,
        )
        return matrix, order


Quantized = BlockScaled | FourBit
StoredWeight = Tensor | Quantized | ActOrdered
"""What a checkpoint holds. A rank's share can be cut from it."""
Weight = Tensor | Quantized | ChannelInt8
"""What a back end packs."""


class MixedFormsError(ValueError):
    """Matrices that one kernel would have to multiply are quantized in different ways."""


def widened(weight: StoredWeight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.widened()


def form_of(weight: StoredWeight) -> str:
    if isinstance(weight, Tensor):
        return "floats"
    kind = "int4 in activation order" if isinstance(weight, ActOrdered) else weight.encoding
    return f"{kind} ({', '.join(f'{name} {t.dtype}' for name, t in weight.tensors.items())})"


def can_join(one: StoredWeight, other: StoredWeight) -> bool:
    if isinstance(one, ActOrdered) and isinstance(other, ActOrdered):
        return form_of(one) == form_of(other) and torch.equal(one.groups, other.groups)
    return form_of(one) == form_of(other)


def join_rows(weights: Sequence[StoredWeight]) -> StoredWeight:
    first = weights[0]
    if len(weights) == 1:
        return first
    for other in (other for other in weights if not can_join(first, other)):
        raise MixedFormsError(f"{form_of(first)} cannot be joined with {form_of(other)}")
    if isinstance(first, Tensor):
        return torch.cat([widened(weight) for weight in weights])
    parts = [weight.tensors for weight in weights if not isinstance(weight, Tensor)]
    joined = {name: torch.cat([part[name] for part in parts]) for name in first.tensors}
    return replace(first, **joined)  # type: ignore[arg-type]


@cache  # Once, and not for every layer and expert.
def _warn_of_widening(start: int, inputs: int) -> None:
    _log.warning(
        "quantized matrices of %d inputs are held in floats on this rank, since its share starts "
        "at input %d, which is no multiple of %d",
        inputs,
        start,
        SMALLEST_GROUP,
    )


def pick_inputs(weight: StoredWeight, keep: slice) -> StoredWeight:
    """A share that starts inside a group gets smaller groups, with the scales repeated.

    One that does not start at a multiple of `SMALLEST_GROUP` has no such groups, and is widened.
    """
    if isinstance(weight, Tensor):
        return weight[:, keep]
    start, stop, _ = keep.indices(weight.inputs)
    if start % SMALLEST_GROUP:
        _warn_of_widening(start, weight.inputs)
        return weight.widened()[:, keep]
    return weight if stop - start == weight.inputs else weight.cut(start, stop)

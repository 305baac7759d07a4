"""Matrices in the C++ matmul's own layout: panels of outputs, each one unbroken stream.

Floats are held in `dtype`. Every other form keeps its size in memory, and widens in registers.
"""

import torch
from torch import Tensor

from specdecode_kernels import _native
from specdecode_kernels.cpu.addresses import FORMATS, address
from specdecode_kernels.cpu.arena import Arena
from specdecode_kernels.cpu.quantized import QuantizedPanels
from specdecode_kernels.interface import Norm
from specdecode_kernels.weights import ChannelInt8, Quantized, Weight, form_of

_NO_GROUPS = _native.Groups(0, 0, _native.Format.f32, 0)


class _FloatPanels:
    """The C++ packs these itself, and rounds them on the way."""

    def __init__(
        self,
        ops: _native.Ops,
        arena: Arena,
        source: Tensor | ChannelInt8,
        dtype: torch.dtype,
        bias: Tensor | None,
        gated: bool,
    ) -> None:
        int8 = isinstance(source, ChannelInt8)
        weight = (source.floats if isinstance(source, ChannelInt8) else source).contiguous()
        height, inputs = weight.shape
        self._ops, self._inputs, halves = ops, inputs, 1 + gated
        columns = -(-height // ops.panel_width) * ops.panel_width
        self.format = FORMATS[dtype]
        if isinstance(source, ChannelInt8):
            self.format = _native.Format.w8a8 if source.int8_inputs else _native.Format.int8
        padded_inputs = inputs + -inputs % 4  # The integer formats take up to four at a time.
        self._data = arena.take(columns * padded_inputs * (1 if int8 else dtype.itemsize))
        self._scales = torch.empty(columns if int8 else 0)
        self._bias = torch.empty(0 if bias is None else columns)
        self.matrix = _native.Matrix(
            self._data.data_ptr(),
            self.format,
            height // halves,
            inputs,
            gated,
            self._scales.data_ptr(),
            self._bias.data_ptr(),
            _NO_GROUPS,
        )
        bias = None if bias is None else bias.float().contiguous()
        ops.pack(
            self.matrix,
            address(weight, (height // halves * halves, inputs), weight.dtype),
            FORMATS[weight.dtype],
            0 if bias is None else address(bias, (height,)),
        )

    def rows(self, ids: Tensor) -> Tensor:
        count = ids.shape[0]
        out = torch.empty(count, self._inputs)
        self._ops.embed(self.matrix, address(ids, (count,), torch.int64), count, out.data_ptr())
        return out


class PackedLinear:
    def __init__(
        self,
        ops: _native.Ops,
        arena: Arena,
        source: Weight,
        dtype: torch.dtype,
        bias: Tensor | None,
        gated: bool,
    ) -> None:
        self._ops, self._gated = ops, gated
        self._panels: _FloatPanels | QuantizedPanels
        if isinstance(source, Quantized):
            self._panels = QuantizedPanels(source, ops.panel_width, arena, bias, gated)
            height, self.inputs = len(source), source.inputs
            self.form = form_of(source)
        else:
            self._panels = _FloatPanels(ops, arena, source, dtype, bias, gated)
            height, self.inputs = (source if isinstance(source, Tensor) else source.floats).shape
            self.form = self._panels.format.name
        self.outputs, self.matrix = height // (1 + gated), self._panels.matrix

    def __call__(
        self, x: Tensor, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        rows = x.shape[0]
        out = torch.empty(rows, self.outputs)
        self._ops.linear(
            self.matrix,
            address(x, (rows, self.inputs)),
            rows,
            0 if norm is None else address(norm.weight, (self.inputs,)),
            0.0 if norm is None else norm.epsilon,
            0 if residual is None else address(residual, (rows, self.outputs)),
            out.data_ptr(),
        )
        return out

    def rows(self, ids: Tensor) -> Tensor:
        if self._gated:
            raise ValueError("a gated matrix is not an embedding")
        return self._panels.rows(ids)


class PackedGroup:
    def __init__(self, ops: _native.Ops, members: list[PackedLinear]) -> None:
        if len({(member.outputs, member.inputs, member.form) for member in members}) != 1:
            raise ValueError("a group needs one or more matrices, all of one shape and form")
        self._ops = ops
        self._members = members
        self._group = _native.MatrixGroup([member.matrix for member in members])

    def __call__(self, x: Tensor, members: Tensor, weights: Tensor | None = None) -> Tensor:
        (tokens, fan), first = members.shape, self._members[0]
        row_per_pair = x.shape[0] != tokens
        out = torch.empty(tokens * fan if weights is None else tokens, first.outputs)
        self._ops.grouped_linear(
            self._group,
            address(x, (tokens * fan if row_per_pair else tokens, first.inputs)),
            tokens,
            fan,
            address(members, (tokens, fan), torch.int64),
            row_per_pair,
            0 if weights is None else address(weights, (tokens, fan)),
            out.data_ptr(),
        )
        return out

"""Checks tensors and hands their addresses to the C++."""

from collections.abc import Iterable

import torch
from torch import Tensor

from specdecode_kernels import _native
from specdecode_kernels.cpu.arena import Arena
from specdecode_kernels.interface import AttentionLayer, Draws, Heads, Layout, Norm, Routing

_FORMATS = {
    torch.float32: _native.Format.f32,
    torch.bfloat16: _native.Format.bf16,
    torch.float16: _native.Format.f16,
    torch.int8: _native.Format.int8,
}


def instruction_sets() -> list[str]:
    """Those that this processor runs, fastest first."""
    return [name for name, _ in _native.instruction_sets()]


def _address(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> int:
    if tensor.shape == shape and tensor.dtype is dtype and tensor.is_contiguous() and tensor.is_cpu:
        return tensor.data_ptr()
    raise ValueError(
        f"expected a contiguous {dtype} CPU tensor of shape {shape}, not {tensor.dtype} on "
        f"{tensor.device} of shape {tuple(tensor.shape)} with strides {tensor.stride()}"
    )


class _Linear:
    def __init__(
        self,
        ops: _native.Ops,
        arena: Arena,
        weight: Tensor,
        dtype: torch.dtype,
        bias: Tensor | None,
        gated: bool,
    ) -> None:
        self._ops = ops
        self._gated = gated
        halves = 2 if gated else 1
        self.outputs, self.inputs = len(weight) // halves, weight.shape[1]
        columns = -(-len(weight) // ops.panel_width) * ops.panel_width
        self._data = arena.take(columns * self.inputs * dtype.itemsize)
        self._scales = torch.empty(columns if dtype is torch.int8 else 0)
        self._bias = torch.empty(0 if bias is None else columns)
        self.matrix = _native.Matrix(
            self._data.data_ptr(),
            _FORMATS[dtype],
            self.outputs,
            self.inputs,
            gated,
            self._scales.data_ptr(),
            self._bias.data_ptr(),
        )
        weight = weight.contiguous()
        bias = None if bias is None else bias.float().contiguous()
        ops.pack(
            self.matrix,
            _address(weight, (halves * self.outputs, self.inputs), weight.dtype),
            _FORMATS[weight.dtype],
            0 if bias is None else _address(bias, (len(weight),)),
        )

    def __call__(
        self, x: Tensor, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        rows = x.shape[0]
        out = torch.empty(rows, self.outputs)
        self._ops.linear(
            self.matrix,
            _address(x, (rows, self.inputs)),
            rows,
            0 if norm is None else _address(norm.weight, (self.inputs,)),
            0.0 if norm is None else norm.epsilon,
            0 if residual is None else _address(residual, (rows, self.outputs)),
            out.data_ptr(),
        )
        return out

    def rows(self, ids: Tensor) -> Tensor:
        if self._gated:
            raise ValueError("a gated matrix is not an embedding")
        count = ids.shape[0]
        out = torch.empty(count, self.inputs)
        self._ops.embed(self.matrix, _address(ids, (count,), torch.int64), count, out.data_ptr())
        return out


class _GroupedLinear:
    def __init__(self, ops: _native.Ops, members: list[_Linear]) -> None:
        if len({(member.outputs, member.inputs) for member in members}) != 1:
            raise ValueError("a group needs one or more matrices, all of one shape")
        self._ops = ops
        self._members = members
        self._group = _native.MatrixGroup([member.matrix for member in members])

    def __call__(self, x: Tensor, members: Tensor, weights: Tensor | None = None) -> Tensor:
        (tokens, fan), first = members.shape, self._members[0]
        row_per_pair = x.shape[0] != tokens
        out = torch.empty(tokens * fan if weights is None else tokens, first.outputs)
        self._ops.grouped_linear(
            self._group,
            _address(x, (tokens * fan if row_per_pair else tokens, first.inputs)),
            tokens,
            fan,
            _address(members, (tokens, fan), torch.int64),
            row_per_pair,
            0 if weights is None else _address(weights, (tokens, fan)),
            out.data_ptr(),
        )
        return out


class _Attend:
    def __init__(self, ops: _native.Ops, heads: Heads, layout: Layout, cache: Tensor) -> None:
        self._ops = ops
        self._heads = heads
        self._kept_alive = layout, cache
        layers, self._slots = cache.shape[0], cache.shape[3]
        start = _address(
            cache, (layers, heads.planes, heads.kv, self._slots, heads.dim), cache.dtype
        )
        layer_bytes = cache.stride(0) * cache.element_size()
        self._layers = range(start, start + layers * layer_bytes, layer_bytes)
        self._format = _FORMATS[cache.dtype]
        position_limit = heads.rotation.shape[0]
        rotation = _address(heads.rotation, (position_limit, heads.dim - heads.latent))
        self._attention = _native.Attention(
            heads.query, heads.kv, heads.dim, rotation, heads.score_scale, heads.latent
        )
        tokens, (sequences, width) = layout.positions.shape[0], layout.page_table.shape
        self._qkv_shape = tokens, (heads.query + heads.planes * heads.kv) * heads.dim
        self._out_shape = tokens, heads.query * (heads.latent or heads.dim)
        self._layout = _native.Layout(
            tokens,
            sequences,
            layout.page_size,
            width,
            _address(layout.positions, (tokens,), torch.int64),
            _address(layout.slots, (tokens,), torch.int64),
            _address(layout.ancestors, (tokens,), torch.int64),
            _address(layout.query_offsets, (sequences + 1,), torch.int64),
            _address(layout.tree_starts, (sequences,), torch.int64),
            _address(layout.page_table, (sequences, width), torch.int64),
            position_limit,
            self._slots,
        )

    def __call__(self, qkv: Tensor, layer: AttentionLayer) -> Tensor:
        query_norm, key_norm, epsilon = 0, 0, 0.0
        if norms := layer.query_and_key_norms:
            query_norm, key_norm = (_address(norm.weight, (self._heads.dim,)) for norm in norms)
            epsilon = norms[0].epsilon
        out = torch.empty(*self._out_shape)
        self._ops.attention(
            _address(qkv, self._qkv_shape),
            self._attention,
            layer.window,
            layer.first,
            query_norm,
            key_norm,
            epsilon,
            self._layout,
            self._layers[layer.index],
            self._format,
            self._slots,
            out.data_ptr(),
        )
        return out


class CpuKernels:
    device = torch.device("cpu")

    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        available = dict(_native.instruction_sets())
        instruction_set = instruction_set or next(iter(available))
        if instruction_set not in available:
            raise ValueError(f"this processor runs {', '.join(available)}, not {instruction_set}")
        self.name = f"cpu/{instruction_set}"
        self._ops = available[instruction_set]
        self._arena = Arena()
        _native.set_thread_count(threads)

    def pack(
        self, weight: Tensor, dtype: torch.dtype, *, bias: Tensor | None = None, gated: bool = False
    ) -> _Linear:
        return _Linear(self._ops, self._arena, weight, dtype, bias, gated)

    def pack_group(
        self, weights: Iterable[Tensor], dtype: torch.dtype, *, gated: bool = False
    ) -> _GroupedLinear:
        return _GroupedLinear(self._ops, [self.pack(each, dtype, gated=gated) for each in weights])

    def route(
        self, logits: Tensor, routing: Routing, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        (rows, experts), chosen = logits.shape, routing.chosen
        ids, weights = torch.empty(rows, chosen, dtype=torch.int64), torch.empty(rows, chosen)
        self._ops.route(
            _address(logits, (rows, experts)),
            rows,
            experts,
            chosen,
            routing.groups,
            routing.kept_groups,
            routing.sigmoid,
            routing.normalize,
            routing.scale,
            0 if bias is None else _address(bias, (experts,)),
            ids.data_ptr(),
            weights.data_ptr(),
        )
        return ids, weights

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        rows, width = x.shape
        out = torch.empty(rows, width)
        weight = _address(norm.weight, (width,))
        self._ops.rms_norm(
            _address(x, (rows, width)), rows, width, weight, norm.epsilon, out.data_ptr()
        )
        return out

    def plan_attention(self, heads: Heads, layout: Layout, cache: Tensor) -> _Attend:
        return _Attend(self._ops, heads, layout, cache)

    def choose(
        self,
        logits: Tensor,
        draws: Draws,
        count: int = 1,
        sharpness: float = 1.0,
        ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        rows, vocab = logits.shape
        tokens, shares = torch.empty(rows, count, dtype=torch.int64), torch.empty(rows, count)
        self._ops.choose(
            _address(logits, (rows, vocab)),
            rows,
            vocab,
            0 if ids is None else _address(ids, (vocab,), torch.int32),
            _address(draws.cutoffs, (3, rows)),
            _address(draws.keys, (3, rows), torch.int64),
            count,
            sharpness,
            tokens.data_ptr(),
            shares.data_ptr(),
        )
        return tokens, shares

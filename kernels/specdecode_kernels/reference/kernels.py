"""The definition of each kernel, which the other back ends are tested against."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from specdecode_kernels.delta.reference import delta_rule
from specdecode_kernels.interface import (
    Activation,
    Attend,
    AttentionMetadata,
    AttentionSpec,
    Norm,
    Routing,
    SamplingMetadata,
)
from specdecode_kernels.reference.attention import plan_attention
from specdecode_kernels.reference.experts import GroupedLinear, route_row
from specdecode_kernels.reference.int8 import through_int8
from specdecode_kernels.reference.norm import normed
from specdecode_kernels.reference.sampling import choose_in_row
from specdecode_kernels.reference.sum_parts import sum_parts
from specdecode_kernels.weights import ChannelInt8, Quantized, Weight, widened


def _by_row(function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
    out = x.new_empty(len(x), width)
    for index, row in enumerate(x):
        out[index] = function(row.clone())  # Vendor kernels pick their order by alignment too.
    return out


def _swiglu(row: Tensor) -> Tensor:
    gate, up = row.chunk(2)
    return silu(gate) * up


def _activated(row: Tensor, activation: Activation) -> Tensor:
    gate, up = row.chunk(2)
    match activation.kind:
        case "silu":
            return _swiglu(row)
        case "sigmoid":
            return gate.sigmoid() * up
        case "gelu_tanh":
            return gelu(gate, approximate="tanh") * up
        case "clamped_swiglu":
            limit = activation.limit
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
            return gate * (activation.alpha * gate).sigmoid() * (up + 1)


class _Linear:
    def __init__(
        self,
        weight: Weight,
        dtype: torch.dtype,
        bias: Tensor | None,
        gated: bool,
        device: torch.device,
    ) -> None:
        self._weight: Tensor | Quantized
        if isinstance(weight, ChannelInt8):
            self._weight, self._scales = ChannelInt8(weight.floats.to(device)).rounded()
        else:
            if isinstance(weight, Tensor):
                self._weight = weight.to(device, dtype, copy=True)
            else:  # It stays packed, and is widened exactly for each call.
                self._weight = weight.map(lambda tensor: tensor.to(device, copy=True))
            self._scales = torch.ones(len(self._weight), device=device)
        height, self.inputs = len(self._weight), widened(self._weight[:0]).shape[1]
        self.outputs = height // 2 if gated else height
        self._bias = 0.0 if bias is None else bias.to(device, torch.float32, copy=True)
        self._gated = gated
        self._int8_inputs = isinstance(weight, ChannelInt8) and weight.int8_inputs

    def __call__(
        self, x: Tensor, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        weight = widened(self._weight).float().contiguous()

        def project(row: Tensor) -> Tensor:
            row = normed(row, norm) if norm else row
            y = weight @ (through_int8(row) if self._int8_inputs else row)
            y = y * self._scales + self._bias
            return _swiglu(y) if self._gated else y

        out = _by_row(project, x, self.outputs)
        return out if residual is None else out + residual

    def rows(self, ids: Tensor) -> Tensor:
        return widened(self._weight[ids]).float() * self._scales[ids, None]


class ReferenceKernels:
    name = "reference"
    fallbacks: tuple[str, ...] = ()
    delta_rule = staticmethod(delta_rule)
    sum_parts = staticmethod(sum_parts)

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def pack(
        self, weight: Weight, dtype: torch.dtype, *, bias: Tensor | None = None, gated: bool = False
    ) -> _Linear:
        return _Linear(weight, dtype, bias, gated, self.device)

    def pack_group(
        self,
        weights: Iterable[Weight],
        dtype: torch.dtype,
        *,
        biases: Tensor | None = None,
        gated: bool = False,
    ) -> GroupedLinear:
        return GroupedLinear(
            [
                self.pack(each, dtype, bias=None if biases is None else biases[index], gated=gated)
                for index, each in enumerate(weights)
            ]
        )

    def route(
        self, logits: Tensor, routing: Routing, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        weights = logits.new_empty(len(logits), routing.chosen)
        experts = torch.empty_like(weights, dtype=torch.int64)
        for index, row in enumerate(logits):
            experts[index], weights[index] = route_row(row.clone(), routing, bias)
        return experts, weights

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return _by_row(partial(normed, norm=norm), x, x.shape[1])

    def act_and_mul(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        both = torch.cat([gate, up], 1)
        return _by_row(partial(_activated, activation=activation), both, gate.shape[1])

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return _by_row(lambda row: cap * (row / cap).tanh(), x, x.shape[1])

    def plan_attention(
        self, heads: AttentionSpec, layout: AttentionMetadata, cache: Tensor
    ) -> Attend:
        return plan_attention(heads, layout, cache)

    def choose(
        self,
        logits: Tensor,
        draws: SamplingMetadata,
        count: int = 1,
        sharpness: float = 1.0,
        ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        tokens = torch.full((len(logits), count), -1, device=self.device)
        shares = torch.zeros(len(logits), count, device=self.device)
        ids = torch.arange(logits.shape[1], device=self.device) if ids is None else ids.long()
        settings = zip(draws.cutoffs.T.tolist(), draws.keys.T.tolist(), strict=True)
        for row, (cutoffs, keys) in enumerate(settings):
            best, share = choose_in_row(logits[row].clone(), ids, cutoffs, keys, count, sharpness)
            tokens[row, : len(best)], shares[row, : len(best)] = best, share
        return tokens, shares

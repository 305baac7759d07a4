"""Compares a back end with the reference, and with itself in other batches."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from specdecode_kernels.interface import (
    FP8,
    Activation,
    AttentionLayer,
    AttentionMetadata,
    AttentionSpec,
    GroupedLinear,
    Kernels,
    Linear,
    Norm,
    Routing,
    SamplingMetadata,
)
from specdecode_kernels.random_weights import random_quantized
from specdecode_kernels.reference.fp8 import through_fp8
from specdecode_kernels.reference.kernels import ReferenceKernels
from specdecode_kernels.specs import GELU_TANH, SIGMOID, SILU, Encoding, HeadShape, Rounding
from specdecode_kernels.weights import ChannelInt8, Weight

_PAGE_SIZE = 16
_ROWS = 5
_FEW_EXPERTS = 6
# A root with two children, of which the second has two of its own.
_ANCESTORS, _DEPTHS, _PATH = (0b1, 0b11, 0b101, 0b1101, 0b10101), (0, 1, 1, 2, 2), (0, 2, 4)
_ACTIVATIONS = SILU, SIGMOID, GELU_TANH, Activation("clamped_swiglu", alpha=1.702, limit=1.5)


@dataclass(frozen=True)
class WeightFormat:
    dtype: torch.dtype
    scheme: Rounding | Encoding = "none"

    def __str__(self) -> str:
        return str(self.dtype) if self.scheme == "none" else str(self.scheme)


_InputRounding = Callable[[WeightFormat, Tensor], Tensor]


@runtime_checkable
class _HasFp8TensorCores(Protocol):
    def takes_fp8_inputs(self, encoding: Encoding, dtype: torch.dtype) -> bool: ...


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The shapes and types to try. By default, a few milliseconds' work for a CPU."""

    formats: tuple[WeightFormat, ...] = (
        WeightFormat(torch.float32),
        WeightFormat(torch.bfloat16),
        WeightFormat(torch.float16),
        WeightFormat(torch.bfloat16, "int8"),
        WeightFormat(torch.bfloat16, "w8a8_int8"),
    )
    dtype: torch.dtype = torch.float32
    """Of the KV cache."""
    fp8_cache: bool = False
    """Whether attention is tried again, with an FP8 cache that widens to `dtype`."""
    tolerance: float = 1e-3
    """Of the largest error, as a share of the largest result."""
    inputs: int = 72
    outputs: int = 50
    tall_outputs: int = 0
    """Of one more matrix for the comparison of batches, which has tiles of its own on a GPU."""
    experts: int = 6
    expert_outputs: int = 20
    expert_formats: tuple[WeightFormat, ...] = (WeightFormat(torch.bfloat16),)
    routings: tuple[Routing, ...] = (Routing(chosen=2),)
    query_heads: int = 4
    kv_heads: int = 2
    head_dim: int = 64
    rotated: int = 0
    """By default, half of a head, or all that is not latent."""
    latent: int = 0
    window: int = 0
    context: int = 14
    """The keys before the tree."""
    vocab: int = 99
    batch_sizes: tuple[int, ...] = (1, 7, 40, 100, 600)
    """Enough to reach each tile of a matmul."""
    attention_only: bool = False


def with_encodings(trial: Trial, dtype: torch.dtype, encodings: Sequence[Encoding]) -> Trial:
    """Also tries a checkpoint's quantized matrices, both dense and as experts."""
    formats = tuple(WeightFormat(dtype, encoding) for encoding in encodings)
    return replace(
        trial, formats=trial.formats + formats, expert_formats=trial.expert_formats + formats
    )


def with_experts(trial: Trial, count: int, routing: Routing) -> Trial:
    """With a model's own routing, and the fp32 matrix of its router."""
    formats = tuple(dict.fromkeys([*trial.formats, WeightFormat(torch.float32)]))
    return replace(trial, formats=formats, experts=count, routings=(routing,))


def for_each_shape(trial: Trial, shapes: Sequence[HeadShape]) -> list[Trial]:
    """A trial for each kind of attention. Only the first also tries the other operations."""
    trials = [
        replace(
            trial,
            query_heads=shape.query,
            kv_heads=shape.kv,
            head_dim=shape.dim,
            rotated=shape.rotated,
            latent=shape.latent,
            window=trial.context // 2 if shape.windowed else 0,
            attention_only=index > 0,
        )
        for index, shape in enumerate(shapes)
    ]
    return trials or [trial]


def gpu_trial(dtype: torch.dtype, scheme: Rounding = "none", *, small: bool = False) -> Trial:
    """Rows are rounded to the weights' type there. Unless small, it reaches every split."""
    dtype = torch.bfloat16 if scheme == "int8" else dtype  # The rows that meet int8 are bf16.
    trial = Trial(
        formats=(WeightFormat(dtype, scheme),),
        dtype=dtype,
        tolerance=1e-3 if dtype is torch.float32 else 4e-2,
        outputs=48,
        expert_formats=(WeightFormat(dtype, scheme),),
        routings=(Routing(chosen=2), Routing(chosen=2, sigmoid=True, scale=2.5)),
    )
    if small:
        return trial
    return replace(
        trial,
        inputs=2048,
        outputs=2048,
        tall_outputs=8448,
        query_heads=8,
        head_dim=128,
        context=510,
        vocab=9000,
    )


def find_mismatch(kernels: Kernels, trial: Trial) -> str | None:
    """The name of the first operation that disagrees with the reference."""
    errors = measure_errors(kernels, trial)
    return next((name for name, error in errors.items() if not error <= trial.tolerance), None)


def measure_errors(kernels: Kernels, trial: Trial) -> dict[str, float]:
    """For each operation. A wrong token or expert is an infinite error."""

    def rounded(format: WeightFormat, x: Tensor) -> Tensor:
        """FP8 inputs are off by several percent, and a tolerance for that would hide faults."""
        rounds = (
            isinstance(kernels, _HasFp8TensorCores)
            and isinstance(format.scheme, Encoding)
            and kernels.takes_fp8_inputs(format.scheme, format.dtype)
        )
        return through_fp8(x, format.dtype) if rounds else x

    expected = dict(_Exercise(ReferenceKernels(torch.device("cpu")), trial).results(rounded))
    errors = {}
    for name, result in _Exercise(kernels, trial).results():
        ours, theirs = result.cpu(), expected[name]
        if result.is_floating_point():
            errors[name] = float((ours - theirs).abs().max() / theirs.abs().max())
        else:
            errors[name] = math.inf if (ours != theirs).any() else 0.0
    return errors


def find_batch_dependence(kernels: Kernels, trial: Trial) -> str | None:
    """The name of the first operation that gives a row other bits in another batch."""
    pairs = _Exercise(kernels, trial).pairs()
    return next((name for name, one, other in pairs if not torch.equal(one, other)), None)


class _Exercise:
    """Gives every back end the same inputs."""

    def __init__(self, kernels: Kernels, trial: Trial) -> None:
        self._kernels, self._trial = kernels, trial
        self._generator = torch.Generator().manual_seed(0)
        self._norm = Norm(self._random(trial.inputs), 1e-5)
        keys, dim = trial.context + _ROWS, trial.head_dim
        rotated = trial.rotated or (dim - trial.latent if trial.latent else dim // 2)
        rotation = self._random(keys, rotated) * 0.7
        self._heads = heads = AttentionSpec(
            trial.query_heads, trial.kv_heads, dim, rotation, latent=trial.latent, dtype=trial.dtype
        )
        self._pages = torch.randperm(keys // _PAGE_SIZE + 1, generator=self._generator).tolist()
        slots = len(self._pages) * _PAGE_SIZE
        self._cache = self._random(1, heads.planes, heads.kv, slots, dim).to(trial.dtype)
        self._qkv_width = (heads.query + heads.planes * heads.kv) * dim
        # Every option is on, since a GPU would compile again for each one that is tried apart.
        head_norm = None if trial.latent else Norm(self._random(dim) / 4 + 1, 1e-6)
        self._layer = AttentionLayer(
            0,
            trial.window,
            (head_norm, head_norm) if head_norm else None,
            value_norm=head_norm,
            sinks=self._random(heads.query) + math.log(keys),
        )

    def results(self, rounded: _InputRounding | None = None) -> Iterator[tuple[str, Tensor]]:
        """`rounded` does to a matrix's inputs what the back end under test would."""
        if not self._trial.attention_only:
            yield from self._row_results(rounded)
        qkv = self._random(2 + _ROWS, self._qkv_width)
        for name, cache in self._caches():
            yield name, self._attend(qkv, self._trial.context - 2, cache, tree=True)

    def pairs(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        if not self._trial.attention_only:
            yield from self._matmul_pairs()
        yield from self._attention_pairs()

    def _row_results(self, rounded: _InputRounding | None) -> Iterator[tuple[str, Tensor]]:
        kernels, trial, norm = self._kernels, self._trial, self._norm
        x = self._random(_ROWS, trial.inputs)
        yield "rms_norm", kernels.rms_norm(x, norm)
        gate, up = x.chunk(2, 1)
        for activation in _ACTIVATIONS:
            yield activation.kind, kernels.act_and_mul(gate, up, activation)
        yield "soft_cap", kernels.soft_cap(x, 2.0)
        for format in trial.formats:
            residual = self._random(_ROWS, trial.outputs)
            rows, fused = (
                (rounded(format, kernels.rms_norm(x, norm)), None) if rounded else (x, norm)
            )
            if (
                format.scheme == "w8a8_int8"
            ):  # A norm's last bit could round an input the other way.
                rows, fused = x, None
            linear = self._linear(format, trial.outputs, gated=True)
            yield f"linear in {format}", linear(rows, norm=fused, residual=residual)
        for routing in trial.routings:
            bias = self._random(trial.experts) / 4 if routing.sigmoid else None
            experts, weights = kernels.route(self._random(_ROWS, trial.experts), routing, bias)
            name = f"route by {'sigmoid' if routing.sigmoid else 'softmax'}"
            yield from ((name, experts), (f"weights of {name}", weights))
        for format in trial.expert_formats:
            rows = rounded(format, x) if rounded else x
            yield (
                f"grouped linear in {format}",
                self._pack_group(format, trial.experts)(rows, experts, weights),
            )
        cutoffs = torch.tensor([[0.0, 0.8], [1.0, 0.9], [0.0, 0.01]], device=kernels.device)
        draws = SamplingMetadata(cutoffs, self._integers([[0, 50], [1, 2], [3, 4]]))
        tokens, shares = kernels.choose(self._random(2, trial.vocab), draws, count=3)
        yield from (("choose", tokens), ("choose's shares", shares))

    def _matmul_pairs(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        trial, norm = self._trial, self._norm
        *sizes, most = trial.batch_sizes
        x, logits = self._random(most, trial.inputs), self._random(most, trial.experts)
        tall = [(trial.formats[0], trial.tall_outputs)] if trial.tall_outputs else []
        for format, outputs in [*((each, trial.outputs) for each in trial.formats), *tall]:
            linear = self._linear(format, outputs)
            whole = linear(x, norm=norm)
            for size in sizes:
                yield f"linear in {format}", linear(x[-size:], norm=norm), whole[-size:]

        def mixed(group: GroupedLinear, size: int) -> Tensor:
            """Among many experts, none would get the rows for the larger tiles."""
            experts, weights = self._kernels.route(logits[-size:], trial.routings[-1])
            return group(x[-size:], experts % _FEW_EXPERTS, weights)

        for format in trial.expert_formats:
            group = self._pack_group(format, _FEW_EXPERTS)
            whole = mixed(group, most)
            for size in sizes:
                yield f"grouped linear in {format}", mixed(group, size), whole[-size:]

    def _attention_pairs(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        trial = self._trial
        text, nodes = self._random(trial.context + _ROWS, self._qkv_width).split(
            [trial.context, _ROWS]
        )
        path = nodes[list(_PATH)]
        for name, cache in self._caches():
            prompt = self._attend(torch.cat([text, path]), 0, cache)[trial.context :]
            places = enumerate(path, trial.context)
            steps = [self._attend(row[None], at, cache) for at, row in places]
            yield f"{name} in a decode", torch.cat(steps), prompt
            tree = self._attend(nodes, trial.context, cache, tree=True)
            yield f"{name} in a tree", tree[list(_PATH)], prompt

    def _caches(self) -> list[tuple[str, Tensor]]:
        name = "latent attention" if self._trial.latent else "attention"
        fp8 = [(f"FP8 {name}", self._cache.to(FP8))] if self._trial.fp8_cache else []
        return [(name, self._cache), *fp8]

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._kernels.device)

    def _integers(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, device=self._kernels.device)

    def _weight(self, outputs: int, format: WeightFormat) -> Weight:
        inputs = self._trial.inputs
        if isinstance(format.scheme, Encoding):
            return random_quantized(format.scheme, outputs, inputs, self._generator, format.dtype)
        weight = self._random(outputs, inputs) / math.sqrt(inputs)
        return weight if format.scheme == "none" else ChannelInt8(weight, format.scheme != "int8")

    def _pack_group(self, format: WeightFormat, count: int) -> GroupedLinear:
        trial = self._trial
        experts = (self._weight(trial.expert_outputs, format) for _ in range(count))
        biases = self._random(count, trial.expert_outputs)
        return self._kernels.pack_group(experts, format.dtype, biases=biases)

    def _linear(self, format: WeightFormat, outputs: int, *, gated: bool = False) -> Linear:
        height = outputs * (1 + gated)
        weight, bias = self._weight(height, format), self._random(height)
        return self._kernels.pack(weight, format.dtype, bias=bias, gated=gated)

    def _attend(self, qkv: Tensor, cached: int, cache: Tensor, tree: bool = False) -> Tensor:
        """One sequence, whose last tokens may be the tree."""
        end, nodes = cached + len(qkv), _ROWS * tree
        chain = range(cached, end - nodes)
        entries = [divmod(entry, _PAGE_SIZE) for entry in range(cached, end)]
        layout = AttentionMetadata(
            positions=self._integers([*chain, *(chain.stop + depth for depth in _DEPTHS[:nodes])]),
            slots=self._integers([self._pages[page] * _PAGE_SIZE + at for page, at in entries]),
            ancestors=self._integers([*(0 for _ in chain), *_ANCESTORS[:nodes]]),
            query_offsets=self._integers([0, len(qkv)]),
            kv_lengths=self._integers([end]),
            tree_starts=self._integers([chain.stop]),
            page_table=self._integers([self._pages]),
            page_size=_PAGE_SIZE,
        )
        layer = self._layer
        if cache.dtype is FP8:  # With no norm, whose last bit could round a key the other way.
            layer = AttentionLayer(0, layer.window, key_scale=0.5, value_scale=2.0)
        return self._kernels.plan_attention(self._heads, layout, cache)(qkv.clone(), layer)

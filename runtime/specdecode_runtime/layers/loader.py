"""The weight loader, which every layer is built from.

It holds the open checkpoint, and the choices that are not the model's own: the float type,
whether to round to int8, the back ends, and this rank's place among the others. A layer asks it for
tensors by name, cuts out this rank's share, and has it packed for the kernels.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from specdecode_control.failures import LoadError, Reason
from specdecode_kernels.interface import (
    AttentionBackend,
    ExpertBackend,
    GroupedLinear,
    Kernels,
    Linear,
)
from specdecode_kernels.specs import SMALLEST_GROUP
from specdecode_kernels.weights import (
    ActOrdered,
    ChannelInt8,
    FourBit,
    MixedFormsError,
    Quantized,
    StoredWeight,
    Weight,
    form_of,
    widened,
)
from specdecode_runtime.checkpoint.kv_scales import KvScales
from specdecode_runtime.checkpoint.quantization.config import ACTIVATION_SCALES
from specdecode_runtime.checkpoint.weights import FLOAT_TYPES, Weights
from specdecode_runtime.distributed.groups import ALONE, Group
from specdecode_runtime.kv_cache.specs import CacheSpec, without_windows
from specdecode_runtime.layers.config import ACT_ORDER_EXPERTS, ModelConfig
from specdecode_runtime.layers.quantization.composed import Reordered
from specdecode_runtime.layers.quantization.reader import MatrixReader

_SHARED_RUN = 32


def storage_dtype(config: ModelConfig, name: str = "auto") -> torch.dtype:
    return FLOAT_TYPES[config.float_type(name)]


@dataclass(frozen=True, kw_only=True)
class WeightLoader:
    weights: Weights
    config: ModelConfig
    dtype: torch.dtype
    """The float type of the packed matrices."""
    int8: bool
    """Whether matrices are rounded to int8 as they are packed, after a share has been cut."""
    kernels: Kernels
    """For matmuls, norms and activations."""
    attention_backend: AttentionBackend
    expert_backend: ExpertBackend
    tensor: Group
    expert: Group
    int8_inputs: bool = False
    """Whether the rows that meet the int8 matrices are rounded too."""
    stage_layers: range | None = None
    """Those of one pipeline stage. By default, all."""
    fuse: bool = True
    """Whether operations may share a kernel, and layers a call. It changes no bit."""
    frees_windows: bool = False
    """Whether the pages behind a sliding window are freed, as only the target's can be."""
    kv_scales: Mapping[int, KvScales] = field(default_factory=dict)
    """By layer, for a model whose cache is in FP8."""

    @property
    def layers(self) -> range:
        return self.stage_layers or range(self.config.layers)

    @property
    def cache_specs(self) -> list[CacheSpec]:
        specs = self.config.cache_specs(self.tensor.size)[self.layers.start : self.layers.stop]
        return specs if self.frees_windows else without_windows(specs)

    @classmethod
    def on(
        cls,
        kernels: Kernels,
        weights: Weights,
        config: ModelConfig,
        dtype: torch.dtype,
        *,
        int8: bool = False,
        tensor: Group = ALONE,
        expert: Group = ALONE,
    ) -> Self:
        """A loader that takes attention and experts from `kernels` too."""
        if config.quantization.method:
            weights.allow_unused_scales(ACTIVATION_SCALES)
        return cls(
            weights=weights,
            config=config,
            dtype=dtype,
            int8=int8,
            kernels=kernels,
            attention_backend=kernels,
            expert_backend=kernels,
            tensor=tensor,
            expert=expert,
        )

    @property
    def matrices(self) -> MatrixReader:
        return MatrixReader(self.weights, self.config.quantization)

    def lossless(self, dtype: torch.dtype) -> Self:
        """For a matrix that is too sensitive to be rounded to int8."""
        return replace(self, dtype=dtype, int8=False)

    def vector(self, name: str, width: int) -> Tensor:
        """fp32 [width], on the device."""
        vector = self.weights.read_floats(name, width)
        return vector.to(self.kernels.device, torch.float32, copy=True)

    def inner_share(self, inner: int) -> slice:
        """This rank's inner units of an MLP.

        Where an even share would start in the middle of a quantized matrix's smallest group, the
        ranks share whole runs of 32 units instead, so that the down projection stays packed.
        """
        ranks = self.tensor.size
        splits_a_group = self.config.quantization.encodings and inner % (ranks * SMALLEST_GROUP)
        if not splits_a_group or inner % _SHARED_RUN or inner < ranks * _SHARED_RUN:
            return self.tensor.share(inner)
        runs = self.tensor.share(inner // _SHARED_RUN)
        return slice(runs.start * _SHARED_RUN, runs.stop * _SHARED_RUN)

    def matrix(self, module: str, outputs: int, inputs: int) -> StoredWeight:
        """The whole matrix, still quantized as the checkpoint has it."""
        return self.matrices.read(module, outputs, inputs)

    def stacked_matrices(
        self,
        name: str,
        experts: int,
        outputs: int,
        inputs: int,
        own: range,
        *,
        inputs_first: bool = False,
    ) -> Iterator[StoredWeight]:
        """[outputs, inputs] for each expert in `own`, from the stack `name`.

        That is floats, FP8 in blocks, or gpt-oss's MXFP4 in `{name}_blocks` and `{name}_scales`.
        `inputs_first` says that floats and FP8 are stored as [experts, inputs, outputs].
        """
        return self.matrices.read_stack(name, experts, outputs, inputs, own, inputs_first)

    def float_matrix(self, module: str, outputs: int, inputs: int) -> Tensor:
        return widened(self.matrix(module, outputs, inputs))

    def pack(
        self, share: StoredWeight, *, bias: Tensor | None = None, gated: bool = False
    ) -> Linear:
        if isinstance(share, ActOrdered):
            matrix, order = share.sorted()
            linear = self.pack(matrix, bias=bias, gated=gated)
            return Reordered(self.kernels, linear, order.to(self.kernels.device), share.inputs)
        return self.kernels.pack(self._rounded(share), self.dtype, bias=bias, gated=gated)

    def pack_group(
        self, shares: Iterable[StoredWeight], *, biases: Tensor | None = None, gated: bool = False
    ) -> GroupedLinear:
        try:
            weights = map(self._rounded, _in_one_form(shares))
            return self.expert_backend.pack_group(weights, self.dtype, biases=biases, gated=gated)
        except MixedFormsError as error:
            raise LoadError(
                Reason.MODEL_UNSUPPORTED, f"a layer's experts must share one format, but {error}"
            ) from None

    def _rounded(self, share: Tensor | Quantized) -> Weight:
        """int8 would double the size of 4-bit weights, so those stay as they are."""
        rounds = self.int8 and not isinstance(share, FourBit)
        return ChannelInt8(widened(share), self.int8_inputs) if rounds else share


def _in_one_form(shares: Iterable[StoredWeight]) -> Iterator[Tensor | Quantized]:
    first = None
    for share in shares:
        if isinstance(share, ActOrdered):
            raise LoadError(Reason.MODEL_UNSUPPORTED, ACT_ORDER_EXPERTS)
        if (form := form_of(share)) != (first := first or form):
            raise MixedFormsError(f"one is in {first} and another in {form}")
        yield share

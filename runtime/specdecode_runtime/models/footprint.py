"""The memory that a model and its drafts take on the fullest rank, from their configs alone.

Weights are the family's inventory of matrices, each cut to the largest share and counted in the
form that the kernels hold it in. The caches are costed by the same code that sizes them at load.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from specdecode_control.drafts import Draft
from specdecode_runtime.checkpoint.draft_layout import QWEN_MTP, Kind
from specdecode_runtime.checkpoint.quantization.config import packed_bytes
from specdecode_runtime.checkpoint.quantization.formats import Floats, Format
from specdecode_runtime.core.config import EngineConfig
from specdecode_runtime.kv_cache.sizing import CacheCosts
from specdecode_runtime.kv_cache.specs import without_windows
from specdecode_runtime.layers.config import MlaConfig, ModelConfig, why_not_split
from specdecode_runtime.models.inventory import Matrix
from specdecode_runtime.models.partition import (
    cache_costs,
    layer_matrices,
    layers_of_stages,
    outer_matrices,
)
from specdecode_runtime.models.preflight import DraftConfig
from specdecode_runtime.models.registry import family_of
from specdecode_runtime.models.settings import context_length

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8_e4m3": 1}
_QKV = "q_proj", "k_proj", "v_proj"


@dataclass(frozen=True)
class Footprint:
    weights: Counter[str]
    """Bytes, by the form that they are held in."""
    cache: CacheCosts


@dataclass(frozen=True, kw_only=True)
class _Packing:
    """The choices that a weight loader is given."""

    config: ModelConfig
    dtype: str
    int8: bool
    tensor_size: int
    expert_size: int = 1

    def weigh(self, matrices: Iterable[Matrix]) -> Counter[str]:
        total: Counter[str] = Counter()
        for matrix in matrices:
            format, dtype = self._format(matrix), "float32" if matrix.float32 else self.dtype
            int8 = self.int8 and matrix.int8
            shape = matrix.largest_share(self.tensor_size)
            form = format.encoding.scheme if format.encoding else dtype
            form = "int8" if int8 and form in (dtype, "fp8") else form
            copies = matrix.experts // self.expert_size or 1
            total[form] += copies * packed_bytes(format, *shape, ITEM_BYTES[dtype], int8=int8)
        return total

    def _format(self, matrix: Matrix) -> Format:
        if matrix.is_widened:
            return Floats()
        quantization = self.config.quantization
        stacked = quantization.stack_format_of(matrix.stack) if matrix.stack else Floats()
        return stacked if stacked.encoding else quantization.format_of(matrix.module)


def model_matrices(
    config: ModelConfig, tensor_size: int = 1, layers: range | None = None
) -> Iterator[Matrix]:
    """Of the whole model, or of the pipeline stage with those layers."""
    layers = layers or range(config.layers)
    if layers.stop == config.layers:
        yield from outer_matrices(config, tensor_size)
    for index in layers:
        yield from layer_matrices(config, index)


def target_footprint(settings: EngineConfig, config: ModelConfig) -> Footprint:
    layout, dtype = settings.parallelism, config.float_type(settings.dtype)
    packing = _Packing(
        config=config,
        dtype=dtype,
        int8=settings.quantization != "none",
        tensor_size=layout.tensor,
        expert_size=layout.expert,
    )
    stages = layers_of_stages(config, layout.pipeline)
    weights = (packing.weigh(model_matrices(config, layout.tensor, own)) for own in stages)
    cache_type = dtype if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype
    costs = cache_costs(config, layout, context_length(settings, config), ITEM_BYTES[cache_type])
    return Footprint(max(weights, key=Counter.total), costs)


def draft_footprint(
    settings: EngineConfig, target: ModelConfig, draft: Draft, found: DraftConfig
) -> Footprint:
    """With --device auto, as on a GPU."""
    config, on_cpu, tensor = found.config, settings.device == "cpu", settings.parallelism.tensor
    if (settings.cuda_graphs and not on_cpu) or why_not_split(config, tensor):
        tensor = 1
    int8 = draft.quantization == "int8" or (draft.quantization == "auto" and on_cpu)
    packing = _Packing(config=config, dtype=config.float_type(), int8=int8, tensor_size=tensor)
    if found.kind is Kind.STANDALONE:
        matrices = model_matrices(config, tensor)
    else:
        matrices = _head_matrices(target, found)
    specs = without_windows(config.cache_specs(tensor))
    return Footprint(packing.weigh(matrices), CacheCosts.of(specs, ITEM_BYTES[packing.dtype]))


def _head_matrices(target: ModelConfig, found: DraftConfig) -> Iterator[Matrix]:
    """A head is taken to borrow the target's embedding, and its output matrix unless it is cut."""
    config, kind, width = found.config, found.kind, found.config.hidden_size
    prefix = "layers.0"
    if kind is Kind.MTP:  # Its name decides whether it was quantized with the rest.
        is_deepseeks = isinstance(config.attention[0], MlaConfig)
        prefix = f"model.layers.{target.layers}" if is_deepseeks else f"{QWEN_MTP}.layers.0"
    for index in range(config.layers):
        for matrix in family_of(config.architecture).layer_matrices(config, prefix, index):
            is_doubled = kind is Kind.EAGLE3 and index == 0 and matrix.module.endswith(_QKV)
            yield replace(matrix, inputs=2 * width) if is_doubled else matrix
        if index == 0 or kind is Kind.MULTI_LAYER:
            joins_taps = kind in (Kind.EAGLE3, Kind.DFLASH, Kind.DSPARK)
            inputs = found.aux_layers * target.hidden_size if joins_taps else 2 * width
            yield Matrix(f"{prefix}.eh_proj", width, inputs)
    if found.own_vocab_size:
        yield Matrix("lm_head", found.own_vocab_size, width, "outputs")

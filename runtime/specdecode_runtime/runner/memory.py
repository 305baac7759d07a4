"""How much memory there is for caches, once the model is loaded.

On a GPU it is all that is free, less what the largest step and the graphs need. cache_budget.py
shares that between the target's cache and the drafts. On a CPU the cache takes a share of the spare
memory, and no more than the running requests can fill.
"""

from dataclasses import replace

import torch

from specdecode_control.policy import MAX_TREE_NODES
from specdecode_runtime.core.config import MAX_GRAPH_TOKENS, EngineConfig
from specdecode_runtime.distributed.groups import Ranks
from specdecode_runtime.kv_cache.sizing import CacheCosts, CacheSize
from specdecode_runtime.layers.config import MlaConfig, ModelConfig
from specdecode_runtime.models.footprint import ITEM_BYTES
from specdecode_runtime.resources import spare_memory

# On a CPU. The rest is for activations, and for two drafts while one replaces the other.
_SHARE_OF_SPARE_MEMORY = 0.4
# The prefix cache fills whatever it is given, and a CPU serves few requests at once.
_ENOUGH_FOR_A_CPU = 4 << 30

_FP32_BYTES = 4
_RELAYED_TAPS = 5  # A block draft has this many, and some lie on the last stage.
# Graphs themselves, the libraries' workspaces, and memory lost between allocations.
_SLACK = 3 << 29


def size_on_a_cpu(config: EngineConfig, ranks: Ranks, context: int, costs: CacheCosts) -> CacheSize:
    one_request = context + config.page_size
    alone = costs.size_for(replace(config, max_running_requests=1), one_request)
    budget = min(
        spare_memory() // ranks.on_this_node * _SHARE_OF_SPARE_MEMORY,
        max(_ENOUGH_FOR_A_CPU, costs.bytes_of(alone) * (2 if costs.state else 1)),
    )
    return costs.size_within(config, budget, config.max_running_requests * one_request)


def free_on_a_gpu(config: EngineConfig, model: ModelConfig, ranks: Ranks) -> int | None:
    """The bytes that the cache and the drafts may take together, or None on a CPU."""
    if ranks.device.type != "cuda":
        return None
    torch.cuda.empty_cache()  # What packing left would count as taken.
    free, _ = torch.cuda.mem_get_info(ranks.device)
    return free - _working_bytes(config, model, ranks.expert.size)


def graph_bytes(config: EngineConfig, model: ModelConfig) -> int:
    """The activations of a model's largest graph, and its buffer for each layer's states."""
    width = _activation_width(model) + 2 * (model.layers + 1) * model.hidden_size
    return _FP32_BYTES * MAX_GRAPH_TOKENS * width * config.cuda_graphs


def _working_bytes(config: EngineConfig, model: ModelConfig, expert_ranks: int) -> int:
    nodes = config.max_running_requests * MAX_TREE_NODES
    step = (config.prefill_chunk + nodes) * _activation_width(model)
    logits = 2 * nodes * model.vocab_size  # Penalties and grammars work on a copy.
    own = _FP32_BYTES * (step + logits) + graph_bytes(config, model)
    return (
        own
        + _dispatched_bytes(config, model, expert_ranks)
        + _relayed_bytes(config, model)
        + _SLACK
    )


def _activation_width(model: ModelConfig) -> int:
    """The values that a pass holds at once for each token."""
    width = 8 * model.hidden_size + model.intermediate_size
    latent_layers = (layer for layer in model.attention if isinstance(layer, MlaConfig))
    width += max((3 * mla.heads * (mla.kv_rank + mla.head_dim) for mla in latent_layers), default=0)
    if recurrence := model.recurrence:
        width += 4 * recurrence.heads.inputs
    if experts := model.experts:
        width += experts.routing.chosen * (model.hidden_size + experts.inner_size)
    return width


def _dispatched_bytes(config: EngineConfig, model: ModelConfig, expert_ranks: int) -> int:
    """For the rows that other ranks send to this one's experts.

    In a graph, every rank sends all of its padded rows. Outside one, a token goes to at most as
    many ranks as it has experts. Graphs keep their memory, so the two add up.
    """
    if not (experts := model.experts) or expert_ranks == 1:
        return 0
    chosen, hidden = experts.routing.chosen, model.hidden_size
    rows = expert_ranks * MAX_GRAPH_TOKENS * config.cuda_graphs
    rows += min(expert_ranks, chosen) * (config.prefill_chunk + config.max_running_requests)
    itemsize = ITEM_BYTES[model.float_type(config.dtype)]
    # A row has results for all of its experts, even those that are elsewhere. It also lies in two
    # messages each way, and in fp32 before and after the experts.
    results = chosen * (hidden * _FP32_BYTES + experts.inner_size * itemsize)
    return rows * (results + hidden * (4 * itemsize + 2 * _FP32_BYTES))


def _relayed_bytes(config: EngineConfig, model: ModelConfig) -> int:
    """For the messages that a pipeline stage still keeps after sending, and the one it reads."""
    if (stages := config.parallelism.pipeline) == 1:
        return 0
    width = (1 + _RELAYED_TAPS) * model.hidden_size + model.layers * model.layer_input_size
    return _FP32_BYTES * (stages + 2) * config.prefill_chunk * width

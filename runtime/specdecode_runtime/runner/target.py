"""Loads this rank's share of the model that is served, and sizes its KV cache.

Each rank reads the config, picks its kernels and packs its weights. The ranks then check that they
agree, and choose a dispatcher if the experts are spread over them. The cache comes last, since it
takes the memory that is left: its size in tokens is the smallest that any rank can afford.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from specdecode_control.failures import LoadError, Reason
from specdecode_kernels.backends import BackendUnavailableError, select_kernels
from specdecode_kernels.interface import FP8
from specdecode_runtime.checkpoint.hub.cache import commit_of
from specdecode_runtime.checkpoint.kv_scales import read_kv_scales
from specdecode_runtime.checkpoint.weights import Weights
from specdecode_runtime.core.config import EngineConfig
from specdecode_runtime.distributed.dispatch import Dispatcher, Traffic
from specdecode_runtime.distributed.dispatchers.selection import select_dispatcher
from specdecode_runtime.distributed.groups import Group, Ranks
from specdecode_runtime.distributed.objects import failing_together, gather_object, require_alike
from specdecode_runtime.distributed.tensor_sum import check_sum, select_sum
from specdecode_runtime.kv_cache.manager import KvCacheManager
from specdecode_runtime.kv_cache.pages import PagePool
from specdecode_runtime.kv_cache.sizing import CacheCosts, CacheSize
from specdecode_runtime.kv_cache.states import StateSlots
from specdecode_runtime.kv_cache.storage import KvStorage
from specdecode_runtime.kv_cache.windows import WindowPages
from specdecode_runtime.layers.config import ModelConfig
from specdecode_runtime.layers.loader import WeightLoader, storage_dtype
from specdecode_runtime.models.decoder import Decoder
from specdecode_runtime.models.partition import cache_costs, layers_of_stages
from specdecode_runtime.models.registry import read_config
from specdecode_runtime.models.settings import (
    context_length,
    require_enough_slots,
    require_fitting_settings,
    require_vendor_matmuls,
)
from specdecode_runtime.resources import usable_cores
from specdecode_runtime.runner.cache_budget import CacheBudget
from specdecode_runtime.runner.memory import size_on_a_cpu

_log = logging.getLogger(__name__)

_SHARED_SETTINGS = (
    "dtype",
    "kv_cache_dtype",
    "quantization",
    "deterministic",
    "context_length",
    "eos_token_ids",
    "max_running_requests",
    "page_size",
    "chunked_prefill_size",
    "prefix_cache",
)


@dataclass(frozen=True)
class Target:
    folder: Path
    model: Decoder
    cache: KvStorage
    cache_manager: KvCacheManager
    context_length: int
    fallbacks: tuple[str, ...]
    ranks: Ranks
    dispatcher: Dispatcher | None
    """None where this rank holds all the experts, if there are any."""
    budget: CacheBudget | None
    """None where the cache keeps one size."""

    @property
    def pool(self) -> PagePool:
        return self.cache_manager.pool

    @property
    def slots(self) -> int:
        return self.scratch_slot + self.pool.page_size

    @property
    def scratch_slot(self) -> int:
        """The start of one page beyond the pool's, which padding writes to."""
        return self.pool.total * self.pool.page_size


def load_target(config: EngineConfig, ranks: Ranks) -> Target:
    """All ranks return, or all raise a LoadError."""
    tensor, sum_fallbacks = select_sum(config, ranks)
    ranks = replace(ranks, tensor=tensor)
    with failing_together(ranks.everyone):
        model_config = read_config(config.folder)
        require_fitting_settings(config, model_config)
        context = context_length(config, model_config)
        dtype = storage_dtype(model_config, config.dtype)
        model, fallbacks = _load_model(config, model_config, ranks, dtype, context)

    # Ranks move in lockstep, and a request must get the same tokens from any of them.
    shared = {name: getattr(config, name) for name in _SHARED_SETTINGS}
    require_alike(ranks.everyone, {"kernels": model.kernels.name, **vars(model_config), **shared})
    _require_one_commit(config.folder, ranks)
    check_sum(ranks, model.kernels)
    fallbacks += sum_fallbacks

    dispatcher = None
    if (experts := model_config.experts) and ranks.expert.size > 1:
        traffic = Traffic(
            group=ranks.expert,
            device=ranks.device,
            dtype=dtype,
            hidden_size=model_config.hidden_size,
            experts=experts.count,
            fan=experts.routing.chosen,
        )
        dispatcher, passed_over = select_dispatcher(config.parallelism, traffic, ranks.everyone)
        fallbacks += passed_over
    for fallback in fallbacks:
        _log.warning("%s", fallback)

    specs, page_size = model.attention.cache_specs, config.page_size
    cache_dtype = dtype if config.kv_cache_dtype == "auto" else FP8
    costs = cache_costs(model_config, config.parallelism, context, cache_dtype.itemsize)
    budget = CacheBudget.measure(config, model_config, ranks, context, costs)
    size = _cache_size(config, ranks, context, costs, budget)
    slots = longest = size.tokens
    require_enough_slots(config, slots, context)
    if budget:
        largest = least_size(config, ranks.everyone, budget.size_beside(()))
        longest = min(slots, budget.longest_context(largest.tokens))
    if longest < context:
        _log.warning("the KV cache limits the context length to %d of %d tokens", longest, context)
    if 0 < size.states < config.max_running_requests:
        _log.warning("the memory for recurrent state lets %d requests run at once", size.states)
    described = f"a KV cache of {slots} tokens ({costs.bytes_of(size) / 2**30:.1f} GiB)"
    remedy = "lower --max-total-tokens" + " or --max-running-requests" * bool(size.states)
    with failing_together(ranks.everyone), _fitting(described, remedy):
        cache = KvStorage(specs, size, page_size, cache_dtype, model.kernels.device)
    manager, context = _cache_manager(config, size, costs.window), min(context, longest)
    return Target(
        config.folder, model, cache, manager, context, tuple(fallbacks), ranks, dispatcher, budget
    )


def _cache_size(
    config: EngineConfig, ranks: Ranks, context: int, costs: CacheCosts, budget: CacheBudget | None
) -> CacheSize:
    if config.max_total_tokens:
        own = costs.size_for(config, config.max_total_tokens)
    elif budget:
        own = budget.first_size() if ranks.is_last_stage else budget.size_beside(())
    else:
        own = size_on_a_cpu(config, ranks, context, costs)
    return least_size(config, ranks.everyone, own)


def least_size(config: EngineConfig, group: Group, own: CacheSize) -> CacheSize:
    """The least that any rank can afford, since ranks that share requests share page numbers."""
    tokens, window_tokens, *others = map(min, zip(*group.numbers(*own), strict=True))
    page = config.page_size
    return CacheSize(tokens // page * page, window_tokens // page * page, *others)


def _cache_manager(config: EngineConfig, size: CacheSize, window: int) -> KvCacheManager:
    pool = PagePool(size.tokens // config.page_size, config.page_size)
    window_pages = size.window_tokens // config.page_size
    return KvCacheManager(
        pool,
        chunk_size=config.prefill_chunk,
        prefix_cache=config.prefix_cache,
        windows=WindowPages(pool, window_pages, window) if window else None,
        states=StateSlots(size.states, config.page_size) if size.states else None,
    )


def _require_one_commit(folder: Path, ranks: Ranks) -> None:
    """Each node resolves a branch for itself, and the hub may have moved on in between."""
    commits = sorted(
        {commit for commit in gather_object(ranks.everyone, commit_of(folder)) if commit}
    )
    with failing_together(ranks.everyone):
        if len(commits) > 1:
            raise LoadError(
                Reason.INVALID_SETTINGS,
                f"the nodes have different commits of the model ({' and '.join(commits)}); "
                "start them again, or name one with hf://org/name@COMMIT",
            )


def _load_model(
    config: EngineConfig, model: ModelConfig, ranks: Ranks, dtype: torch.dtype, context: int
) -> tuple[Decoder, list[str]]:
    threads = config.threads or max(usable_cores() // ranks.on_this_node, 1)
    try:
        kernels, fallbacks = select_kernels(
            config.kernel_backend,
            ranks.device,
            threads,
            dtype=dtype,
            scheme=config.quantization,
            encodings=model.quantization.encodings,
            fp8_cache=config.kv_cache_dtype != "auto",
            heads=model.head_shapes(ranks.tensor.size),
            experts=(model.experts.count, model.experts.routing) if model.experts else None,
            deterministic=config.deterministic,
        )
    except BackendUnavailableError as error:
        raise LoadError(Reason.DEVICE_UNAVAILABLE, str(error)) from error
    require_vendor_matmuls(config, kernels.name, *fallbacks)
    remedy = "raise --tp-size, --pp-size or --ep-size, or use --quantization int8"
    with Weights(config.folder) as weights, _fitting("the model", remedy):
        int8 = config.quantization != "none"
        loader = WeightLoader.on(
            kernels, weights, model, dtype, int8=int8, tensor=ranks.tensor, expert=ranks.expert
        )
        loader = replace(
            loader,
            int8_inputs=config.quantization == "w8a8_int8",
            stage_layers=layers_of_stages(model, ranks.stages)[ranks.stage_index],
            frees_windows=model.outgrows_its_windows(context),
        )
        if config.kv_cache_dtype != "auto":
            loader = replace(
                loader, kv_scales=read_kv_scales(weights, model.layers_that_store_keys)
            )
        elif model.quantization.fp8_kv_cache:
            _log.info("the checkpoint has KV scales, which --kv-cache-dtype fp8_e4m3 would use")
        return Decoder(loader, context), fallbacks


@contextmanager
def _fitting(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise LoadError(
            Reason.OUT_OF_MEMORY, f"{what} does not fit in the GPU's memory; {remedy}"
        ) from error

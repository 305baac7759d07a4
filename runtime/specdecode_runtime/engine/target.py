"""Loads the model that is served, and sizes its KV cache."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from specdecode_control.failures import LoadError, Reason
from specdecode_kernels.backends import BackendUnavailableError, select_kernels
from specdecode_runtime.cache.pages import PagePool
from specdecode_runtime.cache.storage import KvStorage, bytes_per_token
from specdecode_runtime.checkpoint.config import read_config
from specdecode_runtime.checkpoint.weights import Weights
from specdecode_runtime.engine.config import EngineConfig
from specdecode_runtime.engine.resources import spare_memory, usable_cores
from specdecode_runtime.models.decoder import Decoder, storage_dtype
from specdecode_runtime.models.parts import Parts

_log = logging.getLogger(__name__)

# The rest is for activations, and for two drafts with their KV while one replaces the other.
_SHARE_OF_SPARE_MEMORY = {"cpu": 0.4, "cuda": 0.6}
# The prefix cache fills whatever it is given, and a CPU serves few requests at once.
_ENOUGH_FOR_A_CPU = 4 << 30


@dataclass(frozen=True)
class Target:
    folder: Path
    model: Decoder
    cache: KvStorage
    pool: PagePool
    context_length: int
    fallbacks: tuple[str, ...]

    @property
    def slots(self) -> int:
        return self.pool.total * self.pool.page_size


def load_target(config: EngineConfig) -> Target:
    model_config = read_config(config.folder)
    context = config.context_length or model_config.max_positions
    if context > model_config.max_positions:
        raise LoadError(
            Reason.INVALID_SETTINGS,
            f"the context length {context} is above the model's {model_config.max_positions}",
        )
    device = _pick_device(config.device)
    try:
        kernels, fallbacks = select_kernels(
            config.kernel_backend, device, config.threads or usable_cores()
        )
    except BackendUnavailableError as error:
        raise LoadError(Reason.DEVICE_UNAVAILABLE, str(error)) from error
    for fallback in fallbacks:
        _log.warning("%s", fallback)

    dtype = storage_dtype(model_config, config.dtype)
    packed_dtype = torch.int8 if config.quantization == "int8" else dtype
    with Weights(config.folder) as weights:
        model = Decoder(Parts(weights, model_config, kernels, packed_dtype), context)

    tokens = config.max_total_tokens or _affordable_tokens(
        config, device, context, bytes_per_token(model_config, dtype)
    )
    pool = PagePool(tokens // config.page_size, config.page_size)
    slots = pool.total * pool.page_size
    if slots < (config.context_length or 2):
        raise LoadError(
            Reason.INVALID_SETTINGS,
            f"the KV cache holds {slots} tokens in pages of {pool.page_size}, too few for a "
            f"context length of {context}; give it more memory or tokens, or shorten the context",
        )
    if slots < context:
        _log.warning("the KV cache limits the context length to %d of %d tokens", slots, context)
    cache = KvStorage(model_config, slots, dtype, device)
    return Target(config.folder, model, cache, pool, min(context, slots), tuple(fallbacks))


def _pick_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        why = "no GPU is visible" if torch.version.cuda else "this build of torch has no CUDA"
        raise LoadError(Reason.DEVICE_UNAVAILABLE, f"the device cuda was asked for, but {why}")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def _affordable_tokens(
    config: EngineConfig, device: torch.device, context: int, token_bytes: int
) -> int:
    spare = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else spare_memory()
    affordable = int(spare * _SHARE_OF_SPARE_MEMORY[device.type]) // token_bytes
    one_request = context + config.page_size
    wanted = config.max_running_requests * one_request
    if device.type == "cpu":
        wanted = min(wanted, max(_ENOUGH_FOR_A_CPU // token_bytes, one_request))
    return min(affordable, wanted)

"""Refuses settings that a model cannot be served with, from its config alone.

The engine calls these checks as it loads, `serve` before the weights download, and `check` with no
weights at all. So the three agree, and nothing here imports torch.
"""

import os

from specdecode_control.failures import LoadError, Reason
from specdecode_kernels.specs import NO_W8A8_ON_A_GPU
from specdecode_runtime.core.config import EngineConfig
from specdecode_runtime.core.parallelism import TrafficShape
from specdecode_runtime.distributed.dispatchers.limits import require_can_carry
from specdecode_runtime.layers.config import ModelConfig, why_not_split
from specdecode_runtime.models.partition import layers_of_stages


def require_fitting_settings(settings: EngineConfig, model: ModelConfig) -> None:
    layout = settings.parallelism
    if problem := why_not_split(model, layout.tensor, layout.expert):
        raise _invalid(problem)
    layers_of_stages(model, layout.pipeline)
    if settings.overlap_schedule and layout.pipeline > 1:
        raise _invalid("overlapped scheduling cannot be used with pipeline stages")
    context = context_length(settings, model)
    if tokens := settings.max_total_tokens:
        require_enough_slots(settings, tokens // settings.page_size * settings.page_size, context)
    if experts := model.experts:
        shape = TrafficShape(
            layout.expert, model.hidden_size, experts.count, experts.routing.chosen
        )
        require_can_carry(layout, shape, settings.device, model.float_type(settings.dtype))


def context_length(settings: EngineConfig, model: ModelConfig) -> int:
    context = settings.context_length or model.max_positions
    if context > model.max_positions:
        raise _invalid(f"the context length {context} is above the model's {model.max_positions}")
    return context


def require_enough_slots(settings: EngineConfig, slots: int, context: int) -> None:
    """A context length that the user did not ask for is shortened to fit, and not refused."""
    if slots < (settings.context_length or 2):
        raise _invalid(
            f"the KV cache holds {slots} tokens in pages of {settings.page_size}, too few for a "
            f"context length of {context}; give it more memory or tokens, or shorten the context"
        )


def require_fitting_backend(settings: EngineConfig) -> None:
    """As far as the flags tell. What `auto` stands for is known only on the machine that serves."""
    backend, device = settings.kernel_backend, settings.device
    if backend == "cpu" and device == "cuda":
        raise LoadError(Reason.DEVICE_UNAVAILABLE, "the cpu back end does not run on cuda")
    if backend in ("triton", "sgl") and device == "cpu" and os.getenv("TRITON_INTERPRET") != "1":
        problem = (
            f"the {backend} back end needs a GPU, or TRITON_INTERPRET=1 to run slowly on a CPU"
        )
        raise LoadError(Reason.DEVICE_UNAVAILABLE, problem)
    if settings.quantization == "w8a8_int8" and (device == "cuda" or backend in ("triton", "sgl")):
        raise _invalid(NO_W8A8_ON_A_GPU)
    if backend == "auto":
        backend = "cpu" if device == "cpu" else "triton"
    require_vendor_matmuls(settings, backend)


def require_vendor_matmuls(settings: EngineConfig, backend: str, *fallbacks: str) -> None:
    """Refuses --no-deterministic where it has no effect. `fallbacks` led to `backend`."""
    if settings.deterministic or settings.parallelism.tensor > 1:
        return
    if backend not in ("triton", "sgl"):
        why = "; ".join([*fallbacks, f"the {backend} kernels have no vendor matmul"])
    elif settings.quantization != "none" and backend != "sgl":  # That changes attention too.
        why = f"{settings.quantization} weights have no vendor matmul"
    else:
        return
    raise _invalid(
        f"--no-deterministic would change nothing: {why}, and --tp-size 1 needs no all-reduce"
    )


def _invalid(problem: str) -> LoadError:
    return LoadError(Reason.INVALID_SETTINGS, problem)

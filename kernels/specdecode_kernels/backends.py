"""Picks the back end, once, at start-up."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from specdecode_kernels.interface import Kernels
from specdecode_kernels.reference.kernels import ReferenceKernels
from specdecode_kernels.selfcheck import (
    Trial,
    find_batch_dependence,
    find_mismatch,
    for_each_shape,
    gpu_trial,
    with_encodings,
    with_experts,
)
from specdecode_kernels.specs import NO_W8A8_ON_A_GPU, Encoding, HeadShape, Rounding, Routing

_OLDEST_GPU = 8, 0
# The C++ is compiled for no shape, so a small one of each kind stands for a model's.
_SMALL_HEADS = HeadShape(query=4, kv=2, dim=64, rotated=32)
_SMALL_LATENT_HEADS = HeadShape(query=4, kv=1, dim=48, rotated=16, latent=32)


class BackendUnavailableError(Exception):
    pass


@dataclass(frozen=True)
class _Needs:
    device: torch.device
    threads: int
    dtype: torch.dtype
    scheme: Rounding
    encodings: Sequence[Encoding]
    fp8_cache: bool
    heads: Sequence[HeadShape]
    experts: tuple[int, Routing] | None
    deterministic: bool


_Choice = tuple[Kernels, list[str]]


def _reference(needs: _Needs) -> _Choice:
    torch.set_num_threads(needs.threads)
    return ReferenceKernels(needs.device), []


def _cpu(needs: _Needs) -> _Choice:
    if needs.device.type != "cpu":
        raise BackendUnavailableError(f"the cpu back end does not run on {needs.device.type}")
    try:
        from specdecode_kernels.cpu.kernels import CpuKernels
    except ImportError as error:
        raise BackendUnavailableError(f"the cpu back end was not built: {error}") from error
    torch.set_num_threads(1)  # Torch's pool would spin on the cores that ours needs.
    kernels = CpuKernels(needs.threads)
    shapes = [
        replace(_SMALL_LATENT_HEADS if each.latent else _SMALL_HEADS, windowed=each.windowed)
        for each in needs.heads
    ]
    for trial in _trials(Trial(), replace(needs, heads=shapes)):
        _require_agreement(kernels, trial)
    return kernels, []


def _triton(needs: _Needs) -> _Choice:
    with _starting_on_gpu("triton", needs):
        from specdecode_kernels.triton.kernels import TritonKernels

        kernels = TritonKernels(needs.device, deterministic=needs.deterministic)
        _check_on_gpu(kernels, needs)
    return kernels, []


def _sgl(needs: _Needs) -> _Choice:
    if needs.deterministic:
        kernels, fallbacks = _triton(needs)
        why = "sgl is the triton back end without --no-deterministic, which all its kernels need"
        return kernels, [why, *fallbacks]
    with _starting_on_gpu("sgl", needs):
        from specdecode_kernels.sgl.kernels import SglKernels, why_not_on
        from specdecode_kernels.sgl.selfcheck import find_flash_mismatch

        obstacle = why_not_on(needs.device)
        try:
            importlib.import_module("sgl_kernel")
            library = None if obstacle else importlib.import_module("sgl_kernel.flash_attn")
        except ImportError as error:
            raise BackendUnavailableError(
                "the sgl back end needs sglang-kernel and the torch that it pins; "
                f"install specdecode[sgl] ({error})"
            ) from error
        kernels = SglKernels(library.flash_attn_with_kvcache if library else None, needs.device)
        small = needs.device.type != "cuda"
        dtype = needs.dtype if needs.dtype is torch.float16 else torch.bfloat16
        if library and (batch := find_flash_mismatch(kernels, dtype, small=small)):
            raise BackendUnavailableError(
                f"sgl's FlashAttention-3 disagrees with the reference on {batch}"
            )
        _check_on_gpu(kernels, needs)
    kernels.fallbacks = ()  # Those were of the self-check's shapes, and not of the model's.
    if obstacle:
        kernels.fall_back(obstacle)
    return kernels, []


@contextmanager
def _starting_on_gpu(name: str, needs: _Needs) -> Iterator[None]:
    if needs.scheme == "w8a8_int8":
        raise BackendUnavailableError(NO_W8A8_ON_A_GPU)
    try:
        from specdecode_kernels.triton.common import INTERPRETED

        device = needs.device
        if device.type != "cuda" and not INTERPRETED:
            raise BackendUnavailableError(
                f"the {name} back end needs a GPU, or TRITON_INTERPRET=1 to run slowly on a CPU"
            )
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < _OLDEST_GPU:
            raise BackendUnavailableError(
                f"the {name} back end needs compute capability 8.0 or above, "
                f"which the {torch.cuda.get_device_name(device)} lacks"
            )
        torch.set_num_threads(needs.threads)
        yield
    except BackendUnavailableError:
        raise
    except Exception as error:  # Such as no Triton, no C compiler, or too old a driver.
        raise BackendUnavailableError(f"the {name} back end failed to start: {error!r}") from error


def _check_on_gpu(kernels: Kernels, needs: _Needs) -> None:
    real = needs.device.type == "cuda"
    for trial in _trials(gpu_trial(needs.dtype, needs.scheme, small=not real), needs):
        _require_agreement(kernels, trial)
        # The order of summation is the compiler's and the tensor cores' to keep, so it is tried.
        if real and needs.deterministic and (name := find_batch_dependence(kernels, trial)):
            raise BackendUnavailableError(
                f"{kernels.name}'s {name} depends on the batch on this GPU; "
                "--no-deterministic would accept that"
            )


def _trials(base: Trial, needs: _Needs) -> list[Trial]:
    trial = with_encodings(replace(base, fp8_cache=needs.fp8_cache), needs.dtype, needs.encodings)
    if needs.experts:
        trial = with_experts(trial, *needs.experts)
    return for_each_shape(trial, list(dict.fromkeys(needs.heads)))


def _require_agreement(kernels: Kernels, trial: Trial) -> None:
    if mismatch := find_mismatch(kernels, trial):
        raise BackendUnavailableError(f"{kernels.name} disagrees with the reference on {mismatch}")


_BACKENDS: dict[str, Callable[[_Needs], _Choice]] = {
    "cpu": _cpu,
    "reference": _reference,
    "sgl": _sgl,
    "triton": _triton,
}


def select_kernels(
    name: str,
    device: torch.device,
    threads: int,
    *,
    dtype: torch.dtype = torch.bfloat16,
    scheme: Rounding = "none",
    encodings: Sequence[Encoding] = (),
    fp8_cache: bool = False,
    heads: Sequence[HeadShape] = (),
    experts: tuple[int, Routing] | None = None,
    deterministic: bool = True,
) -> _Choice:
    """The kernels, and why any faster ones were passed over. Only `auto` on a CPU falls back.

    A GPU back end checks itself in `dtype` and `scheme` alone, since each takes time to compile.
    Every back end but the reference also checks what the model uses: the checkpoint's `encodings`,
    an FP8 KV cache, each layer's `heads`, and the count and routing of its `experts`.
    """
    needs = _Needs(
        device, threads, dtype, scheme, encodings, fp8_cache, heads, experts, deterministic
    )
    if name != "auto":
        return _BACKENDS[name](needs)
    if device.type == "cuda":  # With the reference, a pod would hold a GPU and hardly serve.
        return _triton(needs)
    try:
        return _cpu(needs)
    except BackendUnavailableError as error:
        return _reference(needs)[0], [f"{error}, so the slow reference kernels are in use"]

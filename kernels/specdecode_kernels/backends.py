"""Picks the back end, once, at start-up."""

from collections.abc import Callable

import torch

from specdecode_kernels.interface import Kernels
from specdecode_kernels.reference.kernels import ReferenceKernels
from specdecode_kernels.selfcheck import find_mismatch


class BackendUnavailableError(Exception):
    pass


def _reference(device: torch.device, threads: int) -> Kernels:
    torch.set_num_threads(threads)
    return ReferenceKernels(device)


def _cpu(device: torch.device, threads: int) -> Kernels:
    if device.type != "cpu":
        raise BackendUnavailableError(f"the cpu back end does not run on {device.type}")
    try:
        from specdecode_kernels.cpu.kernels import CpuKernels
    except ImportError as error:
        raise BackendUnavailableError(f"the cpu back end was not built: {error}") from error
    torch.set_num_threads(1)  # Torch's pool would spin on the cores that ours needs.
    kernels = CpuKernels(threads)
    if mismatch := find_mismatch(kernels):
        raise BackendUnavailableError(f"{kernels.name} disagrees with the reference on {mismatch}")
    return kernels


_BACKENDS: dict[str, Callable[[torch.device, int], Kernels]] = {
    "cpu": _cpu,
    "reference": _reference,
}


def select_kernels(name: str, device: torch.device, threads: int) -> tuple[Kernels, list[str]]:
    """The kernels, and why any faster ones were passed over. Only `auto` falls back."""
    if name != "auto":
        return _BACKENDS[name](device, threads), []
    try:
        return _cpu(device, threads), []
    except BackendUnavailableError as error:
        return _reference(device, threads), [f"{error}, so the slow reference kernels are in use"]

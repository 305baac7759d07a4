import pytest
import torch

from specdecode_kernels.backends import BackendUnavailableError, select_kernels
from specdecode_kernels.cpu.kernels import CpuKernels, instruction_sets

CPU = torch.device("cpu")


@pytest.fixture
def _faulty_norm(monkeypatch):
    monkeypatch.setattr(CpuKernels, "rms_norm", lambda self, x, norm: x)


def test_auto_takes_the_fastest_instruction_set():
    kernels, fallbacks = select_kernels("auto", CPU, 1)
    assert (kernels.name, fallbacks) == (f"cpu/{instruction_sets()[0]}", [])


@pytest.mark.usefixtures("_faulty_norm")
def test_auto_says_why_it_fell_back():
    kernels, [fallback] = select_kernels("auto", CPU, 1)
    assert kernels.name == "reference"
    assert "disagrees with the reference on rms_norm" in fallback


@pytest.mark.usefixtures("_faulty_norm")
def test_a_back_end_that_was_asked_for_never_falls_back():
    with pytest.raises(BackendUnavailableError, match="rms_norm"):
        select_kernels("cpu", CPU, 1)

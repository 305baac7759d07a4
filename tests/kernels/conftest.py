import pytest
import torch

from specdecode_kernels.cpu.kernels import CpuKernels, instruction_sets
from specdecode_kernels.reference.kernels import ReferenceKernels


@pytest.fixture
def reference():
    return ReferenceKernels(torch.device("cpu"))


@pytest.fixture(params=instruction_sets())
def native(request):
    return CpuKernels(2, request.param)


@pytest.fixture(params=["reference", *instruction_sets()])
def kernels(request, reference):
    return reference if request.param == "reference" else CpuKernels(2, request.param)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)

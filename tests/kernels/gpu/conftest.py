import pytest
import torch

from specdecode_kernels.triton.kernels import TritonKernels


@pytest.fixture
def ours(interpreted):
    return TritonKernels(torch.device("cpu"))

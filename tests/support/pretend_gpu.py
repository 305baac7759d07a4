"""A second device on the CPU, with torch's rules on mixing devices. Values stay real."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

GPU = torch.device("cpu", 1)


def _on_gpu(tensor):
    return getattr(tensor, "on_pretend_gpu", False)


def _leaves(value):
    if isinstance(value, list | tuple):
        return [leaf for each in value for leaf in _leaves(each)]
    return [value]


class PretendGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        if function == Tensor.device.__get__ and _on_gpu(arguments[0]):
            return GPU
        leaves = _leaves([*arguments, *(options or {}).values()])
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        devices = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
        name = getattr(function, "__name__", "")
        if devices or name == "cpu":
            to_gpu = devices == [GPU]
        elif name in ("to", "copy_"):
            to_gpu = _on_gpu(tensors[-1 if name == "to" else 0])
        else:
            to_gpu = any(map(_on_gpu, tensors))
            self._check(name, arguments, tensors, to_gpu)

        result = function(*arguments, **(options or {}))
        if tensors and result is tensors[0] and _on_gpu(result) != to_gpu:
            result = result.clone()
        for leaf in _leaves(result) if to_gpu else ():
            if isinstance(leaf, Tensor):
                leaf.on_pretend_gpu = True
        return result

    @staticmethod
    def _check(name, arguments, tensors, to_gpu):
        if name in ("__getitem__", "__setitem__") and _on_gpu(arguments[0]):
            tensors = [each for each in arguments[2:] if isinstance(each, Tensor)]  # Any index.
        if to_gpu and (
            name == "numpy" or any(each.dim() and not _on_gpu(each) for each in tensors)
        ):
            raise RuntimeError(f"{name} was given tensors on both devices")

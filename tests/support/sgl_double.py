"""Stands in for `sgl_kernel`, and holds each call to the signature in the real wheel."""

import json
from inspect import Parameter, Signature
from pathlib import Path
from types import ModuleType

import torch
from torch.nn.functional import silu

RECORD = json.loads((Path(__file__).parents[1] / "fixtures/sgl_kernel.json").read_text())
_SHORT = torch.bfloat16, torch.float16


def _rmsnorm(input, weight, eps, out, enable_pdl):
    assert input.dtype in _SHORT
    assert (weight.dtype, weight.shape) == (input.dtype, input.shape[1:])
    return torch.rms_norm(input.float(), weight.shape, weight.float(), eps).to(input.dtype)


def _silu_and_mul(input, out):
    assert input.dtype in _SHORT
    assert input.shape[-1] // 2 * input.itemsize % 16 == 0
    gate, up = input.float().chunk(2, -1)
    return (silu(gate) * up).to(input.dtype)


def _choosing(score):
    def choose(topk_weights, topk_ids, gating_output, renormalize, correction_bias, **unused):
        assert (topk_weights.dtype, topk_ids.dtype) == (torch.float32, torch.int32)
        assert topk_weights.shape == topk_ids.shape
        assert gating_output.isfinite().all()
        shares = score(gating_output)
        scores = shares if correction_bias is None else shares + correction_bias
        chosen = scores.topk(topk_ids.shape[1]).indices
        weights = shares.gather(1, chosen)
        topk_weights.copy_(weights / weights.sum(1, keepdim=True) if renormalize else weights)
        topk_ids.copy_(chosen)

    return choose


_BODIES = {
    "rmsnorm": _rmsnorm,
    "silu_and_mul": _silu_and_mul,
    "topk_sigmoid": _choosing(torch.sigmoid),
    "topk_softmax": _choosing(lambda logits: logits.softmax(1)),
}


def _checked(name, calls):
    signature = Signature(
        [
            Parameter(kind=Parameter.POSITIONAL_OR_KEYWORD, **parameter)
            for parameter in RECORD["operations"][name]["parameters"]
        ]
    )

    def call(*arguments, **options):
        bound = signature.bind(*arguments, **options)
        bound.apply_defaults()
        for tensor in filter(torch.is_tensor, bound.arguments.values()):
            assert tensor.is_contiguous()
            assert tensor.numel(), "CUDA refuses an empty grid"
        calls.add(name)
        return _BODIES[name](**bound.arguments)

    return call


def sgl_kernel():
    """Its `calls` gains the name of each operation that is used."""
    module = ModuleType("sgl_kernel")
    module.__version__, module.calls = RECORD["version"], set()
    for name in RECORD["operations"]:
        setattr(module, name, _checked(name, module.calls))
    return module

"""Packs a float matrix in a kind of weight that a test names: a float type, or a rounding."""

import torch

from specdecode_kernels.weights import ChannelInt8


def pack(kernels, weight, kind, **options):
    return kernels.pack(_in_form(weight, kind), _dtype(kind), **options)


def pack_group(kernels, weights, kind, **options):
    return kernels.pack_group([_in_form(each, kind) for each in weights], _dtype(kind), **options)


def _in_form(weight, kind):
    return ChannelInt8(weight, kind == "w8a8_int8") if isinstance(kind, str) else weight


def _dtype(kind):
    return torch.bfloat16 if isinstance(kind, str) else kind

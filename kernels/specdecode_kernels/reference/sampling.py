"""Gumbel-max sampling: a pure function of the logits, the noise stream and the position."""

import math
from typing import TypeVar

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_Words = TypeVar("_Words", int, Tensor)


def _mix(x: _Words) -> _Words:
    """MurmurHash3's 32-bit finalizer."""
    x = x & _WORD
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD
    return x ^ x >> 16


def gumbel_noise(stream: int, position: int, ids: Tensor) -> Tensor:
    """Always finite, so no draw can lift a removed token."""
    first_key = _mix(stream + position * 0x9E3779B9)
    second_key = _mix(stream >> 32 ^ first_key)
    bits = _mix(_mix(ids ^ first_key) + second_key)
    uniform = (((bits >> 1).float() + 0.5) * 2**-31).clamp(max=1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))


def _cutoff(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> float:
    """The lowest logit kept. Top-p applies to what top-k left, and ties stay together."""
    ranked = logits.sort(descending=True).values
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    cutoff = ranked[-1]
    if top_p < 1:
        mass = torch.exp((ranked - ranked[0]) / temperature).cumsum(0)
        cutoff = ranked[torch.searchsorted(mass, top_p * mass[-1])]
    if min_p > 0:
        cutoff = torch.maximum(cutoff, ranked[0] + temperature * math.log(min_p))
    return float(cutoff)


def choose_in_row(
    logits: Tensor, ids: Tensor, cutoffs: list[float], keys: list[int], count: int, sharpness: float
) -> tuple[Tensor, Tensor]:
    (temperature, top_p, min_p), (top_k, stream, position) = cutoffs, keys
    if not logits.max().isfinite():
        return logits[:0].long(), logits[:0]
    scores = logits
    if temperature > 0:
        noise = gumbel_noise(stream, position, ids)
        kept = logits >= _cutoff(logits, temperature, top_k, top_p, min_p)
        scores = torch.where(kept, logits + temperature * noise, -math.inf)
    best = scores.argsort(descending=True, stable=True)[:count]
    best = best[scores[best] > -math.inf]
    return ids[best], (scores * sharpness).softmax(0)[best]

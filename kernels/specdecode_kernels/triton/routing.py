"""Picks each token's experts, a token to a warp."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdecode_kernels.interface import Routing
from specdecode_kernels.triton.common import EXACT, dense, padded


@triton.jit
def _route(
    logits,
    bias,
    experts,
    weights,
    scale,
    CHOSEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    SIZE: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    CHOSEN_BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    groups, within = tl.arange(0, GROUPS_BLOCK), tl.arange(0, SIZE_BLOCK)[None, :]
    real = (groups[:, None] < GROUPS) & (within < SIZE)
    ids = groups[:, None] * SIZE + within
    row = tl.load(logits + token * (GROUPS * SIZE) + ids, real, -float("inf"))
    if SIGMOID:
        shares = 1 / (1 + tl.exp(-row))
    else:
        shares = tl.exp(row - tl.max(row))
        shares /= tl.sum(shares)
    scores = shares
    if bias is not None:
        scores += tl.load(bias + ids, real, 0.0)
    scores = tl.where(scores == scores, tl.maximum(scores, -1e38), 0.0)
    scores = tl.where(real, scores, -float("inf"))

    if KEPT < GROUPS:
        totals, best = tl.max(scores, 1, return_indices=True)
        if SIZE > 1:
            totals += tl.max(tl.where(within == best[:, None], -float("inf"), scores), 1)
        earlier = (totals[None, :] == totals[:, None]) & (groups[None, :] < groups[:, None])
        ahead = tl.sum(((totals[None, :] > totals[:, None]) | earlier).to(tl.int32), 1)
        scores = tl.where(ahead[:, None] < KEPT, scores, -float("inf"))

    places = tl.arange(0, CHOSEN_BLOCK)
    chosen = tl.full((CHOSEN_BLOCK,), 0, tl.int32)
    chosen_shares = tl.full((CHOSEN_BLOCK,), 0.0, tl.float32)
    for place in range(CHOSEN):
        expert = tl.min(tl.where(scores == tl.max(scores), ids, GROUPS * SIZE))
        taken = real & (ids == expert)
        chosen = tl.where(places == place, expert, chosen)
        chosen_shares = tl.where(places == place, tl.sum(tl.where(taken, shares, 0)), chosen_shares)
        scores = tl.where(taken, -float("inf"), scores)
    if NORMALIZE:
        chosen_shares /= tl.sum(chosen_shares) + 1e-20
    tl.store(experts + token * CHOSEN + places, chosen, places < CHOSEN)
    tl.store(weights + token * CHOSEN + places, chosen_shares * scale, places < CHOSEN)


def route(logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    tokens, count = logits.shape
    weights = logits.new_empty(tokens, routing.chosen)
    experts = torch.empty_like(weights, dtype=torch.int64)
    size = count // routing.groups
    if tokens:
        _route[(tokens,)](
            dense(logits, (tokens, size * routing.groups), torch.float32),
            None if bias is None else dense(bias, (count,), torch.float32),
            experts,
            weights,
            float(routing.scale),
            CHOSEN=routing.chosen,
            SIGMOID=routing.sigmoid,
            NORMALIZE=routing.normalize,
            GROUPS=routing.groups,
            KEPT=routing.kept_groups,
            SIZE=size,
            GROUPS_BLOCK=padded(routing.groups),
            SIZE_BLOCK=padded(size),
            CHOSEN_BLOCK=padded(routing.chosen),
            num_warps=1,
            **EXACT,
        )
    return experts, weights

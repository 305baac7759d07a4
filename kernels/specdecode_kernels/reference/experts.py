"""Routing, and the matmul in which each row meets a few of a group's matrices."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from specdecode_kernels.interface import Linear, Routing


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(descending=True, stable=True)[:count]


def route_row(logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    shares = logits.sigmoid() if routing.sigmoid else logits.softmax(0)
    scores = (shares if bias is None else shares + bias).nan_to_num(0).view(routing.groups, -1)
    totals = scores.sort(descending=True).values[:, :2].sum(1)
    kept = _best(totals, routing.kept_groups)
    scores = torch.full_like(scores, -math.inf).index_copy_(0, kept, scores[kept])
    experts = _best(scores.flatten(), routing.chosen)
    total = shares[experts].sum() + 1e-20 if routing.normalize else 1
    return experts, shares[experts] * routing.scale / total


class GroupedLinear:
    def __init__(self, members: Sequence[Linear]) -> None:
        self._members = members

    def __call__(self, x: Tensor, members: Tensor, weights: Tensor | None = None) -> Tensor:
        tokens, fan = members.shape
        rows = x.repeat_interleave(fan, 0) if len(x) == tokens else x
        out = x.new_zeros(tokens * fan, self._members[0].outputs)
        for member in members[members >= 0].unique().tolist():
            chosen = members.flatten() == member
            out[chosen] = self._members[member](rows[chosen])
        if weights is None:
            return out
        weighted = out.unflatten(0, (tokens, fan)) * weights.where(members >= 0, 0)[..., None]
        return sum(weighted.unbind(1), torch.zeros_like(weighted[:, 0]))

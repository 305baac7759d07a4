"""Decides what is worth drafting for each request, and merges the drafters' trees.

The tuner turns measured step times into two thresholds, which it calls prices. A node's price is
the chance of acceptance at which the node pays for its row in the target's pass. The step price is
the count of tokens that one more pass of the draft model must be expected to add.

This policy compares calibrated chances (calibration.py) with those prices in two places. It skips
the draft model for a request that n-gram already covers, and it stops a tree from growing once the
next level would not pay. Both read the device, so they apply only where the host may. The policy
reads no clock, so all ranks decide alike.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from specdecode_control.policy import Band
from specdecode_control.tuning.guesses import next_chance_after
from specdecode_kernels.trees.interface import DraftTrees
from specdecode_runtime.core.request import Request, ScheduledRequest
from specdecode_runtime.core.streams import Download, constant
from specdecode_runtime.core.tree import Tree
from specdecode_runtime.speculative.base import DraftStep, Proposal
from specdecode_runtime.speculative.calibration import Calibration
from specdecode_runtime.speculative.probes import ProbingBand

# The model is not asked where n-gram alone promises this share of the tokens that a step can give.
_CONFIDENT_SHARE = 0.9
# The tokens that a draft model adds to a long match, on average.
_GAIN_AFTER_A_MATCH = 0.4


@dataclass(frozen=True, kw_only=True)
class MergedTrees:
    """All that was drafted in a step, with calibrated scores."""

    trees: DraftTrees
    rows: Mapping[Request, int]
    sizes: Sequence[int]
    """By row, as in `Proposal`."""
    passes: Sequence[int]
    """By row, as in `Proposal`."""
    download: Download
    """The fields of `trees`, and each drafter's claims as `TreeKernels.merge` gives them."""

    @cached_property
    def on_host(self) -> list[Tree]:
        """Waits for the drafting, and for nothing that came after it."""
        tokens, parents, scores, _ = self.download.result()
        return list(map(Tree.from_row, tokens, parents, scores))


class TreePolicy:
    def __init__(self) -> None:
        self._calibration = Calibration()

    def step_for_model(self, step: DraftStep, matches: Proposal | None) -> DraftStep:
        """Narrows the step to the requests for which the draft model is worth running.

        A request that is left out costs the model nothing until it has to catch up.
        """
        band, scheduled = step.band, step.scheduled
        if isinstance(band, ProbingBand):
            if band.paused:  # One request is enough to judge by: the cheapest to catch up with.
                drafting = (item for item in scheduled if item.depth)
                scheduled = sorted(drafting, key=lambda item: item.end)[:1]
        elif step.may_read and matches:
            scheduled = self._not_covered(step, matches)
        early_exit = self._worth_expanding if step.may_read else None
        return replace(step, scheduled=scheduled, early_exit=early_exit)

    def merge(
        self, step: DraftStep, matches: Proposal | None, guesses: Proposal | None
    ) -> MergedTrees | None:
        """Joins n-gram's `matches` and the model's `guesses` into one tree for each request."""
        places: dict[Request, list[int]] = {}
        sizes: dict[Request, int] = {}
        passes: dict[Request, int] = {}
        # Only these have KV slots set aside for a tree, whatever else a drafter has proposed for.
        wanted = {item.request for item in step.scheduled if item.depth}
        for drafter, proposal in enumerate((matches, guesses)):
            if proposal is None:
                continue
            for row, request in enumerate(proposal.requests):
                if request not in wanted:
                    continue
                places.setdefault(request, [-1, -1, _is_sampled(request)])[drafter] = row
                sizes[request] = sizes.get(request, 0) + proposal.sizes[row]
                passes[request] = proposal.passes[row]
        if not places:
            return None
        first, second = (each.trees if each else None for each in (matches, guesses))
        trees, claims = self._merged(step, first, second, [*places.values()])
        return MergedTrees(
            trees=trees,
            rows={request: row for row, request in enumerate(places)},
            sizes=[*sizes.values()],
            passes=[*passes.values()],
            download=Download([*trees.fields, claims], step.in_flight.device),
        )

    def learn(self, merged: MergedTrees, committed: Sequence[ScheduledRequest]) -> None:
        *_, claims = merged.download.result()
        for item in committed:
            if (row := merged.rows.get(item.request)) is not None:
                text, sampled = item.request.tokens[item.end :], _is_sampled(item.request)
                self._calibration.learn(merged.on_host[row], claims[row], text, sampled=sampled)

    def _merged(
        self,
        step: DraftStep,
        matches: DraftTrees | None,
        guesses: DraftTrees | None,
        places: Sequence[Sequence[int]],
    ) -> tuple[DraftTrees, Tensor]:
        device, blank = step.in_flight.device, step.in_flight.no_trees
        rows = constant(tuple(map(tuple, places)), torch.int64, device)
        trust = self._calibration.trust(device)
        return step.in_flight.kernels.merge(matches or blank, guesses or blank, rows, trust)

    def _not_covered(self, step: DraftStep, matches: Proposal) -> Sequence[ScheduledRequest]:
        """Leaves out the requests whose n-gram tree alone is expected to give enough."""
        if max(matches.sizes) < _enough_tokens(step.band, step.band.depth):
            return step.scheduled
        places = [(row, -1, _is_sampled(each)) for row, each in enumerate(matches.requests)]
        trees, _ = self._merged(step, matches.trees, None, places)
        sums = trees.scores.clamp(min=0).sum(1).tolist()
        promised = dict(zip(matches.requests, sums, strict=True))
        return [
            item
            for item in step.scheduled
            if not item.depth
            or promised.get(item.request, 0) < _enough_tokens(step.band, item.depth)
        ]

    def _worth_expanding(
        self, step: DraftStep, requests: Sequence[Request], trees: DraftTrees, frontier: Tensor
    ) -> list[int]:
        """The `EarlyExit`. It keeps the frontier nodes whose chance is above the node price, if
        `next chance * sum(chance - node price) > step price`, and otherwise none."""
        band, depth, frontiers = step.band, trees.levels, frontier.tolist()
        if not band.node_prices or isinstance(band, ProbingBand):
            return [sum(column >= 0 for column in columns) for columns in frontiers]
        places = [(-1, row, _is_sampled(request)) for row, request in enumerate(requests)]
        merged, _ = self._merged(step, None, trees, places)
        first_column = merged.scores.shape[1] - trees.scores.shape[1]
        price, counts = band.price(depth), []
        for columns, scores in zip(frontiers, merged.scores.tolist(), strict=True):
            chances = (scores[first_column + column] for column in columns if column >= 0)
            hopeful = [chance for chance in chances if chance > price]
            next_chance = next_chance_after(max(hopeful, default=0) ** (1 / depth))
            gain = next_chance * sum(chance - price for chance in hopeful)
            counts.append(len(hopeful) if gain > (band.step_price or 0) else 0)
        return counts


def _enough_tokens(band: Band, depth: int) -> float:
    """What n-gram must promise for the draft model to be left out.

    The model adds tokens only where the match ends, and takes a pass for each token up to there.
    """
    nearly_all = _CONFIDENT_SHARE * (1 + depth) - 1
    if not band.step_price:
        return nearly_all
    return min(nearly_all, max(_GAIN_AFTER_A_MATCH / band.step_price - 1, 1))


def _is_sampled(request: Request) -> bool:
    return request.sampling.temperature > 0

"""Runs the target on a step's spans, whole or as two halves that take turns."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import torch

from specdecode_control.policy import Overlap, Policy
from specdecode_runtime.engine.batch import build_batch
from specdecode_runtime.engine.span import Span
from specdecode_runtime.engine.target import Target
from specdecode_runtime.models.decoder import States
from specdecode_runtime.models.stages import Stages
from specdecode_runtime.overlap.metering import MeteredChannel
from specdecode_runtime.overlap.split import split, token_count
from specdecode_runtime.overlap.timeline import Timeline
from specdecode_runtime.parallel.dispatch import Channel, LocalChannel
from specdecode_runtime.parallel.groups import Stopwatch


def halves(spans: Sequence[Span], overlap: Overlap | None) -> tuple[list[Span], list[Span]]:
    """What this rank would like. With too few tokens to split, the second half is empty."""
    if overlap and token_count(spans) >= overlap.min_tokens:
        return split(spans, overlap.token_distribution_threshold)
    return list(spans), []


def agree(wishes: Sequence[Sequence[int]]) -> list[list[int]]:
    """From each rank's two token counts, each micro-batch's count on every rank.

    If any rank can split, all run two halves: an empty one costs only its collectives.
    """
    if any(first and second for first, second in wishes):
        return [list(half) for half in zip(*wishes, strict=True)]
    return [[sum(wish) for wish in wishes]]


@dataclass(frozen=True, kw_only=True)
class Pass:
    """A step as all of the replica's ranks saw it."""

    tokens: int
    """On the busiest rank."""
    prefill: bool
    splittable: bool = False
    overlapped: bool = False
    overlap_trial: bool = False


class Runner:
    def __init__(self, target: Target, timeline: Timeline) -> None:
        self._target = target
        self._timeline = timeline
        experts = target.model.config.experts
        self.expert_tokens = target.cache.tensor.new_zeros(
            experts.count if experts else 0, dtype=torch.int64
        )
        self._splittable_steps = 0

    def run(
        self, spans: Sequence[Span], taps: Container[int], policy: Policy, *, prefill: bool = False
    ) -> tuple[States, Pass]:
        """With experts on other ranks, all must call this together, even those with no work."""
        target, ranks = self._target, self._target.ranks
        parts: Sequence[Sequence[Span]] = [spans]
        channels: Sequence[Channel] = [LocalChannel()]
        facts = Pass(tokens=token_count(spans), prefill=prefill)
        if target.dispatcher:
            parts, loads, facts = self._confer(spans, policy, prefill)
            channels = target.dispatcher.channels(loads)
        waits = ranks.expert.waits if target.dispatcher else Stopwatch()
        passes = [
            target.model.stages(
                build_batch(part, target.pool.page_size, ranks.device),
                target.cache,
                taps,
                MeteredChannel(channel, self.expert_tokens, waits, self._timeline, track),
            )
            for track, (part, channel) in enumerate(zip(parts, channels, strict=True))
        ]
        return _join(self._alternate(passes)), facts

    def _confer(
        self, spans: Sequence[Span], policy: Policy, prefill: bool
    ) -> tuple[Sequence[Sequence[Span]], list[list[int]], Pass]:
        ranks, overlap = self._target.ranks, policy.overlap
        wish = halves(spans, overlap)
        possible = halves(spans, replace(overlap or Overlap(), min_tokens=2))
        counts = ranks.everyone.numbers(*map(token_count, (*wish, *possible)), prefill)
        counts = counts[ranks.tensor.rank :: ranks.tensor.size]
        loads, if_eager = agree([row[:2] for row in counts]), agree([row[2:4] for row in counts])
        splittable, every = len(if_eager) == 2, policy.overlap_trial_every
        self._splittable_steps += splittable
        trial = bool(splittable and every and self._splittable_steps % every == 0)
        if trial and len(loads) == 1:
            wish, loads = possible, if_eager
        elif trial:
            loads = [[sum(row[:2]) for row in counts]]
        facts = Pass(
            tokens=max(sum(row[:2]) for row in counts),
            prefill=any(row[4] for row in counts),
            splittable=splittable,
            overlapped=len(loads) == 2,
            overlap_trial=trial,
        )
        return wish if facts.overlapped else [spans], loads, facts

    def _alternate(self, passes: Sequence[Stages[States]]) -> list[States]:
        """Each yields once its rows are under way, so the second trails the first by a stage."""
        results: list[States] = []
        while not results:
            for track, stages in enumerate(passes):
                with self._timeline.span("compute", track):
                    try:
                        next(stages)
                    except StopIteration as finished:
                        results.append(finished.value)
        return results


def _join(parts: Sequence[States]) -> States:
    if len(parts) == 1:
        return parts[0]
    taps = {tap: torch.cat([part.taps[tap] for part in parts]) for tap in parts[0].taps}
    return States(taps[max(taps)], taps)

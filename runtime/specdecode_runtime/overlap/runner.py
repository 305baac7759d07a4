"""Runs the target on a step's spans, whole or as two halves that take turns."""

from collections.abc import Container, Sequence

import torch

from specdecode_control.policy import Overlap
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


class Runner:
    def __init__(self, target: Target, timeline: Timeline) -> None:
        self._target = target
        self._timeline = timeline
        experts = target.model.config.experts
        self.expert_tokens = target.cache.tensor.new_zeros(
            experts.count if experts else 0, dtype=torch.int64
        )
        self.overlapped = False
        """Whether the last step ran as two halves."""

    def run(self, spans: Sequence[Span], taps: Container[int], overlap: Overlap | None) -> States:
        """With experts on other ranks, all must call this together, even those with no work."""
        target, ranks = self._target, self._target.ranks
        parts: Sequence[Sequence[Span]] = [spans]
        channels: Sequence[Channel] = [LocalChannel()]
        if target.dispatcher:
            wish = halves(spans, overlap)
            wishes = ranks.everyone.numbers(*map(token_count, wish))
            loads = agree(wishes[ranks.tensor.rank :: ranks.tensor.size])
            parts, channels = wish if len(loads) == 2 else parts, target.dispatcher.channels(loads)
        self.overlapped = len(parts) == 2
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
        return _join(self._alternate(passes))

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

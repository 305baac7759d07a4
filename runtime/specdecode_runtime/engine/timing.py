"""Times the target's pass at some sizes, so that a tuner can start with the right tree."""

import random
import time
from collections.abc import Iterator

from specdecode_control.policy import NO_SPECULATION
from specdecode_runtime.engine.span import Span
from specdecode_runtime.engine.target import Target
from specdecode_runtime.overlap.runner import Runner

_ROUND_SECONDS = 1.0
_ROUNDS = 3
_FEWEST_SIZES = 4
_MOST_TOKENS = 1024


def _sizes(most: int) -> Iterator[int]:
    """Every size while tiles of rows make steps in the curve, then two to each doubling."""
    size = 1
    while size <= most:
        yield size
        size += 1 if size < 8 else 1 << size.bit_length() - 2


def time_passes(target: Target, runner: Runner) -> tuple[tuple[int, float], ...]:
    """(tokens, seconds), each the best of a few. All ranks must call this together."""
    pool, everyone = target.pool, target.ranks.everyone
    [most] = min(
        everyone.numbers(min(pool.free * pool.page_size, target.context_length, _MOST_TOKENS))
    )
    # Different tokens meet different experts, as a real batch does.
    text = random.Random(target.ranks.expert.rank).choices(
        range(target.model.config.vocab_size), k=most
    )

    def seconds(size: int) -> float:
        pages = [pool.allocate() for _ in range(pool.pages_for(size))]
        started = time.perf_counter()
        states, _ = runner.run([Span(text[:size], 0, pages)], (), NO_SPECULATION)
        target.model.logits(states.last).argmax(1).tolist()
        [nanoseconds] = max(everyone.numbers(int(1e9 * (time.perf_counter() - started))))
        pool.release(pages)
        return nanoseconds / 1e9

    routed = runner.expert_tokens.clone()
    best: dict[int, float] = {}
    for size in _sizes(most):
        best[size] = seconds(size)
        if len(best) >= _FEWEST_SIZES and sum(best.values()) > _ROUND_SECONDS:
            break
    for _ in range(_ROUNDS - 1):
        best = {size: min(earlier, seconds(size)) for size, earlier in best.items()}
    runner.expert_tokens.copy_(routed)
    return tuple(best.items())

"""How many prompt tokens the target and the draft may read in a step. engine/pacer.py sets it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Pace:
    """The defaults hold until a step has been timed."""

    prompt_tokens: float = math.inf
    """The most that the target reads in a step, below the configured chunk."""
    draft_tokens: float = 512
    """The most that a draft model reads of what it is behind by."""
    draft_tokens_an_output: float = 64
    """How many tokens a draft model reads in the time that the engine takes for one output."""


UNTIMED = Pace()


def slowest(paces: Iterable[Pace | None]) -> Pace:
    """Ranks step together, so a long step on one holds up the streams of all."""
    known = [pace for pace in paces if pace] or [UNTIMED]
    return Pace(**{name: min(getattr(pace, name) for pace in known) for name in vars(known[0])})

"""Sizes prompt chunks by measured time, so that a long prompt does not stall the other streams.

While any request decodes, a step that also reads prompts should take `_STRETCH` times as long as
one that does not. A token's time depends on the model, the machine and the context, so it is taken
from the last such step. A draft model's reading is timed and limited in the same way.

Each rank has its own clock. So a rank only reports the pace that it wishes for, and rank 0 sends
the slowest to all with the next step.
"""

import math

from specdecode_control.stats import StepCost
from specdecode_runtime.core.pace import Pace

_STRETCH = 5
"""Four fifths of the time then go to the prompt."""
_DRAFT_STRETCH = 2
"""The usual steps' worth of time for which a draft model may read."""
_FEWEST_TOKENS = 16
_FEWEST_DRAFT_TOKENS = 64
"""A short prompt then takes one pass, whatever was measured."""
_STEPS_BETWEEN_RESTS = 12
"""A rest reads no prompt. Under a steady load of prompts, only rests show what decoding costs, to
the pacer, the tuner and a canary."""
_SMOOTHING = 0.25
_FALL = 0.1


def _smoothed(earlier: float, now: float) -> float:
    return earlier + _SMOOTHING * (now - earlier) if earlier else now


class Pacer:
    def __init__(self) -> None:
        # Of a step that only decodes. Zero until there has been one.
        self._seconds = self._rows = self._outputs = 0.0
        # For each row of a step that reads a prompt, and for each token that a draft model reads.
        self._row_seconds = self._draft_token_seconds = 0.0
        self._steps_since_rest = 0

    def add_step(self, cost: StepCost) -> None:
        seconds = cost.draft_seconds + cost.verify_seconds
        if cost.draft_read_tokens >= _FEWEST_TOKENS:
            each = cost.draft_read_seconds / cost.draft_read_tokens
            # It falls at once: a stall or a small pass only overstates, and then little is read.
            self._draft_token_seconds = min(_smoothed(self._draft_token_seconds, each), each)
        self._steps_since_rest = self._steps_since_rest + 1 if cost.prefill else 0
        if not cost.prefill:
            self._seconds = _smoothed(self._seconds, seconds)
            self._rows = _smoothed(self._rows, cost.tokens)
            self._outputs = _smoothed(self._outputs, cost.committed_tokens)
        elif self._row_seconds and seconds > 2 * self._seconds:
            # It falls slowly: a short prompt's rows are cheaper than the long one's that follow.
            now = seconds / cost.tokens
            self._row_seconds = max(now, self._row_seconds + _FALL * (now - self._row_seconds))
        elif not self._row_seconds or self._was_full(cost):
            # A step with a few rows is bound by reading the weights, and says little about a row.
            self._row_seconds = seconds / cost.tokens

    def wish(self, *, decoding: bool) -> Pace:
        """`decoding` says whether a stream waits for the next step."""
        own: dict[str, float] = {}
        if decoding:
            rests = self._steps_since_rest >= _STEPS_BETWEEN_RESTS or not self._seconds
            own["prompt_tokens"] = 0 if rests else self._prompt_tokens
        if self._outputs and self._draft_token_seconds:
            in_a_step = self._seconds / self._draft_token_seconds
            own["draft_tokens"] = max(_DRAFT_STRETCH * in_a_step, _FEWEST_DRAFT_TOKENS)
            own["draft_tokens_an_output"] = in_a_step / self._outputs
        return Pace(**own)

    @property
    def _prompt_tokens(self) -> float:
        if not self._row_seconds:
            return math.inf
        return max(_STRETCH * self._seconds / self._row_seconds - self._rows, _FEWEST_TOKENS)

    def _was_full(self, cost: StepCost) -> bool:
        return cost.tokens >= self._prompt_tokens / 2

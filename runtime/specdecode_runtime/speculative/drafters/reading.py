"""Decides whether a prompt is worth a draft model's reading, and how long a tail of it.

The read is weighed against the time that the rest of the answer will take, which `Pace` gives in
tokens that the draft could read meanwhile. A fixed policy always reads the whole text.
"""

import math

from specdecode_runtime.core.request import Request
from specdecode_runtime.speculative.base import DraftStep

SHORTEST_TAIL = 192
_USUAL_SHARE = 0.06
"""Of the answer's time. Twice the context raises acceptance by about as much."""
_LARGEST_SHARE = 0.5
"""A read that takes longer could not be won back, even at twice the speed of plain decoding."""
_ALWAYS_READ = 32
"""So few tokens cost no more than the pass that they join."""
_SMOOTHING = 0.1


class ReadingPolicy:
    def __init__(self) -> None:
        self._usual_answer = 256.0
        """A running mean of lengths, since most requests end long before their `max_tokens`."""

    def tail(self, request: Request, step: DraftStep) -> float:
        """How many of the last tokens to read."""
        return max(_USUAL_SHARE * self.answer_time(request, step), SHORTEST_TAIL)

    def pays(self, request: Request, unread: int, step: DraftStep) -> bool:
        return unread <= max(_ALWAYS_READ, _LARGEST_SHARE * self.answer_time(request, step))

    def answer_time(self, request: Request, step: DraftStep) -> float:
        if not step.band.node_prices:
            return math.inf
        to_come = min(
            request.limit - len(request.tokens), max(self._usual_answer, request.generated)
        )
        return to_come * step.pace.draft_tokens_an_output

    def note_answer(self, request: Request) -> None:
        self._usual_answer += _SMOOTHING * (request.generated - self._usual_answer)

"""Turns tokens into text as they come, and finds stop strings. A token's cost is constant."""

import codecs
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from specdecode_runtime.engine.messages import Logprobs


@dataclass(slots=True)
class Token:
    id: int
    data: bytes
    """What it adds to the text, which may be part of a character."""
    logprobs: Logprobs | None = None
    hidden_state: list[float] | None = None
    drafted: bool = False
    offset: int = 0
    """Where it starts in the text, in characters."""


class Detokenizer:
    """Releases text and its tokens together, once they cannot be part of a stop string."""

    def __init__(self, stops: Iterable[str] = (), *, offset: int = 0) -> None:
        self.stopped = False
        self._stops = sorted(stop.encode() for stop in stops)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = offset
        self._waiting: deque[Token] = deque()
        self._waiting_bytes = 0
        self._suspect = b""
        """The longest end of the text that a stop string starts with."""

    def add(self, token: Token) -> None:
        """Call no more once `stopped`. Token by token, so that a step's size cannot matter."""
        self._waiting.append(token)
        self._waiting_bytes += len(token.data)
        if not self._stops:
            return
        tail = self._suspect + token.data
        if starts := [start for stop in self._stops if (start := tail.find(stop)) >= 0]:
            self._cut(len(tail) - min(starts))
            return
        while tail and not self._starts_a_stop(tail):
            tail = tail[1:]
        self._suspect = tail

    def release(self, *, final: bool) -> tuple[str, list[Token]]:
        held = 0 if final else len(self._suspect)
        texts, tokens = [], []
        while self._waiting and self._waiting_bytes - len(self._waiting[0].data) >= held:
            token = self._waiting.popleft()
            self._waiting_bytes -= len(token.data)
            text = self._decoder.decode(token.data)
            token.offset = self._offset
            self._offset += len(text)
            texts.append(text)
            tokens.append(token)
        if final:
            texts.append(self._decoder.decode(b"", final=True))
        return "".join(texts), tokens

    def _starts_a_stop(self, text: bytes) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)

    def _cut(self, count: int) -> None:
        """Drops the last `count` bytes. A token that straddles the cut keeps its first part."""
        self.stopped = True
        self._waiting_bytes -= count
        while count and len(self._waiting[-1].data) <= count:
            count -= len(self._waiting.pop().data)
        if count:
            self._waiting[-1].data = self._waiting[-1].data[:-count]

"""Chat requests whose every chunk is timed, and long prompts cut down to a size."""

import json
import time
from bisect import bisect
from dataclasses import dataclass, field

import httpx

from specdecode_runtime.bench.isolation import new_salt
from specdecode_runtime.checkpoint.source import resolve
from specdecode_runtime.prompts import user_message
from specdecode_runtime.server.text.tokenizer import Tokenizer


@dataclass
class Stream:
    """Another thread may watch `arrivals` grow, and set `is_wanted` to end the request."""

    url: str
    prompt: str
    max_tokens: int
    salt: str = field(default_factory=new_salt)
    is_wanted: bool = True
    sent: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    """One for each step that gave tokens."""
    tokens: list[int] = field(default_factory=list)
    prompt_tokens: int = 0

    def run(self, *, ignore_eos: bool = False) -> "Stream":
        body = {
            "messages": [user_message(self.prompt)],
            "max_tokens": self.max_tokens,
            "temperature": 0,
            "ignore_eos": ignore_eos,
            "cache_salt": self.salt,
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        with httpx.Client(timeout=None) as http:
            self.sent = time.perf_counter()
            with http.stream("POST", f"{self.url}/v1/chat/completions", json=body) as reply:
                for line in reply.raise_for_status().iter_lines():
                    if not self.is_wanted:
                        break
                    if line.startswith("data: {"):
                        self._take(json.loads(line.removeprefix("data: ")))
        return self

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def seconds(self) -> float:
        return self.arrivals[-1] - self.sent

    @property
    def decoding_rate(self) -> float:
        return (len(self.tokens) - 1) / (self.arrivals[-1] - self.arrivals[0])

    @property
    def prefill_rate(self) -> float:
        return self.prompt_tokens / self.first_token_seconds

    def _take(self, event: dict) -> None:
        if usage := event.get("usage"):
            self.prompt_tokens = usage["prompt_tokens"]
        if tokens := [
            each for choice in event["choices"] for each in choice.get("token_ids") or ()
        ]:
            self.arrivals.append(time.perf_counter())
            self.tokens += tokens


def shortened(prompt: str, tokens: int, model: str) -> str:
    """The document's first tokens, and then the task, which is the prompt's last paragraph."""
    tokenizer = Tokenizer(resolve(model), ())
    document, _, task = prompt.rpartition("\n\n")
    words = document.split(" ")

    def joined(count: int) -> str:
        return f"{' '.join(words[:count])}\n\n{task}"

    def length(count: int) -> int:
        return len(tokenizer.encode(joined(count), add_special_tokens=False))

    return joined(bisect(range(len(words)), tokens, key=length))

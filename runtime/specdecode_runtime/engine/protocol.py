"""Messages between the API process and its engine process, over a private socket pair."""

import pickle
import struct
from dataclasses import dataclass, field

from specdecode_control.drafts import Drafts
from specdecode_control.failures import LoadError
from specdecode_control.policy import Policy
from specdecode_control.stats import Stats
from specdecode_runtime.engine.messages import Job, Output

HEADER = struct.Struct("!Q")


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


@dataclass(frozen=True)
class Abort:
    id: str


@dataclass(frozen=True)
class Flush:
    pass


@dataclass(frozen=True)
class Call:
    """A change that the caller waits for."""

    number: int
    change: Policy | Drafts | Flush


Command = Job | Abort | Call


@dataclass
class Update:
    outputs: list[Output] = field(default_factory=list)
    replies: dict[int, LoadError | None] = field(default_factory=dict)
    """By call number."""
    stats: Stats | None = None

"""The messages between the API process and rank 0, and between rank 0 and the other ranks.

The API process sends a `Start` and then `Command`s, and gets `Update`s back. Those are pickled and
sent with their length, over a private socket pair. Rank 0 turns commands into `Instruction`s, which
it broadcasts in a `StepInput`, and each rank answers with a `StepOutput`.
"""

import pickle
import struct
import sys
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from specdecode_control.drafts import Draft, Drafts
from specdecode_control.failures import LoadError
from specdecode_control.policy import Policy
from specdecode_control.stats import Stats
from specdecode_runtime.core.config import EngineConfig
from specdecode_runtime.core.messages import EngineOutput, EngineRequest
from specdecode_runtime.core.pace import UNTIMED, Pace

RANK_COMMAND = sys.executable, "-P", "-m", "specdecode_runtime.executor.process"
"""Takes the socket's file descriptor."""
HEADER = struct.Struct("!Q")


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


def read_frame(stream: BinaryIO) -> Any:
    (size,) = HEADER.unpack(stream.read(HEADER.size))
    return pickle.loads(stream.read(size))


@dataclass(frozen=True)
class Start:
    """The first message to a rank's process. The ranks of one node meet in `meeting_file`."""

    config: EngineConfig
    rank: int
    meeting_file: str = ""


@dataclass(frozen=True)
class Abort:
    id: str


@dataclass(frozen=True)
class Flush:
    """Empties the prefix cache and the n-gram corpus."""

    pass


@dataclass(frozen=True)
class Calibrate:
    """Times the target's forward pass at several sizes, for the tuner."""

    pass


@dataclass(frozen=True)
class Call:
    """A change that the caller waits for."""

    number: int
    change: Policy | Drafts | Flush | Calibrate


Command = EngineRequest | Abort | Call


@dataclass
class Update:
    """What rank 0 tells the API process after a step, or after it has handled commands."""

    outputs: list[EngineOutput] = field(default_factory=list)
    replies: dict[int, LoadError | None] = field(default_factory=dict)
    """By the number of a `Call`: its error, or None if it succeeded."""
    stats: Stats | None = None


@dataclass(frozen=True)
class Assignment:
    """Gives a request to the ranks with that expert-parallel rank."""

    request: EngineRequest
    expert_rank: int
    grammar: int | None = None
    """The number of a `Compile` that has finished."""


@dataclass(frozen=True)
class Compile:
    """Has the ranks with that expert-parallel rank compile a grammar in the background."""

    number: int
    source: str
    expert_rank: int


@dataclass(frozen=True)
class Discard:
    """Frees what a `Compile` made. The requests that have it keep it."""

    number: int


@dataclass(frozen=True)
class Drop:
    """Drops a draft on all ranks, after its drafter has failed on some."""

    draft: Draft
    cause: str


@dataclass(frozen=True)
class Drain:
    """No request is open, so no step will come to finish the passes of those that were aborted."""


@dataclass(frozen=True)
class Load:
    """Starts to load drafts in the background, and cancels any load that is under way."""

    drafts: Drafts


@dataclass(frozen=True)
class Pin:
    """Tells the other ranks which commit of a draft to download."""

    draft: Draft
    pinned: Draft
    """The same draft, with the commits that rank 0 has downloaded as its revisions."""


@dataclass(frozen=True)
class Loaded:
    """The end of a load. As a rank's report, it is that rank's result. As an instruction, it is the
    replica's, and the ranks install the drafts unless it holds a failure."""

    failure: LoadError | None


@dataclass(frozen=True)
class Refit:
    """Resizes the KV cache if need be: for the drafts that are loading, or after one has gone."""

    pass


Instruction = (
    Assignment
    | Abort
    | Compile
    | Discard
    | Policy
    | Flush
    | Calibrate
    | Drop
    | Drain
    | Load
    | Pin
    | Loaded
    | Refit
)


@dataclass(frozen=True)
class StepInput:
    """What all ranks do next: follow the instructions, and then run one engine step if `step`."""

    instructions: list[Instruction]
    step: bool
    wants_stats: bool
    pace: Pace = UNTIMED


@dataclass
class StepOutput:
    """One rank's answer to a `StepInput`. Only tensor rank 0 sends outputs and statistics."""

    loaded: Loaded | None
    compiled: dict[int, str | None]
    """The grammars that have finished since the last report, each with its error."""
    drops: list[Drop]
    outputs: list[EngineOutput] = field(default_factory=list)
    stats: Stats | None = None
    """Its counters for each draft hold only what has happened since the last ones."""
    wished_pace: Pace | None = None
    wants_refit: bool = False
    delays_refit: bool = False

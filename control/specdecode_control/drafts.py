"""Which drafter an engine runs."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from specdecode_control._document import Document, require_range

MAX_MATCH_WINDOW = 64
MAX_BREADTH = 32
MAX_BRANCH_LENGTH = 63
MIN_NGRAM_CAPACITY = 256
MAX_NGRAM_CAPACITY = 100_000_000


class Algorithm(StrEnum):
    NONE = "NONE"
    NGRAM = "NGRAM"
    STANDALONE = "STANDALONE"

    @property
    def needs_model(self) -> bool:
        return self not in (Algorithm.NONE, Algorithm.NGRAM)


@dataclass(frozen=True, kw_only=True)
class NgramSettings(Document):
    min_match_window: int = 1
    max_match_window: int = 12
    min_breadth: int = 1
    """Children that a node may have after the longest match."""
    max_breadth: int = 10
    """Children that a node may have after the shortest match."""
    branch_length: int = 18
    """The most tokens drafted along one branch."""
    capacity: int = 1_000_000
    """Tokens of earlier outputs that are kept. The oldest go first."""
    scope: Literal["shared", "request"] = "shared"
    """With `request`, a request drafts from its own text alone."""

    def __post_init__(self) -> None:
        require_range("maxMatchWindow", self.max_match_window, 1, MAX_MATCH_WINDOW)
        require_range("minMatchWindow", self.min_match_window, 1, self.max_match_window)
        require_range("maxBreadth", self.max_breadth, 1, MAX_BREADTH)
        require_range("minBreadth", self.min_breadth, 1, self.max_breadth)
        require_range("branchLength", self.branch_length, 1, MAX_BRANCH_LENGTH)
        require_range("capacity", self.capacity, MIN_NGRAM_CAPACITY, MAX_NGRAM_CAPACITY)


@dataclass(frozen=True, kw_only=True)
class Draft(Document):
    algorithm: Algorithm
    source: str | None = None
    """The draft model: a hub name, `hf://org/name[@revision]`, a folder or `file:///folder`."""
    quantization: Literal["auto", "none", "int8"] = "auto"
    """`auto` is int8 on a CPU and none on a GPU."""
    ngram: NgramSettings = NgramSettings()

    def __post_init__(self) -> None:
        if self.algorithm.needs_model and not self.source:
            raise ValueError(f"{self.algorithm} needs a draft model, and none was given")
        if not self.algorithm.needs_model and (self.source or self.quantization != "auto"):
            raise ValueError(f"{self.algorithm} uses no draft model; did you mean STANDALONE?")
        if self.algorithm is not Algorithm.NGRAM and self.ngram != NgramSettings():
            raise ValueError(f"n-gram settings have no effect on {self.algorithm}")

    @property
    def name(self) -> str:
        """The key of this draft in `Stats.acceptance`."""
        return f"{self.algorithm}:{self.source}" if self.source else self.algorithm.value


@dataclass(frozen=True, kw_only=True)
class Drafts(Document):
    """The body of `PUT /drafts`, and the ConfigMap's `drafts.json`."""

    version: Literal[1] = 1
    stable: Draft


NO_DRAFTS = Drafts(stable=Draft(algorithm=Algorithm.NONE))

"""The interface between the engine and a drafter, which vLLM calls a proposer.

In each step the engine calls `propose` before the target's forward pass, and `observe` after the
tokens have been sampled. It calls `release` when a request finishes or is preempted. Only `propose`
is required. A drafter may make its trees in any way: level by level, a whole block in one pass, or
on the host. The target samples its own token at every node, so a drafter cannot change an answer,
only how fast it comes. registry.py says how to add one.

With overlapped scheduling, `propose` is called while the previous step is still in flight.
`request.tokens` then lacks that step's tokens, of which there are at least one and at most
`request.ahead`. A drafter has two ways to deal with that:

- It drafts from `request.tokens`, deeper by `request.ahead` levels, and passes the trees through
  `step.in_flight.advance`. That is the simple way, and drafters/ngram.py takes it.
- It builds on the tokens in flight on the device, where they are `step.in_flight.accepted`. That
  wastes no guess, and drafters/tree_builder.py does it for any draft model.

With pipeline stages, other requests' steps may be proposed before this one is observed.

Reading a device tensor on the host would wait for the step in flight, so a drafter does that only
where `step.may_read` is set.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from specdecode_control.policy import Band
from specdecode_kernels.trees.interface import MAX_NODES, Accepted, DraftTrees
from specdecode_runtime.core.in_flight import InFlightTokens
from specdecode_runtime.core.pace import UNTIMED, Pace
from specdecode_runtime.core.request import Request, ScheduledRequest
from specdecode_runtime.core.span import Span
from specdecode_runtime.core.streams import Download, Mark, integers
from specdecode_runtime.runner.graphs.replay import GraphCapture
from specdecode_runtime.runner.model_runner import ModelRunnerOutput
from specdecode_runtime.runner.target import Target

EarlyExit = Callable[["DraftStep", Sequence[Request], DraftTrees, Tensor], list[int]]
"""Takes the growing trees and their frontiers, and says how many frontier nodes of each are worth
expanding at the step's prices. It reads the device."""


class PromptReading:
    """What a drafter spends on prompts in one step. The tuner and a canary count it apart from
    drafting, since it comes once for each request."""

    def __init__(self, device: torch.device) -> None:
        self.tokens = 0
        self._device = device
        self._marks: list[tuple[Mark, Mark]] = []

    @contextmanager
    def timing(self, tokens: int) -> Iterator[None]:
        started = Mark(self._device)
        yield
        self.tokens += tokens
        self._marks.append((started, Mark(self._device)))

    @property
    def seconds(self) -> float:
        """Once the step has been committed."""
        return sum(ended.since(started) for started, ended in self._marks)


@dataclass(frozen=True, kw_only=True)
class DraftStep:
    scheduled: Sequence[ScheduledRequest]
    """The step's requests. Those with a `depth` above zero want a tree of at most that depth. The
    others are in prefill, and are listed for a drafter that keeps a KV cache of its own."""
    band: Band
    """The bounds of each tree. Nodes beyond them are pruned before verification."""
    in_flight: InFlightTokens
    may_read: bool
    """Whether the host may read the device. If so, no step is in flight."""
    prompt_reading: PromptReading
    pace: Pace = UNTIMED
    early_exit: EarlyExit | None = None


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """A drafter's trees for one step. A block of guesses is a chain, with the parents -1, 0,
    1..."""

    trees: DraftTrees
    """They have at most `MAX_NODES` columns, and hold only token ids that the target has. A score
    is the drafter's own probability for the node's whole path. A rough one will do, since the tree
    policy learns how far to trust it."""
    requests: Sequence[Request]
    """One for each row of `trees`. A request with no guess is left out."""
    sizes: Sequence[int]
    """For each tree, an upper bound on its nodes that the host knows without reading the device.
    The count of columns is always one. With overlapped scheduling, each node costs a row."""
    passes: Sequence[int]
    """For each tree, the forward passes that drafted it: one for a block, and one a level for an
    autoregressive draft. The tuner divides the time spent drafting by these."""

    def __post_init__(self) -> None:
        """An error here drops the draft. Later on, the same mistake would stop the engine."""
        rows, columns = self.trees.tokens.shape
        if not rows == len(self.requests) == len(self.sizes) == len(self.passes) > 0:
            raise ValueError("a proposal needs one request, size and count of passes for each tree")
        if not 1 <= min(self.sizes) <= max(self.sizes) <= columns <= MAX_NODES:
            raise ValueError(
                f"a proposal needs 1 <= sizes <= columns <= {MAX_NODES}, "
                f"and has the sizes {list(self.sizes)} in {columns} columns"
            )


@dataclass(frozen=True, kw_only=True)
class VerifiedStep:
    """A step whose tokens have been sampled on the device. The previous one has been committed."""

    scheduled: Sequence[ScheduledRequest]
    """The step's requests that are still running."""
    replays: Sequence[ScheduledRequest]
    """What the target computed again because `Drafter.replays` asked for it."""
    spans: Sequence[Span]
    """The spans of the target's forward pass, in the order of its rows."""
    forward: ModelRunnerOutput
    rows: Mapping[Request, int]
    """Each request's row of `accepted`. A request in the middle of its prefill has none."""
    accepted: Accepted | None
    results: Download
    """The counts, tokens and rows of `accepted`, on their way to the host."""
    may_read: bool

    @property
    def aux_hidden_states(self) -> Mapping[int, Tensor]:
        """The target's auxiliary hidden states, by layer, with a row for each token of the pass."""
        return self.forward.states.aux_hidden_states

    def new_tokens(self, request: Request) -> list[int]:
        """The tokens that the step gave the request. This reads the device."""
        counts, tokens, *_ = self.results.result()
        row = self.rows[request]
        return list(tokens[row][: counts[row]])

    @cached_property
    def kept_rows(self) -> tuple[Tensor, Tensor]:
        """The rows of the forward pass that became text, and the KV slot in which each has ended
        up.

        Only the device knows how long each accepted path is. So every path is padded to one length,
        and the padding is sent to the scratch slot.
        """
        forward, start, known = self.forward, 0, list[int]()
        for span in self.spans:
            known += range(start, start + len(span.tokens) - span.outputs)
            start += len(span.tokens)
        slots = forward.of_all_rows(lambda batch: batch.layout.slots)
        rows = integers(known, slots.device)
        if self.accepted is None:
            return rows, slots[rows]
        nodes = self.accepted.rows.flatten()
        nodes = nodes if forward.output_rows is None else forward.output_rows[nodes]
        destinations = self.accepted.destinations.flatten()
        return torch.cat([rows, nodes]), torch.cat([slots[rows], destinations])


class Drafter(ABC):
    """A drafter owns all of its state. It can be loaded while requests are running, so it may first
    meet a request at any point, and must then catch up with its text.

    If a method raises, the draft is dropped and decoding goes on. Only `propose` may use
    collectives, as faults.py explains.
    """

    aux_layers: tuple[int, ...] = ()
    """The target's layers whose input `observe` needs as auxiliary hidden states."""
    room = 0
    """The KV slots that it needs after a request's text, however small the tree."""
    is_behind = False
    """Whether a request got no tree in the last step, because the drafter was still catching up."""

    @abstractmethod
    def propose(self, step: DraftStep) -> Proposal | None:
        """Gives None if it has no guess. It is not called while the tuner has paused drafting."""

    def observe(self, step: VerifiedStep) -> None:  # noqa: B027
        """Is called after every step, even during a pause or another draft's turn."""

    def release(self, request: Request, *, finished: bool) -> None:  # noqa: B027
        """The request is about to lose its pages. Unless it has finished, it may come back."""

    def replays(self, scheduled: Sequence[ScheduledRequest]) -> list[ScheduledRequest]:
        """Earlier tokens that the target should compute again in this step, because the drafter
        lacks their auxiliary hidden states."""
        return []

    def flush(self) -> None:  # noqa: B027
        """Forgets what finished requests left behind, other than in the target's pages."""

    def resize(self, target: Target, capture: GraphCapture | None) -> None:  # noqa: B027
        """The target's cache is empty, and has a new count of slots. All requests have been
        released. A drafter that keeps anything by slot frees it, and allocates it again."""

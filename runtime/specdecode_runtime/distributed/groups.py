"""The process groups of a replica, and the few collectives that the model needs.

A replica's ranks form a grid. A tensor group splits each matrix, and its ranks serve the same
requests. An expert group splits the experts, and its ranks serve different requests. A `Group` of
one rank skips its collectives, so the same code runs without torch.distributed.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from specdecode_kernels.interface import LinearBackend
from specdecode_kernels.reference.sum_parts import scale_and_add
from specdecode_kernels.sgl.all_reduce import CustomAllReduce

# torch 2.13 has renamed it, and warns of the old name.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)

_COLLECTIVE_BYTES = 1 << 20
"""An estimate of what a link moves in the time that one more collective takes to start.

To sum B bytes on n ranks, each receives (n - 1) B by one gather, or 2 (n - 1) B / n by an
all-to-all and a gather, as in a ring all-reduce. The latter is taken where it saves more than this.
"""


class Stopwatch:
    """Time that the host has spent waiting on other ranks in mid-forward."""

    def __init__(self) -> None:
        self.seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started


@contextmanager
def _registered(hooks: list[Callable[[], None]], hook: Callable[[], None]) -> Iterator[None]:
    hooks.append(hook)
    try:
        yield
    finally:
        hooks.remove(hook)


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    handle: dist.ProcessGroup | None = None
    waits: Stopwatch = field(default_factory=Stopwatch)
    deterministic: bool = True
    host_twin: "Group | None" = None
    """For a group on GPUs: the same ranks, on the host."""
    checks: list[Callable[[], None]] = field(default_factory=list)
    after_sums: list[Callable[[], None]] = field(default_factory=list)
    custom_all_reduce: CustomAllReduce | None = None
    """Without `deterministic`, it replaces NCCL's for the sizes that it takes."""

    @property
    def on_host(self) -> "Group":
        """The same ranks, for small messages that wait for no GPU and run no `checks`."""
        return self.host_twin or Group(self.rank, self.size, self.handle, self.waits)

    def checking(self, check: Callable[[], None]) -> AbstractContextManager[None]:
        """Calls `check` just before each collective. If it raises, that does not take place."""
        return _registered(self.checks, check)

    def after_each_sum(self, call: Callable[[], None]) -> AbstractContextManager[None]:
        """Calls `call` after the last collective of each `sum` that has any."""
        return _registered(self.after_sums, call)

    def share(self, total: int, rank: int | None = None) -> slice:
        """A rank's part of `total` items, as even as can be. By default, this one's."""
        rank = self.rank if rank is None else rank
        return slice(rank * total // self.size, (rank + 1) * total // self.size)

    def gather(self, x: Tensor) -> Tensor:
        """[ranks, *x.shape]: every rank's `x`, which must be of one shape."""
        if self.size == 1 or not x.numel():
            return x.expand(self.size, *x.shape)
        # Gloo takes the parts only end to end, and not stacked as NCCL also would.
        own, parts = x.contiguous().view(-1), x.new_empty(self.size * x.numel())
        self._run(_all_gather, parts, own, self.handle)
        return parts.view(self.size, *x.shape)

    def sum(
        self,
        x: Tensor,
        kernels: LinearBackend,
        *,
        scale: float = 1.0,
        residual: Tensor | None = None,
    ) -> Tensor:
        """(the sum of every rank's `x`) * scale + residual. It may overwrite `x`.

        All ranks must give the same `residual`. By default a kernel adds in rank order, since the
        order of a library's all-reduce depends on where in the batch a row stands, and the result's
        last bits would too.
        """
        if self.size == 1 or not x.numel():
            return scale_and_add(x, scale, residual)
        if not self.deterministic:
            total = kernels.sum_parts(self._all_reduce(x.contiguous())[None], scale, residual)
        elif x.nbytes * (self.size - 1) * (1 - 2 / self.size) <= _COLLECTIVE_BYTES:
            total = kernels.sum_parts(self.gather(x), scale, residual)
        else:
            total = self._sum_in_shares(x, kernels, scale, residual)
        for call in self.after_sums:
            call()
        return total

    def numbers(self, *values: int) -> list[list[int]]:
        """All-gathers a few integers, as a list for each rank. The group must be on the host."""
        return self.gather(torch.tensor(values)).tolist()

    def _sum_in_shares(
        self, x: Tensor, kernels: LinearBackend, scale: float, residual: Tensor | None
    ) -> Tensor:
        """Each rank sums one share of the values, and all gather the results.

        A value meets the same operations as after a gather, so it gets the same bits.
        """
        outbox = self._in_shares(x)
        own_residual = None if residual is None else self._in_shares(residual)[self.rank]
        inbox = torch.empty_like(outbox)
        self._run(dist.all_to_all_single, inbox, outbox, group=self.handle)
        shares = self.gather(kernels.sum_parts(inbox, scale, own_residual))
        return shares.view(-1)[: x.numel()].view(x.shape)

    def _in_shares(self, x: Tensor) -> Tensor:
        """[ranks, share], with zeros at the end where the ranks do not divide the values."""
        flat, lacking = x.contiguous().view(-1), -x.numel() % self.size
        return (pad(flat, (0, lacking)) if lacking else flat).view(self.size, -1)

    def _all_reduce(self, x: Tensor) -> Tensor:
        if self.custom_all_reduce and self.custom_all_reduce.takes(x):
            self._run(self.custom_all_reduce, x, total := torch.empty_like(x))
            return total
        self._run(dist.all_reduce, x, group=self.handle)
        return x

    def _run(
        self, collective: Callable[..., object], *arguments: object, **options: object
    ) -> None:
        for check in self.checks:
            check()
        with self.waits.running():
            collective(*arguments, **options)


ALONE = Group()


@dataclass(frozen=True)
class Ranks:
    """One rank's view of its replica."""

    device: torch.device
    everyone: Group = ALONE
    """All ranks, on the host."""
    stage: Group = ALONE
    """The ranks of this pipeline stage, on the host. Those of the last one step together."""
    tensor: Group = ALONE
    """The ranks that share this one's requests, and split its matrices."""
    expert: Group = ALONE
    """The ranks that hold the other experts, and serve other requests."""
    on_this_node: int = 1
    stages: int = 1
    stage_index: int = 0
    to_next_stage: Group = ALONE
    """This rank and its like on the next stage. The first stage follows the last."""
    from_previous_stage: Group = ALONE

    @property
    def is_last_stage(self) -> bool:
        return self.stage_index == self.stages - 1

    @property
    def waited_seconds(self) -> float:
        return self.tensor.waits.seconds + self.expert.waits.seconds

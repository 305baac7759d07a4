"""What the engine asks of a drafter."""

from collections.abc import Sequence
from typing import Protocol

from specdecode_control.policy import Band
from specdecode_runtime.engine.request import Request, Work
from specdecode_runtime.speculative.tree import Tree


class Drafter(Protocol):
    """Owns its state. It may first meet a request at any point, and must then catch up."""

    def propose(self, plan: Sequence[Work], band: Band) -> list[Tree]:
        """One tree for each item, within its depth and room. Not called during a pause."""

    def observe(self, plan: Sequence[Work]) -> None:
        """Follows every step, once its tokens are committed."""

    def release(self, request: Request, *, finished: bool) -> None:
        """The request has lost its pages. Unless it has finished, it may come back."""

    def flush(self) -> None:
        """Forgets what finished requests left behind."""

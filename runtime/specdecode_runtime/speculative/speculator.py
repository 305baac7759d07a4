"""Stands between the engine and its drafter, so that a drafter's fault costs only speed."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from specdecode_control.drafts import NO_DRAFTS, Drafts
from specdecode_control.policy import NO_SPECULATION, Band
from specdecode_control.stats import DraftState
from specdecode_runtime.engine.request import Request, Work
from specdecode_runtime.speculative.drafter import Drafter
from specdecode_runtime.speculative.tree import NO_TREE, Tree

_log = logging.getLogger(__name__)


class Speculator:
    def __init__(self) -> None:
        self.policy = NO_SPECULATION
        self.state = DraftState(active=NO_DRAFTS)
        self._drafter: Drafter | None = None

    def install(self, drafts: Drafts, drafter: Drafter | None) -> None:
        self._drafter = drafter
        self.state = DraftState(active=drafts)

    def band(self, batch_size: int) -> Band:
        return (self.policy if self._drafter else NO_SPECULATION).band_for(batch_size)

    def propose(self, plan: Sequence[Work], band: Band) -> list[Tree]:
        if self._drafter and band.depth:
            with self._guard():
                return self._drafter.propose(plan, band)
        return [NO_TREE] * len(plan)

    def observe(self, plan: Sequence[Work]) -> None:
        if self._drafter:
            with self._guard():
                self._drafter.observe(plan)

    def release(self, request: Request, *, finished: bool) -> None:
        if self._drafter:
            with self._guard():
                self._drafter.release(request, finished=finished)

    def flush(self) -> None:
        if self._drafter:
            with self._guard():
                self._drafter.flush()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _log.exception("the drafter failed, so decoding goes on without it")
            self._drafter = None
            self.state = DraftState(
                active=NO_DRAFTS,
                loading=self.state.loading,
                failed=self.state.active,
                error=f"DrafterCrashed: {error!r}",
            )

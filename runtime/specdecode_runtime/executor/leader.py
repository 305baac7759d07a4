"""Rank 0's main loop, which turns the API process's commands into instructions for all ranks.

Each turn of the loop reads the commands that have come, has all ranks execute one `StepInput`, and
sends their outputs back as an `Update`. With no request open, it sleeps until a command comes.

All that depends on time or on the order of arrival is decided here, once: which ranks get a request
(placement.py), when its grammar is ready (compilations.py), how many prompt tokens a step reads
(engine/pacer.py), and when a draft has loaded or has taken too long.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import NoReturn

from specdecode_control.drafts import Drafts
from specdecode_control.failures import LoadError, Reason
from specdecode_control.policy import Policy
from specdecode_control.stats import Stats
from specdecode_runtime.core.config import EngineConfig
from specdecode_runtime.core.ledger import Ledger
from specdecode_runtime.core.messages import EngineOutput, EngineRequest
from specdecode_runtime.core.pace import UNTIMED, slowest
from specdecode_runtime.deadline import Deadline
from specdecode_runtime.engine.stats import join_stats
from specdecode_runtime.executor.compilations import Compilations
from specdecode_runtime.executor.messages import (
    Abort,
    Assignment,
    Calibrate,
    Call,
    Command,
    Drain,
    Flush,
    Instruction,
    Load,
    Loaded,
    Refit,
    StepInput,
    StepOutput,
    Update,
)
from specdecode_runtime.executor.placement import Placement
from specdecode_runtime.executor.worker import Worker

_STATS_INTERVAL_SECONDS = 0.1
_LOAD_POLL_SECONDS = 0.02
_COMPILE_POLL_SECONDS = 0.003


@dataclass
class _Loading:
    drafts: Drafts
    calls: list[int]
    deadline: Deadline


class Leader:
    """Other threads only post to the inbox, so the engine changes between steps, on one thread."""

    def __init__(
        self, worker: Worker, config: EngineConfig, send: Callable[[Update], None]
    ) -> None:
        self._worker = worker
        self._config = config
        self._send = send
        self._inbox: SimpleQueue[Command] = SimpleQueue()
        self._instructions: list[Instruction] = []
        self._update = Update()
        self._assigned: set[str] = set()
        """The open requests that a rank has been given."""
        self._placement = Placement(config)
        self._compilations = Compilations(config.parallelism.tensor, self._instruct, self._refuse)
        self._loading: _Loading | None = None
        self._refit_is_wanted = False
        self._pace = UNTIMED
        self._ledger = Ledger()
        self._stats: dict[int, Stats] = {}
        self.first_stats = self._join(
            worker.execute_step(StepInput([], step=False, wants_stats=True))
        )

    def post(self, command: Command) -> None:
        self._inbox.put(command)

    def run(self) -> NoReturn:
        stats_due = 0.0
        while True:
            # Commands get an update of their own, so that the gauges are right during a long step.
            commanded = self._read_inbox() or bool(self._instructions)
            if commanded or not self._assigned:
                self._execute_step(step=False, wants_stats=commanded)
            if self._assigned:
                # The rest of a burst has come by now, and should not wait a whole step.
                due = self._read_inbox() or bool(self._instructions) or time.monotonic() > stats_due
                self._execute_step(step=True, wants_stats=due)
                if due:
                    stats_due = time.monotonic() + _STATS_INTERVAL_SECONDS

    def _read_inbox(self) -> bool:
        """Sleeps while there is nothing to do. Says whether anything came."""
        count = self._inbox.qsize()
        if not (count or self._assigned or self._instructions):
            timeout = _LOAD_POLL_SECONDS if self._loading or self._refit_is_wanted else None
            if self._compilations.has_waiting_requests:
                timeout = _COMPILE_POLL_SECONDS
            with suppress(Empty):
                self._handle(self._inbox.get(timeout=timeout))
                return True
        for _ in range(count):
            self._handle(self._inbox.get())
        return count > 0

    def _execute_step(self, *, step: bool, wants_stats: bool) -> None:
        instructions, self._instructions = self._instructions, []
        update, self._update = self._update, Update()
        reports = self._worker.execute_step(StepInput(instructions, step, wants_stats, self._pace))
        self._pace = slowest(report.wished_pace for report in reports)
        for output in (output for report in reports for output in report.outputs):
            update.outputs.append(output)
            self._placement.observe(output)
            if output.finish:
                self._close(output.id)
        if any(report.stats for report in reports):
            update.stats = self._join(reports)
        # An empty update tells the watchdog that requests which wait for a grammar are not stuck.
        if step or update.stats or self._compilations.has_waiting_requests:
            self._send(update)
        for report in reports:
            self._compilations.report(report.compiled)
        if drops := dict.fromkeys(drop for report in reports for drop in report.drops):
            # A load may count on keeping such a drafter, so it is not finished in this step.
            self._instructions += drops
        elif self._loading:
            self._follow_load(self._loading, reports)
        self._refit_is_wanted = any(report.wants_refit for report in reports)
        if self._refit_is_wanted and not any(report.delays_refit for report in reports):
            self._instructions.append(Refit())

    def _join(self, reports: list[StepOutput]) -> Stats:
        for rank, report in enumerate(reports):
            if report.stats:
                self._stats[rank] = report.stats
                self._ledger.absorb(report.stats)
        stats = self._ledger.entered_in(join_stats(list(self._stats.values())))
        loading = self._loading.drafts if self._loading else None
        return replace(stats, drafts=replace(stats.drafts, loading=loading))

    def _handle(self, command: Command) -> None:
        match command:
            case EngineRequest(grammar=str(source)):
                self._compilations.add(command, source, self._placement.place(command))
            case EngineRequest():
                self._instruct(Assignment(command, self._placement.place(command)))
            case Abort(id):
                self._compilations.abort(id)
                self._instructions.append(command)
                self._close(id)
            case Call(number, Drafts() as drafts):
                self._start_load(drafts, number)
            case Call(number, Policy() as policy) if self._lacks_ranks_for(policy):
                problem = "two-batch overlap needs experts on several ranks"
                self._update.replies[number] = LoadError(Reason.INVALID_SETTINGS, problem)
            case Call(number, Policy() | Flush() | Calibrate() as change):
                self._instructions.append(change)
                self._update.replies[number] = None
                if isinstance(change, Flush):
                    self._placement.flush()

    def _lacks_ranks_for(self, policy: Policy) -> bool:
        overlaps = bool(policy.overlap or policy.overlap_trial_every)
        return overlaps and self._config.parallelism.expert == 1

    def _instruct(self, instruction: Instruction) -> None:
        self._instructions.append(instruction)
        if isinstance(instruction, Assignment):
            self._assigned.add(instruction.request.id)

    def _refuse(self, request: EngineRequest, error: str) -> None:
        self._update.outputs.append(EngineOutput(id=request.id, finish="error", error=error))
        self._close(request.id)
        # An instruction causes an update, which takes the output to the API process.
        self._instructions.append(Abort(request.id))

    def _close(self, request_id: str) -> None:
        self._assigned.discard(request_id)
        self._placement.close(request_id)
        if not self._assigned and self._config.parallelism.pipeline > 1:
            self._instructions.append(Drain())

    def _start_load(self, drafts: Drafts, call: int) -> None:
        if self._loading and self._loading.drafts == drafts:
            self._loading.calls.append(call)
            return
        if self._loading:
            problem = f"a later request asked for {_names(drafts)} before these drafts had loaded"
            self._answer(self._loading, LoadError(Reason.SUPERSEDED, problem))
        self._loading = _Loading(drafts, [call], Deadline(self._config.draft_load_timeout))
        self._instructions.append(Load(drafts))

    def _follow_load(self, loading: _Loading, reports: list[StepOutput]) -> None:
        """Ends the load once all ranks have finished it, one has failed, or its time has run out.

        Only rank 0 keeps time, so all ranks give up in the same step.
        """
        results = [report.loaded for report in reports if report.loaded]
        failure = next((result.failure for result in results if result.failure), None)
        if not failure and len(results) < len(reports):
            if not loading.deadline.has_passed():
                return
            failure = LoadError(
                Reason.LOAD_TIMED_OUT,
                f"{_names(loading.drafts)} did not load in {self._config.draft_load_timeout:g} "
                "seconds; check the way to the hub, or raise --draft-load-timeout",
            )
        self._instructions.append(Loaded(failure))
        self._answer(loading, failure)

    def _answer(self, loading: _Loading, failure: LoadError | None) -> None:
        self._update.replies.update(dict.fromkeys(loading.calls, failure))
        self._loading = None


def _names(drafts: Drafts) -> str:
    return " and ".join(draft.name for draft in drafts.all)

"""Rank 0: turns the API process's commands into rounds, and the ranks' reports into updates."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import NoReturn

from specdecode_control.drafts import Drafts
from specdecode_control.failures import LoadError, Reason
from specdecode_control.policy import Policy
from specdecode_runtime.engine.messages import Job, Output
from specdecode_runtime.engine.protocol import (
    Abort,
    Assignment,
    Calibrate,
    Call,
    Command,
    Flush,
    Load,
    Loaded,
    Order,
    Report,
    Round,
    Update,
)
from specdecode_runtime.engine.tally import join_stats
from specdecode_runtime.engine.worker import Worker
from specdecode_runtime.sampling.grammar import Grammar, GrammarError

_STATS_INTERVAL_SECONDS = 0.1
_LOAD_POLL_SECONDS = 0.02


class Leader:
    """Other threads only post to the inbox, so the engine changes between steps, on one thread."""

    def __init__(self, worker: Worker, send: Callable[[Update], None]) -> None:
        self._worker = worker
        self._send = send
        self._expert_ranks = range(worker.engine.target.ranks.expert.size)
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._orders: list[Order] = []
        self._update = Update()
        self._homes: dict[str, int] = {}
        """Each open job's expert rank."""
        self._open_jobs: Counter[int] = Counter()
        self._loads: list[tuple[Drafts, list[int]]] = []
        """Drafts on their way in, with the calls that wait for each. They load one at a time."""
        self._compiler = ThreadPoolExecutor(1, "grammar-compiler")
        self._compiling: dict[str, Future[Grammar]] = {}
        reports = worker.play(Round([], step=False, wants_stats=True))
        self._stats = {rank: report.stats for rank, report in enumerate(reports) if report.stats}
        self.first_stats = join_stats(list(self._stats.values()))

    def post(self, command: Command) -> None:
        self._inbox.put(partial(self._obey, command))

    def run(self) -> NoReturn:
        stats_due = 0.0
        while True:
            # Apart from the step, so that the gauges are right during a long one.
            commanded = self._read_inbox() or bool(self._orders)
            if commanded or not self._homes:
                self._play(step=False, wants_stats=commanded)
            if self._homes:
                # The rest of a burst has come by now, and should not wait a whole step.
                due = self._read_inbox() or bool(self._orders) or time.monotonic() > stats_due
                self._play(step=True, wants_stats=due)
                if due:
                    stats_due = time.monotonic() + _STATS_INTERVAL_SECONDS

    def _read_inbox(self) -> bool:
        """Sleeps while there is nothing to do. Says whether anything came."""
        count = self._inbox.qsize()
        if not (count or self._homes or self._orders):
            with suppress(Empty):
                self._inbox.get(timeout=_LOAD_POLL_SECONDS if self._loads else None)()
                return True
        for _ in range(count):
            self._inbox.get()()
        return count > 0

    def _play(self, *, step: bool, wants_stats: bool) -> None:
        orders, self._orders = self._orders, []
        update, self._update = self._update, Update()
        reports = self._worker.play(Round(orders, step, wants_stats))
        for output in (output for report in reports for output in report.outputs):
            update.outputs.append(output)
            if output.finish:
                self._close(output.id)
        if fresh := {rank: report.stats for rank, report in enumerate(reports) if report.stats}:
            self._stats |= fresh
            stats = join_stats(list(self._stats.values()))
            loading = self._loads[-1][0] if self._loads else None
            update.stats = replace(stats, drafts=replace(stats.drafts, loading=loading))
        if step or fresh:
            self._send(update)
        if all(report.loaded for report in reports):
            self._finish_load(reports)

    def _obey(self, command: Command) -> None:
        match command:
            case Job(grammar=str(source)):
                future = self._compiler.submit(self._worker.engine.grammars.compile, source)
                self._compiling[command.id] = future
                assign = partial(self._assign_compiled, command, future)
                future.add_done_callback(lambda _: self._inbox.put(assign))
            case Job():
                self._assign(command)
            case Abort(id):
                if compiling := self._compiling.pop(id, None):
                    compiling.cancel()
                self._close(id)
                self._orders.append(command)
            case Call(number, Drafts() as drafts):
                self._queue_load(drafts, number)
            case Call(number, Policy() as policy) if self._lacks_ranks_for(policy):
                problem = "two-batch overlap needs experts on several ranks"
                self._update.replies[number] = LoadError(Reason.INVALID_SETTINGS, problem)
            case Call(number, Policy() | Flush() | Calibrate() as change):
                self._orders.append(change)
                self._update.replies[number] = None

    def _lacks_ranks_for(self, policy: Policy) -> bool:
        return len(self._expert_ranks) == 1 and bool(policy.overlap or policy.overlap_trial_every)

    def _assign(self, job: Job) -> None:
        home = self._homes[job.id] = min(self._expert_ranks, key=self._open_jobs.__getitem__)
        self._open_jobs[home] += 1
        self._orders.append(Assignment(job, home))

    def _assign_compiled(self, job: Job, grammar: Future[Grammar]) -> None:
        if not self._compiling.pop(job.id, None):
            return
        try:
            self._worker.compiled[job.id] = grammar.result()
        except (GrammarError, ValueError) as error:
            self._update.outputs.append(Output(id=job.id, finish="error", error=str(error)))
        else:
            self._assign(job)

    def _close(self, job_id: str) -> None:
        if job_id in self._homes:
            self._open_jobs[self._homes.pop(job_id)] -= 1

    def _queue_load(self, drafts: Drafts, call: int) -> None:
        if self._loads and self._loads[-1][0] == drafts:
            self._loads[-1][1].append(call)
            return
        self._loads.append((drafts, [call]))
        if len(self._loads) == 1:
            self._orders.append(Load(drafts))

    def _finish_load(self, reports: list[Report]) -> None:
        _, calls = self._loads.pop(0)
        failures = (report.loaded.failure for report in reports if report.loaded)
        failure = next(filter(None, failures), None)
        self._orders.append(Loaded(failure))
        self._update.replies.update(dict.fromkeys(calls, failure))
        if self._loads:
            self._orders.append(Load(self._loads[0][0]))

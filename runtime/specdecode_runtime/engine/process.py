"""The engine's own process. It steps while it has work, and sleeps otherwise."""

import gc
import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any, BinaryIO

import torch

from specdecode_control.drafts import Draft, Drafts
from specdecode_control.failures import LoadError, Reason
from specdecode_control.policy import Policy
from specdecode_control.stats import DraftState
from specdecode_runtime.engine.engine import Engine
from specdecode_runtime.engine.messages import Job, Output
from specdecode_runtime.engine.protocol import HEADER, Abort, Call, Command, Flush, Update, frame
from specdecode_runtime.logs import configure_logging
from specdecode_runtime.sampling.grammar import Grammar, GrammarError
from specdecode_runtime.speculative.drafter import Drafter

_log = logging.getLogger("specdecode_runtime.engine")

_STATS_INTERVAL_SECONDS = 0.1


class _Loop:
    """Other threads only post to the inbox, so the engine changes between steps, on one thread."""

    def __init__(self, engine: Engine, connection: socket.socket) -> None:
        self._engine = engine
        self._connection = connection
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._update = Update()
        self._loader = ThreadPoolExecutor(1, "draft-loader")
        self._loads: list[tuple[Drafts, list[int]]] = []
        """Drafts on their way in, with the calls that wait for each."""
        self._compiler = ThreadPoolExecutor(1, "grammar-compiler")
        self._compiling: dict[str, Future[Grammar]] = {}

    def post(self, command: Command) -> None:
        self._inbox.put(partial(self._obey, command))

    def run(self) -> None:
        engine, stats_due = self._engine, 0.0
        while True:
            commanded = not engine.busy or not self._inbox.empty()
            if not engine.busy:
                self._inbox.get()()
            for _ in range(self._inbox.qsize()):
                self._inbox.get()()
            if commanded:  # Before the step, so that the gauges are right during a long one.
                self._send(with_stats=True)
            if engine.busy:
                outputs = self._update.outputs = engine.step()
                due = time.monotonic() > stats_due or any(output.finish for output in outputs)
                self._send(with_stats=due)
                if due:
                    stats_due = time.monotonic() + _STATS_INTERVAL_SECONDS

    def _send(self, *, with_stats: bool) -> None:
        update, self._update = self._update, Update()
        if with_stats:
            stats = self._engine.stats()
            loading = self._loads[-1][0] if self._loads else None
            update.stats = replace(stats, drafts=replace(stats.drafts, loading=loading))
        self._connection.sendall(frame(update))

    def _obey(self, command: Command) -> None:
        match command:
            case Job(grammar=str(source)):
                future = self._compiler.submit(self._engine.grammars.compile, source)
                self._compiling[command.id] = future
                self._when_done(future, partial(self._add_compiled, command))
            case Job():
                self._add(command, lambda: None)
            case Abort(id):
                if compiling := self._compiling.pop(id, None):
                    compiling.cancel()
                self._engine.end(id)
            case Call(number, Drafts() as drafts):
                self._queue_load(drafts, number)
            case Call(number, Policy() as policy):
                self._engine.speculator.policy = policy
                self._update.replies[number] = None
            case Call(number, Flush()):
                self._engine.flush()
                self._update.replies[number] = None

    def _when_done(self, future: Future[Any], then: Callable[[Future[Any]], None]) -> None:
        future.add_done_callback(lambda done: self._inbox.put(partial(then, done)))

    def _add_compiled(self, job: Job, grammar: Future[Grammar]) -> None:
        if self._compiling.pop(job.id, None):
            self._add(job, grammar.result)

    def _add(self, job: Job, grammar: Callable[[], Grammar | None]) -> None:
        try:
            self._engine.add(job, grammar())
        except (GrammarError, ValueError) as error:
            self._update.outputs.append(Output(id=job.id, finish="error", error=str(error)))

    def _queue_load(self, drafts: Drafts, call: int) -> None:
        if self._loads and self._loads[-1][0] == drafts:
            self._loads[-1][1].append(call)
            return
        self._loads.append((drafts, [call]))
        if len(self._loads) == 1:
            self._start_load()

    def _start_load(self) -> None:
        """One at a time, since each keeps what it can of the drafters that the last one left."""
        missing = self._engine.speculator.missing(self._loads[0][0])
        self._when_done(self._loader.submit(self._engine.load, missing), self._finish_load)

    def _finish_load(self, loading: Future[dict[Draft, Drafter]]) -> None:
        speculator, (drafts, calls) = self._engine.speculator, self._loads[0]
        failure = None
        if error := loading.exception():
            failure = _as_load_error(error)
            speculator.state = replace(speculator.state, failed=drafts, error=str(failure))
        elif set(speculator.missing(drafts)) - set(loading.result()):
            self._start_load()  # A drafter that was to stay has crashed meanwhile.
            return
        elif speculator.state != DraftState(active=drafts):
            speculator.install(drafts, loading.result())
            _log.info("drafting with %s", " and ".join(draft.name for draft in drafts.all))
        self._update.replies.update(dict.fromkeys(calls, failure))
        del self._loads[0]
        if self._loads:
            self._start_load()


def _as_load_error(error: BaseException) -> LoadError:
    if isinstance(error, LoadError):
        return error
    _log.error("loading failed unexpectedly", exc_info=error)
    return LoadError(Reason.MODEL_UNREADABLE, f"loading failed with {error!r}")


def _receive(stream: BinaryIO) -> Any:
    """Ends the process once the API process has gone, whatever else is under way."""
    try:
        (size,) = HEADER.unpack(stream.read(HEADER.size))
        return pickle.loads(stream.read(size))
    except Exception:
        os._exit(0)


def _listen(stream: BinaryIO, loop: Future[_Loop]) -> None:
    while True:
        command = _receive(stream)
        loop.result().post(command)


def main() -> None:
    # A signal to the whole process group must leave the engine to finish the open streams.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    configure_logging()
    torch.set_grad_enabled(False)
    connection = socket.socket(fileno=int(sys.argv[1]))
    stream = connection.makefile("rb")
    config = _receive(stream)
    loop: Future[_Loop] = Future()
    threading.Thread(target=_listen, args=(stream, loop), daemon=True).start()
    try:
        engine = Engine(config)
    except Exception as error:
        connection.sendall(frame(_as_load_error(error)))
        return
    gc.freeze()  # Or each full collection would walk all of torch, in the middle of a step.
    loop.set_result(_Loop(engine, connection))
    connection.sendall(frame((engine.info, engine.stats())))
    try:
        loop.result().run()
    except ConnectionError:
        os._exit(0)
    except BaseException:
        _log.exception("the engine failed")
        os._exit(1)  # A plain exit would wait for a download on the loader's thread.


if __name__ == "__main__":
    main()

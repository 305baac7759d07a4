"""One rank's side of the step loop.

`execute_step` receives rank 0's instructions, applies them to this rank's engine, runs a step and
reports back. All ranks get the same instructions at the same step, which keeps their engines alike.
With pipeline stages, these are the ranks of the last one.

Compiling a grammar and loading a draft are slow, so they run on other threads, and finish at
different times on different ranks. A rank therefore only reports that it is done. The result is put
to use by a later instruction, which rank 0 sends once all have reported.
"""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from specdecode_control.drafts import NO_DRAFTS
from specdecode_control.policy import Policy
from specdecode_control.stats import DraftState
from specdecode_runtime.core.messages import EngineOutput
from specdecode_runtime.distributed.objects import broadcast_object, gather_object
from specdecode_runtime.engine.engine import Engine
from specdecode_runtime.executor.draft_load import DraftLoad
from specdecode_runtime.executor.messages import (
    Abort,
    Assignment,
    Calibrate,
    Compile,
    Discard,
    Drain,
    Drop,
    Flush,
    Instruction,
    Load,
    Loaded,
    Pin,
    Refit,
    StepInput,
    StepOutput,
)
from specdecode_runtime.executor.pins import Pins
from specdecode_runtime.executor.refits import Refits
from specdecode_runtime.sampling.grammar import CompiledGrammar

_log = logging.getLogger(__name__)

# Far more than the cores, so that a small grammar shares them with slow ones and waits for none.
_COMPILER_THREADS = 64


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._ranks = engine.target.ranks
        self._compiler = ThreadPoolExecutor(_COMPILER_THREADS, "grammar-compiler")
        self._compiling: dict[int, Future[CompiledGrammar]] = {}
        self._grammars: dict[int, CompiledGrammar] = {}
        self._wanted = NO_DRAFTS
        self._load: DraftLoad | None = None
        self._refits = Refits(engine.resizer)
        self._pins = Pins(leads=self._ranks.stage.rank == 0)

    def execute_step(self, step_input: StepInput | None) -> list[StepOutput]:
        """Rank 0 passes the input, and gets every rank's output. The others pass None, and sleep
        here until rank 0 has called."""
        if step_input and (pins := self._pins.take_unsent()):  # They precede any newer `Load`.
            step_input = replace(step_input, instructions=[*pins, *step_input.instructions])
        step_input = broadcast_object(self._ranks.stage, step_input)
        outputs = [output for each in step_input.instructions for output in self._handle(each)]
        if step_input.step:
            outputs += self.engine.step(step_input.pace)
        drops = [Drop(*crash) for crash in self.engine.speculator.take_crashes()]
        report = StepOutput(self._load_result(), self._compile_results(), drops)
        report.wants_refit, report.delays_refit = self._refits.report(self._load)
        if self._ranks.tensor.rank == 0:
            report.outputs, report.wished_pace = outputs, self.engine.wished_pace
            if step_input.wants_stats or any(output.finish for output in outputs):
                report.stats = self.engine.stats()
                self.engine.ledger.clear()  # Rank 0 keeps the replica's totals.
        return gather_object(self._ranks.stage, report)

    def _handle(self, instruction: Instruction) -> list[EngineOutput]:
        """Gives the outputs of a request that the engine refuses, or of steps that it commits."""
        engine, own_rank = self.engine, self._ranks.expert.rank
        match instruction:
            case Assignment(request, expert_rank, grammar) if expert_rank == own_rank:
                try:
                    engine.add(request, None if grammar is None else self._grammars[grammar])
                except ValueError as error:
                    return [EngineOutput(id=request.id, finish="error", error=str(error))]
            case Compile(number, source, expert_rank) if expert_rank == own_rank:
                self._compiling[number] = self._compiler.submit(engine.grammars.compile, source)
            case Discard(number):
                self._grammars.pop(number, None)
                if compiling := self._compiling.pop(number, None):
                    compiling.cancel()
            case Abort(id):
                engine.end(id)
            case Drain():
                return engine.drain()
            case Policy():
                engine.speculator.policy = instruction
            case Flush():
                engine.flush()
            case Calibrate():
                engine.calibrate()
            case Drop(draft, cause):
                engine.speculator.drop(draft, cause)
                self._refits.note_leftovers()
            case Load(drafts):
                self._wanted, self._pins = drafts, Pins(leads=self._ranks.stage.rank == 0)
                self._start_load()
            case Pin():
                self._pins.accept(instruction)
            case Loaded():
                self._finish_load(instruction)
                self._refits.note_leftovers()
            case Refit():
                return self._refits.run(self._load)
        return []

    def _compile_results(self) -> dict[int, str | None]:
        errors: dict[int, str | None] = {}
        for number in [number for number, each in self._compiling.items() if each.done()]:
            compiling = self._compiling.pop(number)
            if error := compiling.exception():
                errors[number] = str(error) or repr(error)
            else:
                errors[number], self._grammars[number] = None, compiling.result()
        return errors

    def _start_load(self) -> None:
        self._end_load()
        missing, target = self.engine.speculator.missing(self._wanted), self.engine.target
        self._load = DraftLoad(missing, self.engine.load, target.folder, self._pins, target.budget)

    def _load_result(self) -> Loaded | None:
        load = self._load
        if not (load and load.done):
            return None
        if not load.failure and self.engine.speculator.missing(self._wanted) - load.drafters.keys():
            self._start_load()  # A drafter that was to stay has crashed meanwhile.
            return None
        return Loaded(load.failure)

    def _finish_load(self, result: Loaded) -> None:
        speculator, drafts = self.engine.speculator, self._wanted
        if result.failure:
            speculator.state = replace(speculator.state, failed=drafts, error=str(result.failure))
        elif self._load and speculator.state != DraftState(active=drafts):
            self.engine.install(drafts, self._load.drafters)
            _log.info("drafting with %s", " and ".join(draft.name for draft in drafts.all))
        self._end_load()

    def _end_load(self) -> None:
        if self._load:
            self._load.cancel()
        self._load = None

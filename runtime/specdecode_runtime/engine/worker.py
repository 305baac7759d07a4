"""One rank's part in a round. All ranks get the same orders at the same step."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from specdecode_control.drafts import NO_DRAFTS, Draft
from specdecode_control.failures import as_load_error
from specdecode_control.policy import Policy
from specdecode_control.stats import DraftState
from specdecode_runtime.engine.engine import Engine
from specdecode_runtime.engine.messages import Output
from specdecode_runtime.engine.protocol import (
    Abort,
    Assignment,
    Calibrate,
    Flush,
    Load,
    Loaded,
    Order,
    Report,
    Round,
)
from specdecode_runtime.parallel.mail import announce, collect
from specdecode_runtime.sampling.grammar import Grammar, GrammarError
from specdecode_runtime.speculative.drafter import Drafter

_log = logging.getLogger(__name__)


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.compiled: dict[str, Grammar] = {}
        """By job: grammars that need not be compiled again."""
        self._ranks = engine.target.ranks
        self._loader = ThreadPoolExecutor(1, "draft-loader")
        self._wanted = NO_DRAFTS
        self._loading: Future[dict[Draft, Drafter]] | None = None

    def play(self, round: Round | None) -> list[Report]:
        """Rank 0 gives the round and gets all reports. The others sleep here until it does."""
        round = announce(self._ranks.everyone, round)
        outputs = [refusal for order in round.orders if (refusal := self._obey(order))]
        if round.step:
            outputs += self.engine.step()
        report = Report([], self._load_result(), None)
        if self._ranks.tensor.rank == 0:
            report.outputs = outputs
            if round.wants_stats or any(output.finish for output in outputs):
                report.stats = self.engine.stats()
        return collect(self._ranks.everyone, report)

    def _obey(self, order: Order) -> Output | None:
        engine = self.engine
        match order:
            case Assignment(job, expert_rank):
                grammar = self.compiled.pop(job.id, None)
                try:
                    if expert_rank == self._ranks.expert.rank:
                        engine.add(job, grammar)
                except (GrammarError, ValueError) as error:
                    return Output(id=job.id, finish="error", error=str(error))
            case Abort(id):
                engine.end(id)
            case Policy():
                engine.speculator.policy = order
            case Flush():
                engine.flush()
            case Calibrate():
                engine.calibrate()
            case Load(drafts):
                self._wanted = drafts
                self._start_load()
            case Loaded():
                self._finish_load(order)
        return None

    def _start_load(self) -> None:
        missing = self.engine.speculator.missing(self._wanted)
        self._loading = self._loader.submit(self.engine.load, missing)

    def _load_result(self) -> Loaded | None:
        if not (self._loading and self._loading.done()):
            return None
        if error := self._loading.exception():
            return Loaded(as_load_error(error))
        if set(self.engine.speculator.missing(self._wanted)) - set(self._loading.result()):
            self._start_load()  # A drafter that was to stay has crashed meanwhile.
            return None
        return Loaded(None)

    def _finish_load(self, verdict: Loaded) -> None:
        speculator, drafts = self.engine.speculator, self._wanted
        loading, self._loading = self._loading, None
        if verdict.failure:
            speculator.state = replace(speculator.state, failed=drafts, error=str(verdict.failure))
        elif loading and speculator.state != DraftState(active=drafts):
            speculator.install(drafts, loading.result())
            _log.info("drafting with %s", " and ".join(draft.name for draft in drafts.all))

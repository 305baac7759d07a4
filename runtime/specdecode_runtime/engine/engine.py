"""One rank's engine: it holds the requests, and moves them on one step at a time."""

import logging
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NoReturn

from specdecode_control.drafts import Draft, Drafts
from specdecode_control.failures import LoadError, Reason
from specdecode_control.policy import MAX_TREE_NODES
from specdecode_control.stats import Stats
from specdecode_kernels.backends import BackendUnavailableError
from specdecode_kernels.tree_backends import select_trees
from specdecode_kernels.trees.interface import TreeKernels
from specdecode_runtime.core.config import EngineConfig
from specdecode_runtime.core.ledger import Ledger
from specdecode_runtime.core.messages import EngineInfo, EngineOutput, EngineRequest
from specdecode_runtime.core.pace import UNTIMED, Pace
from specdecode_runtime.core.request import Request
from specdecode_runtime.core.streams import beside_serving
from specdecode_runtime.distributed.groups import Ranks
from specdecode_runtime.distributed.objects import failing_together, require_alike
from specdecode_runtime.distributed.rendezvous import pick_device
from specdecode_runtime.engine.cache_resizer import CacheResizer
from specdecode_runtime.engine.phases import InFlightStep, Phases
from specdecode_runtime.engine.stats import StatsCollector
from specdecode_runtime.runner.graphs.recorder import Recorder
from specdecode_runtime.runner.graphs.selection import select_capture
from specdecode_runtime.runner.hardware import describe_hardware
from specdecode_runtime.runner.model_runner import ModelRunner
from specdecode_runtime.runner.overlap.timeline import Timeline
from specdecode_runtime.runner.target import Target, load_target
from specdecode_runtime.runner.timing import time_passes
from specdecode_runtime.sampling.grammar import CompiledGrammar, Grammar, Grammars
from specdecode_runtime.sampling.processors import LogitsProcessors
from specdecode_runtime.scheduler.scheduler import Scheduler
from specdecode_runtime.speculative.ensemble import Ensemble
from specdecode_runtime.speculative.registry import load_drafter
from specdecode_runtime.speculative.speculator import Speculator

_log = logging.getLogger(__name__)


class Engine:
    def __init__(
        self, config: EngineConfig, ranks: Ranks | None = None, recorder: Recorder | None = None
    ) -> None:
        """One rank's engine. Ranks that share requests must be given the same calls.

        A `recorder` takes the place of CUDA's graphs.
        """
        ranks = ranks or Ranks(pick_device(config.device))
        config = config.resolved_for(ranks.device.type)
        self.target = target = load_target(config, ranks)
        by_default = ranks.device.type == "cuda" and ranks.stages == 1
        overlaps = by_default if config.overlap_schedule is None else config.overlap_schedule
        self._overlaps = overlaps
        self._capture, for_target, passed_over = select_capture(config, target, recorder)
        require_alike(
            ranks.everyone,
            {"overlap_schedule": overlaps, "cuda_graphs": (bool(self._capture), for_target)},
        )
        for fallback in passed_over:
            _log.warning("%s", fallback)
        self._fallbacks = *target.fallbacks, *passed_over
        timeline = Timeline(config.timeline_folder, ranks.everyone.rank)
        with failing_together(ranks.everyone):
            trees = _tree_kernels(target)
            self._runner = ModelRunner(
                target, trees, timeline, self._capture if for_target else None
            )
        self.info = EngineInfo(
            device="cuda" if target.model.kernels.device.type == "cuda" else "cpu",
            kernel_backend=target.model.kernels.name,
            context_length=target.context_length,
            vocab_size=target.model.config.vocab_size,
            precision=f"{target.model.dtype} {config.quantization} {target.cache.dtype}",
        )
        self.ledger = Ledger()
        self.speculator = Speculator(self.ledger, target.ranks.tensor, ranks.stages)
        self.grammars = Grammars(config.folder, self.info.vocab_size, config.eos_token_ids)
        self.scheduler = Scheduler(
            target.cache_manager,
            self.speculator.release,
            max_running=config.max_running_requests,
            chunk_size=config.prefill_chunk,
            stages=ranks.stages,
        )
        self._eos = frozenset(config.eos_token_ids)
        self._processors: dict[Request, LogitsProcessors] = {}
        self._stats = StatsCollector(self.ledger)
        self._phases = Phases(
            target,
            self._runner,
            trees,
            self.scheduler,
            self.speculator,
            self._stats,
            self._processors,
        )
        self._in_flight: InFlightStep | None = None
        self.resizer: CacheResizer | None = None
        if target.budget:
            parts = target, self._runner, self.scheduler, self.speculator, self._capture
            self.resizer = CacheResizer(target.budget, *parts, commit_in_flight=self.drain)
        self._calibration: tuple[tuple[int, float], ...] = ()
        # Memory is reserved for the activations of a chunk and a tree.
        self._most_draft_tokens = max(config.prefill_chunk, MAX_TREE_NODES)
        self._instance = uuid.uuid4().hex

    @property
    def busy(self) -> bool:
        return bool(self._processors) or self._phases.has_passes_in_pipeline

    @property
    def wished_pace(self) -> Pace | None:
        """For the next step, by this rank's clock. An idle rank has no wish."""
        decoding = any(request.decoding for request in self.scheduler.running.values())
        return self._stats.pacer.wish(decoding=decoding) if self.busy else None

    def step(self, pace: Pace = UNTIMED) -> list[EngineOutput]:
        """With overlapped scheduling, it starts a step and gives the outputs of the one before.

        phases.py explains the order. All ranks must be given the same `pace`.
        """
        scheduler, speculator, outputs = self.scheduler, self.speculator, []
        waits = not self._overlaps or speculator.needs_latest_tokens(len(scheduler.running))
        if self._in_flight and (waits or not scheduler.has_room()):
            outputs += self._commit()
        pace = replace(pace, draft_tokens=min(pace.draft_tokens, self._most_draft_tokens))
        scheduled = scheduler.schedule(speculator.begin_step, speculator.room, pace.prompt_tokens)
        launched = self._phases.launch(scheduled, self._in_flight, pace, may_read=waits)
        outputs += self._commit()
        self._in_flight = self._phases.sample(launched)
        if waits:
            outputs += self._commit()
        return outputs

    def drain(self) -> list[EngineOutput]:
        """Commits all steps that are under way, and starts none. All ranks must call it."""
        outputs = self._commit()
        while self._phases.has_passes_in_pipeline:
            self._in_flight = self._phases.sample(self._phases.land())
            outputs += self._commit()
        return outputs

    def serve_earlier_stage(self) -> NoReturn:
        """A pipeline stage other than the last holds no request, and only runs its layers."""
        self._runner.pipeline.serve()

    def add(self, spec: EngineRequest, grammar: CompiledGrammar | None = None) -> None:
        """A grammar that is not passed in is compiled here, which holds up the step loop."""
        self._check(spec)
        if spec.grammar and not grammar:
            grammar = self.grammars.compile(spec.grammar)
        request = Request(spec)
        own = Grammar(grammar, spec.resumed) if grammar else None
        self._processors[request] = LogitsProcessors(request, own, self._eos)
        self.scheduler.add(request)

    def end(self, request_id: str) -> None:
        """Frees a request, finished or not. An unknown one has finished already."""
        if request := self.scheduler.remove(request_id):
            del self._processors[request]
        if not self.busy:
            self._in_flight = None
            self.target.cache_manager.check_idle()

    def load(self, drafts: Iterable[Draft]) -> dict[Draft, Ensemble]:
        """For `install`. May run on another thread."""
        return {draft: self._load(draft) for draft in drafts}

    def use(self, drafts: Drafts) -> list[EngineOutput]:
        """Loads and installs at once, which holds up the step loop.

        Gives the outputs of any step that it had to commit, to resize the cache.
        """
        missing, resizer, outputs = self.speculator.missing(drafts), self.resizer, []
        if resizer:
            outputs += resizer.make_room({each: resizer.budget.memory_of(each) for each in missing})
        self.install(drafts, self.load(missing))
        return outputs + (resizer.reclaim() if resizer else [])

    def install(self, drafts: Drafts, loaded: Mapping[Draft, Ensemble]) -> None:
        if not self.target.cache.keeps_every_token and any(
            each.aux_layers for each in loaded.values()
        ):
            # A new head needs the hidden states of cached prompts, which cannot be replayed here.
            self.target.cache_manager.flush()
        self.speculator.install(drafts, loaded)

    def calibrate(self) -> None:
        self._calibration = time_passes(self.target, self._runner)

    def flush(self) -> None:
        self.target.cache_manager.flush()
        self.speculator.flush()

    def stats(self) -> Stats:
        """Shares its counters with the engine, so it is good until the next step."""
        pool, counted = self.target.pool, self._stats
        # Reading would wait for a step in flight, which brings a copy when it is committed.
        if not self._in_flight:
            self._runner.last_expert_tokens = self._runner.expert_tokens.tolist()
        stats = Stats(
            instance=self._instance,
            device=self.info.device,
            kernel_backend=self.info.kernel_backend,
            hardware=describe_hardware(self.target.ranks.device),
            fallbacks=self._fallbacks + self.target.model.kernels.fallbacks,
            drafts=self.speculator.state,
            policy=self.speculator.policy,
            requests_running=len(self.scheduler.running),
            requests_waiting=len(self.scheduler.waiting),
            kv_pages_total=pool.total,
            kv_pages_used=round(pool.total * self.target.cache_manager.usage),
            prompt_tokens=counted.prompt_tokens,
            cached_prompt_tokens=counted.cached_prompt_tokens,
            generated_tokens=counted.generated_tokens,
            preemptions=self.scheduler.preemptions,
            acceptance={},
            step_costs=(),
            calibration=self._calibration,
            runs_ahead=self._overlaps,
            dispatcher=self.target.dispatcher.name if self.target.dispatcher else None,
            rank_tokens=(counted.computed_tokens,),
            expert_tokens=tuple(self._runner.last_expert_tokens),
        )
        return self.ledger.entered_in(stats)

    def _load(self, draft: Draft) -> Ensemble:
        if not draft.algorithm.needs_model:  # Another load may be recording on the loading stream.
            return load_drafter(draft, self.target)
        with beside_serving(self.target.ranks.device):
            return load_drafter(draft, self.target, self._capture)

    def _check(self, spec: EngineRequest) -> None:
        """A bad request that got as far as a batch would take the others down with it."""
        length, vocab = len(spec.prompt) + spec.max_tokens, self.info.vocab_size
        if not spec.prompt or spec.max_tokens < 0:
            raise ValueError("a request needs a prompt, and max_tokens of zero or more")
        if length > self.info.context_length:
            raise ValueError(f"{length} tokens exceed the context of {self.info.context_length}")
        if spec.resumed and len(spec.resumed) >= spec.max_tokens:
            raise ValueError("a resumed request has no token left to generate")
        texts = spec.prompt, spec.resumed, spec.prediction
        for ids in (*texts, spec.sampling.logit_bias, spec.stop_token_ids):
            if ids and not 0 <= min(ids) <= max(ids) < vocab:
                raise ValueError(f"a token id is outside the vocabulary of {vocab}")
        if spec.id in self.scheduler.running or spec.id in self.scheduler.waiting:
            raise ValueError(f"the request {spec.id} is already here")

    def _commit(self) -> list[EngineOutput]:
        """Of the step in flight, if there is one."""
        step, self._in_flight = self._in_flight, None
        outputs = self._phases.commit(step) if step else []
        for output in outputs:
            if output.finish:
                self.end(output.id)
        return outputs


def _tree_kernels(target: Target) -> TreeKernels:
    try:
        return select_trees(target.model.kernels, target.cache.dtype)
    except BackendUnavailableError as error:
        raise LoadError(Reason.DEVICE_UNAVAILABLE, str(error)) from error

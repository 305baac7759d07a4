"""The step: schedule, draft, forward, accept, commit."""

import time
import uuid
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from specdecode_control.drafts import Draft, Drafts
from specdecode_control.stats import Stats, StepCost
from specdecode_runtime.engine.config import EngineConfig
from specdecode_runtime.engine.hardware import describe_hardware
from specdecode_runtime.engine.messages import EngineInfo, Job, Output
from specdecode_runtime.engine.outputs import describe, score_prompt
from specdecode_runtime.engine.request import Request, Work
from specdecode_runtime.engine.scheduler import Scheduler
from specdecode_runtime.engine.span import Span, compaction
from specdecode_runtime.engine.tally import Tally
from specdecode_runtime.engine.target import load_target
from specdecode_runtime.engine.timing import time_passes
from specdecode_runtime.engine.verifier import Candidate, verify
from specdecode_runtime.overlap.runner import Runner
from specdecode_runtime.overlap.split import token_count
from specdecode_runtime.overlap.timeline import Timeline
from specdecode_runtime.parallel.groups import Ranks
from specdecode_runtime.parallel.rendezvous import pick_device
from specdecode_runtime.sampling.grammar import Grammar, Grammars
from specdecode_runtime.sampling.rules import Rules
from specdecode_runtime.speculative.drafter import Drafter, Kept
from specdecode_runtime.speculative.loading import load_drafter
from specdecode_runtime.speculative.speculator import Speculator
from specdecode_runtime.speculative.tree import Tree


class Engine:
    def __init__(self, config: EngineConfig, ranks: Ranks | None = None) -> None:
        """One rank's engine. Ranks that share requests must be given the same calls."""
        ranks = ranks or Ranks(pick_device(config.device))
        self.target = target = load_target(config, ranks)
        self._runner = Runner(target, Timeline(config.timeline_folder, ranks.everyone.rank))
        self.info = EngineInfo(
            device="cuda" if target.model.kernels.device.type == "cuda" else "cpu",
            kernel_backend=target.model.kernels.name,
            context_length=target.context_length,
            vocab_size=target.model.config.vocab_size,
        )
        self.speculator = Speculator()
        self.grammars = Grammars(config.folder, self.info.vocab_size, config.eos_token_ids)
        self.scheduler = Scheduler(
            target.pool,
            max_running=config.max_running_requests,
            chunk_size=config.chunked_prefill_size,
            prefix_cache=config.prefix_cache,
        )
        self._eos = frozenset(config.eos_token_ids)
        self._rules: dict[Request, Rules] = {}
        self._tally = Tally()
        self._calibration: tuple[tuple[int, float], ...] = ()
        self._instance = uuid.uuid4().hex

    @property
    def busy(self) -> bool:
        return bool(self._rules)

    def add(self, job: Job, grammar: Grammar | None = None) -> None:
        """A grammar that is not passed in is compiled here, which holds up the step loop."""
        self._check(job)
        if job.grammar and not grammar:
            grammar = self.grammars.compile(job.grammar)
        request = Request(job)
        self._rules[request] = Rules(request, grammar, self._eos)
        self.scheduler.add(request)

    def end(self, job_id: str) -> None:
        """Frees a job, finished or not. An unknown one has finished already."""
        if request := self.scheduler.remove(job_id):
            del self._rules[request]
            self.speculator.release(request, finished=True)
        if not self.busy:
            self.target.pool.check_idle()

    def load(self, drafts: Iterable[Draft]) -> dict[Draft, Drafter]:
        """For `speculator.install`. May run on another thread."""
        return {draft: load_drafter(draft, self.target) for draft in drafts}

    def use(self, drafts: Drafts) -> None:
        """Loads and installs at once, which holds up the step loop."""
        self.speculator.install(drafts, self.load(self.speculator.missing(drafts)))

    def calibrate(self) -> None:
        self._calibration = time_passes(self.target, self._runner)

    def flush(self) -> None:
        self.target.pool.flush()
        self.speculator.flush()

    def step(self) -> list[Output]:
        for request in self.scheduler.make_room():
            self.speculator.release(request, finished=False)
            self._tally.preemptions += 1
        self.scheduler.admit()
        band = self.speculator.begin_step(len(self.scheduler.running))
        plan = self.scheduler.plan(band)
        if not plan:
            if self.target.dispatcher:  # Other ranks' tokens still need the experts here.
                self._runner.run([], (), self.speculator.policy)
            return []

        started, waited = time.perf_counter(), self.target.ranks.waited_seconds
        trees = self.speculator.propose(plan)
        drafted = time.perf_counter()
        spans, candidates = self._lay_out(plan, trees)
        replays = self.speculator.replays(plan)
        spans += map(_chain, replays)
        prefill = any(work.reads_prompt for work in (*plan, *replays))
        states, facts = self._runner.run(
            spans, self.speculator.taps, self.speculator.policy, prefill=prefill
        )
        hidden = self._take_in(plan, spans, states.last)
        outputs, paths = self._accept(candidates, hidden)
        verified = time.perf_counter()
        self.speculator.observe(_kept([*plan, *replays], spans, paths), states.taps)
        self._tally.computed_tokens += token_count(spans)
        self._tally.add_step(
            StepCost(
                drafter=self.speculator.current.name,
                batch_size=len(plan),
                draft_steps=band.depth,
                top_k=band.top_k,
                catch_up=self.speculator.catches_up,
                probe=self.speculator.brief.is_probe,
                **vars(facts),
                probes_begun=self.speculator.brief.begins_probe,
                draft_levels=sum(tree.levels for tree in trees),
                count=1,
                committed_tokens=sum(len(output.tokens) for output in outputs),
                draft_seconds=drafted - started + time.perf_counter() - verified,
                verify_seconds=verified - drafted,
                communication_seconds=self.target.ranks.waited_seconds - waited,
            )
        )
        for output in outputs:
            if output.finish:
                self.end(output.id)
        return outputs

    def stats(self) -> Stats:
        """Shares its counters with the engine, so it is good until the next step."""
        pool, tally = self.target.pool, self._tally
        return Stats(
            instance=self._instance,
            device=self.info.device,
            kernel_backend=self.info.kernel_backend,
            hardware=describe_hardware(self.target.ranks.device),
            fallbacks=self.target.fallbacks,
            drafts=self.speculator.state,
            policy=self.speculator.policy,
            requests_running=len(self.scheduler.running),
            requests_waiting=len(self.scheduler.waiting),
            kv_pages_total=pool.total,
            kv_pages_used=pool.total - pool.free,
            prompt_tokens=tally.prompt_tokens,
            cached_prompt_tokens=tally.cached_prompt_tokens,
            generated_tokens=tally.generated_tokens,
            preemptions=tally.preemptions,
            acceptance=dict(tally.acceptance),
            step_costs=tuple(tally.step_costs.values()),
            slots=self.speculator.judge.slots,
            calibration=self._calibration,
            dispatcher=self.target.dispatcher.name if self.target.dispatcher else None,
            rank_tokens=(tally.computed_tokens,),
            expert_tokens=tuple(self._runner.expert_tokens.tolist()),
        )

    def _check(self, job: Job) -> None:
        """A bad job that got as far as a batch would take the others down with it."""
        length, vocab = len(job.prompt) + job.max_tokens, self.info.vocab_size
        if not job.prompt or job.max_tokens < 0:
            raise ValueError("a job needs a prompt, and max_tokens of zero or more")
        if length > self.info.context_length:
            raise ValueError(f"{length} tokens exceed the context of {self.info.context_length}")
        for ids in (job.prompt, job.prediction, job.sampling.logit_bias):
            if ids and not 0 <= min(ids) <= max(ids) < vocab:
                raise ValueError(f"a token id is outside the vocabulary of {vocab}")
        if job.id in self.scheduler.running or job.id in self.scheduler.waiting:
            raise ValueError(f"the job {job.id} is already here")

    def _lay_out(
        self, plan: Sequence[Work], trees: Sequence[Tree]
    ) -> tuple[list[Span], list[Candidate]]:
        spans, candidates, row = [], [], 0
        for work, tree in zip(plan, trees, strict=True):
            request = work.request
            if work.end < len(request.tokens):
                spans.append(_chain(work))
                continue
            rules = self._rules[request]
            tree = rules.prune(tree)
            tokens, nodes = request.tokens[work.start : work.end], 1 + len(tree)
            parents = [-1, *tree.parents]
            spans.append(Span([*tokens, *tree.tokens], work.start, request.pages, parents, nodes))
            candidates.append(Candidate(work, tree, rules, slice(row, row + nodes)))
            row += nodes
        return spans, candidates

    def _take_in(self, plan: Sequence[Work], spans: Sequence[Span], hidden: Tensor) -> Tensor:
        """Records what the pass computed, and gives the states of the candidates' nodes."""
        row = 0
        output_rows: list[int] = []
        for work, span in zip(plan, spans[: len(plan)], strict=True):
            if work.request.job.prompt_logprobs:
                score_prompt(work, hidden[row:], self.target.model)
            self.scheduler.advance(work.request, work.end)
            row += len(span.tokens)
            output_rows.extend(range(row - span.outputs, row))
        return hidden[output_rows]

    def _accept(
        self, candidates: Sequence[Candidate], hidden: Tensor
    ) -> tuple[list[Output], dict[Work, list[int]]]:
        """Also gives each request's accepted nodes, from the root."""
        model, tally = self.target.model, self._tally
        logits = model.logits(hidden)
        outputs, moves, paths = [], [], {}
        verdicts = verify(candidates, logits, model.kernels)
        for candidate, verdict in zip(candidates, verdicts, strict=True):
            work, request = candidate.work, candidate.work.request
            output = describe(candidate, verdict, hidden, logits, model)
            outputs.append(output)
            if not request.generated:
                tally.prompt_tokens += len(request.tokens)
                tally.cached_prompt_tokens += output.cached_tokens
            if work.depth:
                tally.add_tree(self.speculator.current.name, candidate.tree, verdict.path)

            request.tokens += output.tokens
            if not output.finish:
                candidate.rules.commit(output.tokens)
            root, path = work.end - 1, verdict.path[: 1 + output.accepted]
            paths[work] = path
            moves += compaction(request.pages, self.target.pool.page_size, root, path)
            self.scheduler.advance(request, root + len(path))
        self.target.cache.move(moves)
        return outputs, paths


def _chain(work: Work) -> Span:
    return Span(work.request.tokens[work.start : work.end], work.start, work.request.pages)


def _kept(
    plan: Sequence[Work], spans: Sequence[Span], paths: Mapping[Work, list[int]]
) -> list[Kept]:
    kept, first = [], 0
    for work, span in zip(plan, spans, strict=True):
        root = first + work.end - work.start - 1
        nodes = paths.get(work, [0])
        kept.append(
            Kept(work.request, work.start, [*range(first, root), *(root + n for n in nodes)])
        )
        first += len(span.tokens)
    return kept

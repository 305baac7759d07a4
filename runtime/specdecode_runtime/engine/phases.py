"""The three phases of a step: launch, sample and commit.

`launch` drafts and starts the target's pass. `sample` draws tokens and follows the trees. Both only
give the device work. `commit` waits for that work, and hands the tokens to their requests.

Running synchronously means committing a step at once. With overlapped scheduling, a step is
committed between the next one's `launch` and `sample`, while that one's pass keeps the device busy:

    host     launch n+1 │ commit n │ sample n+1 │ launch n+2 │ commit n+1 │ sample n+2
    device   … step n ───│ step n+1's pass ─────│ its draws │ step n+2's pass …

So `sample` always knows the text up to each root, and no penalty or grammar stalls the device.

With pipeline stages, `launch` sends its pass to the first stage, and then goes on with the oldest
one that has come round. Each step is committed at once. With two stages and the steps A and B:

    first stage   │ A's layers          │ B's layers          │ A's layers
    last stage    │ B's layers, draws,  │ A's layers, draws,  │ B's layers, …
                  │ and B's next drafts │ and A's next drafts │
"""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from specdecode_control.stats import StepCost
from specdecode_kernels.trees.interface import Accepted, TreeKernels
from specdecode_runtime.core.in_flight import InFlightTokens
from specdecode_runtime.core.messages import EngineOutput
from specdecode_runtime.core.pace import Pace
from specdecode_runtime.core.request import Request, ScheduledRequest
from specdecode_runtime.core.span import Span, StateLink
from specdecode_runtime.core.streams import Download, Mark
from specdecode_runtime.engine.outputs import add_scores, make_output, score_prompt
from specdecode_runtime.engine.stats import StatsCollector
from specdecode_runtime.runner.model_runner import ModelRunner, ModelRunnerOutput
from specdecode_runtime.runner.overlap.split import token_count
from specdecode_runtime.runner.pipeline import AcceptedPaths
from specdecode_runtime.runner.target import Target
from specdecode_runtime.sampling.processors import LogitsProcessors
from specdecode_runtime.scheduler.scheduler import Scheduler
from specdecode_runtime.speculative.base import VerifiedStep
from specdecode_runtime.speculative.speculator import Speculation, Speculator
from specdecode_runtime.speculative.verification import Candidates, Verifier


@dataclass(frozen=True, kw_only=True)
class LaunchedStep:
    scheduled: Sequence[ScheduledRequest]
    speculation: Speculation
    candidates: Candidates
    spans: Sequence[Span]
    forward: ModelRunnerOutput
    hidden: Tensor
    logits: Tensor
    """Of the roots and the nodes, as is `hidden`."""
    may_read: bool
    started: Mark
    drafted: Mark
    sent: Mark
    resumed: Mark
    """Since `sent`, the last pipeline stage has worked on other steps, which are charged for it."""
    waited_before: float
    """The seconds that this rank had spent waiting on others, outside this step."""


@dataclass(frozen=True, kw_only=True)
class InFlightStep:
    """A step of which the device has been given everything."""

    launched: LaunchedStep
    scheduled: Sequence[ScheduledRequest]
    """Those that get tokens."""
    tokens: InFlightTokens
    results: Download
    verified: Mark
    observed: Mark
    waited: float


_Finish = Callable[[], LaunchedStep | None]


class Phases:
    def __init__(
        self,
        target: Target,
        runner: ModelRunner,
        trees: TreeKernels,
        scheduler: Scheduler,
        speculator: Speculator,
        stats: StatsCollector,
        processors: Mapping[Request, LogitsProcessors],
    ) -> None:
        """`processors` has an entry for each request that has not ended."""
        self._target = target
        self._runner = runner
        self._scheduler = scheduler
        self._speculator = speculator
        self._stats = stats
        self._processors = processors
        self._verifier = Verifier(target, trees, processors)
        self._device = target.model.kernels.device
        self._nothing_in_flight = InFlightTokens.none(trees, self._device)
        self._in_pipeline: deque[_Finish] = deque()

    def launch(
        self,
        scheduled: Sequence[ScheduledRequest],
        before: InFlightStep | None,
        pace: Pace,
        *,
        may_read: bool,
    ) -> LaunchedStep | None:
        """Gives the step whose pass the last pipeline stage has now begun, if there is one.

        `may_read` lets the host read the drafts, to stop early and to verify fewer rows.
        """
        finish: _Finish | None
        if scheduled:
            finish = self._start(scheduled, before, pace, may_read)
        else:  # Other ranks' tokens may still need the experts here.
            finish = _for_others(self._runner.start([], (), self._speculator.policy))
        if finish:
            self._in_pipeline.append(finish)
            if len(self._in_pipeline) < self._target.ranks.stages:
                return None
        return self.land()

    def land(self) -> LaunchedStep | None:
        """Waits for the oldest pass to come round the pipeline, and begins it here."""
        return self._in_pipeline.popleft()() if self._in_pipeline else None

    @property
    def has_passes_in_pipeline(self) -> bool:
        return bool(self._in_pipeline)

    def _start(
        self,
        scheduled: Sequence[ScheduledRequest],
        before: InFlightStep | None,
        pace: Pace,
        may_read: bool,
    ) -> _Finish:
        target, speculator = self._target, self._speculator
        self._runner.pipeline.edit_cache(target.cache_manager.take_updates())
        in_flight = before.tokens if before else self._nothing_in_flight
        started, waited = Mark(self._device), target.ranks.waited_seconds
        speculation = speculator.propose(scheduled, in_flight, pace, may_read=may_read)
        candidates = self._verifier.select(
            speculation.merged, speculation.config.verifies, in_flight, may_read=may_read
        )
        drafted = Mark(self._device)

        items = [*scheduled, *speculation.replays]
        state_link, node_row = target.cache_manager.state_link, candidates.node_row
        spans = [
            _span(item, candidates, in_flight, state_link(item.request, node_row(item.request)))
            for item in items
        ]
        finish_pass = self._runner.start(
            spans,
            speculator.aux_layers,
            speculator.policy,
            prefill=any(item.reads_prompt for item in items),
            complete=partial(in_flight.complete, trees=candidates.trees),
        )
        assert finish_pass
        sent, own_wait = Mark(self._device), target.ranks.waited_seconds - waited

        def finish() -> LaunchedStep:
            resumed, waited_before = Mark(self._device), target.ranks.waited_seconds - own_wait
            forward = finish_pass()
            self._score_prompts(scheduled, spans, forward)
            self._scheduler.mark_computed(scheduled)
            self._stats.computed_tokens += token_count(spans)
            hidden = forward.output_states()
            return LaunchedStep(
                scheduled=scheduled,
                speculation=speculation,
                candidates=candidates,
                spans=spans,
                forward=forward,
                hidden=hidden,
                logits=target.model.logits(hidden),
                may_read=may_read,
                started=started,
                drafted=drafted,
                sent=sent,
                resumed=resumed,
                waited_before=waited_before,
            )

        return finish

    def sample(self, step: LaunchedStep | None) -> InFlightStep | None:
        """The step before must have been committed. What that ended is thrown away here."""
        if not (step and (running := self._scheduler.still_running(step.scheduled))):
            return None
        sampled = [item for item in step.scheduled if item.samples]
        tokens, accepted, fields = self._nothing_in_flight, None, []
        rows = {i.request: row for row, i in enumerate(sampled) if i.request in self._processors}
        if sampled:
            accepted = self._verifier.verify(sampled, step.candidates, step.forward, step.logits)
            self._keep(step, accepted)
            tokens = replace(tokens, accepted=accepted, rows=rows)
            fields = [accepted.counts, accepted.tokens, accepted.rows]
        results = Download([*fields, self._runner.expert_tokens], self._device)
        verified = Mark(self._device)

        self._speculator.observe(
            step.speculation,
            VerifiedStep(
                scheduled=running,
                replays=[each for each in step.speculation.replays if each.request in rows],
                spans=step.spans,
                forward=step.forward,
                rows=rows,
                accepted=accepted,
                results=results,
                may_read=step.may_read,
            ),
        )
        yielding = [item for item in running if item.samples]
        for item in yielding:
            deepest = min(item.depth, step.candidates.width(item.request))
            item.request.ahead = 1 + min(deepest, step.candidates.trees.levels)
        return InFlightStep(
            launched=step,
            scheduled=yielding,
            tokens=tokens,
            results=results,
            verified=verified,
            observed=Mark(self._device),
            waited=self._target.ranks.waited_seconds - step.waited_before,
        )

    def commit(self, step: InFlightStep) -> list[EngineOutput]:
        """Waits for that step alone. Leaves out the requests that were aborted meanwhile."""
        step.observed.wait()
        *accepted, self._runner.last_expert_tokens = step.results.result()
        items = [item for item in step.scheduled if item.request in self._processors]
        outputs = [self._commit_request(item, step, accepted) for item in items]

        started = time.perf_counter()
        self._speculator.learn(step.launched.speculation, items)
        # Under overlapped scheduling, the device is busy meanwhile.
        learning = (time.perf_counter() - started) * step.launched.may_read
        self._stats.add_step(_cost(step, outputs, learning))
        return outputs

    def _keep(self, step: LaunchedStep, accepted: Accepted) -> None:
        """Makes the accepted nodes part of each request's cache."""
        if step.candidates.rows:
            links = [span.state for span in step.spans if span.outputs and span.state]
            self._runner.pipeline.edit_cache(AcceptedPaths(accepted, links))

    def _commit_request(
        self, item: ScheduledRequest, step: InFlightStep, accepted: list[list[Any]]
    ) -> EngineOutput:
        request, launched = item.request, step.launched
        count, drawn, rows = (field[step.tokens.rows[request]] for field in accepted)
        processors, tree = self._processors[request], launched.candidates.tree(request)
        output = make_output(request, drawn[:count], len(tree), processors)
        predicting = rows[: len(output.tokens)]
        add_scores(
            output, request, predicting, launched.hidden, launched.logits, self._target.model
        )
        if request.awaits_first_output:
            self._stats.add_prompt(len(request.tokens), output.cached_tokens)
        if item.depth:
            path = [row - rows[0] for row in rows[: 1 + output.accepted]]
            self._stats.add_tree(launched.speculation.draft.name, tree, path)
        self._scheduler.update(item, output.tokens, output.accepted)
        if not output.finish:
            processors.commit(output.tokens)
        return output

    def _score_prompts(
        self,
        scheduled: Sequence[ScheduledRequest],
        spans: Sequence[Span],
        forward: ModelRunnerOutput,
    ) -> None:
        row = 0
        for item, span in zip(scheduled, spans, strict=False):
            if item.request.spec.prompt_logprobs:
                score_prompt(item, forward.states.last[row:], self._target.model)
            row += len(span.tokens)


def _for_others(finish_pass: Callable[[], ModelRunnerOutput] | None) -> _Finish | None:
    def finish() -> None:
        assert finish_pass
        finish_pass()

    return finish if finish_pass else None


def _span(
    item: ScheduledRequest,
    candidates: Candidates,
    in_flight: InFlightTokens,
    state: StateLink | None,
) -> Span:
    request = item.request
    tokens = request.tokens[item.start : item.end]
    if not item.samples:
        return Span(tokens, item.start, request.pages, state=state)
    width, link = candidates.width(request), None
    if width or request.ahead:
        link = in_flight.link(request, candidates.rows.get(request, -1), moves_along=True)
    placeholders = [0] * (bool(request.ahead) + width)
    return Span(tokens + placeholders, item.start, request.pages, 1 + width, link, state)


def _cost(step: InFlightStep, outputs: Sequence[EngineOutput], learning_seconds: float) -> StepCost:
    launched, speculation = step.launched, step.launched.speculation
    config, reading = speculation.config, speculation.prompt_reading
    drafting = launched.drafted.since(launched.started) + step.observed.since(step.verified)
    return StepCost(
        drafter=speculation.draft.name,
        batch_size=len(launched.scheduled),
        draft_steps=config.drafts.depth,
        top_k=config.drafts.top_k,
        catch_up=speculation.catches_up,
        probe=config.is_probe,
        **vars(launched.forward.info),
        count=1,
        probes_begun=config.begins_probe,
        draft_levels=sum(map(speculation.passes, launched.scheduled)),
        committed_tokens=sum(len(output.tokens) for output in outputs),
        draft_seconds=drafting - reading.seconds + learning_seconds,
        draft_read_tokens=reading.tokens,
        draft_read_seconds=reading.seconds,
        verify_seconds=launched.sent.since(launched.drafted)
        + step.verified.since(launched.resumed),
        communication_seconds=step.waited,
    )

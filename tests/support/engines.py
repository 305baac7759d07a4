"""Drives an engine in the test's own process."""

import itertools
import random
from functools import partialmethod
from unittest.mock import patch

import torch

from specdecode_control.drafts import Algorithm, Draft, Drafts, NgramSettings
from specdecode_control.policy import Band, Policy
from specdecode_kernels.trees.reference import ReferenceTrees
from specdecode_runtime.core.config import EngineConfig
from specdecode_runtime.core.in_flight import InFlightTokens
from specdecode_runtime.core.messages import EngineOutput, EngineRequest
from specdecode_runtime.core.pace import Pace
from specdecode_runtime.core.request import ScheduledRequest
from specdecode_runtime.core.tree import NO_TREE, Tree
from specdecode_runtime.engine.engine import Engine
from specdecode_runtime.speculative.base import DraftStep, PromptReading
from specdecode_runtime.speculative.drafters.autoregressive import AutoregressiveDrafter
from specdecode_runtime.speculative.drafters.block_drafter import BlockDrafter
from tiny_models import EOS, VOCAB_SIZE

NGRAM = Draft(algorithm=Algorithm.NGRAM)
CHAIN = Band(steps=3, top_k=1, draft_tokens=4)
TREE = Band(steps=4, top_k=3, draft_tokens=10)

_ids = itertools.count()


def model_draft(algorithm, folder, *, merged=False, **settings):
    settings = {"ngram": NgramSettings(enabled=merged), "quantization": "none"} | settings
    return Draft(algorithm=Algorithm(algorithm), source=str(folder), **settings)


def start(folder, draft=None, band=TREE, recorder=None, **config):
    config = {"eos_token_ids": (EOS,), "max_total_tokens": 1024, "threads": 1} | config
    engine = Engine(EngineConfig(folder=folder, device="cpu", **config), recorder=recorder)
    if draft:
        use(engine, draft, band)
    return engine


def use(engine, draft, band=TREE, candidate=None):
    engine.use(Drafts(stable=draft, candidate=candidate))
    set_band(engine, band)


def set_band(engine, band):
    engine.speculator.policy = Policy(bands=(band,))


def prompt_of(length, seed=0, vocab=VOCAB_SIZE):
    return random.Random(seed).choices(range(3, vocab), k=length)


def job(prompt, max_tokens=24, **fields):
    fields = {"id": f"job-{next(_ids)}", "ignore_eos": True} | fields
    return EngineRequest(prompt=list(prompt), max_tokens=max_tokens, **fields)


def run(engine, jobs, before_step=lambda step: None, may_crash=False, pace=Pace):
    """Each job's outputs, joined into one. `pace` gives each step's."""
    results = {each.id: EngineOutput(id=each.id) for each in jobs}
    for each in jobs:
        engine.add(each)
    for step in itertools.count():
        before_step(step)
        if not engine.busy:
            break
        assert step < 10_000, "the engine makes no progress"
        for output in engine.step(pace()):
            join_outputs(results[output.id], output)
    assert engine.stats().kv_pages_used == 0
    assert may_crash or not engine.speculator.state.error
    return list(results.values())


def run_one(engine, one, before_step=lambda step: None):
    return run(engine, [one], before_step)[0]


def join_outputs(total, output):
    assert not total.finish, "an output followed the last one"
    for name in ("tokens", "logprobs", "prompt_logprobs", "hidden_states", "drafted", "accepted"):
        setattr(total, name, getattr(total, name) + getattr(output, name))
    total.cached_tokens = output.cached_tokens
    total.finish, total.error = output.finish, output.error


def trees_of(trees):
    return list(map(Tree.from_row, *(field.tolist() for field in trees.fields)))


def record_trees(engine):
    """Fills a dict from (request id, text length) to the draft model's own tree there."""
    trees = {}

    def recording(propose, drafter, drafting):
        proposal = propose(drafter, drafting)
        found = (
            dict(zip(proposal.requests, trees_of(proposal.trees), strict=True)) if proposal else {}
        )
        for item in drafting.scheduled:
            if item.depth:
                length = len(item.request.tokens) + tokens_in_flight(drafting, item.request)
                trees[item.request.spec.id, length] = found.get(item.request, NO_TREE)
        return proposal

    for kind in (AutoregressiveDrafter, BlockDrafter):
        spy = partialmethod(lambda *all, real: recording(real, *all), real=kind.propose)
        engine.step = patch.object(kind, "propose", spy)(engine.step)
    return trees


def tokens_in_flight(step, request):
    counts = step.in_flight.counts([request])
    return 0 if counts is None else counts.item()


def ngram_tree(drafter, request, band):
    """What the drafter proposes for a request that stands alone."""
    end, nothing = len(request.tokens), InFlightTokens.none(ReferenceTrees(), torch.device("cpu"))
    scheduled = [ScheduledRequest(request, end - 1, end, True, band.depth)]
    step = DraftStep(
        scheduled=scheduled,
        band=band,
        in_flight=nothing,
        may_read=True,
        prompt_reading=PromptReading(nothing.device),
    )
    proposal = drafter.propose(step)
    return trees_of(proposal.trees)[0] if proposal else NO_TREE

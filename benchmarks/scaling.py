"""The host's cost for each token, at ten times the requests and ten times the prompt length.

The real scheduler and n-gram drafter run without a model. Text is random, with repeated phrases.
"""

import random
import statistics
import time
from collections import Counter
from dataclasses import dataclass, replace

import torch
import typer

from specdecode_control.drafts import NgramSettings
from specdecode_control.policy import Band
from specdecode_kernels.trees.reference import ReferenceTrees
from specdecode_runtime.core.in_flight import InFlightTokens
from specdecode_runtime.core.messages import EngineRequest
from specdecode_runtime.core.request import Request
from specdecode_runtime.kv_cache.manager import KvCacheManager
from specdecode_runtime.kv_cache.pages import PagePool
from specdecode_runtime.scheduler.scheduler import Scheduler
from specdecode_runtime.speculative.base import DraftStep, PromptReading
from specdecode_runtime.speculative.drafters.ngram import NgramDrafter

BAND = Band(steps=7, top_k=4, draft_tokens=8)
PAGE_SIZE = 16
OUTPUT_TOKENS = 128


@dataclass(frozen=True)
class Load:
    requests: int = 64
    running: int = 32
    prompt_length: int = 400


def _text(length: int, phrases: list[list[int]], chance: random.Random) -> list[int]:
    return [token for phrase in chance.choices(phrases, k=length // 4) for token in phrase]


def microseconds(load: Load, seed: int) -> dict[str, float]:
    chance = random.Random(seed)
    phrases = [chance.choices(range(5000), k=4) for _ in range(40)]
    pages = load.running * ((load.prompt_length + OUTPUT_TOKENS) // PAGE_SIZE + 3)
    drafter, answers = NgramDrafter(NgramSettings()), {}
    scheduler = Scheduler(
        KvCacheManager(PagePool(pages, PAGE_SIZE), chunk_size=8192, prefix_cache=True),
        lambda request, finished: drafter.release(request, finished=finished),
        max_running=load.running,
        chunk_size=8192,
    )
    in_flight = InFlightTokens.none(ReferenceTrees(), torch.device("cpu"))
    for number in range(load.requests):
        prompt = _text(load.prompt_length, phrases, chance)
        request = Request(EngineRequest(id=str(number), prompt=prompt, max_tokens=OUTPUT_TOKENS))
        answers[request] = _text(OUTPUT_TOKENS, phrases, chance)
        scheduler.add(request)

    seconds, tokens = Counter(), Counter()
    while scheduler.running or scheduler.waiting:
        started = time.perf_counter()
        plan = scheduler.schedule(lambda batch_size: BAND)
        planned = time.perf_counter()
        drafter.propose(
            DraftStep(
                scheduled=plan,
                band=BAND,
                in_flight=in_flight,
                may_read=True,
                prompt_reading=PromptReading(in_flight.device),
            )
        )
        drafted = time.perf_counter()
        scheduler.mark_computed(plan)
        for item in plan:
            request = item.request
            if item.samples:
                scheduler.update(item, [answers[request][request.generated]], accepted=0)
            if request.generated == OUTPUT_TOKENS:
                scheduler.remove(request.spec.id)
        ended = time.perf_counter()
        # A step that reads or indexes a prompt is charged to all of its tokens.
        pure = all(item.request.generated > 2 for item in plan)
        for kind in ("all tokens", "decoding")[: 1 + pure]:
            seconds[f"scheduler, {kind}"] += planned - started + ended - drafted
            seconds[f"n-gram, {kind}"] += drafted - planned
            tokens[kind] += sum(item.end - item.start for item in plan)
    return {key: 1e6 * seconds[key] / tokens[key.split(", ")[1]] for key in sorted(seconds)}


def main(rounds: int = 7) -> None:
    base = Load()
    loads = {
        "10x requests": replace(base, requests=10 * base.requests, running=10 * base.running),
        "10x queue": replace(base, requests=10 * base.requests),
        "10x prompt": replace(base, prompt_length=10 * base.prompt_length),
    }
    runs = [
        [microseconds(load, seed) for load in (base, *loads.values())] for seed in range(rounds)
    ]
    print(f"{'':24}{'us a token':>14}" + "".join(f"{name:>14}" for name in loads))
    for key in runs[0][0]:
        cells = [statistics.median(run[0][key] for run in runs)]
        for column in range(1, 1 + len(loads)):
            cells.append(statistics.median(run[column][key] / run[0][key] for run in runs))
        print(f"{key:24}" + "".join(f"{cell:14.2f}" for cell in cells))


if __name__ == "__main__":
    typer.run(main)

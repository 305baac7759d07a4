"""Compares the merged tree with its two sources, and sampled acceptance with greedy.

Differences of a few percent are below a shared machine's drift from one request to the next. So
each drafter has an engine of its own in this process, and they take turns step by step.
"""

import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import typer
from tqdm import tqdm

from common import DRAFT, TARGET, WORKLOAD
from specdecode_control.drafts import Algorithm, Draft, Drafts, NgramSettings
from specdecode_control.policy import Band, Policy
from specdecode_runtime.checkpoint.source import resolve
from specdecode_runtime.engine.config import EngineConfig
from specdecode_runtime.engine.engine import Engine
from specdecode_runtime.engine.messages import Job, Sampling
from specdecode_runtime.prompts import read_prompts
from specdecode_runtime.server.checkpoint_defaults import eos_token_ids
from specdecode_runtime.server.tokenizer import Tokenizer

OVERALL = "overall"


class Contender:
    def __init__(self, config: EngineConfig, draft: Draft, band: Band, sampling: Sampling) -> None:
        self.engine = Engine(config)
        self.engine.use(Drafts(stable=draft))
        self.engine.speculator.policy = Policy(bands=(band,))
        self.sampling = sampling
        self.answer: list[int] = []
        self.tokens, self.steps, self.seconds = Counter(), Counter(), Counter()

    def begin(self, job: Job, seed: int) -> None:
        """Up to the first token, which is not timed."""
        self.engine.flush()
        self.engine.add(replace(job, sampling=replace(self.sampling, seed=seed)))
        while not (outputs := self.engine.step()):
            pass
        self.answer = outputs[0].tokens

    def step(self, category: str) -> None:
        started = time.perf_counter()
        [output] = self.engine.step()
        seconds = time.perf_counter() - started
        self.answer += output.tokens
        for key in (category, OVERALL):
            self.tokens[key] += len(output.tokens)
            self.steps[key] += 1
            self.seconds[key] += seconds


def main(
    model: str = TARGET,
    draft: str = DRAFT,
    prompts: Path = WORKLOAD,
    max_tokens: int = 96,
    steps: int = 2,
    top_k: int = 1,
    draft_tokens: int = 3,
    temperature: float = typer.Option(0.8, help="Of one more run of the model. 0 leaves it out."),
) -> None:
    folder = resolve(model)
    config = EngineConfig(
        folder=folder,
        eos_token_ids=eos_token_ids(folder),
        context_length=2048,
        max_total_tokens=2048,
    )
    tokenizer = Tokenizer(folder, config.eos_token_ids)
    band = Band(steps=steps, top_k=top_k, draft_tokens=draft_tokens)
    merged = Draft(algorithm=Algorithm.STANDALONE, source=draft)
    alone = replace(merged, ngram=NgramSettings(enabled=False))
    greedy = {"n-gram": Draft(algorithm=Algorithm.NGRAM), "model": alone, "merged": merged}
    field = {name: Contender(config, each, band, Sampling()) for name, each in greedy.items()}
    if temperature:
        field[f"model, T={temperature}"] = Contender(
            config, alone, band, Sampling(temperature=temperature)
        )

    questions = read_prompts(prompts)
    for seed, prompt in enumerate(tqdm(questions, disable=None)):
        text = tokenizer.render_chat(prompt.messages, None, {})
        job = Job(
            id="", prompt=tokenizer.encode(text, add_special_tokens=False), max_tokens=max_tokens
        )
        for contender in field.values():
            contender.begin(job, seed)
        while running := [each for each in field.values() if each.engine.busy]:
            min(running, key=lambda each: len(each.answer)).step(prompt.category)
        if len({tuple(field[name].answer) for name in greedy}) > 1:
            raise SystemExit(f"the drafters gave different tokens on line {prompt.line}")

    print("Tokens a second (acceptance length)")
    print(f"{'':10}" + "".join(f"{name:>16}" for name in field) + "  merged / better source")
    for key in [*dict.fromkeys(prompt.category for prompt in questions), OVERALL]:
        rates = {name: each.tokens[key] / each.seconds[key] for name, each in field.items()}
        cells = [f"{rates[n]:.2f} ({c.tokens[key] / c.steps[key]:.2f})" for n, c in field.items()]
        lead = rates["merged"] / max(rates["n-gram"], rates["model"])
        print(f"{key:10}" + "".join(f"{cell:>16}" for cell in cells) + f"  {lead:.3f}")


if __name__ == "__main__":
    typer.run(main)

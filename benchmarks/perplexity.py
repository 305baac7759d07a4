"""What int8 and w8a8_int8 do to perplexity, on the language reference that ships with Python."""

import math
import statistics
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import typer

from common import TARGET
from specdecode_runtime.checkpoint.source import resolve
from specdecode_runtime.core.config import EngineConfig
from specdecode_runtime.core.messages import EngineRequest
from specdecode_runtime.engine.engine import Engine
from specdecode_runtime.server.text.tokenizer import Tokenizer

TOPICS = ("assignment", "exceptions", "execmodel", "objects", "strings", "types")
TOKENS = 384


def texts_for(folder: Path) -> list[list[int]]:
    tokenizer = Tokenizer(folder, ())
    return [tokenizer.encode(topics[name], add_special_tokens=False)[:TOKENS] for name in TOPICS]


def logprobs_of(config: EngineConfig, texts: list[list[int]]) -> list[float]:
    engine, logprobs = Engine(config), []
    for text in texts:
        engine.add(
            EngineRequest(id="", prompt=text, max_tokens=1, logprobs=0, prompt_logprobs=True)
        )
        while engine.busy:
            logprobs += (each.chosen for out in engine.step() for each in out.prompt_logprobs)
    return logprobs


def main(model: str = TARGET) -> None:
    folder = resolve(model)
    texts = texts_for(folder)
    config = EngineConfig(folder=folder, max_total_tokens=8192)
    exact = logprobs_of(config, texts)
    print(f"Over {len(exact)} tokens, perplexity is {math.exp(-statistics.fmean(exact)):.3f}.")
    for quantization in ("int8", "w8a8_int8"):
        rounded = logprobs_of(replace(config, quantization=quantization), texts)
        losses = [a - b for a, b in zip(exact, rounded, strict=True)]
        error = 1.96 * statistics.stdev(losses) / math.sqrt(len(losses))
        print(
            f"In {quantization} it is {math.exp(-statistics.fmean(rounded)):.3f}: "
            f"{math.expm1(statistics.fmean(losses)):+.1%} ± {error:.1%}."
        )


if __name__ == "__main__":
    typer.run(main)

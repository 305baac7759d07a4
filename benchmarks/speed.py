"""Through HTTP, on one stream: plain decoding against reading the weights, and against a draft."""

import asyncio
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import typer
from tqdm import tqdm

from common import DRAFT, TARGET, WORKLOAD, running_server, shown
from specdecode_runtime.bench import Target, Workload, measure, print_summary, summarize
from specdecode_runtime.bench.summary import median_ratio
from specdecode_runtime.checkpoint.source import resolve, weight_files
from specdecode_runtime.engine.resources import usable_cores
from specdecode_runtime.prompts import read_prompts


@contextmanager
def memory_reader(size: int) -> Iterator[Callable[[], float]]:
    with tempfile.TemporaryDirectory() as folder:
        program, source = f"{folder}/read_memory", Path(__file__).with_name("read_memory.cpp")
        compiler = os.getenv("CXX", "c++")
        subprocess.run(
            [compiler, "-std=c++17", "-O3", "-pthread", source, "-o", program], check=True
        )
        command = [program, str(size), str(usable_cores())]
        with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:

            def read() -> float:
                reader.stdin.write(b"\n")
                return float(reader.stdout.readline())

            yield read


def main(
    model: str = TARGET,
    draft: str = DRAFT,
    prompts: Path = WORKLOAD,
    max_tokens: int = 96,
    rounds: int = 1,
) -> None:
    folder = resolve(model)
    weight_bytes = sum((folder / file).stat().st_size for file in weight_files(folder))
    workload = Workload(prompts=read_prompts(prompts), max_tokens=max_tokens, rounds=rounds)
    with_draft = f"--speculative-draft-model-path={draft}"
    settings = {
        "plain": ["--speculative-algorithm=NONE"],
        "draft": [with_draft, "--no-speculative-ngram", "--tuning=fixed"],
        "self-tuned": [with_draft],
    }
    floors: list[float] = []
    with ExitStack() as stack:
        read_weights = stack.enter_context(memory_reader(weight_bytes))

        async def time_the_floor() -> None:
            floors.append(read_weights())

        targets = []
        for name, flags in settings.items():
            flags = [f"--model-path={model}", "--max-total-tokens=2048", *flags]
            url = stack.enter_context(running_server(flags)).url
            targets.append(Target(name, url, prepare=time_the_floor if name == "plain" else None))
        bar = stack.enter_context(tqdm(total=len(targets) * len(workload.waves()), disable=None))
        results = asyncio.run(measure(targets, workload, bar.update))

    print_summary(summarize(results))
    runs = results.runs["plain"]
    floors = floors[-len(runs) :]
    steps = [run.replies[0].decode_seconds / (run.replies[0].tokens - 1) for run in runs]
    ratio = median_ratio([step / floor for step, floor in zip(steps, floors, strict=True)])
    floor = median_ratio(floors).median
    print(
        f"A plain step takes {shown(ratio)} times as long as reading the weights: "
        f"{weight_bytes / 1e9:.2f} GB in {1000 * floor:.0f} ms."
    )


if __name__ == "__main__":
    typer.run(main)

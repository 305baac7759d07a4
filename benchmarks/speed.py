"""One stream of short prompts through HTTP: against plain decoding and llama-server."""

import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import typer

from common import DRAFT, TARGET, WORKLOAD, measured, memory_mib, running_server, shown
from floor import memory_reader
from llama_peer import converted, draft_settings, running_llama
from plots import plot_peers
from specdecode_runtime.bench import Results, Run, Target, Workload, read_prompts, summarize
from specdecode_runtime.bench.summary import median_ratio
from specdecode_runtime.checkpoint.files import weight_files
from specdecode_runtime.checkpoint.source import resolve

PLAIN, TUNED = "specdecode, plain", "specdecode, self-tuned"
THEIR_PLAIN, THEIR_BEST = "llama-server, plain", "llama-server, with the draft"
_SWEEP_TOKENS = 48


def _best_setting(file: Path, draft: Path, workload: Workload) -> list[str]:
    """On one prompt of each category. These servers map the file, and so share its memory."""
    settings = draft_settings(draft)
    prompts = list({prompt.category: prompt for prompt in workload.prompts}.values())
    with ExitStack() as stack:
        peers = [stack.enter_context(running_llama(n, file, f)) for n, f in settings.items()]
        results = measured(peers, replace(workload, prompts=prompts, max_tokens=_SWEEP_TOKENS))
    rates = {
        name: statistics.geometric_mean(1 / _seconds_a_token(run) for run in runs)
        for name, runs in results.runs.items()
    }
    for name, rate in rates.items():
        print(f"llama-server with {name}: {rate:.1f} tokens a second", flush=True)
    return settings[max(rates, key=rates.get)]


def _seconds_a_token(run: Run) -> float:
    [reply] = run.replies
    return reply.decode_seconds / (reply.tokens - 1)


def _report_lead(results: Results, name: str, baseline: str) -> None:
    summary = summarize(replace(results, runs={n: results.runs[n] for n in (baseline, name)}))
    figures, categories = summary.overall[name], summary.categories.items()
    parts = ", ".join(f"{key} {by[name].decode_speedup.median:.2f}" for key, by in categories)
    print(
        f"{name} ÷ {baseline}: decoding {shown(figures.decode_speedup)}; {parts}; "
        f"to the first token {shown(figures.prefill_speedup)}; "
        f"the same text {figures.same_text} of {figures.runs} times"
    )


def _report_floor(runs: Sequence[Run], floors: Sequence[float], size: int) -> None:
    steps = map(_seconds_a_token, runs)
    ratio = median_ratio([step / floor for step, floor in zip(steps, floors, strict=True)])
    print(
        f"A plain step takes {shown(ratio)} times as long as reading the weights: "
        f"{size / 1e9:.2f} GB in {1000 * statistics.median(floors):.0f} ms."
    )


def main(
    model: str = TARGET,
    draft: str = DRAFT,
    prompts: Path = WORKLOAD,
    max_tokens: int = 96,
    plot: Path = Path("build/speed.svg"),
) -> None:
    workload = Workload(prompts=read_prompts(prompts), max_tokens=max_tokens)
    file, folder = converted(model, 16), resolve(model)
    size = sum((folder / each).stat().st_size for each in weight_files(folder))
    best = _best_setting(file, converted(draft, 8), workload)
    flags, in_memory = [f"--model-path={model}"], ["--load-mode", "none"]
    floors: list[float] = []
    with ExitStack() as stack:
        enter = stack.enter_context
        read_weights = enter(memory_reader(size))

        async def time_the_floor() -> None:
            floors.append(read_weights())

        plain = enter(running_server([*flags, "--speculative-algorithm=NONE"]))
        tuned = enter(running_server([*flags, f"--speculative-draft-model-path={draft}"]))
        targets = [
            Target(PLAIN, plain.url, prepare=time_the_floor),
            Target(TUNED, tuned.url),
            enter(running_llama(THEIR_PLAIN, file, in_memory)),
            enter(running_llama(THEIR_BEST, file, [*in_memory, *best])),
        ]
        results = measured(targets, workload)
        peak = sum(memory_mib(pid, "VmHWM") for pid in plain.pids.values())
    rates = {n: each.decode_tokens_per_second for n, each in summarize(results).overall.items()}
    print(", ".join(f"{name}: {rate:.1f}" for name, rate in rates.items()), "tokens a second")
    for name, baseline in [(TUNED, THEIR_BEST), (TUNED, PLAIN), (PLAIN, THEIR_PLAIN)]:
        _report_lead(results, name, baseline)
    _report_floor(results.runs[PLAIN], floors[-len(results.runs[PLAIN]) :], size)
    print(f"The plain server peaked at {peak:.0f} MiB, for {size / 2**20:.0f} MiB of weights.")
    plot_peers(rates, plot)


if __name__ == "__main__":
    typer.run(main)

"""`specdecode bench`."""

import asyncio
import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.progress import Progress
from typer import BadParameter, Exit, Option, echo

from specdecode_runtime.bench import (
    BenchError,
    PromptFileError,
    Target,
    Workload,
    measure,
    print_summary,
    read_prompts,
    summarize,
)

_NAMED_URL = re.compile(r"([^=/]+)=(.+)")


def bench(
    *,
    url: Annotated[
        list[str],
        Option(metavar="[NAME=]URL", help="Repeat it to compare. The first is the baseline."),
    ],
    prompts: Annotated[Path, Option(help="JSON Lines with prompt, messages or turns.")],
    model: Annotated[
        list[str] | None,
        Option(help="Once, or once for each URL.  [default: the one that the server lists]"),
    ] = None,
    api_key: Annotated[
        list[str] | None, Option(envvar="SPECDECODE_API_KEY", help="Once, or once for each URL.")
    ] = None,
    streams: Annotated[int, Option(min=1, help="Requests that run at once.")] = Workload.streams,
    rounds: Annotated[int, Option(min=1, help="Passes over the file.")] = Workload.rounds,
    max_tokens: Annotated[int, Option(min=1, help="For each answer.")] = Workload.max_tokens,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = Workload.temperature,
    seed: Annotated[int, Option(help="Paired requests get the same seed.")] = Workload.seed,
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Runs every answer to --max-tokens.")
    ] = False,
    raw: Annotated[bool, Option("--raw", help="Sends text completions, not chat.")] = False,
    flush_path: Annotated[
        list[str] | None,
        Option(help="Gets a POST before each run. Once, or once for each URL; '' for none."),
    ] = None,
    timeout: Annotated[
        float, Option(min=0.1, help="Seconds for which a server may send nothing.")
    ] = Workload.timeout,
    as_json: Annotated[
        bool, Option("--json", help="Prints the summary and every run as JSON.")
    ] = False,
) -> None:
    """Measure OpenAI-compatible servers on a prompt file, interleaved."""
    targets = [
        Target(*_name_and_url(given), model=name, api_key=key, flush_path=path)
        for given, name, key, path in zip(
            url,
            _for_each(url, model, "--model"),
            _for_each(url, api_key, "--api-key"),
            _for_each(url, flush_path, "--flush-path"),
            strict=True,
        )
    ]
    try:
        workload = Workload(
            prompts=read_prompts(prompts),
            streams=streams,
            rounds=rounds,
            max_tokens=max_tokens,
            temperature=temperature,
            seed=seed,
            ignore_eos=ignore_eos,
            raw=raw,
            timeout=timeout,
        )
        console = Console(stderr=True)
        # Redrawn only between runs, so that it takes no time from a server on this machine.
        with Progress(
            console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
        ) as progress:
            task = progress.add_task("Measuring", total=len(targets) * len(workload.waves()))
            results = asyncio.run(
                measure(targets, workload, lambda: progress.update(task, advance=1, refresh=True))
            )
    except (PromptFileError, BenchError) as error:
        echo(f"Error: {error}", err=True)
        raise Exit(1) from None
    summary = summarize(results)
    if as_json:
        echo(json.dumps(asdict(summary) | asdict(results), indent=1))
    else:
        print_summary(summary)


def _name_and_url(given: str) -> tuple[str, str]:
    named = _NAMED_URL.fullmatch(given)
    return (named[1], named[2]) if named else (given.rpartition("://")[2], given)


def _for_each(urls: list[str], values: list[str] | None, flag: str) -> list[str | None]:
    if values and len(values) not in (1, len(urls)):
        raise BadParameter(f"give it once, or once for each of {len(urls)} URLs", param_hint=flag)
    return [values[index % len(values)] or None if values else None for index in range(len(urls))]

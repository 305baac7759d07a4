"""Compares the merged tree with its two sources, and sampled acceptance with greedy."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import typer

from common import DRAFT, TARGET, WORKLOAD
from lockstep import Player, Score, forked, prepared_engine, race, read_jobs
from specdecode_control.drafts import Algorithm, Draft, NgramSettings
from specdecode_control.policy import Band


def _print(totals: dict[str, dict[str, Score]]) -> None:
    print("Tokens a second (acceptance length)")
    print(f"{'':10}" + "".join(f"{name:>16}" for name in totals["overall"]) + "  merged / better")
    for key, scores in totals.items():
        cells = [f"{score.rate:.1f} ({score.length:.2f})" for score in scores.values()]
        lead = scores["merged"].rate / max(scores["n-gram"].rate, scores["model"].rate)
        print(f"{key:10}" + "".join(f"{cell:>16}" for cell in cells) + f"  {lead:.3f}")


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
    jobs, merged = read_jobs(model, prompts), Draft(algorithm=Algorithm.STANDALONE, source=draft)
    alone = replace(merged, ngram=NgramSettings(enabled=False))
    engine = prepared_engine(model, merged, jobs)
    band = Band(steps=steps, top_k=top_k, draft_tokens=draft_tokens)
    players = {
        "n-gram": Player(engine, band, Draft(algorithm=Algorithm.NGRAM)),
        "model": Player(engine, band, alone),
        "merged": Player(engine, band),
    }
    if temperature:
        players[f"model, T={temperature}"] = Player(engine, band, alone, temperature)
    totals = {key: defaultdict[str, Score](Score) for key in (*jobs, "overall")}
    with forked(players) as remotes:
        for category, group in jobs.items():
            for job in group:
                for name, score in race(remotes, [replace(job, max_tokens=max_tokens)]).items():
                    totals[category][name] += score
                    totals["overall"][name] += score
    _print(totals)


if __name__ == "__main__":
    typer.run(main)

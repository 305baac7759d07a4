"""The speed-ups that status shows beside measured ones, across changes of draft and of traffic."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import typer

from common import DRAFT, WORKLOAD
from lockstep import Player, Score, forked, prepared_engine, race, read_jobs
from specdecode_control.drafts import Algorithm, Draft, Drafts, NgramSettings
from specdecode_control.policy import NO_SPECULATION, Limits, tuning_ceiling
from specdecode_control.tuning.reasons import quoted_in
from specdecode_runtime.core.messages import EngineRequest


@dataclass
class WaveTuned(Player):
    """Tunes between waves alone, so that each wave measures one policy."""

    def step(self) -> Score | None:
        self._untuned_seconds = -float("inf")
        return super().step()

    def change_draft(self, draft: Draft) -> None:
        self.engine.use(Drafts(stable=draft))
        self.engine.flush()
        self.retune()

    def retune(self) -> tuple[float | None, str]:
        decision = self._session.step(copy.deepcopy(self.engine.stats()), self.setting)
        self.engine.speculator.policy = decision.policy
        return self._session.speedup, decision.reason or ""


def _waves(
    first: Draft, second: Draft, jobs: dict[str, list[EngineRequest]]
) -> Iterator[tuple[str, Draft, list[EngineRequest]]]:
    """A phase repeats its prompts, so that a forecast meets the traffic that it was made for."""
    mixed = [group[0] for group in jobs.values()]
    yield from 2 * [("own draft, mixed", first, mixed)]
    yield from 4 * [("new draft, mixed", second, mixed)]
    yield from 3 * [("new draft, chat", second, jobs["chat"][:4])]


def _beside(figure: float | None, measured: float) -> str:
    return f"{figure:7.2f} ({figure / measured - 1:+4.0%})" if figure else " " * 14


def main(
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    draft: str = DRAFT,
    prompts: Path = WORKLOAD,
    tokens: int = 64,
    ngram: bool = False,
) -> None:
    """The model first drafts for itself, and then takes the draft."""
    jobs = {category: group[:4] for category, group in read_jobs(model, prompts).items()}
    current = Draft(
        algorithm=Algorithm.STANDALONE, source=model, ngram=NgramSettings(enabled=ngram)
    )
    engine = prepared_engine(model, current, {})
    players = {
        "plain": Player(engine, NO_SPECULATION.bands[0], Draft(algorithm=Algorithm.NONE)),
        "tuned": WaveTuned(engine, Limits(ceiling=tuning_ceiling(current))),
    }
    print("Each row is one wave. `promised` is the `should give` of the row above.")
    print(f"{'':18}{'measured':>8}{'speedup':>14}{'gave':>14}{'promised':>14}")
    with forked(players) as remotes:
        promised, phase = None, None
        for name, wanted, wave in _waves(current, replace(current, source=draft), jobs):
            if wanted != current:
                remotes["tuned"](WaveTuned.change_draft, current := wanted)
            if name != phase:
                promised, phase = None, name
            scores = race(remotes, [replace(wave[0], max_tokens=tokens)])
            for job in wave[1:]:
                more = race(remotes, [replace(job, max_tokens=tokens)])
                scores = {player: score + more[player] for player, score in scores.items()}
            measured = scores["tuned"].rate / scores["plain"].rate
            speedup, reason = remotes["tuned"](WaveTuned.retune)
            figures = next(iter(quoted_in(reason)), None)
            cells = (
                _beside(each, measured) for each in (speedup, figures and figures.gave, promised)
            )
            print(f"{name:18}{measured:8.2f}{''.join(cells)}  {reason}", flush=True)
            promised = figures and figures.promised


if __name__ == "__main__":
    typer.run(main)

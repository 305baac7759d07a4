"""Runs copies of an engine in turns, step by step, so that a machine's drift meets them alike.

Differences of a few percent are below that drift from one request to the next. A copy is a forked
process, so all share the weights, and start with the prompts in their prefix caches.
"""

import copy
import multiprocessing
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path

from specdecode_control.drafts import Draft, Drafts
from specdecode_control.policy import Band, Limits, Policy
from specdecode_control.tuning.session import TuningSession
from specdecode_kernels import _native
from specdecode_runtime.checkpoint.source import resolve
from specdecode_runtime.core.config import EngineConfig
from specdecode_runtime.core.messages import EngineRequest, SamplingParams
from specdecode_runtime.engine.engine import Engine
from specdecode_runtime.executor.self_tuning import INTERVAL_SECONDS
from specdecode_runtime.prompts import read_prompts
from specdecode_runtime.resources import usable_cores
from specdecode_runtime.server.checkpoint_defaults import eos_token_ids
from specdecode_runtime.server.text.tokenizer import Tokenizer


def read_jobs(model: str, prompts: Path) -> dict[str, list[EngineRequest]]:
    """By category."""
    folder, jobs = resolve(model), dict[str, list[EngineRequest]]()
    tokenizer = Tokenizer(folder, eos_token_ids(folder))
    for prompt in read_prompts(prompts):
        text = tokenizer.chat_template.render(prompt.messages, None, {}, new_turn=True)
        ids = tokenizer.chat.encode(text)
        jobs.setdefault(prompt.category, []).append(EngineRequest(id="", prompt=ids, max_tokens=1))
    return jobs


def prepared_engine(
    model: str, draft: Draft, jobs: Mapping[str, Sequence[EngineRequest]]
) -> Engine:
    """One whose target has read the prompts. A draft reads each later, in a step that is timed."""
    folder = resolve(model)
    config = EngineConfig(
        folder=folder,
        eos_token_ids=eos_token_ids(folder),
        context_length=2048,
        max_total_tokens=8192,
        page_size=4,
    )
    engine = Engine(config)
    engine.calibrate()
    engine.use(Drafts(stable=draft))
    for number, job in enumerate(job for group in jobs.values() for job in group):
        engine.add(replace(job, id=str(number), max_tokens=1))
    while engine.busy:
        engine.step()
    return engine


@dataclass
class Score:
    """Of decoding alone: the first token is not timed."""

    tokens: int = 0
    request_steps: int = 0
    seconds: float = 0.0

    def __add__(self, other: "Score") -> "Score":
        return Score(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds

    @property
    def length(self) -> float:
        return self.tokens / self.request_steps


@dataclass
class Player:
    """With `Limits` for a setting, it tunes itself from a cold start, and pays for the tuning."""

    engine: Engine
    setting: Band | Limits
    draft: Draft | None = None
    """Takes the place of the engine's own."""
    temperature: float = 0.0
    _session: TuningSession = field(default_factory=TuningSession)
    _untuned_seconds: float = 0.0
    _answers: dict[str, list[int]] = field(default_factory=dict)
    _changes: list[str] = field(default_factory=list)

    def start(self) -> None:
        _native.set_thread_count(usable_cores())
        if self.draft:
            self.engine.use(Drafts(stable=self.draft))
            self.engine.flush()  # A head gets its features as the target reads the prompts again.
        if isinstance(self.setting, Band):
            self.engine.speculator.policy = Policy(bands=(self.setting,))
        self._tune()

    def begin(self, jobs: Sequence[EngineRequest]) -> None:
        self.engine.speculator.flush()  # No answer may be drafted from an earlier one.
        self._answers = {job.id: [] for job in jobs}
        for job in jobs:
            sampling = SamplingParams(temperature=self.temperature, seed=sum(job.prompt))
            self.engine.add(replace(job, sampling=sampling))
        while not all(self._answers.values()):
            self.step()

    def step(self) -> Score | None:
        if not self.engine.busy:
            return None
        started = time.perf_counter()
        outputs = self.engine.step()
        self._untuned_seconds += time.perf_counter() - started
        if self._untuned_seconds >= INTERVAL_SECONDS:
            self._tune()
        for output in outputs:
            self._answers[output.id] += output.tokens
        tokens = sum(len(output.tokens) for output in outputs)
        return Score(tokens, len(outputs), time.perf_counter() - started)

    def greedy_answers(self) -> dict[str, list[int]] | None:
        return None if self.temperature else self._answers

    def tuning(self) -> tuple[float | None, list[str]]:
        """The speed-up that it would report, and the changes that it made."""
        self._tune()
        return self._session.speedup, self._changes

    def _tune(self) -> None:
        self._untuned_seconds = 0.0
        if isinstance(self.setting, Limits):
            decision = self._session.step(copy.deepcopy(self.engine.stats()), self.setting)
            self.engine.speculator.policy = decision.policy
            self._changes += filter(None, [decision.reason])


def _obey(player: Player, orders: Connection) -> None:
    while True:
        method, *arguments = orders.recv()
        orders.send(method(player, *arguments))


class Remote:
    def __init__(self, player: Player) -> None:
        context = multiprocessing.get_context("fork")
        self._orders, theirs = context.Pipe()
        self.process = context.Process(target=_obey, args=(player, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def __call__(self, method: Callable, *arguments: object):
        self._orders.send((method, *arguments))
        return self._orders.recv()


@contextmanager
def forked(players: Mapping[str, Player]) -> Iterator[dict[str, Remote]]:
    _native.set_thread_count(1)  # Threads do not survive a fork.
    remotes = {name: Remote(player) for name, player in players.items()}
    try:
        for remote in remotes.values():
            remote(Player.start)
        yield remotes
    finally:
        for remote in remotes.values():
            remote.process.kill()


def race(remotes: Mapping[str, Remote], jobs: Sequence[EngineRequest]) -> dict[str, Score]:
    """Whoever has the fewest tokens goes next. All that are greedy must give the same ones."""
    jobs = [replace(job, id=str(number)) for number, job in enumerate(jobs)]
    for remote in remotes.values():
        remote(Player.begin, jobs)
    scores, running = {name: Score() for name in remotes}, list(remotes)
    while running:
        name = min(running, key=lambda name: scores[name].tokens)
        if score := remotes[name](Player.step):
            scores[name] += score
        else:
            running.remove(name)
    first, *others = filter(None, (remote(Player.greedy_answers) for remote in remotes.values()))
    if any(answers != first for answers in others):
        raise SystemExit("the settings gave different tokens")
    return scores

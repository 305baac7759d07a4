"""Prompts of 3,000 tokens through HTTP: self-tuned speculation against plain decoding."""

import statistics
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import typer

from common import DRAFT, LONG_WORKLOAD, TARGET, Server, running_server, shown
from specdecode_control import wire
from specdecode_control.stats import Stats
from specdecode_runtime.bench import read_prompts
from specdecode_runtime.bench.summary import median_ratio
from specdecode_runtime.executor.self_tuning import INTERVAL_SECONDS
from streams import Stream, shortened

_SHORT_ANSWER, _MEDIUM_PROMPT = 16, 700


class Answers(NamedTuple):
    short: Stream
    timed: Stream
    profile: Counter[str]
    """What the engine counted while it decoded `timed`."""


def _counted(server: Server) -> Counter[str]:
    stats = wire.decode(Stats, server.admin.get("/stats").raise_for_status().content)
    totals = Counter[str]()
    for cost in stats.step_costs:
        if not cost.prefill:
            totals.update(
                steps=cost.count,
                rows=cost.count * cost.tokens,
                tokens=cost.committed_tokens,
                verify=cost.verify_seconds,
                draft=cost.draft_seconds,
                read=cost.draft_read_seconds,
            )
    return totals


def _profile(plain: Counter[str], tuned: Counter[str]) -> dict[str, float]:
    """The last figure is the most that faster verifying could give with the trees that ran.

    Rows are approximate, since the engine counts steps by ranges of sizes.
    """
    plain_step, steps = plain["verify"] / plain["steps"], tuned["steps"]
    least_seconds = steps * plain_step + tuned["draft"] + tuned["read"]
    return {
        "tokens a step": tuned["tokens"] / steps,
        "rows a step": tuned["rows"] / steps,
        "verifying, in plain steps": tuned["verify"] / steps / plain_step,
        "drafting, in plain steps": tuned["draft"] / steps / plain_step,
        "the draft's prefill, in plain steps a step": tuned["read"] / steps / plain_step,
        "decoding ÷ plain, if extra rows were free": tuned["tokens"] * plain_step / least_seconds,
    }


def _answers(server: Server, prompt: str, max_tokens: int) -> Answers:
    """A short answer from cold caches, and then a longer one whose decoding is timed.

    The second finds the prompt in the target's cache, which saves a minute. But the draft is loaded
    anew before it, so that it has read nothing, and n-gram has not seen the first answer.
    """
    short = Stream(server.url, prompt, _SHORT_ANSWER).run()
    drafts = server.admin.get("/drafts").json()["active"]
    for each in ({"stable": {"algorithm": "NONE"}}, drafts):
        server.admin.put("/drafts", json=each).raise_for_status()
    time.sleep(INTERVAL_SECONDS + 1)  # In which the tuner meets the draft again.
    before = _counted(server)
    timed = Stream(server.url, prompt, max_tokens, short.salt).run()
    return Answers(short, timed, _counted(server) - before)


def main(
    model: str = TARGET, draft: str = DRAFT, prompts: Path = LONG_WORKLOAD, max_tokens: int = 64
) -> None:
    flags, ratios, rates = [f"--model-path={model}"], defaultdict(list), defaultdict(list)
    with (
        running_server([*flags, "--speculative-algorithm=NONE"]) as plain,
        running_server([*flags, f"--speculative-draft-model-path={draft}"]) as tuned,
    ):
        for number, prompt in enumerate(read_prompts(prompts)):
            first, second = (tuned, plain) if number % 2 else (plain, tuned)
            answers = {first.url: _answers(first, prompt.text, max_tokens)}
            medium = Stream(plain.url, shortened(prompt.text, _MEDIUM_PROMPT, model), 1).run()
            answers[second.url] = _answers(second, prompt.text, max_tokens)
            base_short, base, base_profile = answers[plain.url]
            short, ours, profile = answers[tuned.url]
            if ours.tokens != base.tokens:
                raise SystemExit("the two servers gave different tokens")
            found = {
                "decoding ÷ plain": ours.decoding_rate / base.decoding_rate,
                "to the first token ÷ plain": base_short.first_token_seconds
                / short.first_token_seconds,
                f"the whole request with {_SHORT_ANSWER} tokens out ÷ plain": base_short.seconds
                / short.seconds,
                "its decoding alone ÷ plain": short.decoding_rate / base_short.decoding_rate,
                f"prefill ÷ that of {_MEDIUM_PROMPT} tokens": base_short.prefill_rate
                / medium.prefill_rate,
                **_profile(base_profile, profile),
            }
            print(prompt.category, *(f"{ratio:.2f}" for ratio in found.values()), flush=True)
            for name, ratio in found.items():
                ratios[name].append(ratio)
            rates["prefill"].append(base_short.prefill_rate)
            rates["plain decoding"].append(base.decoding_rate)
    for name, values in ratios.items():
        print(f"{name}: {shown(median_ratio(values))}")
    for name, values in rates.items():
        print(f"{name}: {statistics.median(values):.1f} tokens a second")


if __name__ == "__main__":
    typer.run(main)

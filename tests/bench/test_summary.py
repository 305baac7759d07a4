import pytest

from specdecode_runtime.bench import Results, Run, Workload, summarize
from specdecode_runtime.bench.client import Reply
from specdecode_runtime.bench.summary import median_ratio
from specdecode_runtime.prompts import Prompt, user_message


def run(category, decode_seconds, *, prefill_seconds=1.0, tokens=11, accepted=0, text="a"):
    reply = Reply(
        text=text,
        prefill_seconds=prefill_seconds,
        decode_seconds=decode_seconds,
        tokens=tokens,
        prompt_tokens=100,
        cached_tokens=0,
        accepted_tokens=accepted,
    )
    return Run(category=category, seconds=prefill_seconds + decode_seconds, replies=[reply])


def summary_of(base, other):
    return summarize(Results(models={}, runs={"base": base, "other": other}, tagged=False))


def test_a_speed_up_is_the_median_of_paired_ratios_and_not_a_ratio_of_medians():
    base = [run("chat", 2), run("chat", 4), run("code", 20)]
    other = [run("chat", 1), run("chat", 40, text="b"), run("code", 10)]
    summary = summary_of(base, other)
    assert summary.overall["other"].decode_speedup.median == 2
    assert summary.categories["chat"]["other"].decode_speedup.median == pytest.approx(1.05)
    assert summary.overall["other"].same_text == 2
    assert summary.overall["base"].decode_speedup is None


def test_prefill_and_decoding_are_kept_apart():
    slow_start = run("chat", 2, prefill_seconds=4, accepted=5)
    figures = summary_of([run("chat", 2)], [slow_start]).overall["other"]
    assert (figures.decode_tokens_per_second, figures.decode_speedup.median) == (5, 1)
    assert (figures.prefill_tokens_per_second, figures.prefill_speedup.median) == (25, 0.25)
    assert figures.acceptance_length == 2


def test_an_answer_of_one_token_has_no_decoding_speed():
    figures = summary_of([run("chat", 0, tokens=1)], [run("chat", 0, tokens=1)]).overall["other"]
    assert (figures.decode_tokens_per_second, figures.decode_speedup) == (None, None)


@pytest.mark.parametrize(
    ("pairs", "ranks"), [(5, None), (6, (1, 6)), (20, (6, 15)), (100, (40, 61))]
)
def test_the_interval_is_that_of_the_sign_test(pairs, ranks):
    assert median_ratio(range(1, pairs + 1)).interval == ranks


def test_a_wave_keeps_to_one_category_and_fills_every_stream():
    prompts = [
        Prompt(messages=[user_message(text)], category=text[0]) for text in ("a1", "b1", "a2", "a3")
    ]
    waves = Workload(prompts=prompts, streams=2, rounds=2).waves()
    texts = [[prompt.text for prompt in wave] for wave in waves]
    assert texts == [["a1", "a2"], ["a3", "a1"], ["b1", "b1"]] * 2

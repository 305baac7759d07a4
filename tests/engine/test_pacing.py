"""Prompt chunks that are sized by time. The times here are simulated."""

import math
import random

import pytest

from engines import CHAIN, NGRAM, job, prompt_of, run, start
from specdecode_control.stats import StepCost
from specdecode_runtime.core.pace import Pace, slowest
from specdecode_runtime.engine.pacer import Pacer
from tiny_drafts import TARGET, VOCAB

STREAMS = 2


def cost(seconds, prompt=0, **counters):
    return StepCost(
        drafter="",
        batch_size=STREAMS,
        tokens=STREAMS + prompt,
        draft_steps=0,
        prefill=prompt > 0,
        count=1,
        committed_tokens=STREAMS,
        verify_seconds=seconds,
        **counters,
    )


def read_prompt(pacer, knee, length):
    """Each step's prompt tokens and time. A usual step takes 1, and attention doubles a row's."""
    steps, done = [], 0
    while done < length:
        tokens = int(min(pacer.wish(decoding=True).prompt_tokens, length - done))
        seconds = max((STREAMS + tokens * (1 + done / length)) / knee, 1)
        pacer.add_step(cost(seconds, tokens))
        steps.append((tokens, seconds))
        done += tokens
    return steps


@pytest.mark.parametrize("knee", [8, 300], ids=["a CPU", "a GPU"])
def test_steps_stay_short_and_most_time_goes_to_the_prompt(knee):
    pacer, length = Pacer(), 400 * knee
    pacer.add_step(cost(1, prompt=3))
    seconds = [each for _, each in read_prompt(pacer, knee, length)]
    assert max(seconds) < 5.5
    assert sum(seconds) < 1.15 * 1.5 * length / knee


def test_a_short_prompts_cheap_rows_do_not_lengthen_the_next_step():
    pacer = Pacer()
    pacer.add_step(cost(1))
    pacer.add_step(cost(5, prompt=48))
    pacer.add_step(cost(2.5, prompt=48))
    assert 48 <= pacer.wish(decoding=True).prompt_tokens < 53


def test_endless_prompts_leave_steps_that_only_decode():
    pacer = Pacer()
    pacer.add_step(cost(1, prompt=3))
    rests = [not tokens for tokens, _ in read_prompt(pacer, 8, 5000)]
    assert 0.05 < sum(rests) / len(rests) < 0.1


def test_with_no_stream_to_stall_the_chunk_is_whole():
    pacer = Pacer()
    read_prompt(pacer, 8, 100)
    assert pacer.wish(decoding=False).prompt_tokens == math.inf


def test_a_drafts_reading_is_weighed_against_a_step_and_an_output():
    pacer = Pacer()
    pacer.add_step(cost(1, draft_read_tokens=300, draft_read_seconds=3))
    wish = pacer.wish(decoding=False)
    assert (wish.draft_tokens, wish.draft_tokens_an_output) == pytest.approx((200, 50))


def test_one_stalled_read_is_forgotten_at_the_next():
    pacer = Pacer()
    for seconds in (300, 3):
        pacer.add_step(cost(1, draft_read_tokens=300, draft_read_seconds=seconds))
    assert pacer.wish(decoding=False).draft_tokens == pytest.approx(200)


def test_prompts_that_get_no_tokens_do_not_count_towards_the_band():
    engine, sizes = start(TARGET), []
    engine.add(job([5], id="stream"))
    engine.step()
    for seed in range(4):
        engine.add(job(prompt_of(20, seed, VOCAB), id=str(seed)))
    engine.scheduler.schedule(lambda size: sizes.append(size) or CHAIN, prompt_tokens=0)
    assert sizes == [1]


def test_the_slowest_busy_rank_sets_the_pace():
    wishes = [Pace(prompt_tokens=30, draft_tokens=900), None, Pace(draft_tokens=700)]
    assert slowest(wishes) == Pace(prompt_tokens=30, draft_tokens=700)
    assert slowest([None]) == Pace()


@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapped"])
def test_no_pace_changes_a_token(overlap):
    jobs = [job(prompt_of(length, length, VOCAB), id=str(length)) for length in (90, 5, 40, 12)]
    chance = random.Random(0)
    engine = start(TARGET, NGRAM, overlap_schedule=overlap)
    paced = run(engine, jobs, pace=lambda: Pace(prompt_tokens=chance.choice([0, 1, 9, 30])))
    assert [each.tokens for each in paced] == [each.tokens for each in run(start(TARGET), jobs)]

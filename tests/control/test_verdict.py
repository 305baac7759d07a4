import random

import pytest
from scipy.stats import t

from specdecode_control import verdict
from specdecode_control.stats import StepCost


def steps(seconds, length=1.0, size=1, count=15, **marks):
    """`seconds` are those of one step, and `length` the tokens that it gives each request."""
    kind = {"drafter": "", "tokens": size, "draft_steps": 1, "prefill": False} | marks
    return StepCost(
        batch_size=size,
        count=count,
        committed_tokens=round(count * size * length),
        draft_seconds=count * seconds / 4,
        verify_seconds=count * seconds * 3 / 4,
        **kind,
    )


def compare(stable, candidate, samples=8):
    return verdict.compare([verdict.sample(stable, candidate)] * samples)


def test_more_acceptance_does_not_make_up_for_more_time():
    found = compare([steps(1, length=2)], [steps(3, length=4)])
    assert (found.ratio, found.stable_length, found.candidate_length) == pytest.approx((1.5, 2, 4))
    assert (found.verdict(0.05, 1), found.verdict(0.6, 1)) == ("slower", "pass")


def test_a_burst_during_one_drafts_turn_favours_neither():
    alone, busy = steps(1), steps(2, size=16)
    assert compare([alone, *5 * [busy]], [*5 * [alone], busy]).ratio == pytest.approx(1)


@pytest.mark.parametrize("mark", ["prefill", "catch_up"])
def test_reading_prompts_and_catching_up_are_left_out(mark):
    assert compare([steps(1)], [steps(1), steps(50, **{mark: True})]).ratio == pytest.approx(1)


@pytest.mark.parametrize("marks", [{}, {"prefill": True}, {"catch_up": True}], ids=str)
def test_a_drafts_reading_in_any_kind_of_step_is_spread_over_both_drafts_tokens(marks):
    reading = steps(1, draft_read_seconds=6, **marks)
    assert compare([steps(1)], [steps(1), reading]).ratio == pytest.approx(1 + 6 / 45)


def test_too_little_gives_no_verdict():
    assert verdict.sample([steps(1)], [steps(9, count=3)]) is None
    assert verdict.compare([]) is None
    assert compare([steps(1)], [steps(9, size=16)]) is None
    assert compare([steps(1)], [steps(9)], verdict.FEWEST_SAMPLES - 1).verdict(0, 1) is None
    assert compare([steps(1)], [steps(9)]).verdict(0, min_tokens=1000) is None


def noisy_samples(ratio, seed):
    """The machine's speed drifts by half, and each turn is off by a tenth besides."""
    draw = random.Random(seed).lognormvariate
    while True:
        drift = draw(0, 0.4)
        yield verdict.sample(*([steps(r * drift * draw(0, 0.1), 2)] for r in (1, ratio)))


def test_the_interval_holds_the_truth_about_as_often_as_it_says():
    def holds(seed):
        source = noisy_samples(1.2, seed)
        low, high = verdict.compare([next(source) for _ in range(12)]).interval
        return low < 1.2 < high

    assert 0.96 <= sum(map(holds, range(400))) / 400 < 1


@pytest.mark.parametrize(("ratio", "right"), [(1.0, "pass"), (1.12, "slower")])
def test_asking_after_every_sample_still_gives_the_right_verdict(ratio, right):
    def first_verdict(seed):
        samples = []
        for each in noisy_samples(ratio, seed):
            samples.append(each)
            if found := verdict.compare(samples).verdict(0.05, 1):
                break
        return found

    assert {first_verdict(seed) for seed in range(12)} == {right}


@pytest.mark.parametrize("freedom", [verdict.FEWEST_SAMPLES - 1, 10, 100])
def test_the_quantile_is_students(freedom):
    exact = t.ppf((1 + verdict.CONFIDENCE) / 2, freedom)
    assert verdict.t_quantile(freedom) == pytest.approx(exact, rel=0.01)

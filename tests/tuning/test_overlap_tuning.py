import random

import pytest

from specdecode_control.policy import NO_SPECULATION, Limits, Overlap
from specdecode_control.stats import StepCost
from specdecode_control.tuning.evidence import Evidence
from specdecode_control.tuning.tuner import tune
from specdecode_control.tuning.window import Window

SIZES = [4, 40, 70, 300]
SLOW_LINK = {4: 0.6, 40: 0.9, 70: 1.2, 300: 1.5}
FAST_LINK = {4: 0.6, 40: 0.7, 70: 0.8, 300: 0.93}


class Replica:
    def __init__(self, **limits):
        self._limits = Limits(ceiling=NO_SPECULATION.bands[0], **limits)
        self._evidence = Evidence.at_start([(1, 0.1), (2, 0.11)])
        self._random, self._steps = random.Random(0), 0
        self.policy = tune(self._evidence, NO_SPECULATION, self._limits).policy

    def run(self, gains, intervals):
        for _ in range(intervals):
            window = Window(tuple(self._step(gains) for _ in range(60)))
            self._evidence = self._evidence.after(window)
            self.policy = tune(self._evidence, self.policy, self._limits).policy
        return self.policy.overlap

    def _step(self, gains):
        self._steps += 1
        policy, tokens = self.policy, self._random.choice(SIZES)
        trial = bool(policy.overlap_trial_every) and self._steps % policy.overlap_trial_every == 0
        overlapped = bool(policy.overlap and tokens >= policy.overlap.min_tokens) != trial
        seconds = (0.1 + 0.01 * tokens) * self._random.lognormvariate(0, 0.1)
        return StepCost(
            drafter="NONE",
            batch_size=1,
            tokens=tokens,
            draft_steps=0,
            prefill=True,
            splittable=True,
            overlapped=overlapped,
            overlap_trial=trial,
            count=1,
            verify_seconds=seconds / gains[tokens] if overlapped else seconds,
        )


def test_overlap_goes_on_above_the_break_even_and_off_when_the_link_gets_fast():
    replica = Replica(tunes_overlap=True)
    assert replica.run(FAST_LINK, 5) is None
    overlap = replica.run(SLOW_LINK, 10)
    assert 40 < overlap.min_tokens <= 300
    assert 0.4 < overlap.token_distribution_threshold < 0.5
    assert replica.run(FAST_LINK, 10) is None


def test_noise_does_not_turn_a_useful_overlap_off():
    replica = Replica(tunes_overlap=True)
    replica.run(SLOW_LINK, 3)
    assert all(replica.run(SLOW_LINK, 1) for _ in range(100))


def test_a_slow_link_is_found_within_two_intervals():
    assert Replica(tunes_overlap=True).run(SLOW_LINK, 2)


@pytest.mark.parametrize("fixed", [None, Overlap(min_tokens=7)])
def test_a_fixed_setting_is_kept_and_never_tried_against(fixed):
    replica = Replica(overlap=fixed)
    assert replica.run(SLOW_LINK, 3) == fixed
    assert replica.policy.overlap_trial_every is None

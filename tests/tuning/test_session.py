"""The session that `serve` and the operator share, on a simulated pod."""

from dataclasses import replace

import pytest

from operator_objects import resource, standalone
from planned import COPYING, NOISE, SimulatedPod
from specdecode_control.policy import NO_SPECULATION
from specdecode_control.tuning.session import TuningSession

FIRST, SECOND = (resource(speculation=standalone(f"hf://org/{n}")).drafting for n in "ab")


def run(session, pod, traffic, rounds=4):
    """Returns the depth for one stream."""
    for _ in range(rounds):
        pod.serve(traffic)
        pod.take(session.step(pod.stats, FIRST.limits).policy, None)
    return pod.stats.policy.band_for(1).depth


def test_one_engines_steps_decide_as_the_operators_two_calls_do():
    pod, drafter = SimulatedPod("a", FIRST), FIRST.drafts.stable.name
    alone, shared, last = TuningSession(), TuningSession(), None
    for traffic in (COPYING, COPYING, NOISE, NOISE):
        pod.serve(traffic)
        assert shared.observe(drafter, [(last, pod.stats)], calibrated=pod.stats)
        decision, last = alone.step(pod.stats, FIRST.limits), pod.stats
        assert decision == shared.decide(drafter, pod.stats.policy, FIRST.limits)
        pod.take(decision.policy, None)


def test_a_draft_that_comes_back_starts_from_its_own_evidence():
    session, pod = TuningSession(), SimulatedPod("a", FIRST)
    assert session.speedup is None
    depth, speedup = run(session, pod, COPYING), session.speedup
    pod.take(SECOND.drafts, None)
    assert run(session, pod, NOISE) == 0 < depth
    pod.take(FIRST.drafts, None)
    assert session.step(pod.stats, FIRST.limits).policy.band_for(1).depth > 0
    assert session.speedup == speedup


def test_reading_prompts_lowers_the_speedup_and_can_pause_the_draft():
    def after_reading(share):
        session, pod = TuningSession(), SimulatedPod("a", FIRST)
        pod.reading_share = share
        return run(session, pod, COPYING), session.speedup

    (_, free), (depth, charged) = after_reading(0), after_reading(0.2)
    assert depth > 0
    assert 1 / charged - 1 / free == pytest.approx(0.2, abs=0.03)
    assert after_reading(1)[0] == 0


def test_a_draft_that_was_paused_for_its_reading_is_tried_again():
    session, pod = TuningSession(), SimulatedPod("a", FIRST)
    pod.reading_share = 1
    assert run(session, pod, COPYING) == 0
    pod.reading_share = 0
    assert run(session, pod, COPYING, rounds=60) > 0


def test_a_block_draft_is_charged_one_pass_whatever_its_depth():
    stats = SimulatedPod("a", FIRST).stats
    stats = replace(stats, runs_ahead=True, calibration=((1, 0.01), (256, 0.011), (1024, 0.04)))

    def first_depth(drafter):
        session = TuningSession()
        session.observe(drafter, [], calibrated=stats)
        return session.decide(drafter, NO_SPECULATION, FIRST.limits).policy.band_for(1).depth

    assert first_depth("DSPARK:org/a") > first_depth("EAGLE3:org/a") > 0

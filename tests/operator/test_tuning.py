"""The operator's use of the tuner, pass by pass, against simulated pods."""

import re
from dataclasses import replace

import pytest

from operator_objects import standalone
from planned import COPYING, NOISE, Planned
from simulator import GPU
from specdecode_control.policy import Band, Overlap

DRAFT = standalone("hf://org/good", steps=4, topK=1, draftTokens=5)


def depths(world):
    return [each.stats.policy.band_for(1).depth for each in world.pods.values()]


@pytest.fixture
def tuned():
    return Planned(speculation=DRAFT).run(4, COPYING).run()


def test_a_change_is_pushed_stored_and_explained(tuned):
    before = depths(tuned)
    for _ in range(5):
        if any(depths(tuned)):
            tuned.run(1, NOISE)
    assert min(before) > max(depths(tuned))
    assert all(each.stats.policy == tuned.stored.policy for each in tuned.pods.values())
    tuning = tuned.status.tuning
    assert any("decoding; no speculation should give" in each.message for each in tuned.events)
    assert tuned.events[-1] == ("Tuned", f"hf://org/good: {tuning.reason}", False)
    assert (tuning.settings, tuning.batch_size) == ("off", 1)


def test_the_speed_up_is_estimated_from_traffic(tuned):
    assert Planned(speculation=DRAFT).status.speculation.speedup is None
    assert 1.5 < tuned.status.speculation.speedup < 3


def test_the_reason_keeps_up_with_the_speed_up_while_the_policy_stays():
    world = Planned(speculation=DRAFT | {"steps": 2, "draftTokens": 3}).run(3, NOISE).run(6, 0.99)
    changed = world.status.tuning.last_change_time
    status = world.run(4, 0.8).status
    assert status.tuning.last_change_time == changed
    *_, said = re.findall(r"\d\.\d\d", status.tuning.reason)
    assert float(said) == pytest.approx(status.speculation.speedup, rel=0.1)


def test_nothing_moves_between_intervals():
    world = Planned(speculation=DRAFT, tuning={"intervalSeconds": 60})
    assert world.stored == world.run(8, NOISE).stored
    assert world.stored != world.run(5, NOISE).stored


def test_nothing_is_written_at_rest_even_by_a_new_operator(tuned):
    writes = tuned.writes
    tuned.run(5).restart_operator()
    assert tuned.run(5).writes == writes
    assert max(depths(tuned.run(5, NOISE))) == 0


def test_failed_scrapes_are_unknown_and_their_traffic_counts_later(tuned):
    before = tuned.status
    for each in tuned.pods.values():
        each.answers = False
    assert tuned.run(4, NOISE).status == before
    tuned.pods["a"].answers = True
    assert depths(tuned.run())[0] == 0


def test_a_pod_that_restarts_starts_with_the_policy_and_upsets_nothing(tuned):
    before, restarted = tuned.status, tuned.pods["a"]
    restarted.pod = replace(restarted.pod, last_exit_time="1970-01-01T00:00:01Z")
    restarted.start(tuned.stored)
    assert restarted.stats.policy == tuned.pods["b"].stats.policy
    assert tuned.run(3).status == before


def test_each_kind_of_hardware_has_its_own_policy_and_keeps_it_across_a_restart():
    world = Planned(speculation=DRAFT | {"steps": 8, "draftTokens": 9})
    world.add_pod("c", GPU)
    a, b, c = (each.stats.policy for each in world.run(3, COPYING).pods.values())
    assert a == b == world.stored.policy
    assert c.bands[0].price(1) < a.bands[0].price(1)
    assert any("on knee 160" in event.message for event in world.events)
    world.restart_operator()
    assert world.run(3).pods["c"].stats.policy == c


@pytest.mark.parametrize("pods_answer", [True, False])
def test_a_lower_ceiling_holds_at_once(tuned, pods_answer):
    for each in tuned.pods.values():
        each.answers = pods_answer
    tuned.edit(speculation=DRAFT | {"steps": 1, "draftTokens": 2})
    ceiling = Band(steps=1, top_k=1, draft_tokens=2)
    assert all(band.probing().fits(ceiling) for band in tuned.run().stored.policy.bands)


@pytest.mark.parametrize("mode", ["Fixed", "Recommend"])
def test_other_modes_run_the_sizes_as_given(tuned, mode):
    tuned.edit(speculation=DRAFT, tuning={"mode": mode, "intervalSeconds": 5})
    tuned.run(6, NOISE).restart_operator()
    tuned.run()
    assert tuned.pods["a"].stats.policy.bands == (Band(steps=4, top_k=1, draft_tokens=5),)
    assert tuned.status.tuning.settings == "4/1/5"
    recommendation = tuned.status.tuning.recommendation
    if mode == "Recommend":
        assert recommendation["bands"][0]["steps"] == 0
        assert tuned.events[-1].reason == "TuningRecommended"
    else:
        assert recommendation is None


@pytest.mark.parametrize(
    ("spec", "overlap", "has_trials"),
    [
        ({}, Overlap(), True),
        ({"overlap": {"minTokens": 32}}, Overlap(min_tokens=32), True),
        ({"overlap": {"mode": "Always"}}, Overlap(), False),
        ({"overlap": {"mode": "Never"}}, None, False),
        ({"tuning": {"mode": "Fixed"}}, Overlap(), False),
    ],
)
def test_overlap_is_tried_both_ways_only_where_it_is_tuned(spec, overlap, has_trials):
    world = Planned(1, speculation=DRAFT, parallelism={"expert": 2})
    world.edit(**spec)
    policy = world.run(2, COPYING).pods["a"].stats.policy
    assert (policy.overlap, bool(policy.overlap_trial_every)) == (overlap, has_trials)


@pytest.mark.parametrize("calibration", [(), ((1, 0.0),)], ids=["older image", "nonsense"])
def test_pods_with_no_usable_calibration_keep_the_stored_policy(tuned, calibration):
    before = tuned.stored
    for each in tuned.pods.values():
        each.stats = replace(each.stats, calibration=calibration)
    tuned.restart_operator()
    assert tuned.run(3, NOISE).stored == before

"""The real tuner against a simulated engine. Nothing here reads a clock."""

import re
from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest

from simulator import (
    CEILING,
    CHAT,
    COPYING,
    CPU,
    GPU,
    NOISE,
    Hardware,
    Simulation,
    best_fixed_rate,
    true_rate,
)
from specdecode_control.policy import NO_SPECULATION, Band
from specdecode_control.tuning.search import ThroughputModel

best = cache(best_fixed_rate)
HARDWARE = pytest.mark.parametrize("hardware", [CPU, GPU], ids=["cpu", "gpu"])
TRAFFIC = pytest.mark.parametrize("traffic", [CHAT, COPYING, NOISE], ids=["chat", "copy", "noise"])


def plain(hardware, size):
    return true_rate(hardware, NOISE, size, NO_SPECULATION.bands[0])


@HARDWARE
@TRAFFIC
@pytest.mark.parametrize("size", [1, 4, 16, 64, 256])
def test_it_reaches_the_best_fixed_setting(hardware, traffic, size):
    simulation = Simulation(hardware, size).run(traffic, 8)
    assert simulation.rate(traffic) >= 0.97 * best(hardware, traffic, size)


@HARDWARE
def test_the_first_policy_already_runs_well(hardware):
    assert Simulation(hardware, 1).rate(CHAT) >= 0.85 * best(hardware, CHAT, 1)


def test_the_first_policy_leaves_room_for_easy_text():
    assert Simulation(CPU, 1).rate(COPYING) >= 0.95 * best(CPU, COPYING, 1)


@HARDWARE
@pytest.mark.parametrize("size", [1, 16])
def test_it_recovers_from_each_shift_within_five_intervals(hardware, size):
    simulation = Simulation(hardware, size).run(COPYING, 8)
    for traffic in (NOISE, CHAT, COPYING):
        assert simulation.run(traffic, 5).rate(traffic) >= 0.97 * best(hardware, traffic, size)


@HARDWARE
@TRAFFIC
@pytest.mark.parametrize("size", [1, 4, 64])
def test_it_does_not_oscillate_under_20_percent_timing_noise(hardware, traffic, size):
    settled = Simulation(hardware, size, noise=0.2, seed=1).run(traffic, 30).shapes[6:]
    moves = [after for before, after in pairwise(settled) if after != before]
    assert len(moves) <= 2
    assert len({settled[0], *moves}) == 1 + len(moves), "it came back to a setting that it had left"


def test_it_undoes_a_tree_that_measures_worse_than_the_calibration_said():
    hardware = replace(GPU, cliff=3.0)
    simulation = Simulation(hardware, 4)
    assert simulation.band.draft_tokens > 3
    assert simulation.rate(CHAT) < 0.9 * plain(hardware, 4)
    assert simulation.run(CHAT, 8).rate(CHAT) > 1.2 * plain(hardware, 4)


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_it_stays_within_the_ceiling(steps):
    ceiling = Band(steps=steps, top_k=2, draft_tokens=5)
    policy = Simulation(GPU, 1, ceiling=ceiling).run(COPYING, 3).policy
    assert all(band.fits(ceiling) and band.probing().fits(ceiling) for band in policy.bands)
    assert policy.bands[0].steps == steps


@HARDWARE
@TRAFFIC
def test_the_estimated_speed_up_is_near_the_true_one(hardware, traffic):
    simulation = Simulation(hardware, 1, noise=0.1).run(traffic, 20)
    true = simulation.rate(traffic) / plain(hardware, 1)
    assert simulation.evidence.speedup == pytest.approx(true, rel=0.15)


SMALL_TARGET = Hardware(0.04, knee=6, draft_share=0.25)
"""A draft step costs so much that drafting often stops early."""


@pytest.mark.parametrize("hardware", [GPU, SMALL_TARGET], ids=["gpu", "small target"])
@pytest.mark.parametrize("traffic", [CHAT, COPYING], ids=["chat", "copy"])
def test_the_figures_of_each_change_are_near_the_true_ones(hardware, traffic):
    """An interval has over 100 steps here. With fewer, chance alone moves a figure by 15%."""
    simulation, said, true = Simulation(hardware, 1), [], []
    if not hardware.runs_ahead:  # Its own first policy would need no change.
        simulation.policy = Simulation(hardware, 1, ceiling=replace(CEILING, steps=2)).policy
    for _ in range(6):
        before = simulation.rate(traffic)
        reason = simulation.run(traffic).reasons[-1] or ""
        if figures := re.search(r"([\d.]+) times plain.* and ([\d.]+)$", reason):
            said += map(float, figures.groups())
            true += [rate / plain(hardware, 1) for rate in (before, simulation.rate(traffic))]
    assert said
    assert said == pytest.approx(true, rel=0.15)


@TRAFFIC
def test_a_dear_draft_reaches_the_best_fixed_setting(traffic):
    simulation = Simulation(SMALL_TARGET, 1).run(traffic, 8)
    assert simulation.rate(traffic) >= 0.97 * best(SMALL_TARGET, traffic, 1)


@HARDWARE
def test_the_estimated_speed_up_follows_a_shift_in_traffic_at_once(hardware):
    simulation = Simulation(hardware, 1).run(COPYING, 10)
    true = simulation.rate(CHAT) / plain(hardware, 1)
    assert simulation.run(CHAT).evidence.speedup == pytest.approx(true, rel=0.15)


def test_a_change_says_what_was_measured_and_what_it_expects():
    reason = Simulation(GPU, 1).run(COPYING, 3).run(NOISE, 1).reasons[-1]
    assert reason.startswith("at batch size 1, 8 steps")
    assert "times plain decoding" in reason
    assert "should give" in reason


def test_a_step_that_runs_ahead_pays_for_every_row_whatever_the_prices():
    evidence, size = Simulation(GPU, 64).run(CHAT, 3).evidence, 64
    free = Band(steps=3, top_k=2, draft_tokens=6)
    priced = replace(free, node_prices=(0.9,))

    def seconds(band, runs_ahead):
        costs = replace(evidence.costs, overlap_schedule=runs_ahead)
        return ThroughputModel(costs, evidence.guesses, size, free).forecast(band).step_seconds

    assert seconds(priced, True) == seconds(free, True) > seconds(priced, False)
    assert true_rate(GPU, CHAT, size, priced) == true_rate(GPU, CHAT, size, free)

"""What the engine does with a tuner's prices and probes."""

from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import pytest

from engines import job, prompt_of, run_one, start
from servers import Server, wait_for
from specdecode_control.policy import PROBE_STEPS, Band, Probes
from specdecode_control.tuning.window import between
from specdecode_runtime.speculative.drafters.tree_builder import TreeBuilder
from tiny_drafts import TARGET, VOCAB
from tiny_models import write_model, write_noisy_copy

PRICED = Band(steps=6, top_k=2, draft_tokens=8, node_prices=(0.1, 0.3, 0.5), step_price=0.08)
PROBES = Probes(every=40, steps=3, top_k=2, draft_tokens=4)
PAUSED = replace(PRICED, steps=0, draft_tokens=1, probes=PROBES)
LONG = job(prompt_of(150, vocab=VOCAB), 300)


def levels_per_step(engine):
    costs = [cost for cost in engine.stats().step_costs if not cost.prefill]
    return sum(cost.draft_levels for cost in costs) / sum(cost.count for cost in costs)


def test_a_good_draft_goes_deeper_than_a_useless_one_whose_nodes_get_no_rows(drafts):
    good, useless = (start(TARGET, drafts[name], PRICED) for name in ("standalone", "eagle3"))
    helped, unhelped = run_one(good, LONG), run_one(useless, LONG)
    assert helped.tokens == unhelped.tokens
    assert levels_per_step(useless) < 1.1 < 1.5 < levels_per_step(good) < PRICED.steps
    once_found_out = run_one(useless, job(prompt_of(150, 1, VOCAB), 300))
    assert once_found_out.drafted < 30 < helped.accepted


def test_a_dearer_step_makes_drafting_stop_sooner(drafts):
    engines = [start(TARGET, drafts["standalone"], replace(PRICED, step_price=p)) for p in (0, 0.3)]
    for engine in engines:
        run_one(engine, LONG)
    assert levels_per_step(engines[0]) > levels_per_step(engines[1]) > 0


@pytest.mark.parametrize("name", ["dflash", "dspark"])
def test_a_blocks_tree_stops_at_its_node_prices_and_not_at_the_price_of_a_pass(drafts, name):
    def levels(**prices):
        engine = start(TARGET, drafts[name], replace(PRICED, steps=4, **prices))
        with patch.object(TreeBuilder, "grow", autospec=True, side_effect=TreeBuilder.grow) as grow:
            run_one(engine, job(prompt_of(9, vocab=VOCAB), 20))
        return max(Counter(call.args[0] for call in grow.call_args_list).values())

    assert levels(node_prices=(1.0,), step_price=0) == 1
    assert levels(node_prices=(0.0,), step_price=9) == 4


def test_probes_judge_a_paused_draft_without_verifying_its_trees(drafts):
    draft = drafts["standalone"]
    engine = start(TARGET, draft, PAUSED)
    result = run_one(engine, LONG)
    window = between([(None, engine.stats())], draft.name)
    probes = sum(cost.probes_begun for cost in window.costs)
    assert 5 <= probes <= 7
    assert result.drafted <= probes * (PROBES.draft_tokens - 1)
    deepest = next(slot for slot in window.slots if (slot.depth, slot.rank) == (3, 0))
    assert sum(deepest.nodes) >= probes * (PROBE_STEPS - 2)
    assert sum(deepest.right) > sum(deepest.nodes) / 3


def test_a_probe_that_is_smaller_than_its_band_leaves_room_for_the_bands_nodes(drafts):
    probes = Probes(every=1, steps=1, top_k=1, draft_tokens=2)
    band = Band(steps=1, top_k=1, draft_tokens=3, node_prices=(0.0,), probes=probes)
    text = job(prompt_of(4, vocab=VOCAB) * 5, 60)
    engine = start(TARGET, drafts["merged eagle3"], band, page_size=1)
    assert run_one(engine, text).tokens == run_one(start(TARGET), text).tokens


def test_the_judge_counts_what_verification_accepts(drafts):
    draft = drafts["standalone"]
    engine = start(TARGET, draft, Band(steps=3, top_k=1, draft_tokens=4))
    accepted = run_one(engine, LONG).accepted
    assert sum(sum(slot.right) for slot in engine.stats().slots[draft.name]) == accepted


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"node_prices": (0.5, 0.2)}, "never fall"),
        ({"node_prices": (float("nan"),)}, "from 0 to 1"),
        ({"node_prices": None}, "no effect without nodePrices"),
    ],
)
def test_prices_that_make_no_sense_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        replace(PRICED, **fields)


@pytest.mark.integration
def test_a_server_tunes_itself_until_a_policy_is_set_by_hand(tmp_path):
    folder = write_model(tmp_path / "target")
    draft = f"--speculative-draft-model-path={write_noisy_copy(folder, tmp_path / 'draft')}"
    flags = "--tuning=auto", "--speculative-num-steps=3", "--skip-tokenizer-init"
    asked = {"prompt": prompt_of(16), "max_tokens": 200, "ignore_eos": True}
    with Server(folder, *flags, draft) as server:
        stats = server.stats()
        assert [size for size, _ in stats.calibration[:4]] == [1, 2, 3, 4]
        assert all(band.node_prices and band.steps <= 3 for band in stats.policy.bands)
        assert any(
            line["message"].startswith("tuned: from calibrated") for line in server.log_lines()
        )
        tuned = server.complete(**asked).choices[0].token_ids
        wait_for(
            lambda: "\nspecdecode_estimated_speedup_ratio " in server.http.get("/metrics").text
        )

        server.draft_with("NONE", steps=0)
        assert server.complete(**asked).choices[0].token_ids == tuned
        assert "no longer tunes itself" in server.log_text()

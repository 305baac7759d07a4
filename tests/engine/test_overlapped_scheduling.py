"""The host plans a step while the last one runs, and nothing that a client sees changes."""

import shutil
from dataclasses import replace
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from device_doubles import StandInRecorder, watching
from engines import CHAIN, TREE, job, model_draft, prompt_of, record_trees, run, run_one, start, use
from schedules import GREEDY, NARROW, SEEDED, bands, changes, configs, jobs, plain, run_changing
from servers import Server
from specdecode_control import wire
from specdecode_control.drafts import NO_DRAFTS
from specdecode_control.policy import PROBE_STEPS, Band, Policy, Probes
from specdecode_control.tuning.window import between
from specdecode_runtime.core.messages import SamplingParams
from specdecode_runtime.speculative.ensemble import Ensemble
from tiny_drafts import ALL_DRAFTS, MODEL_DRAFTS, TARGET, VOCAB
from tiny_models import EOS, edit_weights, write_model, write_noisy_copy

AHEAD_DRAFTS = [*MODEL_DRAFTS, "token map", "dflash", "dspark"]
WIDE = Band(steps=3, top_k=12, draft_tokens=40)
LONG = job(prompt_of(30, vocab=VOCAB), 150)


@pytest.fixture(autouse=True)
def _unwritten_memory_holds_nan():
    torch.use_deterministic_algorithms(True)  # Which makes `torch.empty` fill with NaN.
    yield
    torch.use_deterministic_algorithms(False)


def overlapped(*arguments, **config):
    return start(TARGET, *arguments, overlap_schedule=True, **config)


def assert_runs_ahead(log):
    """The target's next pass is under way whenever the host waits for a step's tokens."""
    late = [before for before, event in pairwise(log) if event == "commit" and before != "pass"]
    assert log.count("commit") > 8
    assert len(late) <= 2  # Where all that run are in their last step.


def waits_in(engine, batch):
    """The results, and the share of steps in which the host read anything but the step before."""
    step, waited = engine.step, []

    def watched(pace):
        with watching() as (stalls, _):
            outputs = step(pace)
        waited.append(bool(stalls))
        return outputs

    with patch.object(engine, "step", watched):
        return run(engine, batch), sum(waited) / len(waited)


@pytest.mark.parametrize("name", ALL_DRAFTS)
@settings(max_examples=6)
@given(
    batch=st.lists(jobs, min_size=1, max_size=5),
    config=configs,
    band=bands,
    changes=changes,
    aborts=st.dictionaries(st.integers(0, 20), st.integers(0, 5), max_size=2),
    graphs=st.booleans(),
)
def test_any_schedule(drafts, name, batch, config, band, changes, aborts, graphs):
    recorder = StandInRecorder(checks=0) if graphs else None
    engine = overlapped(drafts[name], band, recorder, **config)
    run_changing(engine, drafts, band, batch, changes, aborts, config["dtype"])


@pytest.mark.parametrize("sampling", [GREEDY, SEEDED, NARROW], ids=["greedy", "seeded", "narrow"])
def test_preemption_and_a_stop_inside_an_accepted_run(drafts, sampling):
    engine = overlapped(drafts["standalone"], max_total_tokens=112, page_size=4)
    batch = [job(prompt_of(9 + seed, seed, VOCAB), 40, sampling=sampling) for seed in range(4)]
    batch.append(replace(batch[0], id="stops", stop_token_ids={plain(batch[0]).tokens[7]}))
    results = run(engine, batch)
    assert [result.tokens for result in results] == [plain(each).tokens for each in batch]
    assert results[-1].finish == "stop"
    assert engine.stats().preemptions


@pytest.mark.parametrize(("name", "sampling"), [("standalone", SEEDED), ("multi-layer", NARROW)])
def test_the_widest_tree_in_a_full_cache(drafts, name, sampling):
    band = Band(steps=9, top_k=10, draft_tokens=64)
    engine = overlapped(drafts[name], band, max_total_tokens=112)
    one = job(prompt_of(12, 1, VOCAB), 100, sampling=sampling)
    result = run_one(engine, one)
    assert result.tokens == plain(one).tokens
    assert result.accepted


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize("name", [None, *AHEAD_DRAFTS, "two drafts"])
def test_no_step_reads_the_device_but_for_the_step_before(drafts, name, graphs):
    recorder = StandInRecorder() if graphs else None
    engine = overlapped(None, None, recorder, chunked_prefill_size=16, max_running_requests=2)
    if name == "two drafts":
        use(engine, drafts["eagle3"], candidate=drafts["standalone"])
    elif name:
        use(engine, drafts[name])
    batch = [
        job(prompt_of(length, length, VOCAB), tokens, sampling=sampling)
        for length, tokens, sampling in [(5, 30, GREEDY), (20, 6, SEEDED), (40, 12, NARROW)]
    ]
    expected = [plain(each).tokens for each in batch]
    with patch.object(engine, "stats", return_value=engine.stats()), watching() as (stalls, log):
        results = run(engine, batch)
    assert [result.tokens for result in results] == expected
    assert not stalls
    assert not name or sum(result.drafted for result in results)
    assert not graphs or recorder.replays.total() >= log.count("pass")
    assert_runs_ahead(log)


def test_the_count_sees_the_reads_of_a_step_that_the_host_drives(drafts):
    assert waits_in(start(TARGET, drafts["eagle3"]), [job([5, 6, 7], 40)])[1] > 0.9


@pytest.mark.parametrize("name", [None, "merged standalone"])
def test_penalties_grammars_and_min_tokens_keep_no_step_from_running_ahead(tmp_path, name):
    folder = write_model(tmp_path / "target")
    draft = name and model_draft(
        "STANDALONE", write_noisy_copy(folder, tmp_path / "draft"), merged=True
    )
    penalized = SamplingParams(repetition_penalty=1.5, frequency_penalty=0.4)
    eager_to_end = SamplingParams(logit_bias={EOS: 100.0})
    batch = [
        job([5, 6, 7], 40, sampling=penalized),
        job([8, 9], 40, grammar=LLMatcher.grammar_from_regex("([a-z]{3}-){8}"), ignore_eos=False),
        job([4], 40, min_tokens=30, sampling=eager_to_end, ignore_eos=False),
    ]
    expected = [result.tokens for result in run(start(folder), batch)]
    engine = start(folder, draft, overlap_schedule=True)
    with patch.object(engine, "stats", return_value=engine.stats()), watching() as (stalls, log):
        results = run(engine, batch)
    assert [result.tokens for result in results] == expected
    assert [len(tokens) for tokens in expected] == [40, 33, 31]
    assert all(result.accepted for result in results[:2]) == bool(draft)
    assert not stalls
    assert_runs_ahead(log)


def test_beside_a_model_ngram_drafts_past_the_tokens_in_flight(drafts):
    fresh = job(prompt_of(20, 0, VOCAB), 80, sampling=SamplingParams(temperature=2.0))
    predicted = replace(fresh, prediction=plain(fresh).tokens)
    [alone], _ = waits_in(overlapped(drafts["merged eagle3"]), [fresh])
    [helped], waits = waits_in(overlapped(drafts["merged eagle3"]), [predicted])
    assert alone.tokens == helped.tokens == predicted.prediction
    assert waits == 0
    assert helped.accepted > 50 > 30 > alone.accepted


def test_ngram_alone_gets_the_latest_tokens_and_only_the_rows_that_it_fills(drafts):
    one = job(prompt_of(5, vocab=VOCAB) * 4, 60)
    engines = overlapped(drafts["ngram"]), start(TARGET, drafts["ngram"])
    ours, theirs = (run_one(engine, one) for engine in engines)
    assert (ours.tokens, ours.drafted, ours.accepted) == (
        theirs.tokens,
        theirs.drafted,
        theirs.accepted,
    )
    assert len({engine.stats().rank_tokens for engine in engines}) == 1


@pytest.mark.parametrize("name", [*MODEL_DRAFTS, "windowed eagle3"])
def test_a_step_that_runs_ahead_drafts_the_trees_of_one_that_waits(drafts, name):
    """Also after a late start, a prefix-cache hit and chunks, so no draft state is missing."""
    one = job(prompt_of(41, vocab=VOCAB), 40, sampling=NARROW)
    engine = overlapped(page_size=4, chunked_prefill_size=7)
    run_one(engine, job(one.prompt[:20], 2))
    recorded = record_trees(engine)
    result = run_one(engine, one, lambda step: step == 6 and use(engine, drafts[name], WIDE))
    found = {end: tree for (_, end), tree in recorded.items() if end < 81 - WIDE.depth}
    assert result.accepted
    assert result.cached_tokens == 20

    host, text = start(TARGET, drafts[name], WIDE), one.prompt + result.tokens
    expected, whole = record_trees(host), {end: tree for end, tree in found.items() if tree}
    assert len(whole) > 4
    for end, tree in whole.items():
        again = job(text[: end - 1], WIDE.steps + 2, sampling=NARROW)
        run_one(host, again)
        theirs = expected[again.id, end]
        assert (tree.tokens, tree.parents) == (theirs.tokens, theirs.parents)
        assert tree.probabilities == pytest.approx(theirs.probabilities, rel=1e-5)


def test_the_tuner_and_a_canary_get_their_counts(drafts):
    stable, candidate, engine = drafts["standalone"], drafts["eagle3"], overlapped()
    use(engine, stable, candidate=candidate)
    engine.speculator.policy = Policy(bands=(CHAIN,), candidate_bands=(replace(CHAIN, steps=1),))
    result, stats = run_one(engine, LONG), engine.stats()
    costs = [cost for cost in stats.step_costs if not cost.prefill]
    assert {(cost.drafter, cost.draft_steps) for cost in costs} == {
        (stable.name, 3),
        (candidate.name, 1),
    }
    assert all(cost.draft_seconds > 0 < cost.verify_seconds for cost in costs)
    assert sum(cost.committed_tokens for cost in costs) == len(result.tokens) - 1
    assert 0 < sum(cost.count for cost in costs if cost.catch_up) < 10
    assert stats.acceptance[stable.name].length > 2 > stats.acceptance[candidate.name].length
    judged = sum(sum(slot.right) for slots in stats.slots.values() for slot in slots)
    assert judged == result.accepted


def test_a_step_that_runs_ahead_has_the_shape_of_its_band_whatever_the_prices(drafts):
    engine = overlapped(drafts["eagle3"], replace(TREE, node_prices=(0.9,), step_price=9.0))
    run_one(engine, replace(LONG, max_tokens=40))
    commonest = max(engine.stats().step_costs, key=lambda cost: cost.count)
    assert commonest.tokens == TREE.draft_tokens
    # The last steps have fewer tokens left to draft.
    assert commonest.draft_levels / commonest.count == pytest.approx(TREE.steps, abs=0.2)


def test_probes_judge_a_paused_draft(drafts):
    probes = Probes(every=30, steps=3, top_k=2, draft_tokens=4)
    paused = Band(steps=0, top_k=1, draft_tokens=1, node_prices=(0.1,), probes=probes)
    engine = overlapped(drafts["standalone"], paused)
    result = run_one(engine, LONG)
    window = between([(None, engine.stats())], drafts["standalone"].name)
    begun = sum(cost.probes_begun for cost in window.costs)
    assert 0 < result.drafted <= begun * (probes.draft_tokens - 1)
    first = next(slot for slot in window.slots if (slot.depth, slot.rank) == (1, 0))
    assert sum(first.right) >= begun * (PROBE_STEPS - 2)


@pytest.mark.parametrize("method", ["propose", "observe", "release"])
def test_a_drafter_that_raises_is_dropped(drafts, method):
    engine, one = overlapped(drafts["eagle3"]), job([5, 6, 7], 12, sampling=NARROW)
    broken = patch.object(Ensemble, method, side_effect=RuntimeError("broken"))
    try:
        [result] = run(engine, [one], lambda step: step == 3 and broken.start(), may_crash=True)
    finally:
        broken.stop()
    assert result.tokens == plain(one).tokens
    assert engine.stats().drafts.active == NO_DRAFTS


def test_scores_and_states_are_those_of_the_plain_engine(drafts):
    one = job(prompt_of(20, 2, VOCAB), 8, logprobs=1, prompt_logprobs=True, hidden_states=True)
    batch = [one, replace(one, id="only scored", max_tokens=0)]
    results = run(overlapped(drafts["standalone"], chunked_prefill_size=6), batch)
    for each, result in zip(batch, results, strict=True):
        assert replace(result, drafted=0, accepted=0) == plain(each)


def test_nan_logits_in_flight_fail_one_request(tmp_path, drafts):
    good = job(prompt_of(9, 1, VOCAB), 12)
    bad = job([5, 6, 7], 12, sampling=SEEDED)
    poison = plain(bad).tokens[4]
    assert poison not in good.prompt + plain(good).tokens + plain(bad).tokens[:4]
    shutil.copytree(TARGET, tmp_path, dirs_exist_ok=True)
    edit_weights(
        tmp_path, lambda named: named["model.embed_tokens.weight"][poison].fill_(torch.nan)
    )
    failed, spared = run(start(tmp_path, drafts["eagle3"], overlap_schedule=True), [bad, good])
    assert (failed.finish, failed.tokens) == ("error", plain(bad).tokens[:5])
    assert spared.tokens == plain(good).tokens


def test_stats_of_an_expert_model_wait_for_no_step(tmp_path):
    engine = start(write_model(tmp_path, "mixtral"), overlap_schedule=True)
    engine.add(job([5, 6, 7]))
    with watching() as (stalls, _):
        routed = [(engine.step(), sum(engine.stats().expert_tokens))[1] for _ in range(4)]
    assert not stalls
    assert routed[0] < routed[1] < routed[2] < routed[3]


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_other_back_ends_give_the_tokens_of_the_reference(tmp_path, backend):
    """Under the interpreter, on a graph's padded buffers. The last tree is partly masked."""
    folder = write_model(tmp_path, num_hidden_layers=1)
    settings = {"dtype": "float32", "max_running_requests": 1, "context_length": 32}
    one, band = (
        job([5, 6, 7], 6, sampling=SEEDED, logprobs=0),
        Band(steps=2, top_k=2, draft_tokens=5),
    )
    expected = run_one(start(folder, kernel_backend="reference", **settings), one)
    settings |= {"kernel_backend": backend, "overlap_schedule": True}
    result = run_one(start(folder, model_draft("STANDALONE", folder), band, list, **settings), one)
    assert result.tokens == expected.tokens
    chosen = [[each.chosen for each in output.logprobs] for output in (result, expected)]
    assert chosen[0] == pytest.approx(chosen[1], abs=1e-3)
    assert result.accepted > 1


@pytest.mark.integration
def test_a_server_runs_ahead_when_asked(tmp_path):
    folder = write_model(tmp_path / "target")
    draft = f"--speculative-draft-model-path={write_noisy_copy(folder, tmp_path / 'draft')}"
    expected = run_one(start(folder), job([5, 6, 7], 40)).tokens
    priced = Policy(bands=(replace(CHAIN, node_prices=(0.01,), step_price=9.0),))
    flags = "--enable-overlap-schedule", "--no-speculative-ngram", "--skip-tokenizer-init"
    with Server(folder, *flags, draft) as server:
        server.admin.put("/policy", content=wire.encode(priced)).raise_for_status()
        reply = server.complete([5, 6, 7], max_tokens=40, ignore_eos=True)
        assert reply.choices[0].token_ids == expected
        # At that price a step that the host drives would stop after one level.
        steady = max(server.idle_stats().step_costs, key=lambda cost: cost.count)
        assert steady.draft_levels > 2 * steady.count

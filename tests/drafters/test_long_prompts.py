"""When a draft model reads a prompt, and how much of it."""

from dataclasses import replace

import pytest
import torch

from engines import CHAIN, job, prompt_of, record_trees, run, run_one, start
from specdecode_control.drafts import Drafts
from specdecode_control.policy import Policy, Probes
from specdecode_runtime.core.pace import Pace
from specdecode_runtime.speculative.drafters import excerpts, reading
from tiny_drafts import MODEL_DRAFTS, TARGET, VOCAB

PROMPT = prompt_of(160, vocab=VOCAB)
TUNED = replace(CHAIN, node_prices=(0.0,))
OPENING, TAIL = 32, 32
EXCERPT = PROMPT[:OPENING] + PROMPT[-TAIL:]


@pytest.fixture(autouse=True)
def _short_tails_and_unwritten_memory_holds_nan(monkeypatch):
    monkeypatch.setattr(reading, "SHORTEST_TAIL", TAIL)
    monkeypatch.setattr(excerpts, "OPENING_TOKENS", OPENING)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def tokens_read(engine):
    return sum(cost.draft_read_tokens for cost in engine.stats().step_costs)


def slow_reader():
    return Pace(draft_tokens_an_output=8)


@pytest.mark.parametrize("name", MODEL_DRAFTS)
def test_the_first_token_does_not_wait_for_the_draft(drafts, name):
    engine = start(TARGET, drafts[name], chunked_prefill_size=64)
    engine.add(job(PROMPT))
    while not engine.step():
        pass
    assert tokens_read(engine) == 0
    engine.step()
    assert tokens_read(engine) == 64, "a pass is never longer than a chunk"
    assert sum(cost.draft_read_seconds for cost in engine.stats().step_costs) > 0


@pytest.mark.parametrize("name", MODEL_DRAFTS)
@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapped"])
def test_a_tuned_draft_reads_the_opening_and_the_tail(drafts, name, overlap):
    engine = start(TARGET, drafts[name], TUNED, overlap_schedule=overlap)
    [result] = run(engine, [job(PROMPT)], pace=slow_reader)
    assert tokens_read(engine) == len(EXCERPT)
    assert result.drafted
    assert result.tokens == run_one(start(TARGET), job(PROMPT)).tokens


@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapped"])
def test_its_trees_are_those_of_the_excerpt_as_a_text_of_its_own(drafts, overlap):
    engine = start(TARGET, drafts["standalone"], TUNED, overlap_schedule=overlap)
    trees = record_trees(engine)
    [result] = run(engine, [job(PROMPT, id="long")], pace=slow_reader)
    whole = start(TARGET, drafts["standalone"], TUNED, prefix_cache=False)
    expected, compared = record_trees(whole), 0
    for count in range(1, 16):
        if tree := trees.get(("long", len(PROMPT) + count)):
            *text, last = EXCERPT + result.tokens[:count]
            forced = replace(job([]).sampling, logit_bias={last: 100.0})
            run_one(whole, job(text, 6, id=str(count), sampling=forced))
            assert expected[str(count), len(text) + 1] == tree
            compared += 1
    assert compared > 3


def test_a_long_answer_pays_for_the_whole_prompt(drafts):
    engine = start(TARGET, drafts["standalone"], TUNED)
    run(engine, [job(PROMPT)], pace=lambda: Pace(draft_tokens_an_output=1000))
    assert tokens_read(engine) == len(PROMPT)


def test_a_short_answer_pays_for_none_of_it(drafts):
    engine = start(TARGET, drafts["standalone"], TUNED)
    [result] = run(engine, [job(PROMPT, 4)], pace=slow_reader)
    assert (tokens_read(engine), result.drafted) == (0, 0)


def test_answers_that_stop_early_teach_it_not_to_read(drafts):
    engine = start(TARGET, drafts["standalone"], TUNED)
    run(engine, [job([5], 3) for _ in range(60)])
    [*_, stop] = run_one(start(TARGET), job(PROMPT, 3)).tokens
    run(engine, [job(PROMPT, 90, stop_token_ids=frozenset([stop]))], pace=slow_reader)
    assert tokens_read(engine) == 0


def test_a_probe_reads_a_prompt_that_does_not_seem_to_pay(drafts):
    probes = Probes(every=4, steps=2, top_k=1, draft_tokens=3)
    engine = start(TARGET, drafts["standalone"], replace(TUNED, probes=probes))
    run(engine, [job(PROMPT)], pace=lambda: Pace(draft_tokens_an_output=0.01))
    assert tokens_read(engine) >= len(EXCERPT) - 16


def test_an_aborted_read_does_not_bind_the_next_request(drafts):
    engine = start(TARGET, drafts["standalone"], TUNED)
    engine.add(job(PROMPT, id="aborted"))
    while not tokens_read(engine):
        engine.step(Pace(draft_tokens=OPENING, draft_tokens_an_output=1000))
    engine.end("aborted")
    run(engine, [job(PROMPT)], pace=slow_reader)
    assert tokens_read(engine) == len(EXCERPT)


def test_a_new_heads_replays_leave_room_for_new_prompts(drafts):
    engine = start(TARGET)
    for seed in range(4):
        engine.add(job(prompt_of(160, seed, VOCAB), 80, id=str(seed)))
    for _ in range(4):
        engine.step(engine.wished_pace)
    engine.use(Drafts(stable=drafts["eagle3"]))
    engine.speculator.policy = Policy(bands=(CHAIN,))
    rests = [
        not engine.wished_pace.prompt_tokens for _ in range(30) if engine.step(engine.wished_pace)
    ]
    assert 1 <= sum(rests) <= 3


def test_the_reading_is_spread_over_steps(drafts):
    engine = start(TARGET, drafts["standalone"])
    engine.add(job(PROMPT))
    totals = []
    for _ in range(4):
        engine.step(Pace(draft_tokens=50))
        totals.append(tokens_read(engine))
    assert totals == [0, 50, 100, 150]


def test_a_request_that_shares_pages_continues_the_same_excerpt(drafts):
    engine = start(TARGET, drafts["standalone"], TUNED)
    run(engine, [job(PROMPT)], pace=slow_reader)
    run(engine, [job(PROMPT + [7] * 20)], pace=slow_reader)
    assert tokens_read(engine) == len(EXCERPT) + 20


def test_requests_that_share_pages_do_not_spoil_each_others_trees(drafts):
    def trees_beside(*others):
        engine = start(TARGET, drafts["standalone"], TUNED)
        trees = record_trees(engine)
        run(engine, [job(PROMPT, id="first"), *others], pace=slow_reader)
        return {key: tree for key, tree in trees.items() if key[0] == "first"}

    others = (job(PROMPT[:shared] + [7] * own) for shared, own in [(160, 17), (144, 3), (150, 60)])
    assert trees_beside(*others) == trees_beside()

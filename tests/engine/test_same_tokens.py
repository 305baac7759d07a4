"""Whatever the batch, the chunks, the cache or the drafter, the tokens are plain decoding's."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM

from engines import TREE, job, prompt_of, run, run_one, set_band, start, use
from specdecode_control.drafts import NO_DRAFTS
from specdecode_control.policy import Band, Probes
from specdecode_runtime.engine.messages import Sampling
from tiny_drafts import ALL_DRAFTS, TARGET, VOCAB

GREEDY = Sampling()
SEEDED = Sampling(temperature=0.8, top_p=0.95, seed=7)
# Random heads are seldom right, unless few tokens are in play.
NARROW = Sampling(temperature=3.0, seed=3, logit_bias=dict.fromkeys([4, 163, 3], 30.0))


@cache
def plain_engine(dtype):
    return start(TARGET, dtype=dtype, prefix_cache=False)


def plain(one, dtype="auto"):
    return run_one(plain_engine(dtype), one)


samplings = st.builds(
    Sampling,
    temperature=st.sampled_from([0.0, 0.0, 0.3, 1.0]),
    top_k=st.sampled_from([0, 3]),
    top_p=st.sampled_from([1.0, 0.8]),
    min_p=st.sampled_from([0.0, 0.1]),
    seed=st.integers(-(2**70), 2**70),
    presence_penalty=st.sampled_from([0.0, -1.5, 1.0]),
    frequency_penalty=st.sampled_from([0.0, 0.4]),
    repetition_penalty=st.sampled_from([1.0, 0.5, 1.3]),
    logit_bias=st.sampled_from([{}, NARROW.logit_bias]),
)
jobs = st.builds(
    job,
    # Few seeds, so that prompts share prefixes.
    st.builds(prompt_of, st.integers(1, 40), st.integers(0, 2), st.sampled_from([6, VOCAB])),
    st.integers(1, 22),
    sampling=samplings,
    stop_token_ids=st.frozensets(st.integers(0, VOCAB - 1), max_size=6),
    logprobs=st.sampled_from([None, 2]),
)
bands = st.builds(
    Band, steps=st.integers(0, 6), top_k=st.integers(1, 5), draft_tokens=st.integers(1, 24)
)
priced = st.builds(
    replace,
    bands,
    node_prices=st.sampled_from([(0.01,), (0.1, 0.5)]),
    step_price=st.sampled_from([0, 0.2]),
    probes=st.none()
    | st.builds(
        Probes,
        every=st.integers(1, 5),
        steps=st.integers(1, 6),
        top_k=st.integers(1, 3),
        draft_tokens=st.integers(2, 9),
    ),
)
bands |= priced
configs = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["float32", "bfloat16"]),
        "page_size": st.sampled_from([1, 4, 7, 16]),
        "max_total_tokens": st.sampled_from([70, 100, 600]),
        "chunked_prefill_size": st.sampled_from([3, 16, 512]),
        "max_running_requests": st.integers(1, 6),
        "prefix_cache": st.booleans(),
    }
)
changes = st.dictionaries(
    st.integers(0, 25),
    st.one_of(bands, st.lists(st.sampled_from(ALL_DRAFTS), max_size=2, unique=True), st.none()),
    max_size=4,
)


@pytest.mark.parametrize("name", ALL_DRAFTS)
@settings(max_examples=20)
@given(batch=st.lists(jobs, min_size=1, max_size=6), config=configs, band=bands, changes=changes)
def test_any_schedule(drafts, name, batch, config, band, changes):
    engine = start(TARGET, drafts[name], band, **config)
    batch = [replace(each, id=str(number)) for number, each in enumerate(batch)]

    def change(step):
        match changes.get(step, "nothing"):
            case None:
                engine.flush()
            case Band() as new:
                set_band(engine, new)
            case []:
                engine.use(NO_DRAFTS)
            case [stable, *others]:
                use(engine, drafts[stable], band, *(drafts[other] for other in others))

    for each, result in zip(batch, run(engine, batch, change), strict=True):
        expected = plain(each, config["dtype"])
        assert (result.tokens, result.finish) == (expected.tokens, expected.finish)
        assert result.logprobs == expected.logprobs


@pytest.mark.parametrize("sampling", [GREEDY, SEEDED, NARROW], ids=["greedy", "seeded", "narrow"])
@pytest.mark.parametrize("name", ALL_DRAFTS)
def test_across_swaps_in_mid_stream_under_preemption(drafts, name, sampling):
    other = ALL_DRAFTS[ALL_DRAFTS.index(name) - 3]
    engine = start(TARGET, drafts[name], max_total_tokens=176, page_size=4, chunked_prefill_size=8)
    batch = [job(prompt_of(9 + seed, seed, VOCAB), 60, sampling=sampling) for seed in range(4)]
    swaps = {12: drafts[other], 20: drafts[name]}
    results = run(engine, batch, lambda step: step in swaps and use(engine, swaps[step]))
    assert [result.tokens for result in results] == [plain(each).tokens for each in batch]
    stats = engine.stats()
    assert stats.preemptions
    assert set(stats.acceptance) == {drafts[name].name, drafts[other].name}


@pytest.mark.parametrize("name", ALL_DRAFTS)
def test_the_widest_tree(drafts, name):
    engine = start(TARGET, drafts[name], Band(steps=7, top_k=10, draft_tokens=64))
    batch = [job(prompt_of(12, 1, VOCAB), 40, sampling=each) for each in (GREEDY, NARROW)]
    results = run(engine, batch)
    assert [result.tokens for result in results] == [plain(each).tokens for each in batch]
    assert sum(result.accepted for result in results)


@pytest.mark.parametrize("name", ["merged standalone", "eagle3"])
def test_the_reference_kernels(drafts, name):
    one = job(prompt_of(7, 1, VOCAB), 10, sampling=SEEDED)
    engine = start(TARGET, kernel_backend="reference", prefix_cache=False)
    expected = run_one(engine, one).tokens
    use(engine, drafts[name])
    assert run_one(engine, one).tokens == expected


@settings(max_examples=15)
@given(aborts=st.dictionaries(st.integers(0, 20), st.integers(0, 5), min_size=1))
def test_aborts_leak_no_page_and_harm_no_other(drafts, aborts):
    engine = start(TARGET, drafts["merged standalone"], max_total_tokens=96, page_size=4)
    batch = [job(prompt_of(10 + 3 * seed, seed % 2, VOCAB), 20) for seed in range(6)]
    results = run(engine, batch, lambda step: step in aborts and engine.end(batch[aborts[step]].id))
    for number, (each, result) in enumerate(zip(batch, results, strict=True)):
        assert result.tokens == plain(each).tokens[: len(result.tokens)]
        assert result.finish == "length" or number in aborts.values()


def test_speculative_samples_follow_the_distribution_that_transformers_computes(drafts):
    prompt, temperature, draws = prompt_of(5, 0, VOCAB), 1.1, 1500
    engine = start(TARGET, drafts["standalone"], replace(TREE, steps=1), page_size=1)
    batch = [
        job(prompt, 3, sampling=Sampling(temperature=temperature, top_k=4, seed=seed))
        for seed in range(draws)
    ]
    results = run(engine, batch)
    assert sum(result.accepted for result in results) > draws / 2

    oracle = AutoModelForCausalLM.from_pretrained(TARGET).requires_grad_(False)
    chances = {(): 1.0}
    for _ in range(3):
        logits = oracle(torch.tensor([[*prompt, *text] for text in chances])).logits[:, -1]
        values, tokens = logits.double().topk(4)
        rows = zip(chances.items(), tokens, (values / temperature).softmax(1), strict=True)
        chances = {
            (*text, int(token)): chance * float(share)
            for (text, chance), row, shares in rows
            for token, share in zip(row, shares, strict=True)
        }
    counts = [sum(tuple(result.tokens) == text for result in results) for text in chances]
    assert sum(counts) == draws
    assert chisquare(counts, [draws * chance for chance in chances.values()]).pvalue > 1e-3

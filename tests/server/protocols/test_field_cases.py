"""Failures that users of other speculative servers reported."""

import json
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch

from servers import token_ids
from tiny_models import EOS

ALPHABET = "abcdefghijklmnopqrstuvwxyz"
PROMPT = [40, 50, 60, 70, 80]


def forced(text):
    """Makes the model write `text`, and lets the n-gram drafter know it beforehand."""
    return {"regex": text, "prediction": {"type": "content", "content": text}, "max_tokens": 99}


def accepted(reply):
    return reply.usage.completion_tokens_details.accepted_prediction_tokens


@pytest.mark.parametrize(
    ("max_tokens", "kept", "text", "reason"),
    [(8, "abcde", "abcd", "stop"), (5, "abcde", "abcd", "stop"), (4, "abcd", "abcd", "length")],
)
def test_the_earlier_of_a_stop_token_and_max_tokens_ends_an_accepted_run(
    server, max_tokens, kept, text, reason
):
    ending = {"stop_token_ids": token_ids(server.folder, "e"), "max_tokens": max_tokens}
    reply = server.complete(**forced(ALPHABET) | ending)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == (text, reason)
    assert choice.token_ids == token_ids(server.folder, kept)
    assert accepted(reply) >= 2


@pytest.mark.parametrize("stop", ["de", "lmnopq"], ids=["early in a run", "across two steps"])
def test_a_stop_string_trims_text_ids_and_logprobs_together(server, stop):
    fields = forced(ALPHABET) | {"logprobs": 1}
    steps = [chunk.choices[0].text for chunk in server.complete(**fields, stream=True)]
    assert steps[:2] == ["a", "bcdefghijklmn"]
    expected = ALPHABET.partition(stop)[0]

    whole = server.complete(**fields, stop=stop)
    streamed = [chunk.choices[0] for chunk in server.complete(**fields, stop=stop, stream=True)]
    assert whole.usage.completion_tokens == len(expected)
    for parts in (whole.choices, streamed):
        assert "".join(part.text for part in parts) == expected
        assert [i for part in parts for i in part.token_ids] == token_ids(server.folder, expected)
        assert [token for part in parts for token in part.logprobs.tokens] == list(expected)
        assert parts[-1].finish_reason == "stop"


def test_requests_for_one_token_finish_at_prefill_and_admission_goes_on(server):
    def decode_steps():
        return sum(cost.count for cost in server.idle_stats().step_costs if not cost.prefill)

    def ask(first):
        return server.complete([[first, second] for second in range(100)], max_tokens=1).choices

    before = decode_steps()
    with ThreadPoolExecutor(4) as pool:
        choices = [choice for choices in pool.map(ask, range(4)) for choice in choices]
    assert [len(choice.token_ids) for choice in choices] == [1] * 400
    assert decode_steps() == before


@pytest.mark.parametrize("cut", [{"top_k": 2}, {"top_p": 0.005}], ids=["top_k", "top_p"])
def test_no_random_draw_emits_a_token_that_a_cut_off_removed(server, cut):
    # At this temperature the noise outweighs the logits, and the nucleus holds two tokens.
    reply = server.chat(temperature=100, n=32, max_tokens=12, logprobs=True, top_logprobs=2, **cut)
    ranks = Counter(
        [other.token for other in entry.top_logprobs].index(entry.token)
        for choice in reply.choices
        for entry in choice.logprobs.content
    )
    assert ranks.keys() == {0, 1}


def test_no_random_draw_emits_a_token_that_the_grammar_removed(server):
    reply = server.complete(temperature=100, n=32, regex="[xy]{12}")
    assert {len(choice.text) for choice in reply.choices} == {12}
    assert set("".join(choice.text for choice in reply.choices)) == {"x", "y"}


def test_penalties_and_bias_follow_the_path_to_each_node(with_and_without_drafts, oracle):
    bias = {10: 3.0, 11: 3.0, 12: 2.5}
    fields = {"presence_penalty": 0.3, "frequency_penalty": 0.4, "repetition_penalty": 1.2}
    fields |= {"logit_bias": bias, "ignore_eos": True, "max_tokens": 40}
    plain, drafted = with_and_without_drafts(
        lambda server: server.complete(PROMPT, **fields).choices[0].token_ids
    )
    assert drafted == plain

    for length, logits in enumerate(oracle(PROMPT + drafted[:-1])[0][len(PROMPT) - 1 :]):
        for token, amount in bias.items():
            logits[token] += amount
        for token in {*PROMPT, *drafted[:length]}:
            logits[token] *= 1 / 1.2 if logits[token] > 0 else 1.2
        for token, count in Counter(drafted[:length]).items():
            logits[token] -= 0.3 + 0.4 * count
        assert logits.argmax() == drafted[length]


def test_min_p_is_applied_at_every_node(with_and_without_drafts, oracle):
    fields = {"temperature": 1, "seed": 5, "min_p": 0.4, "ignore_eos": True, "max_tokens": 40}
    plain, drafted = with_and_without_drafts(
        lambda server: server.complete(PROMPT, **fields).choices[0].token_ids
    )
    assert drafted == plain
    logits = oracle(PROMPT + drafted[:-1])[0][len(PROMPT) - 1 :]
    below_best = logits[range(40), drafted] - logits.max(1).values
    assert math.log(0.4) - 1e-4 <= below_best.min() < 0


def test_logprobs_under_speculation_are_the_targets(with_and_without_drafts, oracle):
    fields = {"temperature": 0.7, "seed": 1, "logprobs": 3, "ignore_eos": True, "max_tokens": 30}
    plain, drafted = with_and_without_drafts(
        lambda server: server.complete(PROMPT, **fields).choices[0]
    )
    assert drafted == plain
    ids = drafted.token_ids
    true = oracle(PROMPT + ids[:-1])[0][len(PROMPT) - 1 :].log_softmax(1)
    close = {"atol": 1e-4, "rtol": 0}
    given = torch.tensor(drafted.logprobs.token_logprobs)
    torch.testing.assert_close(given, true[range(30), ids], **close)
    tops = [sorted(top.values(), reverse=True)[:3] for top in drafted.logprobs.top_logprobs]
    torch.testing.assert_close(torch.tensor(tops), true.topk(3).values, **close)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_json_schema_follows_each_path_of_the_tree(with_and_without_drafts, temperature):
    schema = {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 8},
            "age": {"type": "integer", "minimum": 0, "maximum": 120},
            "tags": {"type": "array", "items": {"enum": ["red", "rust"]}, "maxItems": 3},
        },
        "required": ["name", "age", "tags"],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "person", "schema": schema}}
    plain, drafted = with_and_without_drafts(
        lambda server: server.chat(response_format=wanted, temperature=temperature, seed=3, n=2)
    )
    assert drafted.choices == plain.choices
    for choice in drafted.choices:
        assert (choice.finish_reason, choice.token_ids[-1]) == ("stop", EOS)
        jsonschema.validate(json.loads(choice.message.content), schema)


def test_a_regex_follows_each_path_of_the_tree(with_and_without_drafts):
    plain, drafted = with_and_without_drafts(
        lambda server: server.complete(regex=r"([a-z]{8}/\d{3};){3}", max_tokens=99).choices[0]
    )
    assert drafted == plain
    assert drafted.finish_reason == "stop"
    assert [len(part) for part in drafted.text.split(";")] == [12, 12, 12, 0]


def test_every_page_is_free_after_rejections_aborts_and_preemption(server, draft_folder):
    # Long enough to overflow the cache together, however slowly the prompts are paced in.
    fields = {"max_tokens": 220, "ignore_eos": True, "temperature": 0.5, "seed": 1}
    prompts = [[first, *range(3, 70)] for first in range(12)]
    server.draft_with("NONE")
    expected = [choice.token_ids for choice in server.complete(prompts, **fields).choices]
    server.draft_with("STANDALONE", draft_folder, steps=2, draft_tokens=5)
    before = server.idle_stats()

    def abort(prompt):
        with server.complete(prompt[::-1], stream=True, **fields) as stream:
            next(stream)

    with ThreadPoolExecutor(4) as pool:
        aborts = pool.map(abort, prompts)
        reply = server.complete(prompts, **fields)
        list(aborts)
    after = server.idle_stats()
    assert [choice.token_ids for choice in reply.choices] == expected
    assert reply.usage.completion_tokens_details.rejected_prediction_tokens > 0
    assert after.preemptions > before.preemptions
    assert after.kv_pages_used == 0


@pytest.mark.parametrize("algorithm", ["NONE", "NGRAM"])
def test_the_stream_holds_whole_characters_only(server, algorithm):
    server.draft_with(algorithm, steps=2)
    text = "né 日本語 🙂\u2028!"
    parts = [chunk.choices[0].text for chunk in server.complete(**forced(text), stream=True)]
    assert len(parts) > 5
    assert "".join(parts) == text

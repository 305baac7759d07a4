"""A reply that breaks off anywhere reaches the client as if it had not."""

import json
import re
from collections import defaultdict
from itertools import count

import anthropic
import openai
import pytest

import recitals
from servers import MODEL, wait_for
from specdecode_control.serving import relay

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
SAMPLED = {"temperature": 1.5, "seed": 7, "max_tokens": 12, "return_token_ids": True}
PENALTIES = {"presence_penalty": 1.5, "frequency_penalty": -1, "repetition_penalty": 1.3}
FUNCTION = recitals.TIDE["function"]
STRICT = {"type": "function", "function": FUNCTION | {"strict": True}}
TOOL_USE = {"name": "tide", "input_schema": recitals.PORT}


def said(text):
    return {"messages": [{"role": "user", "content": text}]}


RANDOM_MODEL = {
    "sampling and penalties": (CHAT, said("Hi") | SAMPLED | PENALTIES | {"ignore_eos": True}),
    "choices with logprobs": (
        CHAT,
        said("Hi") | SAMPLED | {"n": 3, "max_tokens": 6, "logprobs": True, "top_logprobs": 2},
    ),
    "a grammar": (
        CHAT,
        said("Hi") | SAMPLED | {"structured_outputs": {"regex": "[a-c]{4}x[0-9]+"}},
    ),
    "echoed prompts": (
        TEXT,
        SAMPLED | {"prompt": ["ab", "cde"], "n": 2, "max_tokens": 3, "echo": True, "logprobs": 1},
    ),
    "only a score": (TEXT, {"prompt": "abc", "max_tokens": 0, "echo": True, "logprobs": 1}),
    "hidden states": (
        TEXT,
        SAMPLED | {"prompt": "a", "max_tokens": 5, "return_hidden_states": True},
    ),
}
GREEDY = {"temperature": 0, "max_tokens": 200}
SCRIPTED_MODEL = {
    "calls": (CHAT, said("@two") | GREEDY | {"tools": [recitals.TIDE]}),
    "a grammar after thinking": (CHAT, said("@two") | GREEDY | {"tools": [STRICT]}),
    "stop strings": (
        CHAT,
        said("@plain") | GREEDY | {"stop": ["two thx", "🙂 four"], "logprobs": True},
    ),
    "a least length": (CHAT, said("@plain") | GREEDY | {"min_tokens": 14, "max_tokens": 16}),
    "responses": (
        RESPONSES,
        {"input": "@two", "temperature": 0, "tools": [{"type": "function", **FUNCTION}]},
    ),
    "responses with logprobs": (
        RESPONSES,
        {"input": "@greet", "temperature": 0, "top_logprobs": 1},
    ),
    "messages": (MESSAGES, said("@two") | GREEDY | {"tools": [TOOL_USE]}),
}
_ID = re.compile(r"(?<=[-_])[0-9a-f]{32}|(?<=call_)[0-9a-f]{24}")
_BY_STEP = re.compile(r',"(accepted|rejected)_prediction_tokens":\d+|"created(_at)?":\d+,')
_GROWING = {
    "content",
    "reasoning_content",
    "text",
    "arguments",
    "thinking",
    "partial_json",
    "delta",
}


def understood(response):
    """All of a reply but its ids, its time, and how its tokens were cut into steps."""
    assert response.status_code == 200, response.text
    assert len(set(re.findall(r'"created(?:_at)?":(\d+)', response.text))) <= 1
    ids = {}
    text = _ID.sub(lambda found: str(ids.setdefault(found[0], len(ids))), response.text)
    text = _BY_STEP.sub("", text)
    if response.headers["content-type"] == "application/json":
        return json.loads(text)
    events = [json.loads(data) for data in re.findall(r"^data: ({.*)$", text, re.MULTILINE)]
    assert text.endswith(("[DONE]\n\n", "}\n\n"))
    numbers = [event.pop("sequence_number") for event in events if "sequence_number" in event]
    assert numbers == list(range(len(numbers)))
    parts = defaultdict(list)
    for event in events:
        place = [choice["index"] for choice in event.get("choices", ())]
        place += event.get("type"), event.get("index"), event.get("output_index")
        parts[str(place)].append(event)
    return {place: _joined(events) for place, events in parts.items()}


def _joined(events):
    """Each leaf's values, run together where they are pieces of a text."""
    leaves = defaultdict(list)

    def visit(value, path):
        if isinstance(value, dict):
            for name, inner in value.items():
                visit(inner, (*path, name))
        elif isinstance(value, list):
            for inner in value:
                visit(inner, path)
        elif value is not None:
            leaves[path].append(value)

    visit(events, ())
    repeated = {
        "id",
        "model",
        "object",
        "index",
        "type",
        "item_id",
        "output_index",
        "content_index",
    }
    return {
        path: "".join(values) if path[-1] in _GROWING else values
        for path, found in leaves.items()
        for values in [sorted(set(found)) if path[-1] in repeated else found]
    }


def cut_everywhere(pair, route, body, stream):
    body = body | {"stream": stream}
    if stream and route in (CHAT, TEXT):
        body["stream_options"] = {"include_usage": True}
    expected = understood(pair.links[0].server.http.post(route, json=body))
    # The count of frames varies, since a draft reads the prompt at a pace that is measured.
    for cut in count():
        pair.faults.append(cut)
        for link in pair.links:
            link.requests.clear()
            link.has_cut = False
        assert understood(pair.router.http.post(route, json=body)) == expected, cut
        if not any(link.has_cut for link in pair.links):
            break
        # Starting over would give the same reply.
        sent = [headers for link in pair.links for headers, _ in link.requests]
        assert sorted(relay.RESUME_HEADER in each for each in sent) == [False, cut > 0], cut
    assert cut >= 5


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize(("route", "body"), RANDOM_MODEL.values(), ids=RANDOM_MODEL)
def test_a_cut_at_any_point_changes_no_token(pair, route, body, stream):
    cut_everywhere(pair, route, body, stream)


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize(("route", "body"), SCRIPTED_MODEL.values(), ids=SCRIPTED_MODEL)
def test_a_cut_at_any_point_changes_no_event(pair, agent_server, route, body, stream):
    for link in pair.links:
        link.server = agent_server
    cut_everywhere(pair, route, body, stream)


def test_the_next_pod_generates_only_the_rest_and_keeps_a_seed_that_was_drawn(pair, server):
    body = {"prompt": "a", "temperature": 2, "max_tokens": 30, "ignore_eos": True}
    pair.faults.append(4)
    headers = {"x-request-id": "the-rest"}
    reply = pair.router.http.post(TEXT, json=body, headers=headers).json()
    (journal,) = (sent for link in pair.links for _, sent in link.requests if sent[:1] == b"[")
    _, _, seed, _ = json.loads(journal.partition(b"\n")[0])
    assert reply["choices"] == server.post(TEXT, **body, seed=seed)["choices"]

    def logged():
        return [line for line in server.log_lines() if line.get("request_id") == "the-rest"]

    wait_for(lambda: len(logged()) == 2)
    line = logged()[1]
    assert (line["completion_tokens"], line["resumed_tokens"]) == (30, 1 + 3 + 3)


def test_the_real_clients_assemble_a_stream_that_has_moved(pair, agent_server):
    for link in pair.links:
        link.server = agent_server
    url, ports = pair.router.url, ["Cork", "Brest"]
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0)
    pair.faults += 21, None, 21, None, 21
    with client.chat.completions.stream(
        model=MODEL, **said("@two"), tools=[STRICT], temperature=0
    ) as stream:
        calls = stream.get_final_completion().choices[0].message.tool_calls
    assert [call.function.parsed_arguments["port"] for call in calls] == ports
    with client.responses.stream(model=MODEL, **SCRIPTED_MODEL["responses"][1]) as stream:
        calls = [
            item for item in stream.get_final_response().output if item.type == "function_call"
        ]
    assert [json.loads(call.arguments)["port"] for call in calls] == ports
    with anthropic.Anthropic(base_url=url, api_key="-", max_retries=0).messages.stream(
        model=MODEL, **said("@two"), max_tokens=200, tools=[TOOL_USE], extra_body={"temperature": 0}
    ) as stream:
        blocks = stream.get_final_message().content
    assert [block.input["port"] for block in blocks if block.type == "tool_use"] == ports
    assert sum(len(link.requests) for link in pair.links) == 6

import json
import os
import re
import signal
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import anthropic
import httpx
import openai
import pytest

from servers import MODEL, Server, frozen_engine, raw_request, wait_for
from tiny_models import VOCAB_SIZE

NAN_TOKEN = VOCAB_SIZE + 2
ENDLESS = {"prompt": [5], "max_tokens": 99_000, "ignore_eos": True, "temperature": 0}


def assert_cut_short(server, before):
    stats = server.idle_stats()
    assert stats.kv_pages_used == 0
    assert stats.generated_tokens - before.generated_tokens < ENDLESS["max_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_running_and_waiting_sequences(narrow_server, stream):
    before = narrow_server.idle_stats()
    with raw_request(narrow_server, ENDLESS | {"stream": stream, "n": 3}):
        wait_for(lambda: narrow_server.stats().requests_running == 2)
    assert_cut_short(narrow_server, before)


def test_a_client_that_stops_reading_frees_its_cache(narrow_server):
    before = narrow_server.idle_stats()
    with raw_request(narrow_server, ENDLESS | {"stream": True, "logprobs": 9}):
        wait_for(lambda: narrow_server.stats().requests_running)
        assert_cut_short(narrow_server, before)


def test_a_client_that_stops_sending_gets_a_408(narrow_server):
    with raw_request(narrow_server, {}, missing_bytes=1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_full_queue_gets_a_429_that_sends_the_client_elsewhere(narrow_server):
    before = narrow_server.idle_stats()
    with raw_request(narrow_server, ENDLESS | {"n": 3}):
        wait_for(lambda: narrow_server.stats().requests_running)
        with pytest.raises(openai.RateLimitError) as refusal:
            narrow_server.complete()
    assert refusal.value.response.headers["Retry-After"] == "1"
    assert refusal.value.response.headers["Connection"] == "close"
    after = narrow_server.idle_stats()
    assert after.requests_received - before.requests_received == 2
    assert after.requests_refused - before.requests_refused == 1
    assert narrow_server.complete(max_tokens=1).choices[0].token_ids


def test_nan_logits_fail_that_request_alone(narrow_server):
    short = ENDLESS | {"max_tokens": 60, "cache_salt": "nan"}
    expected = narrow_server.complete(**short).choices[0].token_ids
    with frozen_engine(narrow_server):  # So that they share a batch.
        healthy = narrow_server.complete(**short, stream=True)
        poisoned = narrow_server.complete([5, NAN_TOKEN, 6], stream=True)
    with pytest.raises(openai.APIError, match="not finite"):
        list(poisoned)
    assert [i for chunk in healthy for i in chunk.choices[0].token_ids] == expected
    with pytest.raises(openai.InternalServerError, match="not finite"):
        narrow_server.complete([NAN_TOKEN], temperature=1)
    assert narrow_server.complete(**short).choices[0].token_ids == expected


def test_probes_and_metrics_answer_during_a_long_step(narrow_server):
    with frozen_engine(narrow_server), narrow_server.complete(stream=True):
        assert narrow_server.http.get("/health").status_code == 200
        narrow_server.wait_for_open_requests(1)


@pytest.mark.integration
def test_a_dead_engine_fails_the_open_streams_of_every_protocol_and_ends_the_server(
    model_folder, tmp_path
):
    cause, messages = "killed by signal 9", [{"role": "user", "content": "Hi"}]
    with (
        Server(model_folder, "--client-timeout=999", f"--termination-log={tmp_path}/log") as server,
        anthropic.Anthropic(base_url=server.url, api_key="-", max_retries=0) as other,
        raw_request(server, {}, missing_bytes=1),  # It must not hold the exit up.
    ):
        server.http.get("/health")  # Leaves an idle connection.
        os.kill(server.engine_pid, signal.SIGSTOP)
        completion = server.complete([5], stream=True)
        response = server.client.responses.create(model=MODEL, input=messages, stream=True)
        message = other.messages.create(model=MODEL, messages=messages, max_tokens=9, stream=True)
        os.kill(server.engine_pid, signal.SIGKILL)
        for stream in (completion, response):
            with pytest.raises(openai.APIError, match=cause):
                list(stream)
        with pytest.raises(anthropic.APIStatusError, match=cause) as failure:
            list(message)
        assert failure.value.body["error"]["type"] == "overloaded_error"
        assert server.process.wait(60) == 1
        assert re.fullmatch(f"EngineDied: .*{cause}.*", (tmp_path / "log").read_text())


@pytest.mark.integration
def test_a_stuck_engine_fails_open_requests_and_ends_the_server(model_folder, tmp_path):
    flags = "--watchdog-timeout=0.5", f"--termination-log={tmp_path}/log"
    with Server(model_folder, "--skip-tokenizer-init", *flags) as server:
        os.kill(server.engine_pid, signal.SIGSTOP)
        with pytest.raises(openai.APIError, match="no step in"):
            list(server.complete([5], stream=True))
        assert server.process.wait(60) == 1
        assert re.fullmatch("EngineDied: .*no step in.*", (tmp_path / "log").read_text())


@pytest.mark.integration
def test_sigterm_turns_readiness_off_finishes_streams_and_exits_0(model_folder):
    with (
        Server(model_folder, "--skip-tokenizer-init", "--client-timeout=999") as server,
        raw_request(server, {}, missing_bytes=1) as endless_upload,
        raw_request(server, {"prompt": [5]}, missing_bytes=1) as late_upload,
    ):
        server.wait_for_open_requests(2)
        with frozen_engine(server):
            stream = server.complete([5], max_tokens=50, ignore_eos=True, stream=True)
            server.process.terminate()
            wait_for(lambda: "stopping" in server.log_text())
            assert httpx.get(f"{server.url}/ready").status_code == 503
            assert httpx.get(f"{server.url}/health").status_code == 200
            with pytest.raises(openai.InternalServerError, match="shutting down") as refusal:
                server.complete([5])  # The stream holds the client's one kept connection.
            assert refusal.value.response.headers["Connection"] == "close"
            late_upload.sendall(b" ")
        assert sum(len(chunk.choices[0].token_ids) for chunk in stream) == 50
        assert late_upload.recv(12) == b"HTTP/1.1 200"
        assert server.process.wait(60) == 0
        assert endless_upload.recv(12) == b"HTTP/1.1 408"


@pytest.mark.integration
def test_after_sigterm_a_kept_connection_is_served_once_more_and_then_told_to_close(model_folder):
    body = {"prompt": [5], "max_tokens": 5, "ignore_eos": True}
    with Server(model_folder, "--skip-tokenizer-init") as server, ExitStack() as stack:
        # Unlike a pool, these never connect again behind the test's back.
        idle, streaming = (
            stack.enter_context(closing(HTTPConnection(server.url.removeprefix("http://"))))
            for _ in range(2)
        )

        def ask(connection, **fields):
            connection.request("POST", "/v1/completions", json.dumps(body | fields))
            return connection.getresponse()

        ask(idle).read()
        with frozen_engine(server):
            stream = ask(streaming, stream=True)
            server.process.terminate()
            wait_for(lambda: "stopping" in server.log_text())
        assert stream.read().endswith(b"data: [DONE]\n\n")
        assert not stream.will_close
        for connection in (streaming, idle):
            reply = ask(connection)
            assert (reply.status, reply.will_close) == (200, True)
            assert json.loads(reply.read())["usage"]["completion_tokens"] == 5
        assert server.process.wait(60) == 0

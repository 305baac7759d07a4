import contextlib
import re
import time
import uuid
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from collector import attributes
from servers import MODEL, raw_request, wait_for
from specdecode_control.stats import Acceptance, StepCost
from specdecode_runtime.core.config import EngineConfig
from specdecode_runtime.server.telemetry.metrics import Metrics


def scrape(server):
    """Each sample's value, summed over its labels."""
    totals = {}
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for sample in family.samples:
            totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals


def test_counters_agree_with_a_requests_usage(server):
    server.complete(max_tokens=30, ignore_eos=True)
    server.wait_for_open_requests(0)
    before = scrape(server)
    usage = server.complete(max_tokens=30, ignore_eos=True).usage
    server.wait_for_open_requests(0)
    after = scrape(server)
    accepted = usage.completion_tokens_details.accepted_prediction_tokens
    expected = {
        "requests_total": 1,
        "prompt_tokens_total": usage.prompt_tokens,
        "cached_prompt_tokens_total": usage.prompt_tokens_details.cached_tokens,
        "generated_tokens_total": 30,
        "draft_tokens_total": accepted + usage.completion_tokens_details.rejected_prediction_tokens,
        "accepted_tokens_total": accepted,
        "accepted_tokens_by_position_total": accepted,
        "queue_time_seconds_count": 1,
        "time_to_first_token_seconds_count": 1,
        "time_per_output_token_seconds_count": 1,
        "request_duration_seconds_count": 1,
    }
    grown = {name: after[f"specdecode_{name}"] - before[f"specdecode_{name}"] for name in expected}
    assert grown == expected
    assert after["specdecode_drafts_total"] > before["specdecode_drafts_total"]


@pytest.fixture
def busy_metrics(server):
    """The metrics of an engine in which every figure differs."""
    step = StepCost(drafter="d", batch_size=1, tokens=1, draft_steps=1, prefill=False)
    stats = replace(
        server.stats(),
        requests_running=2,
        requests_waiting=3,
        kv_pages_used=4,
        kv_pages_total=16,
        preemptions=5,
        acceptance={"d": Acceptance(drafts=6, accepted=[[7, 1], [9]])},
        step_costs=(
            replace(step, count=10, draft_seconds=11, verify_seconds=12, overlapped=True),
            replace(step, count=13, prefill=True, verify_seconds=14, communication_seconds=15),
        ),
        rank_tokens=(17, 18),
        expert_tokens=(10, 30, 20, 0),
    )
    engine, tuner = SimpleNamespace(stats=stats), SimpleNamespace(speedup=1.5)
    model = SimpleNamespace(name=MODEL, engine=engine, tuner=tuner)
    settings = SimpleNamespace(model=SimpleNamespace(engine=EngineConfig(folder=Path())))
    requests = SimpleNamespace(open=1)
    state = SimpleNamespace(requests=requests, model=model, settings=settings, capture=None)
    return Metrics(state).render().decode()


def test_each_metric_gives_its_own_figure(busy_metrics):
    expected = {
        "requests_in_flight": 1,
        "requests_running": 2,
        "requests_waiting": 3,
        "kv_pages_used": 4,
        "kv_pages_capacity": 16,
        "kv_cache_usage_ratio": 0.25,
        "preemptions_total": 5,
        'drafts_total{drafter="d"}': 6,
        'accepted_tokens_by_position_total{drafter="d",position="1"}': 8,
        'accepted_tokens_by_position_total{drafter="d",position="2"}': 9,
        "steps_total": 23,
        "overlapped_steps_total": 10,
        'step_seconds_total{phase="draft"}': 11,
        'step_seconds_total{phase="verify"}': 12,
        'step_seconds_total{phase="prefill"}': 14,
        "communication_wait_seconds_total": 15,
        'rank_tokens_total{rank="1"}': 18,
        'expert_tokens_total{expert="2",rank="1"}': 20,
        "expert_balance_ratio": 0.75,
        "estimated_speedup_ratio": 1.5,
    }
    given = dict(re.findall(r"^specdecode_(\S+) (\S+)$", busy_metrics, re.MULTILINE))
    assert {name: float(given[name]) for name in expected} == expected


def test_the_docs_list_every_metric_with_its_type(busy_metrics):
    page = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    rows = re.findall(r"^\| (`.*?) \| (\w+) \|", page.partition("## Gateway")[0], re.MULTILINE)
    listed = {(name, kind) for names, kind in rows for name in re.findall(r"`(\w+)`", names)}
    assert listed == set(re.findall(r"# TYPE specdecode_(\w+) (\w+)", busy_metrics))


def test_the_endpoint_picker_is_told_the_caches_layout(server):
    labels = 'block_size="4",enable_prefix_caching="True",num_gpu_blocks="256"'
    assert f"vllm:cache_config_info{{{labels}}} 1.0" in server.http.get("/metrics").text


def test_the_endpoint_pickers_gauges_follow_the_load(narrow_server):
    names = "vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"

    def gauges():
        return [scrape(narrow_server)[name] for name in names]

    with narrow_server.complete(n=3, max_tokens=99_000, ignore_eos=True, stream=True):
        wait_for(lambda: gauges()[:2] == [2, 1])
        assert 0 < gauges()[2] < 1
    wait_for(lambda: gauges() == [0, 0, 0])


def test_logs_are_json_with_request_ids_and_without_prompts(server):
    secret = "my diagnosis is confidential"
    reply = server.client.completions.with_raw_response.create(
        model=MODEL, prompt=secret, extra_headers={"X-Request-Id": "trace-17"}
    )
    with contextlib.suppress(openai.BadRequestError):
        server.complete(secret, regex=f"({secret}")
    assert reply.headers["X-Request-Id"] == "trace-17"
    wait_for(lambda: server.log_lines()[-1].get("param") == "regex")
    (line,) = (line for line in server.log_lines() if line.get("request_id") == "trace-17")
    assert (line["status"], line["prompt_tokens"]) == (200, len(secret))
    assert "diagnosis" not in server.log_text()
    assert "open-sesame" not in server.log_text()


def request_line(server, request_id):
    def find():
        return next((x for x in server.log_lines() if x.get("request_id") == request_id), None)

    return wait_for(find)


def test_the_log_tells_the_wait_in_the_queue_from_the_rest(narrow_server):
    endless = {"prompt": [5], "max_tokens": 99_000, "ignore_eos": True, "temperature": 0}
    with raw_request(narrow_server, endless), raw_request(narrow_server, endless):
        wait_for(lambda: narrow_server.stats().requests_running == 2)
        waiting = narrow_server.complete(max_tokens=2, stream=True)
        wait_for(lambda: narrow_server.stats().requests_waiting)
        time.sleep(0.2)
    list(waiting)
    line = request_line(narrow_server, waiting.response.headers["X-Request-Id"])
    assert 0.2 <= line["queue_seconds"] < line["first_token_seconds"] <= line["seconds"]


class TestTraces:
    @staticmethod
    def send(server, trace_id, flags="01", **fields):
        headers = {"traceparent": f"00-{trace_id}-00f067aa0ba902b7-{flags}"}
        body = {"prompt": "my diagnosis", "max_tokens": 3, "ignore_eos": True} | fields
        reply = server.http.post("/v1/completions", json=body, headers=headers)
        return request_line(server, reply.headers["X-Request-Id"])

    def test_a_request_continues_its_callers_trace_with_a_span_for_each_phase(
        self, open_server, collector
    ):
        trace_id = uuid.uuid4().hex
        assert self.send(open_server, trace_id)["trace_id"] == trace_id
        wait_for(lambda: len(collector.spans_of(trace_id)) == 5)
        *phases, request = collector.spans_of(trace_id)
        assert request.parent_span_id.hex() == "00f067aa0ba902b7"
        assert [span.name for span in phases] == ["prepare", "queue", "prefill", "decode"]
        assert {span.parent_span_id for span in phases} == {request.span_id}
        starts = [span.start_time_unix_nano for span in phases]
        ends = [span.end_time_unix_nano for span in phases]
        assert [request.start_time_unix_nano, *ends] == [*starts, request.end_time_unix_nano]
        assert starts == sorted(starts)
        assert attributes(request)["gen_ai.usage.output_tokens"] == 3
        assert attributes(collector.resource)["service.name"] == "tiny-llm"
        assert "diagnosis" not in str(collector.spans)

    def test_a_refusal_is_traced_unless_its_caller_does_not_sample(self, open_server, collector):
        unsampled, sampled = uuid.uuid4().hex, uuid.uuid4().hex
        self.send(open_server, unsampled, flags="00", max_tokens=9999)
        self.send(open_server, sampled, max_tokens=9999)
        wait_for(lambda: len(collector.spans_of(sampled)) == 2)
        assert attributes(collector.spans_of(sampled)[-1])["error.type"].startswith("context_")
        assert collector.spans_of(unsampled) == []

import contextlib

import openai
from prometheus_client.parser import text_string_to_metric_families

from servers import MODEL, wait_for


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
        "time_to_first_token_seconds_count": 1,
        "time_per_output_token_seconds_count": 1,
    }
    grown = {name: after[f"specdecode_{name}"] - before[f"specdecode_{name}"] for name in expected}
    assert grown == expected
    assert after["specdecode_drafts_total"] > before["specdecode_drafts_total"]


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

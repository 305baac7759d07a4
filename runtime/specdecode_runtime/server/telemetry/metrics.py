"""Prometheus metrics. A scrape reads what the engine last pushed, so it never waits for a step."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.metrics import disable_created_metrics
from prometheus_client.registry import Collector

from specdecode_control.stats import CaptureState, Stats
from specdecode_runtime.core.config import EngineConfig
from specdecode_runtime.server.state import ServerState
from specdecode_runtime.server.telemetry.request_record import RequestRecord

_REQUEST_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_TOKEN_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 5)


class Metrics:
    def __init__(self, state: ServerState) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = self._registry = CollectorRegistry()
        registry.register(_StateCollector(state))
        self._requests = Counter(
            "specdecode_requests_total",
            "Completion requests that have ended. Status 499 means that the client left.",
            ["route", "status"],
            registry=registry,
        )
        self._queue_time = Histogram(
            "specdecode_queue_time_seconds",
            "From a request's entry into the engine's queue to the first step that runs it.",
            buckets=_REQUEST_BUCKETS,
            registry=registry,
        )
        self._time_to_first_token = Histogram(
            "specdecode_time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            buckets=_REQUEST_BUCKETS,
            registry=registry,
        )
        self._time_per_token = Histogram(
            "specdecode_time_per_output_token_seconds",
            "Each choice's mean time for a token after its first.",
            buckets=_TOKEN_BUCKETS,
            registry=registry,
        )
        self._request_duration = Histogram(
            "specdecode_request_duration_seconds",
            "From a successful request's arrival to its last byte.",
            buckets=_REQUEST_BUCKETS,
            registry=registry,
        )

    def observe(self, record: RequestRecord) -> None:
        self._requests.labels(record.route, record.status).inc()
        if (queued := record.timings.queue_seconds) is not None:
            self._queue_time.observe(queued)
        if (waited := record.first_token_seconds) is not None:
            self._time_to_first_token.observe(waited)
        for pace in record.timings.seconds_per_token:
            self._time_per_token.observe(pace)
        if record.status == 200 and record.usage:
            self._request_duration.observe(record.seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class _StateCollector(Collector):
    def __init__(self, state: ServerState) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        in_flight = self._state.requests.open
        yield _gauge("requests_in_flight", "Open completion requests.", in_flight)
        if capture := self._state.capture:
            yield from _capture(capture.state)
        if model := self._state.model:
            yield from _load(model.engine.stats, model.name)
            yield _cache_config(model.engine.stats, self._state.settings.model.engine)
            yield from _work(model.engine.stats)
            yield from _speculation(model.engine.stats)
            yield from _parallelism(model.engine.stats)
            if speedup := model.tuner and model.tuner.speedup:
                yield _gauge("estimated_speedup_ratio", "Recent decoding, against plain.", speedup)


def _load(stats: Stats, model_name: str) -> Iterator[Metric]:
    running, waiting = stats.requests_running, stats.requests_waiting
    usage = stats.kv_pages_used / stats.kv_pages_total
    # The Gateway API's endpoint picker reads these three under vLLM's names.
    for name, vllm_name, meaning, value in (
        ("requests_running", "num_requests_running", "Sequences in the batch.", running),
        ("requests_waiting", "num_requests_waiting", "Sequences in the queue.", waiting),
        ("kv_cache_usage_ratio", "kv_cache_usage_perc", "Share of KV pages in use.", usage),
    ):
        yield _gauge(name, meaning, value)
        alias = GaugeMetricFamily(f"vllm:{vllm_name}", meaning, labels=["model_name"])
        alias.add_metric([model_name], value)
        yield alias
    yield _gauge("kv_pages_used", "KV pages that sequences hold.", stats.kv_pages_used)
    yield _gauge("kv_pages_capacity", "KV pages in all.", stats.kv_pages_total)


def _cache_config(stats: Stats, config: EngineConfig) -> Metric:
    """The endpoint picker sizes its own index of prefixes by the first two labels."""
    labels = {
        "block_size": str(config.page_size),
        "num_gpu_blocks": str(stats.kv_pages_total),
        "enable_prefix_caching": str(config.prefix_cache),
    }
    info = GaugeMetricFamily("vllm:cache_config_info", "The KV cache's layout.", labels=[*labels])
    info.add_metric([*labels.values()], 1)
    return info


def _capture(state: CaptureState) -> Iterator[Metric]:
    for name, meaning, value in (
        ("captured_tokens", "Output tokens kept for training.", state.tokens),
        ("capture_dropped_samples", "Samples that could not be kept.", state.dropped_samples),
    ):
        yield CounterMetricFamily(f"specdecode_{name}", meaning, value)
    yield _gauge("capture_stored_bytes", "Of all the traffic in the folder.", state.stored_bytes)


def _work(stats: Stats) -> Iterator[Metric]:
    for name, meaning, value in (
        ("prompt_tokens", "Prompt tokens, cached or not.", stats.prompt_tokens),
        ("cached_prompt_tokens", "Prompt tokens found in the cache.", stats.cached_prompt_tokens),
        ("generated_tokens", "Tokens generated.", stats.generated_tokens),
        ("preemptions", "Sequences paused because the cache was full.", stats.preemptions),
        ("steps", "Engine steps.", sum(cost.count for cost in stats.step_costs)),
    ):
        yield CounterMetricFamily(f"specdecode_{name}", meaning, value)
    seconds = {"draft": 0.0, "verify": 0.0, "prefill": 0.0}
    for cost in stats.step_costs:
        seconds["draft"] += cost.draft_seconds + cost.draft_read_seconds
        seconds["prefill" if cost.prefill else "verify"] += cost.verify_seconds
    busy = _counter("step_seconds", "Time spent in engine steps.", "phase")
    for phase, total in seconds.items():
        busy.add_metric([phase], total)
    yield busy


def _speculation(stats: Stats) -> Iterator[Metric]:
    drafts = _counter("drafts", "Draft trees asked for.", "drafter")
    drafted = _counter("draft_tokens", "Tokens drafted.", "drafter")
    accepted = _counter("accepted_tokens", "Draft tokens accepted.", "drafter")
    by_position = _counter(
        "accepted_tokens_by_position",
        "Draft tokens accepted at each depth of the tree, from 1.",
        "drafter",
        "position",
    )
    for drafter, acceptance in stats.acceptance.items():
        drafts.add_metric([drafter], acceptance.drafts)
        drafted.add_metric([drafter], acceptance.draft_tokens)
        accepted.add_metric([drafter], acceptance.accepted_tokens)
        for depth, by_rank in enumerate(acceptance.accepted, start=1):
            by_position.add_metric([drafter, str(depth)], sum(by_rank))
    yield from (drafts, drafted, accepted, by_position)


def _parallelism(stats: Stats) -> Iterator[Metric]:
    overlapped = sum(cost.count for cost in stats.step_costs if cost.overlapped)
    waited = sum(cost.communication_seconds for cost in stats.step_costs)
    yield CounterMetricFamily("specdecode_overlapped_steps", "Steps run as two halves.", overlapped)
    yield CounterMetricFamily(
        "specdecode_communication_wait_seconds", "Time in steps spent waiting on ranks.", waited
    )
    by_rank = _counter("rank_tokens", "Tokens that each expert rank's attention ran.", "rank")
    for rank, tokens in enumerate(stats.rank_tokens):
        by_rank.add_metric([str(rank)], tokens)
    by_expert = _counter("expert_tokens", "Tokens routed, over all layers.", "rank", "expert")
    held = len(stats.expert_tokens) // len(stats.rank_tokens)
    for expert, tokens in enumerate(stats.expert_tokens):
        by_expert.add_metric([str(expert // held), str(expert)], tokens)
    yield from (by_rank, by_expert)
    if total := sum(stats.expert_tokens):
        starts = range(0, len(stats.expert_tokens), held)
        busiest = max(sum(stats.expert_tokens[start : start + held]) for start in starts)
        meaning = "The ranks' mean expert load over the busiest one's, since the start."
        yield _gauge("expert_balance_ratio", meaning, total / len(starts) / busiest)


def _gauge(name: str, meaning: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"specdecode_{name}", meaning, value)


def _counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"specdecode_{name}", meaning, labels=labels)

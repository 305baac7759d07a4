"""The router's Prometheus metrics."""

from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.metrics import disable_created_metrics

from specdecode_control.serving.budget import ByteBudget
from specdecode_control.serving.occupancy import Occupancy
from specdecode_router.backends import Pool
from specdecode_router.balancer import Choice

Loss = Literal["no_pod", "two_faults", "not_resumable"]

_PREFIX = "specdecode_router_"
_WAIT_BUCKETS = 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800


class Metrics:
    def __init__(
        self, pool: Pool, budget: ByteBudget, requests: Occupancy, waiting: Occupancy
    ) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self.requests = Counter(
            f"{_PREFIX}requests_total",
            "Requests that have ended. Status 499 means that the client left.",
            ["route", "status"],
            registry=self._registry,
        )
        self.placements = self._counter(
            "placements_total",
            "Times that a request was sent to a pod.",
            "choice",
            get_args(Choice),
        )
        self.moves = self._counter(
            "moves_total",
            "Requests that went on after their pod failed.",
            "cause",
            ("broken", "hung"),
        )
        self.losses = self._counter(
            "lost_requests_total", "Requests that no pod finished.", "cause", get_args(Loss)
        )
        self.waits = Histogram(
            f"{_PREFIX}wait_seconds",
            "The time that a request waited for a pod, if it did.",
            buckets=_WAIT_BUCKETS,
            registry=self._registry,
        )
        self._gauge("requests_in_flight", "Open requests.").set_function(lambda: requests.open)
        self._gauge("requests_waiting", "Those without a pod.").set_function(lambda: waiting.open)
        self._gauge("buffered_bytes", "Held for open requests.").set_function(lambda: budget.held)
        backends = self._gauge("backends", "Pods that DNS lists.", "state")
        backends.labels("ready").set_function(lambda: len(pool.ready))
        backends.labels("unready").set_function(lambda: len(pool.listed) - len(pool.ready))

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def _counter(self, name: str, meaning: str, label: str, values: tuple[str, ...]) -> Counter:
        """Each series starts at zero, so that an alert sees its first increase."""
        counter = Counter(_PREFIX + name, meaning, [label], registry=self._registry)
        for value in values:
            counter.labels(value)
        return counter

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(_PREFIX + name, meaning, labels, registry=self._registry)

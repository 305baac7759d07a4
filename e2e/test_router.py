"""Routers before three real pods, under streams that no client retries.

test_autoscaling.py has them beside an HPA, and puts a model to sleep.
"""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from cluster import Deployed, eventually, get, kubectl, manifest, metric, names
from conversations import converse
from processes import command_lines, rank_process
from tiny_pods import ONE_CORE, ROUTER, tiny_model
from traffic import Transcript

NAME = "routed"
TOKENS = 1500
REQUESTS = [
    {"prompt": "Once upon a time", "max_tokens": TOKENS, "seed": seed, **sampling}
    for seed, sampling in enumerate(3 * [{"temperature": 1}, {"frequency_penalty": 0.1}])
]
SHORT_REQUESTS = [request | {"max_tokens": 300} for request in REQUESTS[:2]]
"""For a hand-over, which puts new connections at risk."""
FLAGS = {"spec": {"containers": [{"name": "router", "args": ["--hang-timeout=5"]}]}}
WITH_ROUTER = ROUTER | {"podTemplate": FLAGS}


@pytest.fixture(scope="module")
def deployed():
    deployed = Deployed(NAME)
    with tiny_model(f"tiny-{NAME}", max_position_embeddings=2 * TOKENS) as model:
        spec = {"model": model, "resources": ONE_CORE, "tuning": {"mode": "Fixed"}}
        kubectl("apply", "-f-", stdin=manifest(NAME, replicas=3, **spec))
        try:
            deployed.wait_until_ready()
            yield deployed
        finally:
            deployed.delete()


@pytest.fixture(scope="module")
def transcript(deployed):
    """Holds each request's tokens, from before there is a router or a fault."""
    transcript = Transcript(deployed)
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        list(pool.map(transcript.ask, REQUESTS + SHORT_REQUESTS))
    return transcript


def load(transcript, requests):
    return transcript.streaming(requests, streams=len(requests))


def test_turning_the_router_on_drops_no_request_and_restarts_no_pod(deployed, transcript):
    processes = deployed.processes()
    with load(transcript, SHORT_REQUESTS):
        deployed.route(WITH_ROUTER, pods=3)
        eventually(lambda: sum(deployed.router_metric("requests_total")))
    deployed.wait_for("Ready", "Serving")
    assert deployed.processes() == processes
    assert names(deployed.leaders()) == names(deployed.pods())
    assert len(deployed.pods()) == deployed.status["readyReplicas"] == 3


def test_follow_up_turns_find_their_prefix(deployed):
    deployed.route(WITH_ROUTER, pods=3)
    turns = converse(deployed.client(), NAME, conversations=18, turns=5, at_once=6)
    found = sum(turn.found_its_prefix for turn in turns)
    print(f"{found} of {len(turns)} follow-up turns found their prefix")
    assert found >= 0.9 * len(turns)


@contextmanager
def killed_engine(pod):
    os.kill(rank_process(pod), signal.SIGKILL)
    yield


@contextmanager
def frozen(pod):
    processes = command_lines(pod)
    for process in processes:
        os.kill(process, signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            os.kill(process, signal.SIGCONT)


@contextmanager
def deleted_by_force(pod):
    # The kubelet still leaves it a few seconds, in which a tiny model could finish its streams.
    os.kill(rank_process(pod), signal.SIGSTOP)
    kubectl("delete", "pod", pod["metadata"]["name"], "--force", "--grace-period=0")
    yield


def busiest(deployed):
    pods = [pod for pod in deployed.pods() if pod["status"]["containerStatuses"][0]["ready"]]
    loads = [metric(pod, "specdecode_requests_in_flight") for pod in pods]
    return pods[loads.index(max(loads))] if sum(loads) == len(REQUESTS) else None


@pytest.mark.parametrize("fault", [frozen, killed_engine, deleted_by_force])
def test_a_pods_fault_fails_no_request_and_changes_no_token(deployed, transcript, fault):
    def moves():
        return sum(deployed.router_metric("moves_total"))

    deployed.route(WITH_ROUTER, pods=2)
    before = moves()
    with load(transcript, REQUESTS), fault(eventually(lambda: busiest(deployed))):
        eventually(lambda: moves() > before)
    print(f"{moves() - before:.0f} requests moved")
    assert not any(deployed.router_metric("lost_requests_total"))


def test_turning_the_router_off_drops_no_request_and_leaves_nothing(deployed, transcript):
    deployed.route(WITH_ROUTER, pods=1)
    with load(transcript, SHORT_REQUESTS):
        deployed.edit(router=None)
        eventually(lambda: not deployed.routers())
    eventually(lambda: len(get("services", deployed.selector)["items"]) == 1)
    assert set(deployed.endpoints()) <= set(names(deployed.pods()))
    assert "router" not in deployed.status

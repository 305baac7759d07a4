"""What routing by prefix gains on three real pods: a plain Service against the router.

It drives the local cluster with the e2e tests' helpers:
PYTHONPATH=e2e/support:tests/support e2e/kx .venv/bin/python benchmarks/affinity.py
"""

import os
import statistics

import typer

from cluster import Deployed, eventually, kubectl, manifest
from conversations import converse
from tiny_pods import ONE_CORE, ROUTER

_NAME = "affinity-benchmark"
_PODS = 3


def _measure(deployed: Deployed, through: str, conversations: int) -> None:
    with deployed.client() as client:
        turns = converse(client, _NAME, conversations=conversations, turns=5, at_once=2)
    found = sum(turn.found_its_prefix for turn in turns)
    deciles = statistics.quantiles((turn.seconds_to_first_token for turn in turns), n=10)
    print(
        f"{through}: {found} of {len(turns)} follow-up turns found their prefix. "
        f"To the first token: median {deciles[4]:.2f} s, 90th percentile {deciles[8]:.2f} s."
    )


def main(conversations: int = 8) -> None:
    if not os.environ.get("SPECDECODE_LOCAL_CLUSTER"):
        raise SystemExit("This needs the local cluster. Run it through e2e/kx.")
    deployed = Deployed(_NAME)
    kubectl("create", "-f-", stdin=manifest(_NAME, replicas=_PODS, resources=ONE_CORE))
    try:
        deployed.wait_until_ready()
        eventually(lambda: deployed.status.get("readyReplicas") == _PODS)
        _measure(deployed, "A plain Service", conversations)
        deployed.route(ROUTER, pods=_PODS)
        _measure(deployed, "The router", conversations)
    finally:
        deployed.delete()


if __name__ == "__main__":
    typer.run(main)

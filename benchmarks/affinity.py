"""What routing by prefix gains on three real pods: a plain Service against the router.

It drives the local cluster with the e2e tests' helpers:
PYTHONPATH=e2e/support e2e/kx .venv/bin/python benchmarks/affinity.py
"""

import os
import statistics

import typer

from cluster import Deployed, eventually, get, kubectl, manifest
from conversations import converse

_NAME = "affinity-benchmark"
_PODS = 3
_LITTLE_CPU = {"requests": {"cpu": "10m"}}


def _measure(deployed: Deployed, through: str, conversations: int) -> None:
    with deployed.client() as client:
        turns = converse(client, _NAME, conversations=conversations, turns=5, at_once=2)
    found = sum(turn.found_its_prefix for turn in turns)
    deciles = statistics.quantiles((turn.seconds_to_first_token for turn in turns), n=10)
    print(
        f"{through}: {found} of {len(turns)} follow-up turns found their prefix. "
        f"To the first token: median {deciles[4]:.2f} s, 90th percentile {deciles[8]:.2f} s."
    )


def _only_routers_serve(deployed: Deployed) -> bool:
    slices = get("endpointslices", f"--selector=kubernetes.io/service-name={_NAME}")["items"]
    serving = {each["targetRef"]["name"] for one in slices for each in one.get("endpoints") or []}
    return bool(serving) and serving <= {pod["metadata"]["name"] for pod in deployed.routers()}


def main(conversations: int = 8) -> None:
    if not os.environ.get("SPECDECODE_LOCAL_CLUSTER"):
        raise SystemExit("This needs the local cluster. Run it through e2e/kx.")
    deployed = Deployed(_NAME)
    one_thread = _LITTLE_CPU | {"limits": {"cpu": 1}}
    kubectl("create", "-f-", stdin=manifest(_NAME, replicas=_PODS, resources=one_thread))
    try:
        deployed.wait_until_ready()
        eventually(lambda: deployed.status.get("readyReplicas") == _PODS)
        _measure(deployed, "A plain Service", conversations)
        deployed.edit(router={"resources": _LITTLE_CPU})
        eventually(lambda: _only_routers_serve(deployed))
        eventually(lambda: min(deployed.router_metric('backends{state="ready"}')) == _PODS)
        _measure(deployed, "The router", conversations)
    finally:
        deployed.delete()


if __name__ == "__main__":
    typer.run(main)

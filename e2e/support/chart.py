"""The chart's release in the local cluster."""

import json

import httpx
import yaml

from cluster import OPERATOR_NAMESPACE, REPO, Json, eventually, get, run

CHART = REPO / "charts/specdecode"
RELEASE = ("specdecode", f"--namespace={OPERATOR_NAMESPACE}")


def render(values: Json) -> list[Json]:
    text = run("helm", "template", *RELEASE, CHART, "--values=-", stdin=values)
    return list(filter(None, yaml.safe_load_all(text)))


def installed_values() -> Json:
    return json.loads(run("helm", "get", "values", *RELEASE, "--output=json"))


def upgrade(values: Json) -> None:
    """Returns once the old operator pods have gone."""
    # Tests stop the operator with kubectl, which then owns the Deployment's replicas.
    options = ("--values=-", "--force-conflicts", "--wait")
    run("helm", "upgrade", *RELEASE, CHART, *options, stdin=values)
    replicas = values.get("operator", {}).get("replicas", 1)
    eventually(lambda: len(operator_pods()) == replicas)


def operator_pods() -> list[Json]:
    return get("pods", f"--namespace={OPERATOR_NAMESPACE}").get("items", [])


def operator_page(pod: Json, path: str) -> str:
    url = f"http://{pod['status']['podIP']}:8080{path}"
    return httpx.get(url, timeout=60).raise_for_status().text

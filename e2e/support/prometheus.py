"""A real Prometheus, which finds and scrapes pods as the chart's PodMonitors say.

The Prometheus Operator is not here, so this does its translation, for the fields that we use.
"""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import yaml

from chart import render
from cluster import Json, eventually

_ADDRESS = "127.0.0.1:9090"  # In the cluster's own network namespace.


@contextmanager
def running(folder: Path) -> Iterator[None]:
    monitoring = {"podMonitor": {"enabled": True, "interval": "2s"}}
    monitors = [each for each in render({"monitoring": monitoring}) if each["kind"] == "PodMonitor"]
    config = folder / "prometheus.yaml"
    config.write_text(yaml.safe_dump({"scrape_configs": list(map(_scrape_config, monitors))}))
    flags = (f"--config.file={config}", f"--web.listen-address={_ADDRESS}", "--log.level=warn")
    with subprocess.Popen(["prometheus", *flags], cwd=folder) as process:
        try:
            eventually(lambda: process.poll() is not None or _is_ready())
            assert process.returncode is None, "Prometheus did not start"
            yield
        finally:
            process.terminate()


def query(expression: str) -> list[Json]:
    """The series that have a number."""
    url = f"http://{_ADDRESS}/api/v1/query"
    reply = httpx.get(url, params={"query": expression}, timeout=60).json()
    assert reply["status"] == "success", (expression, reply)
    return [series for series in reply["data"]["result"] if series["value"][1] != "NaN"]


def _is_ready() -> bool:
    try:
        return httpx.get(f"http://{_ADDRESS}/-/ready").is_success
    except httpx.TransportError:
        return False


def _scrape_config(monitor: Json) -> Json:
    spec = monitor["spec"]
    (endpoint,) = spec["podMetricsEndpoints"]
    kept = {"container_port_name": endpoint["port"]} | {
        f"label_{re.sub(r'[^a-zA-Z0-9]', '_', label)}": value
        for label, value in spec["selector"]["matchLabels"].items()
    }
    rules = [
        *(
            {"action": "keep", "sourceLabels": [f"__meta_kubernetes_pod_{label}"], "regex": value}
            for label, value in kept.items()
        ),
        {"sourceLabels": ["__meta_kubernetes_namespace"], "targetLabel": "namespace"},
        {"sourceLabels": ["__meta_kubernetes_pod_name"], "targetLabel": "pod"},
        *endpoint["relabelings"],
    ]
    discovery = {
        "role": "pod",
        "kubeconfig_file": os.environ["KUBECONFIG"],
        "namespaces": {"names": spec["namespaceSelector"].get("matchNames", [])},
    }
    return {
        "job_name": monitor["metadata"]["name"],
        "scrape_interval": endpoint["interval"],
        "honor_labels": endpoint.get("honorLabels", False),
        "kubernetes_sd_configs": [discovery],
        "relabel_configs": [
            {key.replace("Label", "_label"): value for key, value in rule.items()} for rule in rules
        ],
    }

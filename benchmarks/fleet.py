"""How the operator copes with many resources: time to reconcile them, memory, and writes at rest.

Run it on the local cluster: e2e/kx .venv/bin/python benchmarks/fleet.py
"""

import argparse
import json
import os
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
from prometheus_client.parser import text_string_to_metric_families

_NAMESPACE = "fleet-benchmark"
_OPERATOR = "--namespace=specdecode-system"
_WRITES = {"APPLY", "CREATE", "DELETE", "DELETECOLLECTION", "PATCH", "POST", "PUT", "UPDATE"}
_CREATORS = 4
_PATIENCE_SECONDS = 600


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resources", type=int, default=500)
    parser.add_argument("--rest-seconds", type=float, default=60)
    arguments = parser.parse_args()
    if not os.environ.get("SPECDECODE_LOCAL_CLUSTER"):
        parser.error("run this under e2e/kx, after make cluster-up")

    operator = Operator()
    kubectl("create", "namespace", _NAMESPACE)
    try:
        _reconcile(operator, arguments.resources)
        _rest(arguments.resources, arguments.rest_seconds)
        print(f"The operator's peak memory since it started: {operator.peak_mebibytes():.0f} MiB")
    finally:
        kubectl("delete", "namespace", _NAMESPACE, "--wait=false")


class Operator:
    def __init__(self) -> None:
        (self._pod,) = json.loads(kubectl("get", "pods", _OPERATOR, "-o=json"))["items"]

    def metrics(self) -> str:
        url = f"http://{self._pod['status']['podIP']}:8080/metrics"
        return httpx.get(url, timeout=60).raise_for_status().text

    def peak_mebibytes(self) -> float:
        name = self._pod["metadata"]["name"]
        status = kubectl("exec", _OPERATOR, name, "--", "cat", "/proc/1/status")
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def _reconcile(operator: Operator, count: int) -> None:
    before = operator.metrics()
    # One line for each change of a resource, so that waiting costs the API server little.
    template = '{.metadata.name} {.status.conditions[?(@.type=="Progressing")].reason}{"\\n"}'
    watch = ["kubectl", "get", "sdd", f"--namespace={_NAMESPACE}", "--watch"]
    watch += [f"--request-timeout={_PATIENCE_SECONDS}s", f"-o=jsonpath={template}"]
    with (
        subprocess.Popen(watch, stdout=subprocess.PIPE, text=True) as changes,
        ThreadPoolExecutor(_CREATORS) as pool,
    ):
        try:
            began = time.monotonic()
            shares = (range(first, count, _CREATORS) for first in range(min(count, _CREATORS)))
            creations = pool.map(_create, shares)
            reconciled = set()
            for line in changes.stdout or ():
                if line.endswith(" Reconciled\n"):
                    reconciled.add(line)
                if len(reconciled) == count:
                    break
            seconds = time.monotonic() - began
        finally:
            changes.terminate()
    created = max(creations) - began
    if len(reconciled) < count:
        raise SystemExit(f"only {len(reconciled)} of {count} resources were reconciled")
    after = operator.metrics()

    def spent(name: str, *labels: str) -> Counter[str]:
        return _totals(after, name, *labels) - _totals(before, name, *labels)

    print(f"{count} resources were created in {created:.1f} s, and reconciled in {seconds:.1f} s")
    print(f"  passes: {spent('specdecode_operator_reconciles_total').total():.0f}")
    print(f"  requests: {_listed(spent('specdecode_operator_api_requests_total', 'method'))}")
    print(f"  the operator's CPU time: {spent('process_cpu_seconds_total').total():.1f} s")


def _create(numbers: range) -> float:
    items = [
        {
            "apiVersion": "specdecode.dev/v1alpha1",
            "kind": "SpecDecodeDeployment",
            "metadata": {"namespace": _NAMESPACE, "name": f"model-{number}"},
            "spec": {"replicas": 0, "model": {"source": f"hf://org/model-{number}"}},
        }
        for number in numbers
    ]
    kubectl("create", "--validate=false", "-f-", stdin="\n".join(map(json.dumps, items)))
    return time.monotonic()


def _rest(count: int, seconds: float) -> None:
    """By the API server's own count, which includes writes that change nothing or are refused."""
    # Kubernetes' controllers are rate-limited, and go on with the children for some minutes.
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not _controllers_are_done(count):
        if time.monotonic() > deadline:
            raise SystemExit("Kubernetes' own controllers never caught up")
        time.sleep(5)
    time.sleep(5)
    before = _writes()
    time.sleep(seconds)
    writes = _writes() - before
    leases = writes.pop("PUT leases", 0)
    print(f"Writes by anyone in {seconds:g} s at rest: {_listed(writes) or 'none'}")
    print(f"  besides {leases:.0f} Lease renewals, by the operator, the node and the API server")


def _controllers_are_done(count: int) -> bool:
    template = '{range .items[*]}{.status.conditions[?(@.type=="Progressing")].reason} {end}'
    scope = f"--namespace={_NAMESPACE}"
    reasons = kubectl("get", "deployments", scope, f"-o=jsonpath={template}").split()
    slices = kubectl("get", "endpointslices", scope, "--no-headers").splitlines()
    return reasons.count("NewReplicaSetAvailable") == len(slices) == count


def _writes() -> Counter[str]:
    page = kubectl("get", "--raw", "/metrics")
    requests = _totals(page, "apiserver_request_total", "verb", "resource")
    return Counter({key: n for key, n in requests.items() if key.partition(" ")[0] in _WRITES})


def _totals(page: str, name: str, *labels: str) -> Counter[str]:
    lines = "".join(line for line in page.splitlines(keepends=True) if line.startswith(name))
    totals: Counter[str] = Counter()
    for family in text_string_to_metric_families(lines):
        for sample in family.samples:
            totals[" ".join(sample.labels[label] for label in labels)] += sample.value
    return totals


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:.0f} {key}" for key, count in counts.most_common())


def kubectl(*arguments: str, stdin: str = "") -> str:
    return subprocess.check_output(["kubectl", *arguments], input=stdin, text=True)


if __name__ == "__main__":
    main()

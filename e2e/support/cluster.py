"""Drives the local cluster the way a user does: with kubectl and OpenAI's client."""

import base64
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import httpx
from openai import OpenAI

from specdecode_control import tokens, wire
from specdecode_control.stats import Stats

_T = TypeVar("_T")
Json = dict[str, Any]

REPO = Path(__file__).parents[2]
SMALL_MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_CACHE = REPO / "e2e/cache/models"
NEVER_SCHEDULED = {"spec": {"nodeSelector": {"pool": "none"}}}
OPERATOR_NAMESPACE = "specdecode-system"
CHILD_KINDS = "configmaps,deployments,networkpolicies,services,statefulsets"
PATIENCE_SECONDS = 180


class CommandError(Exception):
    pass


def run(*command: str | Path, stdin: Json | None = None) -> str:
    text = json.dumps(stdin) if stdin else ""
    result = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if result.returncode:
        raise CommandError(result.stderr or result.stdout)
    return result.stdout


def kubectl(*arguments: str | Path, stdin: Json | None = None) -> str:
    return run("kubectl", *arguments, stdin=stdin)


def get(*arguments: str) -> Json:
    """Empty if there is no such object."""
    return json.loads(kubectl("get", *arguments, "--ignore-not-found", "-o=json") or "{}")


def eventually(check: Callable[[], _T | None]) -> _T:
    """Returns the first true result."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := check()):
        assert time.monotonic() < deadline, "the cluster never reached the awaited state"
        time.sleep(0.5)
    return result


def on_claim(folder: Path) -> str:
    return f"pvc://model-cache/{folder.relative_to(MODEL_CACHE)}"


def manifest(name: str, **spec: Any) -> Json:
    return {
        "apiVersion": "specdecode.dev/v1alpha1",
        "kind": "SpecDecodeDeployment",
        "metadata": {"name": name},
        "spec": {"device": "cpu", "model": {"source": SMALL_MODEL}, **spec},
    }


@contextmanager
def operator_down() -> Iterator[None]:
    operator = (f"--namespace={OPERATOR_NAMESPACE}", "deployment/specdecode-operator")
    kubectl("scale", *operator, "--replicas=0")
    try:
        eventually(lambda: not get(f"--namespace={OPERATOR_NAMESPACE}", "pods").get("items"))
        yield
    finally:
        kubectl("scale", *operator, "--replicas=1")
        kubectl("rollout", "status", *operator)


def restart_operator() -> None:
    with operator_down():
        pass


def specdecode(*arguments: str) -> str:
    """The plugin, as kubectl finds it."""
    path = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"
    return run("env", path, "COLUMNS=200", "kubectl", "specdecode", *arguments)


def names(objects: Iterable[Json]) -> list[str]:
    return sorted(each["metadata"]["name"] for each in objects)


def signing_key() -> str:
    secret = get(f"--namespace={OPERATOR_NAMESPACE}", "secret/specdecode-signing-key")
    return base64.b64decode(secret["data"]["key.pem"]).decode()


def metric(pod: Json, series: str) -> float:
    """The sum of the pod's samples that begin so."""
    page = httpx.get(f"http://{pod['status']['podIP']}:8000/metrics", timeout=60).text
    return sum(float(line.split()[-1]) for line in page.splitlines() if line.startswith(series))


@dataclass(frozen=True)
class Deployed:
    """A SpecDecodeDeployment in the default namespace."""

    name: str

    @property
    def selector(self) -> str:
        return f"--selector=specdecode.dev/deployment={self.name}"

    @property
    def status(self) -> Json:
        return get("sdd", self.name).get("status", {})

    def edit(self, **spec: Any) -> None:
        kubectl("patch", "sdd", self.name, "--type=merge", "--patch", json.dumps({"spec": spec}))

    def delete(self) -> None:
        kubectl("delete", "sdd", self.name, "--ignore-not-found")

    def wait_for(self, kind: str, reason: str) -> Json:
        """Returns the condition, once it has this reason for the latest spec."""

        def found() -> Json | None:
            body = get("sdd", self.name)
            wanted = (kind, reason, body["metadata"]["generation"])
            for each in body.get("status", {}).get("conditions", []):
                if (each["type"], each["reason"], each["observedGeneration"]) == wanted:
                    return each
            return None

        return eventually(found)

    def wait_until_ready(self) -> None:
        timeout = f"--timeout={PATIENCE_SECONDS}s"
        kubectl("wait", "--for=condition=Ready", f"sdd/{self.name}", timeout)
        eventually(self.answers)

    def answers(self) -> bool:
        """kube-proxy follows a ready pod by a moment. A router is ready even with no pod."""
        try:
            return httpx.get(f"http://{self.name}:8000/ready").is_success
        except httpx.TransportError:
            return False

    def has_ready_pod(self) -> bool:
        conditions = (each for pod in self.pods() for each in pod["status"].get("conditions", []))
        return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)

    def children(self) -> list[Json]:
        return get(CHILD_KINDS, self.selector).get("items", [])

    def config(self) -> dict[str, str]:
        """What a new pod starts with."""
        found = get("configmaps", self.selector).get("items")
        return found[0]["data"] if found else {}

    def events(self, reason: str) -> list[str]:
        uid = get("sdd", self.name)["metadata"]["uid"]
        found = get("events", f"--field-selector=involvedObject.uid={uid},reason={reason}")
        events = sorted(found.get("items", []), key=lambda event: event["lastTimestamp"])
        return [event["message"] for event in events]

    def pods(self) -> list[Json]:
        """Those that are not ending."""
        pods = get("pods", self.selector).get("items", [])
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def leaders(self) -> list[Json]:
        """Those that an autoscaler measures."""
        selector = get("sdd", self.name, "--subresource=scale")["status"]["selector"]
        pods = get("pods", "--selector", selector).get("items", [])
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def endpoints(self) -> list[str]:
        """The names of the pods behind its Service."""
        (found,) = get("endpointslices", f"-l=kubernetes.io/service-name={self.name}")["items"]
        return sorted(each["targetRef"]["name"] for each in found.get("endpoints") or [])

    def route(self, router: Json, *, pods: int) -> None:
        """Turns the routers on, and waits until they alone serve and each knows of so many pods."""
        self.edit(router=router)
        eventually(lambda: self.status.get("router") == {"readyReplicas": 2, "inService": True})
        eventually(lambda: self.endpoints() == names(self.routers()))
        eventually(lambda: min(self.router_metric('backends{state="ready"}')) >= pods)

    def routers(self) -> list[Json]:
        """With those that are ending."""
        return get("pods", f"--selector=specdecode.dev/router={self.name}").get("items", [])

    def router_metric(self, series: str) -> list[float]:
        """Each router's value of `specdecode_router_SERIES`."""
        return [metric(pod, f"specdecode_router_{series}") for pod in self.routers()]

    def processes(self) -> set[str]:
        """Changes when a pod is replaced or restarts."""
        return {pod["status"]["containerStatuses"][0]["containerID"] for pod in self.pods()}

    def client(self, api_key: str = "unused") -> OpenAI:
        return OpenAI(base_url=f"http://{self.name}:8000/v1", api_key=api_key, max_retries=0)

    def admin_url(self, pod: Json | None = None) -> str:
        (pod,) = [pod] if pod else self.leaders()
        return f"http://{pod['status']['podIP']}:8001"

    def stats(self, pod: Json | None = None) -> Stats:
        token = tokens.sign(signing_key(), f"default/{self.name}")
        headers = {"Authorization": f"Bearer {token}"}
        reply = httpx.get(f"{self.admin_url(pod)}/stats", headers=headers)
        return wire.decode(Stats, reply.raise_for_status().content)

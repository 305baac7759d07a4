"""What the benchmarks share: the workload, the models and a real server."""

import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from tqdm import tqdm

from specdecode_runtime.bench import Ratio, Results, Target, Workload, measure

Json = dict[str, Any]

WORKLOAD = Path(__file__).parents[1] / "workloads/mixed.jsonl"
LONG_WORKLOAD = WORKLOAD.with_name("long.jsonl")
TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
_INSIDE = "SPECDECODE_BENCHMARK_NETWORK"


@dataclass(frozen=True)
class Server:
    url: str
    admin: httpx.Client
    pids: dict[str, int]

    def stats(self) -> Json:
        return dict(self.admin.get("/stats").raise_for_status().json())


@contextmanager
def running_server(flags: list[str]) -> Iterator[Server]:
    command = [str(Path(sys.executable).with_name("specdecode")), "serve", "--port=0", *flags]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stderr=log) as process,
    ):
        try:
            while not (ready := _ready_line(Path(log.name))):
                if process.poll() is not None:
                    raise SystemExit(Path(log.name).read_text())
                time.sleep(0.2)
            with httpx.Client(base_url=ready["admin_url"], timeout=None) as admin:
                yield Server(
                    ready["url"], admin, {"API": process.pid, "engine": ready["engine_pid"]}
                )
        finally:
            process.terminate()


def _ready_line(log: Path) -> Json | None:
    lines = log.read_text().split("\n")[:-1]
    return next((json.loads(line) for line in lines if '"engine_pid"' in line), None)


def measured(targets: Sequence[Target], workload: Workload) -> Results:
    with tqdm(total=len(targets) * len(workload.waves()), disable=None, leave=False) as bar:
        return asyncio.run(measure(targets, workload, bar.update))


def memory_mib(pid: int, field: str) -> float:
    """`VmRSS` for now, or `VmHWM` for the peak. Zero for a process that has died."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0


def shown(ratio: Ratio) -> str:
    interval = " ({:.2f}-{:.2f})".format(*ratio.interval) if ratio.interval else ""
    return f"{ratio.median:.2f}{interval}"


def enter_own_network() -> None:
    """Starts this script again in a new network namespace. Models must be in the cache by now."""
    if not os.environ.get(_INSIDE):
        environment = os.environ | {_INSIDE: "1", "HF_HUB_OFFLINE": "1"}
        unshare = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
        os.execvpe("unshare", [*unshare, sys.executable, *sys.argv], environment)
    subprocess.run(["ip", "link", "set", "lo", "up", "mtu", "9000"], check=True)


def limit_loopback(bits_per_second: float | None) -> None:
    assert os.environ.get(_INSIDE), "only the benchmark's own loopback may be slowed"
    shaper = ["pfifo"]
    if bits_per_second:
        # A larger burst would let much of each transfer through for free after a pause.
        shaper = ["tbf", "rate", f"{bits_per_second:.0f}bit", "burst", "20k", "latency", "400ms"]
    subprocess.run(["tc", "qdisc", "replace", "dev", "lo", "root", *shaper], check=True)

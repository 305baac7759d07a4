"""What the benchmarks share: the workload, the models and a real server."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

Json = dict[str, Any]

WORKLOAD = Path(__file__).parents[1] / "workloads/mixed.jsonl"
TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"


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

"""OpenVINO GenAI as a peer. It has no server, so this file runs as one, in a venv of its own."""

import json
import subprocess
import sys
import time
import venv
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

# Named one by one, which leaves out the telemetry package that OpenVINO depends on.
_PACKAGES = (
    "openvino==2026.4.1",
    "openvino-genai==2026.4.1.0",
    "openvino-tokenizers==2026.4.1.0",
    "numpy",
)


def _python() -> Path:
    folder = Path("build/openvino")
    if not (folder / "installed").exists():
        venv.create(folder, with_pip=True)
        subprocess.run([folder / "bin/pip", "install", "-q", "--no-deps", *_PACKAGES], check=True)
        (folder / "installed").touch()
    return folder / "bin/python"


@contextmanager
def running_openvino(file: Path, properties: dict) -> Iterator[Callable[[str], float]]:
    """Gives a function from a prompt to the tokens a second at which OpenVINO reads it."""
    command = [_python(), __file__, file, json.dumps(properties)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, bufsize=1, text=True, **pipes) as process:

        def prefill_rate(prompt: str) -> float:
            print(json.dumps(prompt), file=process.stdin)
            for line in process.stdout:
                if line.startswith("rate "):
                    return float(line.split()[1])
            raise SystemExit("OpenVINO has stopped")

        prefill_rate("Warm up.")
        yield prefill_rate


def _serve(file: str, properties: str) -> None:
    import openvino_genai

    pipeline = openvino_genai.LLMPipeline(file, "CPU", **json.loads(properties))
    for line in sys.stdin:
        started = time.perf_counter()
        result = pipeline.generate([json.loads(line)], max_new_tokens=1)
        seconds = time.perf_counter() - started
        print("rate", result.perf_metrics.get_num_input_tokens() / seconds, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])

"""How long a stream waits between tokens while a draft loads and catches up."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx
import typer

from common import DRAFT, TARGET, running_server
from specdecode_runtime.checkpoint.source import resolve

_SWAP_AT_CHUNK = 20


def main(model: str = TARGET, draft: str = DRAFT) -> None:
    drafts = {"stable": {"algorithm": "STANDALONE", "source": str(resolve(draft))}}
    request = {"prompt": "Once upon a time", "max_tokens": 160, "ignore_eos": True, "stream": True}
    arrivals = []
    with (
        running_server([f"--model-path={model}", "--tuning=fixed"]) as server,
        httpx.stream("POST", f"{server.url}/v1/completions", json=request, timeout=None) as stream,
        ThreadPoolExecutor(1) as background,
    ):
        for _ in filter(None, stream.iter_lines()):
            arrivals.append(time.perf_counter())
            if len(arrivals) == _SWAP_AT_CHUNK:
                swap = background.submit(server.admin.put, "/drafts", json=drafts)
        loading = swap.result().raise_for_status().elapsed.total_seconds()
    gaps = [1000 * (after - before) for before, after in pairwise(arrivals)]
    usual, longest = statistics.median(gaps[: _SWAP_AT_CHUNK - 1]), max(gaps[_SWAP_AT_CHUNK - 1 :])
    print(
        f"The draft loaded in {loading:.1f} s. Steps took {usual:.0f} ms before, "
        f"and the longest from then on {longest:.0f} ms."
    )


if __name__ == "__main__":
    typer.run(main)

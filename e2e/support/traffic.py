"""Streams requests through a Service without pause, and checks every token."""

import itertools
import json
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

from cluster import PATIENCE_SECONDS, Deployed, Json


class Transcript:
    """Fails when a request gets other tokens than it got before."""

    def __init__(self, deployed: Deployed) -> None:
        self.answers: dict[str, list[int]] = {}
        self._name = deployed.name
        # A connection for each request, so that the Service spreads them.
        limits = httpx.Limits(max_keepalive_connections=0)
        self._http = httpx.Client(limits=limits, timeout=PATIENCE_SECONDS)

    def ask(self, request: Json) -> None:
        body = {"model": self._name, "stream": True, "ignore_eos": True, "return_token_ids": True}
        url, tokens = f"http://{self._name}:8000/v1/completions", []
        with self._http.stream("POST", url, json=body | request) as reply:
            for line in reply.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    tokens += json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"]
        assert len(tokens) == request["max_tokens"]
        assert self.answers.setdefault(json.dumps(request), tokens) == tokens

    @contextmanager
    def streaming(self, requests: Iterable[Json], streams: int = 1) -> Iterator[None]:
        """Goes round the requests until the block ends, and then raises the first failure."""
        source, lock, stop = itertools.cycle(requests), threading.Lock(), threading.Event()

        def work() -> None:
            while not stop.is_set():
                with lock:
                    request = next(source)
                self.ask(request)

        with ThreadPoolExecutor(streams) as pool:
            workers = [pool.submit(work) for _ in range(streams)]
            try:
                yield
            finally:
                stop.set()
                for worker in workers:
                    worker.result()

"""Counts what is open, and how long nothing has been."""

import asyncio
import time


class Occupancy:
    """A context manager that any number of requests may be inside."""

    def __init__(self) -> None:
        self.open = 0
        self._last_closed = time.monotonic()

    def __enter__(self) -> None:
        self.open += 1

    def __exit__(self, *error: object) -> None:
        self.open -= 1
        self._last_closed = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self.open else time.monotonic() - self._last_closed

    async def wait_for_quiet(self, seconds: float) -> None:
        while (left := seconds - self.idle_seconds) > 0:  # noqa: ASYNC110 It waits for a time.
            await asyncio.sleep(left)

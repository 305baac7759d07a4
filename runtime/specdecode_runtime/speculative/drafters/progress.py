"""Tracks how many of each request's first tokens a drafter has state for.

A drafter keeps its KV and features in the target's slot numbers, so they stay with a page that goes
into the prefix cache. When the drafter has covered a whole page, that page is marked with its
generation, which changes whenever the pool hands the page out for new contents. A request that
starts with cached pages is covered for as long as their marks are current.
"""

from typing import Protocol

from specdecode_runtime.kv_cache.pages import PagePool


class Text(Protocol):
    """A request, or an excerpt of one."""

    @property
    def pages(self) -> list[int]: ...

    @property
    def computed(self) -> int: ...


class Progress:
    """Maps a request to the count of its tokens that are covered."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._marks: dict[int, int] = {}
        self._lengths: dict[Text, int] = {}

    def __getitem__(self, request: Text) -> int:
        if request not in self._lengths:
            pool, length = self._pool, 0
            for page in request.pages[: request.computed // pool.page_size]:
                if self._marks.get(page) != pool.generations[page]:
                    break
                length += pool.page_size
            self._lengths[request] = length
        return self._lengths[request]

    def __setitem__(self, request: Text, length: int) -> None:
        size = self._pool.page_size
        for page in request.pages[self[request] // size : length // size]:
            self._marks[page] = self._pool.generations[page]
        self._lengths[request] = length

    def forget(self, request: Text) -> None:
        self._lengths.pop(request, None)

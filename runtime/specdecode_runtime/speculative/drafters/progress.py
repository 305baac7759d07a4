"""Tracks how many of each request's first tokens a drafter has state for.

A drafter keeps its KV and features in the target's slot numbers, so they stay with a page that goes
into the prefix cache. When the drafter has covered a whole page, that page is marked with its
generation, which changes whenever the pool hands the page out for new contents. A request that
starts with cached pages is covered for as long as their marks are current.
"""

from itertools import takewhile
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
            self._lengths[request] = self.of_marked_pages(request)
        return self._lengths[request]

    def __setitem__(self, request: Text, length: int) -> None:
        size = self._pool.page_size
        for page in request.pages[self[request] // size : length // size]:
            self._marks[page] = self._pool.generations[page]
        self._lengths[request] = length

    def is_marked(self, page: int) -> bool:
        return self._marks.get(page) == self._pool.generations[page]

    def of_marked_pages(self, request: Text) -> int:
        size = self._pool.page_size
        marked = takewhile(self.is_marked, request.pages[: request.computed // size])
        return size * len(list(marked))

    def forget(self, request: Text) -> None:
        self._lengths.pop(request, None)

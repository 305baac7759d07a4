"""Chooses how much of each request's text a draft model reads.

Reading all of a long prompt can take longer than the draft then saves. So a draft may read an
excerpt: the opening, which sets the task or the subject, and the tail. It sees the two as one text
with no gap, so its positions count along the excerpt. N-gram still matches the whole prompt.

Draft KV stays with a page that the prefix cache shares, and holds the positions of one excerpt. So
each page is claimed for the first excerpt that includes it. A later request takes the same one if
that comes close to its own end, and otherwise starts its tail after the last claimed page.
"""

from dataclasses import dataclass

from specdecode_runtime.core.request import Request
from specdecode_runtime.core.span import Span
from specdecode_runtime.kv_cache.pages import PagePool
from specdecode_runtime.speculative.drafters.progress import Progress

OPENING_TOKENS = 128
_SLACK = 1.5
"""Text up to this many tails long is read whole, since a gap would save little."""


@dataclass(frozen=True, eq=False, slots=True)
class Excerpt:
    """A request's text, less `skipped` tokens after the first `opening`. Both are whole pages."""

    request: Request
    opening: int
    skipped: int
    page_size: int

    @property
    def pages(self) -> list[int]:
        pages, first = self.request.pages, self.opening // self.page_size
        if not self.skipped:
            return pages
        return pages[:first] + pages[first + self.skipped // self.page_size :]

    @property
    def computed(self) -> int:
        return self.length_of(self.request.computed)

    def length_of(self, count: int) -> int:
        """How many of the request's first `count` tokens are in the excerpt."""
        return max(count - self.skipped, min(count, self.opening))

    def span(self, start: int, end: int, outputs: int = 0) -> Span:
        """`start` and `end` count along the excerpt."""
        text, opening, skipped = self.request.tokens, self.opening, self.skipped
        tokens = (
            text[start : min(end, opening)] + text[max(start, opening) + skipped : end + skipped]
        )
        return Span(tokens, start, self.pages, outputs)


class Excerpts:
    """Each running request's excerpt, and how far the draft has read it."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._opening = pool.pages_for(OPENING_TOKENS) * pool.page_size
        self._progress = Progress(pool)
        self._excerpts: dict[Request, Excerpt] = {}
        self._claims: dict[int, tuple[int, int]] = {}
        """By page: its generation, and what the excerpt that claimed it skips."""

    def __getitem__(self, request: Request) -> Excerpt:
        return self._excerpts[request]

    def __contains__(self, request: Request) -> bool:
        return request in self._excerpts

    def plan(self, request: Request, tail: float) -> Excerpt:
        """The request's excerpt, or a new one if far more than `tail` tokens are unread."""
        earlier, size = self._excerpts.get(request), self._pool.page_size
        if earlier and self.unread(earlier) <= _SLACK * tail:
            return earlier
        claimed, skipped = self._last_claim(request)
        if len(request.tokens) - max(claimed, self._opening) > _SLACK * tail:
            skipped = int(len(request.tokens) - tail) // size * size - self._opening
        if earlier and earlier.skipped == skipped:
            return earlier
        return Excerpt(request, self._opening, skipped, size)

    def unread(self, excerpt: Excerpt) -> int:
        is_adopted = self._excerpts.get(excerpt.request) is excerpt
        read = self._progress[excerpt] if is_adopted else self._progress.of_marked_pages(excerpt)
        return excerpt.length_of(len(excerpt.request.tokens)) - read

    def adopt(self, excerpt: Excerpt) -> Excerpt:
        if self._excerpts.get(excerpt.request) is not excerpt:
            self.forget(excerpt.request)
            self._excerpts[excerpt.request] = excerpt
            self._claim(excerpt, 0, excerpt.computed)
        return excerpt

    def read_up_to(self, excerpt: Excerpt) -> int:
        return self._progress[excerpt]

    def mark_read(self, excerpt: Excerpt, length: int) -> None:
        self._claim(excerpt, self._progress[excerpt], length)
        self._progress[excerpt] = length

    def forget(self, request: Request) -> None:
        """Pages that it did not get to read are free again, unless another request wants them."""
        if not (excerpt := self._excerpts.pop(request, None)):
            return
        size = excerpt.page_size
        rest = excerpt.pages[self._progress[excerpt] // size : excerpt.computed // size]
        self._progress.forget(excerpt)
        if unread := [page for page in rest if not self._progress.is_marked(page)]:
            for page in unread:
                self._claims.pop(page, None)
            for other in self._excerpts.values():
                self._claim(other, self._progress[other], other.computed)

    def _claim(self, excerpt: Excerpt, start: int, end: int) -> None:
        """The opening is the same in every excerpt, so it is claimed for the whole text."""
        size, pages = excerpt.page_size, excerpt.pages
        for index in range(start // size, end // size):
            skipped = excerpt.skipped if index * size >= excerpt.opening else 0
            self._claims[pages[index]] = self._pool.generations[pages[index]], skipped

    def _last_claim(self, request: Request) -> tuple[int, int]:
        """Where the request's last claimed page ends, and what the claim's excerpt skips."""
        size = self._pool.page_size
        for index in reversed(range(request.computed // size)):
            generation, skipped = self._claims.get(page := request.pages[index], (None, 0))
            if generation == self._pool.generations[page]:
                return (index + 1) * size, skipped
        return 0, 0

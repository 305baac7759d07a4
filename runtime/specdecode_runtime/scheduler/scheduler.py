"""The scheduler: `schedule` chooses a step's work, and `update` takes in what the step gave.

It has no phases: decodes, trees and prompt chunks share a step. A step may be scheduled while the
one before it is in flight. Each request then has pages for the most tokens that it could get, and
is planned as if it got one.

With pipeline stages, a step is a micro-batch, and one is under way for each stage. They share the
decoding requests evenly, and a long prompt's chunks follow each other. A request keeps its pages
for as long as a pass of it is on its way.
"""

import math
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence

from specdecode_control.policy import MAX_TREE_NODES, Band
from specdecode_runtime.core.request import Request, ScheduledRequest
from specdecode_runtime.kv_cache.manager import KvCacheManager

_FAIR_SHARE = 8
"""The sequences that one API request may run while another waits, or half of a small batch."""
_SHARE_FOR_SHORT_PROMPTS = 0.875
"""Of a step's prompt tokens. The rest keep a long prompt moving, however many short ones come."""
_PACED_OVERDRAFT = 1.25
"""The pace is that of a long prompt's rows. Short ones attend to less, so more of them fit."""


class Scheduler:
    """First come, first served. When pages run out, the newest request gives its own up.

    A short prompt that is next in line is read beside a long one, and does not wait for its end.

    An API request with many choices may fill an idle batch. But those beyond its fair share wait
    behind other clients, and give their places up to them.
    """

    def __init__(
        self,
        cache: KvCacheManager,
        before_freeing: Callable[[Request, bool], None],
        *,
        max_running: int,
        chunk_size: int,
        stages: int = 1,
    ) -> None:
        """`before_freeing` hears of a request that is to lose its pages, and if it has ended."""
        self.preemptions = 0
        self._before_freeing = before_freeing
        self.running: dict[str, Request] = {}
        self.waiting: OrderedDict[str, Request] = OrderedDict()
        self._cache = cache
        self._max_running = max_running
        self._share = min(_FAIR_SHARE, max(max_running // 2, 1))
        self._chunk_size = chunk_size
        self._passing_size = int(chunk_size * _SHARE_FOR_SHORT_PROMPTS)
        self._stages = stages
        self._running_by_group: Counter[str] = Counter()

    def add(self, request: Request) -> None:
        self.waiting[request.spec.id] = request

    def remove(self, request_id: str, *, ended: bool = True) -> Request | None:
        request = self.running.get(request_id) or self.waiting.get(request_id)
        if not request:
            return None
        self._before_freeing(request, ended)
        self.waiting.pop(request_id, None)
        if self.running.pop(request_id, None):
            self._running_by_group[request.group] -= 1
            if not self._running_by_group[request.group]:
                del self._running_by_group[request.group]
        if not request.passes:
            self._cache.free(request)
        return request

    def schedule(
        self, band_for: Callable[[int], Band], least_room: int = 0, prompt_tokens: float = math.inf
    ) -> list[ScheduledRequest]:
        """`band_for` gives the bounds of this step's trees, from the size of the batch.

        A request that gets a tree also gets at least `least_room` slots after its text.
        `prompt_tokens` shortens this step's chunk.
        """
        if not (stalled := self._make_room()):
            self._admit()
        batch = self._micro_batch(stalled) if self._stages > 1 else self.running.values()
        chunks = self._chunks(batch, prompt_tokens)
        size = len(batch) - sum(not count for count in chunks.values())
        scheduled = self._share_out(batch, chunks, band_for(size), least_room)
        for item in scheduled:
            item.request.passes += 1
            item.request.sent = item.end
        return scheduled

    def mark_computed(self, scheduled: Sequence[ScheduledRequest]) -> None:
        """The last stage has begun the pass, so the next step can build on its known tokens."""
        for item in scheduled:
            request = item.request
            request.passes -= 1
            if self._is_running(request):
                self._cache.advance(request, min(item.end, len(request.tokens)))
            elif not request.passes:
                self._cache.free(request)

    def update(self, item: ScheduledRequest, tokens: Sequence[int], accepted: int) -> None:
        """Takes a request's new tokens. The first `accepted` were drafted, and so have KV."""
        request = item.request
        request.tokens += tokens
        request.ahead = 0
        self._cache.advance(request, item.end + accepted)

    def still_running(self, scheduled: Sequence[ScheduledRequest]) -> list[ScheduledRequest]:
        """Once the step before is in: those that it did not end, moved to their true place."""
        items = [item for item in scheduled if self._is_running(item.request)]
        for item in items:
            if item.samples and (shift := len(item.request.tokens) - item.end):
                item.start, item.end = item.start + shift, item.end + shift
            if item.depth:
                item.depth = max(min(item.depth, item.request.limit - item.end - 1), 0)
        return items

    def has_room(self) -> bool:
        """Whether no request can be preempted. If one can, the step in flight goes first."""
        if self.waiting and self._yielding_to(self._next_waiting()):
            return False
        return self._cache.can_grow(self.running.values())

    def preempt_all(self) -> None:
        """No step may be in flight. The requests will start again in the same order."""
        for request in reversed([*self.running.values()]):
            self._preempt(request)
            self.preemptions += 1

    def _is_running(self, request: Request) -> bool:
        return self.running.get(request.spec.id) is request

    def _make_room(self) -> set[Request]:
        """Finds a slot for every running token, if need be by preempting the newest requests.

        Gives the requests that must wait for the newest one's pass to come back.
        """
        cache, stalled = self._cache, set()
        at_rest = [request for request in self.running.values() if not request.passes]
        if not cache.can_grow(at_rest):  # Pages that earlier trees took go before any request.
            for request in at_rest:
                cache.trim(request)
        for request in at_rest:
            while request.spec.id in self.running and not cache.grow(request, request.longest):
                newest = next(reversed(self.running.values()))
                if newest.passes:
                    stalled.add(request)
                    break
                self._preempt(newest)
                self.preemptions += 1
        return stalled

    def _micro_batch(self, stalled: set[Request]) -> list[Request]:
        running, batch = self.running.values(), []
        places = -(-sum(request.decoding for request in running) // self._stages)
        # A window or a state has room for one chunk of a prompt at a time.
        chunks_may_follow = not (self._cache.windows or self._cache.states)
        for request in running:
            if request in stalled or (request.passes and not chunks_may_follow):
                continue
            if request.unsent and (places or not request.decoding):
                places -= request.decoding
                batch.append(request)
        return batch

    def _admit(self) -> None:
        """Starts waiting requests. Choices beyond a fair share give their places up for them."""
        page_size = self._cache.pool.page_size
        prompts = [r.unsent for r in self.running.values() if not r.decoding]
        while self.waiting:
            request = self._next_waiting()
            is_full = len(self.running) >= self._max_running
            hits = [] if is_full else self._cached_pages(request)
            if hits is None:
                break
            if not self._has_tokens_for(len(request.tokens) - len(hits) * page_size, prompts):
                break
            if not is_full and self._try_to_start(request, hits):
                self.running[request.spec.id] = self.waiting.pop(request.spec.id)
                self._running_by_group[request.group] += 1
                prompts.append(request.pending)
            elif (extra := self._yielding_to(request)) and not extra.passes:
                self._preempt(extra)
            else:
                break

    def _has_tokens_for(self, prompt: int, running: Sequence[int]) -> bool:
        """Whether a step has tokens left, or this prompt is short enough to pass a long one."""
        short = sum(each for each in running if each <= self._chunk_size)
        return sum(running) < self._chunk_size or short + prompt <= self._passing_size

    def _chunks(self, batch: Collection[Request], paced: float) -> dict[Request, int]:
        """Shares a step's prompt tokens. First come, first served, but short prompts pass."""
        prompts = [request for request in batch if not request.decoding]
        chunks, left = dict.fromkeys(prompts, 0), int(min(paced, self._chunk_size))
        if prompts and prompts[0].unsent > left:
            for_long = left - int(left * _SHARE_FOR_SHORT_PROMPTS)
            for_short = min(int(left * _PACED_OVERDRAFT), self._passing_size)
            for request in prompts[1:]:
                if request.unsent < min(self._passing_size + 1, prompts[0].unsent):
                    chunks[request] = min(request.unsent, for_short)
                    for_short -= chunks[request]
            # Unless the step is paced, a whole chunk would hold the short ones' first tokens up.
            keeps_short = any(chunks.values()) and paced == math.inf
            left = for_long if keeps_short else max(left - sum(chunks.values()), for_long)
        for request in prompts:
            more = min(request.unsent - chunks[request], left)
            chunks[request], left = chunks[request] + more, left - more
        return chunks

    def _share_out(
        self, batch: Collection[Request], chunks: Mapping[Request, int], band: Band, least_room: int
    ) -> list[ScheduledRequest]:
        """Trees get only spare pages: speculation never preempts."""
        scheduled = []
        for request in batch:
            if request.decoding:
                end = len(request.tokens) + bool(request.ahead)
                if end >= request.limit:  # The step in flight is its last.
                    continue
                depth = min(band.depth, request.limit - end - 1)
                room = max(_tree_room(band, depth), least_room) if depth else 0
                if not self._cache.grow(request, request.longest + room):
                    depth = room = 0
                scheduled.append(ScheduledRequest(request, end - 1, end, True, depth, room))
            elif count := chunks[request]:
                start, samples = len(request.tokens) - request.unsent, count == request.unsent
                scheduled.append(ScheduledRequest(request, start, start + count, samples))
                self._cache.plan_prompt(scheduled[-1])
        return scheduled

    def _next_waiting(self) -> Request:
        waiting, counts = self.waiting.values(), self._running_by_group
        return next((r for r in waiting if counts[r.group] < self._share), next(iter(waiting)))

    def _yielding_to(self, request: Request) -> Request | None:
        """The newest choice of the largest group, if that is above its share and this one below."""
        counts = self._running_by_group
        if not counts or counts[request.group] >= self._share:
            return None
        largest = max(counts, key=counts.__getitem__)
        if counts[largest] <= self._share:
            return None
        return next(r for r in reversed(self.running.values()) if r.group == largest)

    def _preempt(self, request: Request) -> None:
        """Its full pages stay in the prefix cache, until they are needed for something else."""
        self.remove(request.spec.id, ended=False)
        self.add(request)
        self.waiting.move_to_end(request.spec.id, last=False)

    def _cached_pages(self, request: Request) -> list[int] | None:
        """None if the request should wait for pages that another is computing."""
        matched, next_key = self._cache.match(request)
        return None if next_key and self._is_being_computed(len(matched), next_key) else matched

    def _try_to_start(self, request: Request, matched: list[int]) -> bool:
        # A spare page for each running request, or the newcomer would be preempted at once.
        if not self._cache.start(request, matched, spare_pages=len(self.running)):
            return False
        if request.cached_tokens is None:
            request.cached_tokens, request.admitted = request.computed, time.monotonic()
        return True

    def _is_being_computed(self, index: int, key: bytes) -> bool:
        """Waiting a step for such a page lets a request's `n` choices share one prefill."""
        first_token = index * self._cache.pool.page_size
        return any(
            other.computed <= first_token and other.page_keys[index : index + 1] == [key]
            for other in self.running.values()
        )


def _tree_room(band: Band, depth: int) -> int:
    """A draft model keeps KV for every node that it expands, even one that it then drops."""
    return min(max(band.draft_tokens - 1, (depth - 1) * band.top_k), MAX_TREE_NODES)

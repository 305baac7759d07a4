"""Sees one request through to its end, on as many pods as that takes.

    place it ─► the pod answers ─────────────────────────────► done
       ▲        the pod is full, draining or unreachable ─┐
       │        the pod dies, hangs or ends early ────────┤    the second time: fail
       └──────────────────────────────────────────────────┘

A stream's events are passed on as they come, and any other reply only once it is whole. The next
pod gets the journal that the earlier ones wrote, and so goes on from their last token. Without a
journal a request can only start over, which it does if the client has had nothing yet.
"""

import logging
import time
from contextlib import aclosing, nullcontext
from dataclasses import dataclass
from typing import Literal

import aiohttp

from specdecode_control.serving import relay
from specdecode_control.serving.budget import ByteBudget, Reservation
from specdecode_control.serving.errors import ApiError, release_frames
from specdecode_control.serving.occupancy import Occupancy
from specdecode_control.serving.relay import Frame, Resumption
from specdecode_router.affinity import affinity_key
from specdecode_router.backends import TICK_SECONDS, Backend, Pool
from specdecode_router.balancer import choose
from specdecode_router.downstream import Downstream
from specdecode_router.headers import passed_on
from specdecode_router.metrics import Loss, Metrics
from specdecode_router.upstream import Head, read_frames

_log = logging.getLogger(__name__)

_MAX_FAULTS = 2
_UNAVAILABLE = 502, 503, 504  # The first and the last come from a mesh's sidecar.
_SLOW_CLIENT_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class Shared:
    """By all requests."""

    pool: Pool
    session: aiohttp.ClientSession
    budget: ByteBudget
    metrics: Metrics
    needing_pods: Occupancy
    waiting: Occupancy
    wait_timeout: float


@dataclass(frozen=True)
class _WholeReply:
    head: Head
    body: bytearray


_Outcome = _WholeReply | Literal["streamed", "unreachable", "broken", "hung"]


class Forwarding:
    def __init__(
        self, shared: Shared, client: Downstream, body: bytes, journal_space: Reservation
    ) -> None:
        self.backend: Backend | None = None
        """The last one that was tried."""
        self.faults = 0
        self._shared = shared
        self._client = client
        self._body = body
        self._is_work = client.request.method == "POST"
        """Polling the list of models keeps no pod awake, though it wakes one if it must."""
        self._key = affinity_key(client.request.raw_headers, body)
        self._journal: bytearray | None = bytearray()
        """None once it has outgrown its room."""
        self._journal_space = journal_space
        self._declined: set[Backend] = set()
        """Those that are not asked again until the request has waited."""
        self._unavailable: set[Backend] = set()
        self._unfit: set[Backend] = set()
        """Those that cannot continue this reply."""
        self._deadline = time.monotonic() + shared.wait_timeout
        self._waited = 0.0

    async def run(self) -> None:
        """Raises ApiError or ClientGoneError."""
        try:
            with self._shared.needing_pods if self._is_work else nullcontext():
                await self._try_pods()
        finally:
            if self._waited:
                self._shared.metrics.waits.observe(self._waited)

    async def _try_pods(self) -> None:
        while True:
            if self._journal is None and not self._client.sent_bytes:
                self._start_over()
            self._require_journal()
            candidates = self._candidates() or await self._wait_for_candidates()
            backend, choice = choose(candidates, self._key)
            self.backend = backend
            self._shared.metrics.placements.labels(choice).inc()
            is_resuming = bool(self._journal)
            with self._shared.budget.reservation() as reply_space:
                match outcome := await self._attempt(backend, reply_space):
                    case "streamed":
                        return await self._client.end()
                    case "unreachable":
                        self._declined.add(backend)
                        backend.doubt()
                    case "broken" if await self._was_dropped_for_its_client(backend):
                        continue
                    case "broken" | "hung":
                        self._note_fault(backend, outcome)
                    case _WholeReply():
                        if self._is_final(outcome, backend, is_resuming=is_resuming):
                            return await self._respond(outcome)

    def _candidates(self) -> list[Backend]:
        excluded = self._declined | self._unfit
        return [backend for backend in self._shared.pool.ready if backend not in excluded]

    async def _wait_for_candidates(self) -> list[Backend]:
        shared = self._shared
        began = time.monotonic()
        with shared.waiting, nullcontext() if self._is_work else shared.needing_pods:
            try:
                while not (candidates := self._candidates()):
                    left, listed = self._deadline - time.monotonic(), shared.pool.listed
                    # A pod that is not ready may come back with the right model.
                    if self._unfit and (left <= 0 or (listed and self._unfit.issuperset(listed))):
                        problem = "its pod failed, and the others run another model or release"
                        raise self._lost("not_resumable", 502, problem)
                    if left <= 0:
                        problem = f"no pod could take it within {shared.wait_timeout:g} seconds"
                        raise self._lost("no_pod", 503, problem)
                    await self._client.keep_alive()
                    await shared.pool.wait_for_change(min(left, TICK_SECONDS))
                    self._declined.clear()
            finally:
                self._waited += time.monotonic() - began
        return candidates

    async def _attempt(self, backend: Backend, reply_space: Reservation) -> _Outcome:
        request, self._client.longest_write = self._client.request, 0
        headers = [pair for pair in passed_on(request.headers.items()) if pair[0] != "x-request-id"]
        headers += [("x-request-id", self._client.request_id), (relay.RELAY_HEADER, relay.VERSION)]
        path, body = request.rel_url.raw_path, self._body
        if journal := self._journal:
            resumption = Resumption(len(journal), self._client.sent_bytes, self._client.sent_crc32)
            headers.append((relay.RESUME_HEADER, str(resumption)))
            path, body = relay.RESUME_PREFIX + path, b"".join((journal, body))
        # Only the path comes from the client, so no request can name another port.
        url = backend.url.with_path(path, encoded=True)
        try:
            async with (
                backend.attempt(self._key, lambda: self._client.is_writing),
                self._shared.session.request(
                    request.method, url, headers=headers, data=body or None, allow_redirects=False
                ) as response,
            ):
                return await self._read(response, backend, reply_space)
        except (aiohttp.ClientError, TimeoutError) as error:
            release_frames(error)
            if isinstance(error, aiohttp.ClientConnectorError):
                return "unreachable"
            return "hung" if isinstance(error, TimeoutError) else "broken"

    async def _was_dropped_for_its_client(self, backend: Backend) -> bool:
        """A pod gives up on a reader that stalls, as the router does behind a slow client."""
        is_slow = self._client.longest_write > _SLOW_CLIENT_SECONDS
        return is_slow and await self._shared.pool.probe(backend)

    async def _read(
        self, response: aiohttp.ClientResponse, backend: Backend, reply_space: Reservation
    ) -> _Outcome:
        whole: _WholeReply | None = None
        with self._shared.budget.reservation() as frame_space:
            async with aclosing(read_frames(response, frame_space)) as frames:
                async for kind, payload in frames:
                    # Behind a slow client, a frame may have lain in a buffer for long.
                    backend.was_heard |= self._client.longest_write < _SLOW_CLIENT_SECONDS
                    if kind == Frame.JOURNAL:
                        self._keep(payload)
                    elif kind == Frame.DATA and whole:
                        reply_space.grow(len(payload))
                        whole.body.extend(payload)
                    elif kind == Frame.DATA:
                        await self._client.send_events(payload)
                    elif kind == Frame.END:
                        return whole or "streamed"
                    elif (head := Head.of(response, payload)).is_stream:
                        await self._client.start(head)
                    else:
                        whole = _WholeReply(head, bytearray())
        return "broken"

    def _keep(self, line: bytes) -> None:
        """A reply whose journal finds no room goes on without one."""
        if self._journal is None:
            return
        try:
            self._journal_space.grow(len(line))
            if len(self._journal) + len(line) <= relay.MAX_JOURNAL_BYTES:
                self._journal += line
                return
        except ApiError:
            pass
        self._journal = None
        self._journal_space.resize(0)

    def _start_over(self) -> None:
        self._journal = bytearray()
        self._journal_space.resize(0)

    def _note_fault(self, backend: Backend, cause: str) -> None:
        backend.doubt()
        self.faults += 1
        fields = {"request_id": self._client.request_id, "backend": backend.name, "cause": cause}
        _log.warning("a request lost its pod", extra=fields)
        if self.faults >= _MAX_FAULTS:
            problem = "two pods failed while they served it, so it may be the cause"
            raise self._lost("two_faults", 502, problem)
        self._require_journal()
        self._shared.metrics.moves.labels(cause).inc()
        self._deadline = time.monotonic() + self._shared.wait_timeout

    def _require_journal(self) -> None:
        if self._client.sent_bytes and not self._journal:
            why = "is of an older release"
            if self._journal is None:
                why = "had written more than the router had room to keep"
            raise self._lost("not_resumable", 502, f"its pod failed, and {why}")

    def _is_final(self, reply: _WholeReply, backend: Backend, *, is_resuming: bool) -> bool:
        """Whether the client gets this. If not, it notes why the request goes elsewhere."""
        status = reply.head.status
        if status in _UNAVAILABLE and b'"engine_dead"' in reply.body:
            self._note_fault(backend, "broken")
            return False
        if status in _UNAVAILABLE:
            if backend in self._unavailable:  # It has passed a probe since, so this will last.
                return True
            self._unavailable.add(backend)
            backend.doubt()
            return False
        if status == 429:
            backend.note_full()
            self._declined.add(backend)
            # One that has never run is the client's to retry. One that has, waits for room.
            return not (self.faults or self._candidates())
        if is_resuming and 400 <= status < 500:
            if self._client.sent_bytes:
                self._unfit.add(backend)
            else:
                self._start_over()
            return False
        return True

    async def _respond(self, reply: _WholeReply) -> None:
        if self._client.is_streaming:
            problem = f"its pod failed, and the next one answered {reply.head.status}"
            raise self._lost("not_resumable", 502, problem)
        await self._client.respond(reply.head, reply.body)

    def _lost(self, cause: Loss, status: int, problem: str) -> ApiError:
        self._shared.metrics.losses.labels(cause).inc()
        error = ApiError(status, f"the request cannot be served: {problem}", code=cause)
        if cause == "two_faults":  # Or OpenAI's and Anthropic's clients would try two more pods.
            error.headers = {"x-should-retry": "false"}
        return error

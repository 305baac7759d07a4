"""The router's routes: its own probes and metrics, and the servers' API, which it forwards.

A request to forward is admitted by its key and by the room that is left, and gets one log line,
which holds none of its text. Nothing of it outlives its handler.
"""

import asyncio
import logging
import re
import time
import uuid
from contextlib import suppress
from typing import cast

import aiohttp
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from specdecode_control import wire
from specdecode_control.activity import ACTIVITY_PATH, Activity
from specdecode_control.logs import loggable_id
from specdecode_control.serving.budget import ByteBudget
from specdecode_control.serving.connections import CLIENT_LEFT, MAX_AGE_SECONDS
from specdecode_control.serving.errors import ApiError, release_frames
from specdecode_control.serving.occupancy import Occupancy
from specdecode_router.backends import Pool
from specdecode_router.connection import Connection
from specdecode_router.downstream import ClientGoneError, Downstream
from specdecode_router.forwarding import Forwarding, Shared
from specdecode_router.metrics import Metrics
from specdecode_router.settings import Settings
from specdecode_router.upstream import Head

_log = logging.getLogger(__name__)

_NAMED_ROUTES = {
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    *("/v1/messages/count_tokens", "/v1/models", "/tokenize", "/detokenize", "/version"),
}
"""Any other path under /v1/ is forwarded too, and logged as "other", since it may hold text."""
_TRACE_PARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")


class Router:
    def __init__(self, settings: Settings, pool: Pool, session: aiohttp.ClientSession) -> None:
        self.requests = Occupancy()
        self.is_stopping = False
        self._settings = settings
        budget, waiting = ByteBudget(settings.max_buffered_bytes), Occupancy()
        self._shared = Shared(
            pool=pool,
            session=session,
            budget=budget,
            metrics=Metrics(pool, budget, self.requests, waiting),
            needing_pods=Occupancy(),
            waiting=waiting,
            wait_timeout=settings.wait_timeout,
        )

    def app(self) -> web.Application:
        app = web.Application()
        app.router.add_get("/health", self._health)
        app.router.add_get("/ready", self._ready)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get(ACTIVITY_PATH, self._activity)
        app.router.add_route("*", "/{path:.*}", self._forward)
        app.on_response_prepare.append(self._limit_connection)
        return app

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "alive"})

    async def _ready(self, request: web.Request) -> web.Response:
        if self._shared.pool.ready and not self.is_stopping:
            return web.json_response({"status": "ready"})
        problem = "the router is stopping" if self.is_stopping else "no pod is ready"
        return web.json_response(ApiError(503, problem, code="not_ready").body(), status=503)

    async def _metrics(self, request: web.Request) -> web.Response:
        headers = {"content-type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=self._shared.metrics.render(), headers=headers)

    async def _activity(self, request: web.Request) -> web.Response:
        shared = self._shared
        activity = Activity(
            open_requests=shared.needing_pods.open,
            waiting_requests=shared.waiting.open,
            idle_seconds=shared.needing_pods.idle_seconds,
            ready_backends=len(shared.pool.ready),
        )
        return web.json_response(text=wire.encode(activity))

    async def _limit_connection(self, request: web.Request, response: web.StreamResponse) -> None:
        age = asyncio.get_running_loop().time() - cast(Connection, request.protocol).opened
        if self.is_stopping or age >= MAX_AGE_SECONDS:
            response.force_close()
            response.headers["Connection"] = "close"

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        request_id = loggable_id(request.headers.get("x-request-id", "")) or uuid.uuid4().hex
        client = Downstream(request, request_id, self._settings.client_timeout)
        connection = cast(Connection, request.protocol)
        line: dict[str, object] = {"request_id": request_id}
        arrived, status, failure = time.monotonic(), CLIENT_LEFT, None
        try:
            with self.requests, connection.forwarding(), suppress(ClientGoneError):
                try:
                    await self._serve(client, line)
                    status = client.response.status
                except ApiError as error:
                    release_frames(error)
                    failure = error
                except ClientGoneError as error:
                    release_frames(error)
                except Exception:
                    _log.exception("a request hit a bug", extra={"request_id": request_id})
                    failure = ApiError(500, f"internal error; the log has it under {request_id}")
                if failure:
                    status, line["code"] = failure.status, failure.code
                    await client.fail(failure)
        except asyncio.CancelledError as error:
            release_frames(error)
            raise
        finally:
            self._report(request, status, line | {"seconds": round(time.monotonic() - arrived, 4)})
        return client.response

    async def _serve(self, client: Downstream, line: dict[str, object]) -> None:
        request, shared, settings = client.request, self._shared, self._settings
        if not (request.path in _NAMED_ROUTES or request.path.startswith("/v1/")):
            raise ApiError(404, f"{request.method} {request.path}: Not Found")
        if request.method == "OPTIONS" and not shared.pool.ready:
            return await client.respond(_preflight(request), b"")
        if settings.api_keys and request.method != "OPTIONS":
            settings.api_keys.identify(request.raw_headers)
        if self.requests.open > settings.max_requests:
            problem = f"the router is full: all {settings.max_requests} places are taken"
            raise ApiError(429, problem, code="queue_full")
        with shared.budget.reservation() as space, shared.budget.reservation() as journal_space:
            body = await client.read_body(space)
            forwarding = Forwarding(shared, client, body, journal_space)
            try:
                return await forwarding.run()
            finally:
                backend = forwarding.backend
                line |= {"backend": backend and backend.name, "faults": forwarding.faults}

    def _report(self, request: web.Request, status: int, line: dict[str, object]) -> None:
        route = request.path if request.path in _NAMED_ROUTES else "other"
        self._shared.metrics.requests.labels(route, status).inc()
        if trace := _TRACE_PARENT.match(request.headers.get("traceparent", "")):
            line["trace_id"] = trace[1]
        _log.info("request", extra={"route": route, "status": status} | line)


def _preflight(request: web.Request) -> Head:
    """A browser asks first, with no key, which must not wake a model. Saying yes gives a page
    nothing: the pod still judges the request that follows, by its key or its origin."""
    headers = {
        "access-control-allow-origin": "*",
        "access-control-allow-methods": "GET, POST",
        "access-control-allow-headers": request.headers.get("access-control-request-headers", ""),
        "access-control-max-age": "0",
    }
    return Head(200, [*headers.items()])

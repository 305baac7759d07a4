"""Runs a router, from its first look at the pods to its exit.

It listens only once it has probed them, so that its first requests are not held. After SIGTERM it
takes no new connection, and closes each kept one with its next response, which says so: no request
can race that. It exits when it has been quiet for a moment. SIGINT ends it at once.
"""

import asyncio
import gc
import logging
import signal
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError

from specdecode_control.serving import limits
from specdecode_control.serving.connections import KEEP_ALIVE_SECONDS, QUIET_SECONDS
from specdecode_control.serving.sockets import allow_many_connections, bind, notice_stalls, url_of
from specdecode_router.app import Router
from specdecode_router.backends import Pool
from specdecode_router.connection import Connection, Connections
from specdecode_router.settings import Settings
from specdecode_router.upstream import new_session

_log = logging.getLogger(__name__)

_BACKLOG = 2048


async def serve(settings: Settings) -> None:
    """Returns after SIGTERM or SIGINT. Raises LoadError if the port cannot be had."""
    allow_many_connections()
    terminated, interrupted = asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, terminated.set)
    loop.add_signal_handler(signal.SIGINT, interrupted.set)
    logging.getLogger("aiohttp.server").addFilter(_quotes_no_request)

    async with new_session() as session, Pool(session, settings) as pool:
        router = Router(settings, pool, session)
        # With cancellation, a client that leaves frees its place on the pod.
        runner = web.AppRunner(router.app(), handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        assert runner.server
        connections = Connections()
        new_connection = partial(
            Connection,
            connections,
            runner.server,
            access_log=None,
            auto_decompress=False,
            keepalive_timeout=KEEP_ALIVE_SECONDS,
            max_field_size=limits.MAX_HEADER_BYTES,
            max_headers=limits.MAX_HEADERS,
        )
        sock = bind(settings.host, settings.port, "--port")
        notice_stalls(sock, settings.client_timeout)
        listener = await loop.create_server(new_connection, sock=sock, backlog=_BACKLOG)
        gc.freeze()
        _log.info("routing at %s", url_of(sock), extra={"url": url_of(sock)})

        async def drained() -> None:
            await terminated.wait()
            router.is_stopping = True
            listener.close()
            _log.info("stopping after %d open requests; SIGINT cuts them off", router.requests.open)
            await router.requests.wait_for_quiet(QUIET_SECONDS)
            # A slow client may have yet to read the end of a request that is closed.
            deadline = loop.time() + settings.client_timeout
            while connections.hold_unsent_bytes and loop.time() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(QUIET_SECONDS)

        ends = [asyncio.ensure_future(end) for end in (drained(), interrupted.wait())]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        for end in ends:
            end.cancel()
        listener.close()
        await runner.cleanup()


def _quotes_no_request(record: logging.LogRecord) -> bool:
    """aiohttp's report of a malformed request holds its bytes."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)

"""Runs the API process, from binding its ports to its exit.

The ports are bound before the model loads, so that probes are answered during a long download.
After SIGTERM, the server refuses requests on new connections and takes one more on a kept one. Once
it has been quiet for a moment, it closes the idle ones and exits. SIGINT cuts that short. If the
engine dies, the open requests get their errors, and the process exits so that it can be restarted.
"""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
from typing import Any

from specdecode_control.failures import LoadError
from specdecode_control.serving.connections import QUIET_SECONDS
from specdecode_control.serving.sockets import allow_many_connections, bind
from specdecode_runtime.checkpoint.fingerprint import tokenizer_digest
from specdecode_runtime.executor.client import EngineDeadError
from specdecode_runtime.server.admin import admin_app
from specdecode_runtime.server.app import public_app
from specdecode_runtime.server.capture import Capture
from specdecode_runtime.server.loading import load_model
from specdecode_runtime.server.settings import ServerSettings, SignedAccess
from specdecode_runtime.server.state import ServerState
from specdecode_runtime.server.tenancy.cache_scopes import describe_sharing
from specdecode_runtime.server.transport.listener import Listener

_log = logging.getLogger(__name__)

_ADMIN_PORT_OFFSET = 1000
_HIGHEST_PORT = 65535
_LAST_ERRORS_SECONDS = 1
_LAST_SPANS_SECONDS = 2


async def serve(settings: ServerSettings) -> None:
    """Returns after SIGTERM or SIGINT. Raises LoadError, or EngineDeadError if the engine died."""
    allow_many_connections()
    state, tracing = ServerState(settings), None
    if settings.otlp_traces_endpoint:
        # The SDK is slow to import.
        from specdecode_runtime.server.telemetry.tracing import Tracing

        tracing = Tracing(settings.otlp_traces_endpoint, settings.model.served_name)
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)

    stall = settings.client_timeout
    public = Listener(
        public_app(state, tracing), bind(settings.host, settings.port, "--port"), stall
    )
    admin = Listener(admin_app(state), _bind_admin(settings), stall)
    listening = asyncio.gather(public.listen(), admin.listen())
    urls = {"url": public.url, "admin_url": admin.url}
    _log.info("loading %s", settings.model.source, extra=urls)
    _say_who_gets_what(settings, public)

    loading = asyncio.create_task(load_model(settings.model))
    stop = asyncio.create_task(signals.get())
    try:
        await _first(loading, stop)
        if not loading.done():
            loading.cancel()
            await asyncio.wait([loading])
            return
        model = state.model = loading.result()
        if wanted := settings.capture:
            state.capture = Capture(wanted, tokenizer_digest(model.folder), settings.api_keys)
        gc.freeze()  # Or a full collection would walk all of transformers, and stall a scrape.
        info = model.engine.info
        _log.info(
            "ready: serving %s at %s",
            model.name,
            public.url,
            extra=urls
            | {
                "engine_pid": model.engine.pid,
                "kernel_backend": info.kernel_backend,
                "context_length": info.context_length,
                "tool_call_parser": model.tokenizer and model.tokenizer.calls_name,
                "reasoning_parser": model.tokenizer and model.tokenizer.reasoning_name,
                "draft": model.engine.stats.drafts.active.stable.name,
            },
        )
        death = asyncio.create_task(model.engine.wait_dead())
        await _first(stop, death)
        await _finish_requests(state, public, signals, death)
        if state.failure:
            raise EngineDeadError(state.failure)
    finally:
        stop.cancel()
        if state.model:
            await state.model.engine.close()
        if state.capture:
            await asyncio.to_thread(state.capture.close)
        public.should_exit = admin.should_exit = True
        await listening
        if tracing:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.to_thread(tracing.close), _LAST_SPANS_SECONDS)


def _say_who_gets_what(settings: ServerSettings, public: Listener) -> None:
    sharing, has_keys = settings.model.cache_sharing, settings.api_keys is not None
    _log.info("cache sharing is %s: %s", sharing, describe_sharing(sharing, has_keys=has_keys))
    if capture := settings.capture:
        _log.info(
            "keeping %g%% of requests and their answers in %s, for %g hours",
            *(100 * capture.rate, capture.folder, capture.retention_seconds / 3600),
        )
    if not (has_keys or public.is_loopback):
        _log.warning(
            "the API is open, with no key, to anyone who can reach %s; "
            "set --api-key-file, or the resource's apiKeySecretRef",
            public.url,
        )


async def _finish_requests(
    state: ServerState, public: Listener, signals: asyncio.Queue[int], death: asyncio.Task[None]
) -> None:
    """Without an engine it waits only for errors to be sent: leaving makes clients go elsewhere."""
    state.draining = True
    public.retire_connections()
    if state.failure:
        public.close_connections()
    _log.info("stopping after %d open requests; SIGINT cuts them off", state.requests.open)

    async def interrupted() -> None:
        while await signals.get() != signal.SIGINT:
            pass

    async def out_of_time() -> None:
        await death
        await asyncio.sleep(_LAST_ERRORS_SECONDS)

    quiet = state.requests.wait_for_quiet(QUIET_SECONDS)
    waits = [asyncio.create_task(end) for end in (quiet, interrupted(), out_of_time())]
    await _first(*waits)
    public.close_connections()
    for wait in waits:
        wait.cancel()


def _bind_admin(settings: ServerSettings) -> socket.socket:
    host = settings.host if isinstance(settings.admin_access, SignedAccess) else "127.0.0.1"
    if settings.admin_port is not None:
        return bind(host, settings.admin_port, "--admin-port")
    usual = settings.port + _ADMIN_PORT_OFFSET
    if settings.port and usual <= _HIGHEST_PORT:
        try:
            return bind(host, usual, "--admin-port")
        except LoadError:
            _log.warning("port %d is taken, so the admin port is another; see admin_url", usual)
    return bind(host, 0, "--admin-port")


async def _first(*tasks: asyncio.Task[Any]) -> None:
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)

"""One listening port: a socket, and uvicorn on it.

uvicorn is given connection.py's protocol, and leaves signals to lifecycle.py.
"""

import contextlib
import socket
from collections.abc import Generator
from functools import partial
from ipaddress import ip_address
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from specdecode_control.serving.connections import KEEP_ALIVE_SECONDS, MAX_AGE_SECONDS
from specdecode_control.serving.sockets import notice_stalls, url_of
from specdecode_runtime.server.transport.connection import Connection

_CLOSE_SECONDS = 2


class Listener(uvicorn.Server):
    def __init__(self, app: ASGIApp, sock: socket.socket, client_timeout: float) -> None:
        connection: Any = partial(Connection, client_timeout=client_timeout, unfinished={})
        super().__init__(
            uvicorn.Config(
                app,
                http=connection,
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                limit_connection_max_age=MAX_AGE_SECONDS,
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=_CLOSE_SECONDS,
            )
        )
        notice_stalls(sock, client_timeout)
        self._socket = sock
        self.url = url_of(sock)
        self.is_loopback = ip_address(sock.getsockname()[0]).is_loopback

    async def listen(self) -> None:
        """Until `should_exit` is set."""
        await self.serve([self._socket])

    def retire_connections(self) -> None:
        """Has each end with a response that says so, which no request of its client can race."""
        self.server_state.lame_duck = True
        for connection in list(self.server_state.connections):
            connection.retire(within=0)

    def close_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.shutdown()

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        yield  # One handler in lifecycle.py stops both ports, in order.

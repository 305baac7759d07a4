"""One HTTP connection: uvicorn's protocol, with the bounds that it lacks.

uvicorn buffers headers of any size, and waits for the rest of a request for ever. Here a request
has one deadline, from its first byte to its last, and its headers have a limit. Both apply before
any route or key is looked at.

A connection that is closed in mid-request lingers: it stops writing, and discards what still
comes. Closing it at once would reset it, and the client would never see why it was refused.
"""

import asyncio
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from specdecode_control.serving import limits
from specdecode_control.serving.errors import ApiError
from specdecode_runtime.server.limits import MAX_UNFINISHED_REQUESTS
from specdecode_runtime.server.transport.exchange import error_response

REFUSAL = "refusal"
"""The key in a request's `scope["state"]` of the ApiError that its connection answered with."""
CONNECTED_LATE = "connected_late"
"""The key there that is true if the connection was made after the server began to stop."""

_MAX_PIPELINED_REQUESTS = 16
_UPLOAD_SECONDS_AT_SHUTDOWN = 10


class Connection(HttpToolsProtocol):
    def __init__(
        self, *, client_timeout: float, unfinished: dict["Connection", None], **uvicorn: Any
    ) -> None:
        """`unfinished` holds the port's connections that are in mid-request, oldest first."""
        super().__init__(**uvicorn)
        self._client_timeout = client_timeout
        self._unfinished = unfinished
        self._timer: asyncio.TimerHandle | None = None
        self._header_bytes = 0
        self._lingering = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._socket = transport
        super().connection_made(cast(asyncio.Transport, _LingeringTransport(transport, self)))
        self._expire_in(self._client_timeout)
        self.app_state = self.app_state | {CONNECTED_LATE: self.server_state.lame_duck}

    def connection_lost(self, exc: Exception | None) -> None:
        self._unfinished.pop(self, None)
        self._cancel_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._timer and self.cycle.response_complete:
            self._expire_in(self._client_timeout)  # Any byte stops uvicorn's keep-alive timer.
        self._unset_keepalive_if_required()
        # The parser reports a header only at its end, so it is fed no more than the limit allows.
        while data and not self.is_closing():
            room = limits.MAX_HEADER_BYTES - self._header_bytes
            part, data = data[:room], data[room:]
            self._header_bytes += len(part)
            data = self._parse(part) + data
            if self._header_bytes >= limits.MAX_HEADER_BYTES:
                self._refuse_headers()
            elif len(self.pipeline) > _MAX_PIPELINED_REQUESTS:
                self.close(linger=False)

    def _parse(self, data: bytes) -> bytes:
        """Gives back what must be parsed again."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_400_response("the request is not valid HTTP")
        except httptools.HttpParserUpgrade as upgrade:
            # Java's client offers HTTP/2 with every request, and the parser then skips the body.
            # To decline, the request starts again without its offer.
            method, version = self.parser.get_method(), self.parser.get_http_version().encode()
            kept = [header for header in self.headers if header[0] != b"upgrade"]
            if len(kept) < len(self.headers):
                line = b"%b %b HTTP/%b\r\n" % (method, self.url, version)
                return line + _header_block(kept) + data[upgrade.args[0] :]
            self.send_400_response("this server is not a proxy")
        return b""

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expire_in(self._client_timeout)
        self._unfinished[self] = None
        if len(self._unfinished) > MAX_UNFINISHED_REQUESTS:
            oldest = next(iter(self._unfinished))
            oldest._give_up("too many requests are unfinished, and this one is the oldest")

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) < limits.MAX_HEADERS:
            super().on_header(name, value)
        else:
            self._refuse_headers()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        if not (self.is_closing() or self.parser.should_upgrade()):
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0  # What follows a chunk may be a trailer, which is a header too.
        if not self.is_closing():
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        if self.is_closing() or self.parser.should_upgrade():
            return
        self._unfinished.pop(self, None)
        if not self.cycle.response_complete:
            self._cancel_timer()
        super().on_message_complete()

    def retire(self, within: float) -> None:
        """Closes with its next response. From now on an upload gets only a few seconds."""
        super().retire(within)
        self._client_timeout = min(self._client_timeout, _UPLOAD_SECONDS_AT_SHUTDOWN)
        if self._timer:
            self._expire_in(min(self._timer.when() - self.loop.time(), self._client_timeout))

    def shutdown(self) -> None:
        super().shutdown()
        if self._lingering:
            self.close(linger=False)

    def is_closing(self) -> bool:
        return self._lingering or self._socket.is_closing()

    def close(self, *, linger: bool) -> None:
        if self.cycle and not self.cycle.response_complete:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        if not (linger and self in self._unfinished):
            self._unfinished.pop(self, None)
            self._socket.close()
        elif not self.is_closing():
            self._lingering = True  # Until the client leaves, or the request's deadline.
            self.flow.resume_reading()
            self._socket.write_eof()

    def _expire_in(self, seconds: float) -> None:
        self._cancel_timer()
        self._timer = self.loop.call_later(seconds, self._give_up, "the request came too slowly")

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _give_up(self, cause: str) -> None:
        if self in self._unfinished:
            allowed = f"all of it must come within {self._client_timeout:g} seconds"
            self._answer(ApiError(408, f"{cause}; {allowed}"))
        self.close(linger=False)

    def _refuse_headers(self) -> None:
        limit = f"{limits.MAX_HEADER_BYTES} bytes in {limits.MAX_HEADERS} headers"
        self._answer(ApiError(431, f"the URL and headers exceed the limit of {limit}"))
        self.close(linger=True)

    def _answer(self, error: ApiError) -> None:
        """Says nothing if that would break into a response, or add a second one."""
        cycle = self.cycle
        if self.is_closing() or self.pipeline:
            return
        if cycle and cycle.scope is self.scope:
            if cycle.response_started:
                return
            self.scope["state"][REFUSAL] = error
        elif cycle and not cycle.response_complete:
            return
        response = error_response(error)
        response.headers["connection"] = "close"
        head = STATUS_LINE[error.status] + _header_block(response.raw_headers)
        self._socket.write(head + response.body)


def _header_block(headers: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join(b"%b: %b\r\n" % header for header in headers) + b"\r\n"


class _LingeringTransport:
    """The transport as uvicorn sees it, since it closes a connection from several places."""

    def __init__(self, transport: asyncio.Transport, connection: Connection) -> None:
        self._transport = transport
        self._connection = connection

    def close(self) -> None:
        self._connection.close(linger=True)

    def is_closing(self) -> bool:
        return self._connection.is_closing()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

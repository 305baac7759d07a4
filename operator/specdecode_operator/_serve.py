"""Runs an HTTP application beside the operator's other work."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

_FINISH_REQUESTS_SECONDS = 1


@asynccontextmanager
async def serving(
    app: web.Application, port: int, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    """On every address, IPv4 and IPv6. Leaving closes the open connections too."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_FINISH_REQUESTS_SECONDS)
    await runner.setup()
    try:
        await web.TCPSite(runner, port=port, ssl_context=tls).start()
        yield
    finally:
        await runner.cleanup()

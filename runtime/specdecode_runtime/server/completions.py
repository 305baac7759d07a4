"""The life of one completion request: check, plan, generate, answer, record."""

import asyncio
import contextlib
import logging
import re
import time
import uuid
from dataclasses import asdict, dataclass, field

from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from specdecode_runtime.server.auth import check_key
from specdecode_runtime.server.errors import ApiError
from specdecode_runtime.server.exchange import Exchange
from specdecode_runtime.server.generation import Generation, Piece
from specdecode_runtime.server.loading import Model
from specdecode_runtime.server.metrics import Metrics
from specdecode_runtime.server.planning import plan_request
from specdecode_runtime.server.replies import Reply
from specdecode_runtime.server.schema import GenerationRequest, parse_request
from specdecode_runtime.server.state import ServerState

_log = logging.getLogger(__name__)

_CLIENT_LEFT = 499  # nginx's status for it.
_LOGGABLE_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")


@dataclass
class _Record:
    """What is kept of a request for the log and the metrics. It holds no text."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started: float = field(default_factory=time.monotonic)
    status: int = 200
    error: ApiError | None = None
    generation: Generation | None = None


def check_model_name(name: str, model: Model) -> None:
    if name and name != model.name:
        problem = f"the model {name[:200]!r} does not exist; this server has {model.name!r}"
        raise ApiError(404, problem, param="model", code="model_not_found")


@dataclass(frozen=True)
class CompletionEndpoint:
    """A plain ASGI app, so that one scope spans the request and all of its response."""

    request_type: type[GenerationRequest]
    reply_type: type[Reply]
    state: ServerState
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        settings = self.state.settings
        request, record = Request(scope, receive), _Record()
        exchange = Exchange(request, send, settings.client_timeout)
        given_id = request.headers.get("x-request-id", "")
        request_id = given_id if _LOGGABLE_ID.fullmatch(given_id) else record.id
        exchange.headers["x-request-id"] = request_id
        if self.state.draining:
            exchange.headers["connection"] = "close"  # The next request goes to another replica.
        try:
            check_key(request, settings.api_key)
            with self.state.open_request():
                await self._serve(exchange, record)
        except ClientDisconnect:
            record.status = _CLIENT_LEFT
        except ApiError as error:
            record.error = error
        except Exception:
            _log.exception("a request hit a bug", extra={"request_id": request_id})
            record.error = ApiError(500, f"internal error; the log has it under {request_id}")
        if record.error:
            record.status = record.error.status
            with contextlib.suppress(ClientDisconnect):
                await exchange.fail(record.error)
        self._report(scope["path"], request_id, record)

    async def _serve(self, exchange: Exchange, record: _Record) -> None:
        model = self.state.loaded_model()
        request = parse_request(self.request_type, await exchange.read_body())
        check_model_name(request.model, model)
        with self.state.admit(request.choices):
            await exchange.while_connected(self._answer(request, model, exchange, record))

    async def _answer(
        self, request: GenerationRequest, model: Model, exchange: Exchange, record: _Record
    ) -> None:
        plan = await asyncio.to_thread(plan_request, request, model, record.id)
        reply = self.reply_type(model, plan, record.id)
        generation = record.generation = Generation(model, plan)
        if not request.stream:
            await generation.run(reply.collect)
            body = await asyncio.to_thread(lambda: to_json(reply.whole(generation.usage)))
            await exchange.respond(Response(body, media_type="application/json"))
            return

        async def send_chunk(piece: Piece) -> None:
            if chunk := reply.chunk(piece, generation.usage):
                await exchange.send_event(chunk)

        await exchange.start_events()
        await generation.run(send_chunk)
        if request.stream_options.include_usage:
            await exchange.send_event(reply.usage_chunk(generation.usage))
        await exchange.end_events()

    def _report(self, route: str, request_id: str, record: _Record) -> None:
        seconds = time.monotonic() - record.started
        self.metrics.requests.labels(route, record.status).inc()
        line = {
            "request_id": request_id,
            "route": route,
            "status": record.status,
            "seconds": round(seconds, 4),
        }
        if error := record.error:  # The message of a 4xx could quote the prompt.
            line |= {"code": error.code, "param": error.param}
            if error.status >= 500:
                line["error"] = str(error)
        if generation := record.generation:
            line |= asdict(generation.usage)
            if generation.first_token_time:
                wait = generation.first_token_time - record.started
                self.metrics.time_to_first_token.observe(wait)
            for pace in generation.seconds_per_token:
                self.metrics.time_per_token.observe(pace)
        if record.status == 200:
            self.metrics.request_duration.observe(seconds)
        _log.log(logging.ERROR if record.status == 500 else logging.INFO, "request", extra=line)

"""Serves one request, from its first check to its log line.

An endpoint checks the key and the room in the queue, and reads the body. A worker thread parses the
body and plans the generation. The engine's outputs then come back as pieces, which are either
streamed or collected into a whole reply. If the client leaves, all of that is cancelled.

An endpoint is a plain ASGI app and not a Starlette handler, which would return before its stream
ends. So one `with` block holds the request's share of the byte budget until the last byte is sent.
"""

import asyncio
import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING
from urllib.parse import quote

from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from specdecode_control.logs import loggable_id
from specdecode_control.serving import relay
from specdecode_control.serving.connections import CLIENT_LEFT
from specdecode_control.serving.errors import ApiError, release_frames
from specdecode_runtime.server.fields import parse_body, parse_object, validate_body
from specdecode_runtime.server.generation.generation import Generation, Usage
from specdecode_runtime.server.generation.journal import Journal
from specdecode_runtime.server.generation.pieces import Piece, joined
from specdecode_runtime.server.generation.planning import GenerationPlan, plan_request, with_grammar
from specdecode_runtime.server.generation.reply_size import size_of_output, size_of_prompts
from specdecode_runtime.server.loading import Model
from specdecode_runtime.server.protocols.base import GenerationBody, QueryBody, Reply, ReplyContext
from specdecode_runtime.server.state import ServerState
from specdecode_runtime.server.telemetry.metrics import Metrics
from specdecode_runtime.server.telemetry.request_record import RequestRecord
from specdecode_runtime.server.tenancy.auth import check_client
from specdecode_runtime.server.text.conversation import Json
from specdecode_runtime.server.transport.connection import CONNECTED_LATE, REFUSAL
from specdecode_runtime.server.transport.exchange import Exchange, error_response
from specdecode_runtime.server.transport.relay import RelayExchange

if TYPE_CHECKING:
    from specdecode_runtime.server.telemetry.tracing import Tracing

_log = logging.getLogger(__name__)

UNENFORCED_HEADER = "x-specdecode-unenforced"
_LONGEST_HEADER = 2000  # Proxies refuse a response whose headers have more than a few KiB.


def check_model_name(name: str, model: Model) -> None:
    if name and name != model.name:
        problem = f"the model {name[:200]!r} does not exist; this server has {model.name!r}"
        raise ApiError(404, problem, param="model", code="model_not_found")


@dataclass
class _Call:
    """One request while it is served."""

    exchange: Exchange
    record: RequestRecord
    key: str | None = None
    """The identity of its API key."""
    reply: Reply | None = None

    async def fail(self, error: ApiError) -> None:
        if self.reply and isinstance(self.exchange, RelayExchange) and error.code == "engine_dead":
            await self.exchange.hand_over()
        elif self.reply and self.exchange.is_streaming:
            await self.exchange.send_events(self.reply.fail_stream(error), last=True)
        else:
            await self.exchange.respond(error_response(error, self.record.route))

    async def respond(self, body: bytes) -> None:
        await self.exchange.respond(Response(body, media_type="application/json"))


@dataclass(frozen=True)
class _Endpoint(ABC):
    state: ServerState
    metrics: Metrics
    tracing: "Tracing | None"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, request = self.state, Request(scope, receive)
        record = RequestRecord(route=scope["path"].removeprefix(relay.RESUME_PREFIX))
        request_id = loggable_id(request.headers.get("x-request-id", "")) or record.id
        is_relayed = request.headers.get(relay.RELAY_HEADER) == relay.VERSION
        with state.budget.reservation() as reservation, contextlib.ExitStack() as while_open:
            kind = RelayExchange if is_relayed else Exchange
            exchange = kind(request, send, reservation, state.settings.client_timeout)
            call = _Call(exchange, record)
            # Anthropic's clients read the second.
            exchange.headers |= {"x-request-id": request_id, "request-id": request_id}
            if state.draining:
                exchange.headers["connection"] = "close"  # The next request finds another replica.
            try:
                call.key = check_client(request, state.settings)
                if scope["state"].get(CONNECTED_LATE):
                    raise ApiError(503, "the server is shutting down", code="shutting_down")
                while_open.enter_context(state.requests)
                await self._serve(call)
            except ClientDisconnect as error:
                release_frames(error)
                record.status, record.error = CLIENT_LEFT, scope["state"].get(REFUSAL)
            except ApiError as error:
                release_frames(error)
                record.error = error
            except Exception:
                _log.exception("a request hit a bug", extra={"request_id": request_id})
                record.error = ApiError(500, f"internal error; the log has it under {request_id}")
            if record.error:
                record.status = record.error.status
                with contextlib.suppress(ClientDisconnect):
                    await call.fail(record.error)
            self._report(record, request_id, request)

    async def _serve(self, call: _Call) -> None:
        self.state.loaded_model()
        self.state.check_room(1)  # Refusing now spares the upload.
        body = await call.exchange.read_body()
        await call.exchange.while_connected(self._answer(body, call))

    @abstractmethod
    async def _answer(self, body: bytes, call: _Call) -> None: ...

    def _report(self, record: RequestRecord, request_id: str, request: Request) -> None:
        record.ended = time.monotonic()
        self.state.requests_received += 1
        self.state.requests_refused += record.status == 429
        self.metrics.observe(record)
        line = {"request_id": request_id} | record.log_fields()
        if self.tracing:
            line["trace_id"] = self.tracing.export(record, request_id, request.headers)
        _log.log(logging.ERROR if record.status == 500 else logging.INFO, "request", extra=line)


@dataclass(frozen=True)
class QueryEndpoint(_Endpoint):
    body_type: Callable[[Json], type[QueryBody]]
    """By the body's fields."""

    async def _answer(self, body: bytes, call: _Call) -> None:
        model = self.state.loaded_model()

        def parse_and_answer() -> bytes:
            fields = parse_object(body)
            query = validate_body(self.body_type(fields), fields)
            check_model_name(query.model, model)
            return to_json(query.answer(model))

        with self.state.admit(1):
            answer = await self.state.lanes.for_size(len(body)).run(parse_and_answer)
        call.exchange.reservation.grow(len(answer))
        await call.respond(answer)


@dataclass(frozen=True)
class GenerationEndpoint(_Endpoint):
    body_type: type[GenerationBody]

    async def _answer(self, body: bytes, call: _Call) -> None:
        model, lanes, record = self.state.loaded_model(), self.state.lanes, call.record

        exchange, journal = call.exchange, None
        if isinstance(exchange, RelayExchange):
            journal = Journal(exchange.earlier_journal, exchange.record)
        origin = journal.origin if journal else None

        def parse_and_plan() -> tuple[GenerationPlan, Reply]:
            """In one call, so that no parsed body is kept while it waits for a thread."""
            fields = parse_body(self.body_type, body)
            check_model_name(fields.model, model)
            try:
                plan = plan_request(fields.request(), model, record.id, call.key, origin)
            except ApiError as error:
                raise error.renamed(fields.param_names) from None
            return plan, fields.reply(ReplyContext(model, plan.origin))

        with self.state.admit(1):
            plan, call.reply = await lanes.for_size(len(body)).run(parse_and_plan)
        with self.state.admit(len(plan.choices)):
            if plan.constraints.parts:
                lane, unchecked = lanes.for_grammar(plan.constraints.size), plan
                plan = await lane.run(lambda: with_grammar(unchecked, model))
            if plan.unenforced:
                exchange.headers[UNENFORCED_HEADER] = _header_value(plan.unenforced)
            if journal:
                await journal.open(plan, model)
            generation = Generation(model, plan, journal)
            record.usage, record.timings = generation.usage, generation.timings
            if plan.stream:
                await self._stream(generation, plan, call.reply, exchange)
            else:
                await call.respond(await self._whole(generation, plan, call.reply, exchange))

    async def _whole(
        self, generation: Generation, plan: GenerationPlan, reply: Reply, exchange: Exchange
    ) -> bytes:
        pieces: list[list[Piece]] = [[] for _ in plan.choices]

        async def collect(piece: Piece) -> None:
            exchange.reservation.grow(size_of_output(piece))
            pieces[piece.index].append(piece)

        exchange.reservation.grow(size_of_prompts(plan))
        await generation.run(collect)
        self._offer_for_capture(generation, plan)
        lane = self.state.lanes.for_size(exchange.reservation.charged)
        return await lane.run(lambda: reply.whole(list(map(joined, pieces)), generation.usage))

    async def _stream(
        self, generation: Generation, plan: GenerationPlan, reply: Reply, exchange: Exchange
    ) -> None:
        """The engine does not wait for a slow reader, so what it has yet to read is counted."""
        unsent: asyncio.Queue[tuple[Piece, Usage] | None] = asyncio.Queue()

        async def hold(piece: Piece) -> None:
            try:
                exchange.reservation.grow(size_of_output(piece))
            except ApiError:
                while not unsent.empty():
                    unsent.get_nowait()
                raise
            unsent.put_nowait((piece, replace(generation.usage)))

        await exchange.start_events()
        generating = asyncio.create_task(generation.run(hold))
        generating.add_done_callback(lambda _: unsent.put_nowait(None))
        try:
            while item := await unsent.get():
                piece, usage = item
                await exchange.send_events(reply.stream(piece, usage))
                if not reply.repeats_output:
                    exchange.reservation.shrink(size_of_output(piece))
            await generating
        finally:
            generating.cancel()
            await asyncio.gather(generating, return_exceptions=True)
        if reply.repeats_output:
            lane = self.state.lanes.for_size(exchange.reservation.charged)
            ending = await lane.run(lambda: reply.end_stream(generation.usage))
        else:
            ending = reply.end_stream(generation.usage)
        self._offer_for_capture(generation, plan)
        await exchange.send_events(ending, last=True)

    def _offer_for_capture(self, generation: Generation, plan: GenerationPlan) -> None:
        """Before the reply's last byte, after which a client that leaves cancels this task."""
        # A salt marks a request as private, and a journal's tokens may not be the model's.
        if self.state.capture and not (plan.is_salted or generation.usage.resumed_tokens):
            self.state.capture.offer(*generation.first_answer())


def _header_value(keywords: Sequence[str]) -> str:
    value = ", ".join(quote(keyword, safe="$") for keyword in keywords)
    return value if len(value) <= _LONGEST_HEADER else value[:_LONGEST_HEADER] + "..."

"""The state that the routes share: whether the server is ready, and how much work it holds.

A server is loading, then ready, and at last draining. Admission is counted in sequences, one for
each choice. The server holds as many as the engine can run plus `--max-queued-requests`, and
answers 429 beyond that.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from specdecode_control.serving.budget import ByteBudget
from specdecode_control.serving.errors import ApiError, invalid
from specdecode_control.serving.occupancy import Occupancy
from specdecode_runtime.server.capture import Capture
from specdecode_runtime.server.loading import Model
from specdecode_runtime.server.settings import ServerSettings
from specdecode_runtime.server.transport.lanes import Lanes


class ServerState:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.model: Model | None = None
        """None while it loads."""
        self.capture: Capture | None = None
        self.draining = False
        """Readiness is off. Requests that still come are served."""
        self.requests = Occupancy()
        """A shutdown waits for those that are open."""
        self.requests_received = 0
        self.requests_refused = 0
        """As in `Stats`."""
        self.budget = ByteBudget(settings.max_buffered_bytes)
        self.lanes = Lanes()
        self._sequences = 0

    @property
    def failure(self) -> str | None:
        return self.model.engine.failure if self.model else None

    def loaded_model(self) -> Model:
        if self.model is None:
            raise ApiError(503, "the model is loading", code="loading")
        if self.failure:
            raise ApiError(503, self.failure, code="engine_dead")
        return self.model

    def check_room(self, sequences: int) -> None:
        """Counted here, since the engine's own figures lag behind a burst."""
        settings = self.settings
        engine = settings.model.engine
        room = (
            engine.max_running_requests * engine.parallelism.expert + settings.max_queued_requests
        )
        if sequences > room:
            raise invalid("n", f"asks for {sequences} choices, and this server holds {room}")
        if self._sequences + sequences > room:
            problem = f"the queue is full: {self._sequences} of {room} places are taken"
            raise ApiError(429, problem, code="queue_full")

    @contextmanager
    def admit(self, sequences: int) -> Iterator[None]:
        self.check_room(sequences)
        self._sequences += sequences
        try:
            yield
        finally:
            self._sequences -= sequences

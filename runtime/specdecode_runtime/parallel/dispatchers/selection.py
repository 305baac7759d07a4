"""Picks the dispatcher, alike on all ranks."""

from specdecode_control.failures import LoadError, Reason
from specdecode_runtime.parallel.dispatch import Dispatcher, Traffic
from specdecode_runtime.parallel.dispatchers.all_to_all import AllToAll
from specdecode_runtime.parallel.settings import Parallelism


def select_dispatcher(layout: Parallelism, traffic: Traffic) -> tuple[Dispatcher, list[str]]:
    """The dispatcher, and why any faster one was passed over. Only `auto` falls back."""
    if layout.dispatcher not in ("auto", "torch"):
        raise LoadError(Reason.INVALID_SETTINGS, f"{layout.dispatcher} is not available")
    return AllToAll(traffic), []

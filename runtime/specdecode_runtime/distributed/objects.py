"""Broadcasts and gathers Python objects between rank 0 and the other ranks.

torch's own object collectives take two collectives for each message, and unpickle anything. Here a
message starts in a packet of fixed size, which holds its length and its first bytes. Most messages
fit, and only a longer one is sent again in full. Messages may cross a network, so only plain data
and this project's message types are ever unpickled.
"""

import dataclasses
import importlib
import io
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from specdecode_control.failures import LoadError, Reason, as_load_error
from specdecode_runtime.distributed.groups import Group

_Message = TypeVar("_Message")
_MESSAGE_MODULES = (
    "specdecode_control.drafts",
    "specdecode_control.failures",
    "specdecode_control.policy",
    "specdecode_control.stats",
    "specdecode_kernels.interface",
    "specdecode_kernels.trees.interface",
    "specdecode_runtime.core.batch",
    "specdecode_runtime.core.messages",
    "specdecode_runtime.core.pace",
    "specdecode_runtime.core.span",
    "specdecode_runtime.executor.messages",
    "specdecode_runtime.kv_cache.manager",
    "specdecode_runtime.runner.pipeline",
)
_PACKET_BODY_BYTES = 504  # Most messages fit beside their length, and take one collective.


class MessagePickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, value: object) -> Any:
        # Debian 12's Python, 3.11.2, would rebuild a member with getattr, which is refused below.
        return (type(value), (value.value,)) if isinstance(value, Enum) else NotImplemented


class MessageUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        found = (
            vars(importlib.import_module(module)).get(name) if module in _MESSAGE_MODULES else None
        )
        if isinstance(found, type) and (
            dataclasses.is_dataclass(found) or issubclass(found, Enum | LoadError | tuple)
        ):
            return found
        raise pickle.UnpicklingError(f"{module}.{name} is not a message between ranks")


def _encode(message: object) -> bytes:
    MessagePickler(body := io.BytesIO()).dump(message)
    return body.getvalue()


def decode(body: bytes) -> Any:
    return MessageUnpickler(io.BytesIO(body)).load()


def gather_object(group: Group, message: _Message) -> list[_Message]:
    """Gives rank 0 every rank's message. The others get only their own."""
    if group.size == 1:
        return [message]
    body = _encode(message if group.rank else None)
    packets = [_bytes(packet) for packet in group.gather(_packet(body))]
    if group.rank:
        if len(body) > _PACKET_BODY_BYTES:
            dist.send(_tensor(body), 0, group.handle)
        return [message]
    bodies = []
    for rank, packet in enumerate(packets[1:], 1):
        size, body = _unpack(packet)
        if size > _PACKET_BODY_BYTES:
            dist.recv(whole := torch.empty(size, dtype=torch.uint8), rank, group.handle)
            body = _bytes(whole)
        bodies.append(body)
    return [message, *map(decode, bodies)]


def broadcast_object(group: Group, message: _Message | None) -> _Message:
    """Gives every rank the message of rank 0."""
    if group.size > 1:
        body = _encode(message)
        dist.broadcast(packet := _packet(body), 0, group.handle)
        size, start = _unpack(_bytes(packet))
        if size > _PACKET_BODY_BYTES:
            whole = torch.empty(size, dtype=torch.uint8) if group.rank else _tensor(body)
            dist.broadcast(whole, 0, group.handle)
            start = _bytes(whole)
        message = decode(start) if group.rank else message
    assert message is not None
    return message


def first_text(group: Group, text: str) -> str:
    """Gives every rank the start of the lowest rank's text that is not empty."""
    if group.size == 1:
        return text
    packets = group.gather(_packet(text.encode(errors="replace")))
    return next(filter(None, (_unpack(_bytes(packet))[1] for packet in packets))).decode(
        errors="ignore"
    )


@contextmanager
def failing_together(group: Group) -> Iterator[None]:
    """If the block raises on any rank, it raises a LoadError on all, and none is left waiting."""
    own = None
    try:
        yield
    except Exception as error:
        own = as_load_error(error)
    if failures := broadcast_object(group, [each for each in gather_object(group, own) if each]):
        raise own or failures[0]


def require_alike(group: Group, settings: Mapping[str, object]) -> None:
    """Raises a LoadError on all ranks, if any has another setting than rank 0."""
    ours = {name: str(value) for name, value in settings.items()}
    theirs = broadcast_object(group, ours)
    with failing_together(group):
        for name in (name for name in ours if ours[name] != theirs[name]):
            raise LoadError(
                Reason.INVALID_SETTINGS,
                f"the ranks differ in {name}: rank {group.rank} has {ours[name]}, "
                f"and rank 0 has {theirs[name]}",
            )


def _packet(body: bytes) -> torch.Tensor:
    return _tensor(len(body).to_bytes(8) + body[:_PACKET_BODY_BYTES].ljust(_PACKET_BODY_BYTES))


def _unpack(packet: bytes) -> tuple[int, bytes]:
    size = int.from_bytes(packet[:8])
    return size, packet[8 : 8 + size]


def _tensor(body: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(body), dtype=torch.uint8)


def _bytes(tensor: torch.Tensor) -> bytes:
    return tensor.numpy().tobytes()

"""A forward pass is a generator that yields wherever another batch could take a turn."""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

_Result = TypeVar("_Result")
Stages: TypeAlias = Generator[None, None, _Result]


def drain(stages: Stages[_Result]) -> _Result:
    try:
        while True:
            next(stages)
    except StopIteration as finished:
        result: _Result = finished.value
        return result

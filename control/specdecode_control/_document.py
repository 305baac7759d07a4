"""The base of everything that crosses the admin port or is stored."""

from typing import Any, ClassVar


def _camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.title() for word in rest)


class Document:
    """Refuses unknown keys, so that no setting is accepted and ignored.

    Subclasses are plain dataclasses because the engine runs without pydantic.
    """

    __pydantic_config__: ClassVar[dict[str, Any]] = {
        "alias_generator": _camel_case,
        "extra": "forbid",
    }


class Report(Document):
    """Skips unknown keys, so that an operator can read the reports of newer pods."""

    __pydantic_config__: ClassVar[dict[str, Any]] = {
        **Document.__pydantic_config__,
        "extra": "ignore",
    }


def require_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")

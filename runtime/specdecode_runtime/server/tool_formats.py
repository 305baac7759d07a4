"""How model families write tool calls. A new format is one more entry in `_FORMATS`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls are JSON objects with a name and arguments, between the texts given here."""

    markers: tuple[str, ...]
    """Texts that a vocabulary may hold as one token. The first announces a call."""
    opening: tuple[str, ...]
    between: tuple[str, ...]
    closing: tuple[str, ...]
    arguments_key: str = "arguments"
    bare: bool = False
    """Whether an output that starts with `{` may be a call too."""
    id_length: int | None = None
    """The only length of call id that the chat template accepts."""


HERMES = ToolFormat(
    markers=("<tool_call>", "</tool_call>"),
    opening=("<tool_call>", "\n"),
    between=("\n", "</tool_call>", "\n", "<tool_call>", "\n"),
    closing=("\n", "</tool_call>"),
)
MISTRAL = ToolFormat(
    markers=("[TOOL_CALLS]", "[ARGS]"),
    opening=("[TOOL_CALLS]", "["),
    between=(", ",),
    closing=("]",),
    id_length=9,
)
LLAMA = ToolFormat(
    markers=("<|python_tag|>",),
    opening=(),
    between=("; ",),
    closing=(),
    arguments_key="parameters",
    bare=True,
)

# By a text in the chat template. Qwen3-Coder has Hermes's tags around XML, which we do not read.
_FORMATS = {
    "<function=": None,
    "<tool_call>": HERMES,
    "[TOOL_CALLS]": MISTRAL,
    "<|python_tag|>": LLAMA,
    "ipython": LLAMA,
}


def format_of(template: str) -> ToolFormat | None:
    return next((known for sign, known in _FORMATS.items() if sign in template), None)

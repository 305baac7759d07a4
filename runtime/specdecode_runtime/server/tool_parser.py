"""Splits a model's output into content and tool calls, the same however it is chunked."""

import json
import re
import secrets
from typing import Any

from specdecode_runtime.server.tool_use import ToolUse

_DECODER = json.JSONDecoder(strict=False)  # Models put raw newlines in strings.
_NAME_FIRST = re.compile(r"([\w.:-]+)\[ARGS\]\s*")  # Newer Mistral models.


class ToolCallParser:
    """Passes text on until a call starts, and holds the rest.

    Calls are given whole at the end, so that one that turns out malformed can still be content.
    """

    def __init__(self, use: ToolUse) -> None:
        self._use = use
        self._marker = use.format.markers[0]
        self._undecided = ""
        self._calls_text: list[str] = []
        self._at_start = True

    def feed(self, text: str) -> str:
        """Returns the text that is now known to be content."""
        if self._calls_text:
            self._calls_text.append(text)
            return ""
        text, self._undecided = self._undecided + text, ""
        if self._at_start and self._use.format.bare and text.lstrip().startswith("{"):
            self._calls_text.append(text)
            return ""
        found = text.find(self._marker)
        end = found if found >= 0 else len(text) - self._marker_prefix_length(text)
        if self._at_start and not text[:end].strip():
            end = 0  # Blank space before a call is no content.
        if found >= 0:
            self._calls_text.append(text[end:])
        else:
            self._undecided = text[end:]
        self._at_start = self._at_start and end == 0
        return text[:end]

    def finish(self) -> tuple[str, list[dict[str, Any]]]:
        """The remaining content, and the calls in OpenAI's shape."""
        text = self._undecided + "".join(self._calls_text)
        markers = "|".join(map(re.escape, self._use.format.markers))
        # Brackets count as filler, so that a list that was cut short still gives its whole calls.
        filler = re.compile(rf"(?:{markers}|[\s;,\[\]])*")
        calls: list[dict[str, Any]] = []
        position = 0
        while self._calls_text:
            skipped = filler.match(text, position)
            position = skipped.end() if skipped else position
            try:
                call, position = self._read_call(text, position)
            except (ValueError, RecursionError):
                break
            calls.append(call)
        if not calls:
            return text, []
        return text[position:], calls if self._use.parallel else calls[:1]

    def _read_call(self, text: str, position: int) -> tuple[dict[str, Any], int]:
        if named := _NAME_FIRST.match(text, position):
            arguments, end = _DECODER.raw_decode(text, named.end())
            name = named[1]
        else:
            call, end = _DECODER.raw_decode(text, position)
            if not isinstance(call, dict):
                raise ValueError("not an object")
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not (isinstance(name, str) and name in self._use.functions):
            raise ValueError("not a function of this request")
        if not isinstance(arguments, dict):
            raise ValueError("the arguments are not an object")
        encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        encoded.encode()  # Refuses lone surrogates, which no response could carry.
        function = {"name": name, "arguments": encoded}
        return {"id": self._new_id(), "type": "function", "function": function}, end

    def _new_id(self) -> str:
        length = self._use.format.id_length
        return secrets.token_hex(length)[:length] if length else f"call_{secrets.token_hex(12)}"

    def _marker_prefix_length(self, text: str) -> int:
        """The length of the longest end of `text` that could grow into the marker."""
        lengths = range(min(len(text), len(self._marker) - 1), 0, -1)
        return next((length for length in lengths if text.endswith(self._marker[:length])), 0)

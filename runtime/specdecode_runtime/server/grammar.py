"""Structured output: from a request's fields to an llguidance grammar that is known to compile."""

import json
from typing import Any

from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from specdecode_runtime.server import limits
from specdecode_runtime.server.errors import invalid
from specdecode_runtime.server.schema import GenerationRequest
from specdecode_runtime.server.tokenizer import Tokenizer

# With free whitespace, a model can emit it until max_tokens and never close the object.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LONGEST_ERROR = 400


def format_rule(request: GenerationRequest) -> tuple[str, str] | None:
    """The field that constrains the output's text, and the Lark expression that it asks for."""
    wanted = request.response_format
    if request.regex is not None:
        if wanted.type != "text":
            raise invalid("regex", "cannot be combined with response_format")
        return "regex", f"/{regex_to_lark(request.regex, 'dw')}/" if request.regex else '""'
    if wanted.type == "text":
        return None
    schema = wanted.json_schema.definition if wanted.json_schema else {"type": "object"}
    return "response_format", json_rule(schema, "response_format")


def json_rule(schema: dict[str, Any], param: str) -> str:
    try:
        text = json.dumps(schema | {"x-guidance": _JSON_STYLE}, allow_nan=False)
    except ValueError:
        raise invalid(param, "the schema holds a number that is not finite") from None
    size = len(json.dumps(schema, separators=(",", ":"), ensure_ascii=False).encode())
    for what, amount, limit in (
        ("bytes", size, limits.MAX_SCHEMA_BYTES),
        ("levels of nesting", _depth(schema), limits.MAX_SCHEMA_DEPTH),
        # The compiler follows references on the native stack.
        ("references", text.count('"$ref":'), limits.MAX_SCHEMA_REFERENCES),
    ):
        if amount > limit:
            raise invalid(param, f"the schema has {amount} {what}, and the limit is {limit}")
    if "x-guidance" in schema:
        raise invalid(param, "the schema keyword x-guidance is not supported")
    return f"%json {text}"


def compile_rules(rules: dict[str, str], tokenizer: Tokenizer, param: str) -> str:
    """`rules` are Lark rules by name, from `start`. This can take long, without the GIL."""
    lark = "\n".join(f"{name}: {rule}" for name, rule in rules.items())
    grammar = LLMatcher.grammar_from_lark(lark)
    quiet = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer.guidance, grammar, log_level=0, limits=quiet)
    if not matcher.is_error():
        matcher.compute_bitmask()  # Finds the grammars that nothing can match.
    if matcher.is_error():
        cause = matcher.get_error().partition("\n   1 |")[0]  # What follows quotes our Lark text.
        raise invalid(param, f"cannot be enforced: {' '.join(cause.split())[:_LONGEST_ERROR]}")
    return grammar


def _depth(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0

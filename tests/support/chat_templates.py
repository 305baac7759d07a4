"""Small chat templates that show tools in the manner of each model family."""

from tokenizers import Tokenizer

from tiny_models import edit_config

_SHOWS_TOOLS = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls or [] %}CALL{% endfor %}\n"
    "{% endfor %}"
)
_CALL = "{{ call.function | tojson }}"

HERMES = _SHOWS_TOOLS.replace("CALL", f"<tool_call>{_CALL}</tool_call>")
MISTRAL = _SHOWS_TOOLS.replace("CALL", f"[TOOL_CALLS][{_CALL}] id={{{{ call.id }}}}")
LLAMA = _SHOWS_TOOLS.replace("CALL", f"<|python_tag|>{_CALL}")


def set_template(folder, template, special_tokens=()):
    edit_config(folder, "tokenizer_config.json", chat_template=template)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special_tokens))
    tokenizer.save(str(folder / "tokenizer.json"))

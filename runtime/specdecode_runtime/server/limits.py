"""Fixed limits on one request. docs/api.md lists them."""

MAX_BODY_BYTES = 8 << 20
MAX_MESSAGES = 10_000
MAX_CHOICES = 128
"""`n` times the number of prompts."""
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256
MAX_STOP_TOKEN_IDS = 256
MAX_TOP_LOGPROBS = 20
MAX_PROMPT_LOGPROBS = 1_000_000
"""Over all choices, counting alternatives."""
MAX_LOGIT_BIASES = 4096
MAX_TOOLS = 128
MAX_SCHEMA_BYTES = 128 << 10
MAX_SCHEMA_DEPTH = 64
MAX_SCHEMA_REFERENCES = 500
MAX_REGEX_LENGTH = 16_384
MAX_SALT_LENGTH = 256
MAX_HIDDEN_STATES = 4096
"""Over all choices. Each is thousands of floats."""

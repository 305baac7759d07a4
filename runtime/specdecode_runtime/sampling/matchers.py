"""Compiles a grammar on a stack that is deep enough for any schema within the API's limits."""

import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# llguidance follows references and nesting on the native stack, at some 5 KiB a level, and an
# overflow kills the process. The largest schema can chain 13,000 levels. Untouched pages are free.
_STACK_BYTES = 256 << 20
_stack_size_lock = threading.Lock()  # The size is a setting of the whole process.


def new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    limits = LLParserLimits(verbose_errors=False)
    with ThreadPoolExecutor(1, "grammar") as thread:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                matcher = thread.submit(LLMatcher, tokenizer, grammar, log_level=0, limits=limits)
            finally:
                threading.stack_size(usual)
        return matcher.result()

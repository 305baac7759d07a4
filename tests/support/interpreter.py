"""Makes Triton's interpreter sum as a GPU does, and run several times faster."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
from triton.runtime import interpreter


def _dot_in_order(builder, a, b, total, *precision):
    """BLAS picks its order by the tile's shape, which would hide or invent batch dependence."""
    terms = np.einsum("mk,kn->kmn", a.data, b.data, order="C")
    terms[0] += total.data
    return interpreter.TensorHandle(np.add.reduce(terms, 0), total.dtype.scalar)


def _call_unpatched(function, *arguments, **options):
    """A kernel's launch has patched the language already, so each inner call need not."""
    if function.fn.__module__.startswith("triton.") and not _patched:
        _patched.append(interpreter._patch_lang(function.fn))
    return function.rewrite()(*arguments, **options)


_patched = []


@contextmanager
def faithful_interpreter():
    builder = interpreter.interpreter_builder
    with (
        patch.object(interpreter.InterpreterBuilder, "create_dot", _dot_in_order),
        patch.object(interpreter.InterpretedFunction, "__call__", _call_unpatched),
        patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        np.errstate(all="ignore"),
    ):
        yield

"""The n-gram index, which runs on the host whatever the back end. See csrc/ngram.h."""

from specdecode_kernels._native import NgramIndex

__all__ = ["NgramIndex"]

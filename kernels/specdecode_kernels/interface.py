"""What every back end provides.

All of it is batch-invariant: a row's result has the same bits whatever else is in the batch.
Activations are fp32 rows; only weights and the KV cache are stored narrower.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor
    """fp32 [width]"""
    epsilon: float


@dataclass(frozen=True, slots=True)
class Heads:
    query: int
    kv: int
    dim: int
    rotation: Tensor
    """fp32 [positions, dim]: each position's cosines, then its sines."""


@dataclass(frozen=True, slots=True)
class AttentionLayer:
    index: int
    window: int = 0
    """How many positions a query sees, counting its own. Zero is all of them."""
    query_and_key_norms: tuple[Norm, Norm] | None = None
    first: int = 0
    """Earlier positions are seen only by themselves."""


@dataclass(frozen=True, slots=True)
class Layout:
    """Where a batch's tokens stand, in int64 tensors.

    A token sees its sequence's KV causally up to the start of the tree. From there on it sees
    entry `tree_start + i` if bit `i` of its ancestors is set; a node is its own ancestor.
    """

    positions: Tensor
    """[tokens]"""
    slots: Tensor
    """[tokens]: where the token's KV goes. Siblings share a position but not a slot."""
    ancestors: Tensor
    """[tokens]: zero outside the tree."""
    query_offsets: Tensor
    """[sequences + 1]"""
    kv_lengths: Tensor
    """[sequences]: counting this batch's tokens."""
    tree_starts: Tensor
    """[sequences]: the KV length, where there is no tree."""
    page_table: Tensor
    """[sequences, pages]"""
    page_size: int


@dataclass(frozen=True, slots=True)
class Draws:
    """How to sample each row."""

    cutoffs: Tensor
    """fp32 [3, rows]: temperature, top-p and min-p."""
    keys: Tensor
    """int64 [3, rows]: top-k (zero for all), the noise stream, and the predicted position."""


class Linear(Protocol):
    outputs: int
    inputs: int

    def __call__(
        self, x: Tensor, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """residual + activation(norm(x) @ weight.T + bias)"""

    def rows(self, ids: Tensor) -> Tensor:
        """weight[ids], so that one matrix can be both embedding and head."""


class Attend(Protocol):
    def __call__(self, qkv: Tensor, layer: AttentionLayer) -> Tensor:
        """Norms and rotates q and k, stores k and v, and attends. May overwrite `qkv`."""


class Kernels(Protocol):
    name: str
    device: torch.device

    def pack(
        self, weight: Tensor, dtype: torch.dtype, *, bias: Tensor | None = None, gated: bool = False
    ) -> Linear:
        """Copies an [outputs, inputs] matrix into the back end's own form.

        int8 has one scale for each output. A gated matrix holds the gate's rows and then the up
        projection's, and computes silu(gate) * up.
        """

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def plan_attention(self, heads: Heads, layout: Layout, cache: Tensor) -> Attend:
        """Called once a batch. `cache` is [layers, 2, kv heads, slots, dim]."""

    def choose(
        self,
        logits: Tensor,
        draws: Draws,
        count: int = 1,
        sharpness: float = 1.0,
        ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The `count` best tokens of each row by logit + temperature * noise, among those that the
        cut-offs keep, and their shares of softmax(sharpness * that score).

        The first is a sample. A place with no token left holds -1, as does all of a row with a NaN.
        A head with a cut-down vocabulary passes each column's token in `ids`, as int32.
        """

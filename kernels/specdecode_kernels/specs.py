"""What a model's config tells the kernels. The API process reads it, so it imports no torch."""

import math
from dataclasses import dataclass
from typing import Literal

BLOCK = 128
"""The most inputs of a quantized matrix that share a scale."""
SMALLEST_GROUP = 16
"""And the fewest. The kernels take the powers of two from this to `BLOCK`."""
SMALLEST_FP8_PEAK = 2.0**-40
"""Inputs are scaled for FP8 as if the largest were at least this, so that no scale is zero."""
NO_W8A8_ON_A_GPU = "w8a8_int8 has kernels only for a CPU; on a GPU, use int8 or an FP8 checkpoint"

Rounding = Literal["none", "int8", "w8a8_int8"]
"""What a user asks to be done to the weights as they load. The last also rounds their inputs."""
Scheme = Literal["none", "int8", "fp8", "int4", "mxfp4", "nvfp4"]


def kernel_group(group: int) -> int:
    """The largest group that the kernels take and that divides this one. Zero is a whole row."""
    return math.gcd(group, BLOCK)


@dataclass(frozen=True, slots=True)
class Encoding:
    """How a quantized matrix is held in memory. Each encoding is a variant of the matmul."""

    scheme: Scheme
    group: int = BLOCK
    """How many inputs share a scale."""
    zero_points: bool = False

    def __str__(self) -> str:
        return f"{self.scheme}/{self.group}" + " with zero points" * self.zero_points

    def packed_bytes(self, outputs: int, inputs: int) -> int:
        """Without the padding of a back end's tiles, and with int4's scales in 16 bits."""
        groups = -(-inputs // self.group)
        if self.scheme == "fp8":
            return outputs * (inputs + 4 * groups)
        per_group = 2 + self.zero_points if self.scheme == "int4" else 1
        return outputs * (-(-inputs // 2) + per_group * groups + 4 * (self.scheme == "nvfp4"))


@dataclass(frozen=True, slots=True)
class Activation:
    """A function of a gate and an up projection.

    | Kind | Result |
    |---|---|
    | silu | gate * sigmoid(gate) * up |
    | sigmoid | sigmoid(gate) * up |
    | gelu_tanh | gate / 2 * (1 + tanh(sqrt(2 / pi) * (gate + 0.044715 * gate^3))) * up |
    | clamped_swiglu | g * sigmoid(alpha * g) * (u + 1) |

    The last is gpt-oss's, with g = min(gate, limit) and u = clamp(up, -limit, limit).
    """

    kind: Literal["silu", "sigmoid", "gelu_tanh", "clamped_swiglu"]
    alpha: float = 1.0
    limit: float = float("inf")


SILU, SIGMOID, GELU_TANH = Activation("silu"), Activation("sigmoid"), Activation("gelu_tanh")


@dataclass(frozen=True, slots=True, kw_only=True)
class Routing:
    chosen: int
    sigmoid: bool = False
    """Scores each expert alone, and not by a softmax over all."""
    normalize: bool = True
    """Makes the chosen experts' weights sum to `scale`."""
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    """Experts are chosen from the groups whose two best score highest."""


@dataclass(frozen=True, slots=True, kw_only=True)
class HeadShape:
    """One kind of attention layer, on this rank. The fields are as in `AttentionSpec`."""

    query: int
    kv: int
    dim: int
    rotated: int
    latent: int = 0
    windowed: bool = False


CONVOLUTION_WIDTH = 4
"""How many tokens the delta rule's convolution spans."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaSpec:
    """The heads of a Gated DeltaNet layer on this rank."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def outputs(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """A token's queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.outputs

    @property
    def inputs(self) -> int:
        """The channels, and two gates for each value head."""
        return self.channels + 2 * self.value_heads

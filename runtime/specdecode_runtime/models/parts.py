"""Packs a checkpoint's tensors into the kernels' own forms."""

from dataclasses import dataclass

import torch

from specdecode_kernels.interface import Heads, Kernels, Linear, Norm
from specdecode_runtime.checkpoint.config import ModelConfig
from specdecode_runtime.checkpoint.weights import Weights
from specdecode_runtime.models.rotary import rotation_table


@dataclass(frozen=True)
class Parts:
    weights: Weights
    config: ModelConfig
    kernels: Kernels
    dtype: torch.dtype
    """Of the packed matrices."""

    def norm(self, name: str, width: int | None = None) -> Norm:
        weight = self.weights.read_floats(f"{name}.weight", width or self.config.hidden_size)
        weight = weight.to(self.kernels.device, torch.float32, copy=True)
        return Norm(weight, self.config.norm_epsilon)

    def linear(self, outputs: dict[str, int], inputs: int, *, gated: bool = False) -> Linear:
        """Joins the named projections into one matrix, with biases where the checkpoint has any."""
        read = self.weights.read_floats
        blocks = [read(f"{name}.weight", rows, inputs) for name, rows in outputs.items()]
        bias = None
        if any(f"{name}.bias" in self.weights for name in outputs):
            bias = torch.cat([read(f"{name}.bias", rows) for name, rows in outputs.items()])
        weight = torch.cat(blocks) if len(blocks) > 1 else blocks[0]
        return self.kernels.pack(weight, self.dtype, bias=bias, gated=gated)

    def heads(self, positions: int) -> Heads:
        config = self.config
        rotation = rotation_table(config.rope, config.head_dim, positions)
        return Heads(
            config.heads, config.kv_heads, config.head_dim, rotation.to(self.kernels.device)
        )

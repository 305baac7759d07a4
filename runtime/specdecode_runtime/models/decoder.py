"""A decoder-only language model. One forward serves prefill, decode and tree verification."""

from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor

from specdecode_runtime.cache.storage import KvStorage
from specdecode_runtime.checkpoint.config import ModelConfig
from specdecode_runtime.checkpoint.weights import FLOAT_TYPES
from specdecode_runtime.engine.batch import Batch
from specdecode_runtime.models.layers import DecoderLayer
from specdecode_runtime.models.parts import Parts
from specdecode_runtime.models.stages import Stages, drain


@dataclass(frozen=True, slots=True)
class States:
    """The residual stream, with a row for each token of a batch."""

    last: Tensor
    """Before the final norm."""
    taps: dict[int, Tensor]
    """By the layer that it enters. The layer count stands for `last`."""


class Decoder:
    def __init__(self, parts: Parts, positions: int) -> None:
        self.config = config = parts.config
        self.kernels = parts.kernels
        self.heads = parts.heads(positions)
        vocab, width = config.vocab_size, config.hidden_size
        # Some tied checkpoints keep the one matrix under the head's name.
        head_only = config.tied_embeddings and "model.embed_tokens.weight" not in parts.weights
        self.embedding = parts.linear(
            {"lm_head" if head_only else "model.embed_tokens": vocab}, width
        )
        self.head = (
            self.embedding if config.tied_embeddings else parts.linear({"lm_head": vocab}, width)
        )
        self._layers = [
            DecoderLayer(parts, f"model.layers.{index}", index) for index in range(config.layers)
        ]
        self.norm = parts.norm("model.norm")
        parts.weights.require_all_read("lm_head.weight", "rotary_emb.inv_freq")

    def stages(self, batch: Batch, cache: KvStorage, taps: Container[int] = ()) -> Stages[States]:
        attend = self.kernels.plan_attention(self.heads, batch.layout, cache.tensor)
        hidden = self.embedding.rows(batch.token_ids)
        tapped = {}
        for index, layer in enumerate(self._layers):
            if index in taps:
                tapped[index] = hidden
            hidden = yield from layer.stages(hidden, attend)
        return States(hidden, tapped | {len(self._layers): hidden})

    def forward(self, batch: Batch, cache: KvStorage, taps: Container[int] = ()) -> States:
        return drain(self.stages(batch, cache, taps))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden, norm=self.norm)


def storage_dtype(config: ModelConfig, name: str = "auto") -> torch.dtype:
    """A config that names no type gets fp32, which loses nothing."""
    return FLOAT_TYPES.get(str(config.dtype) if name == "auto" else name, torch.float32)

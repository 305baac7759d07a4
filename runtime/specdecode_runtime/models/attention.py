"""Attention blocks. Each rank computes its share of the heads."""

import torch
from torch import Tensor

from specdecode_kernels.interface import Attend, AttentionLayer, Norm
from specdecode_runtime.checkpoint.families import Latent
from specdecode_runtime.models.parts import Parts

_LATENT_NORM_EPSILON = 1e-6


def _channels(heads: slice, dim: int) -> slice:
    return slice(heads.start * dim, heads.stop * dim)


class SelfAttention:
    """Qwen2's biases and Qwen3's query and key norms apply when the checkpoint has them."""

    def __init__(
        self, parts: Parts, prefix: str, index: int, *, inputs: int | None = None, first: int = 0
    ) -> None:
        config, dim = parts.config, parts.config.head_dim
        queries, keys = config.heads * dim, config.kv_heads * dim
        own_queries, own_keys = _channels(parts.own_heads, dim), _channels(parts.own_kv_heads, dim)
        q, k, v = (f"{prefix}.{letter}_proj" for letter in "qkv")
        self.qkv = parts.linear(
            {q: queries, k: keys, v: keys},
            inputs or config.hidden_size,
            keep={q: own_queries, k: own_keys, v: own_keys},
        )
        self.output = parts.output_linear(f"{prefix}.o_proj", queries, own_queries)
        norms = None
        if f"{prefix}.q_norm.weight" in parts.weights:
            norms = parts.norm(f"{prefix}.q_norm", dim), parts.norm(f"{prefix}.k_norm", dim)
        self.layer = AttentionLayer(index, config.windows[index], norms, first)

    def __call__(self, x: Tensor, norm: Norm | None, residual: Tensor, attend: Attend) -> Tensor:
        return self.output(attend(self.qkv(x, norm=norm), self.layer), residual=residual)


class LatentAttention:
    """Never expands the cache. Each head's key matrix is applied to its query, and its value
    matrix to its mix of latents, which by linearity gives the same result."""

    def __init__(
        self, parts: Parts, latent: Latent, prefix: str, index: int, *, first: int = 0
    ) -> None:
        config, heads = parts.config, parts.own_heads
        width, rotated, plain, rank = (
            config.hidden_size,
            config.head_dim,
            latent.plain_dim,
            latent.kv_rank,
        )
        self._kernels, self._latent = parts.kernels, latent
        self._heads = torch.arange(heads.stop - heads.start, device=parts.kernels.device)
        # Rotated pairs that stand side by side are moved into two halves.
        pairs = torch.arange(rotated)
        pairs = torch.cat([pairs[::2], pairs[1::2]]) if latent.interleaved else pairs

        self._compress_query, self._query_norm = None, None
        name = f"{prefix}.q_proj"
        if latent.query_rank:
            self._compress_query = parts.linear({f"{prefix}.q_a_proj": latent.query_rank}, width)
            self._query_norm = self._norm(parts, f"{prefix}.q_a_layernorm", latent.query_rank)
            name = f"{prefix}.q_b_proj"
        rows = torch.arange(config.heads * (plain + rotated)).view(config.heads, -1)
        own = rows[heads][:, torch.cat([torch.arange(plain), plain + pairs])].flatten()
        self._query = parts.linear(
            {name: rows.numel()}, latent.query_rank or width, keep={name: own}
        )

        name, order = f"{prefix}.kv_a_proj_with_mqa", torch.cat([torch.arange(rank), rank + pairs])
        self._compress_kv = parts.linear({name: rank + rotated}, width, keep={name: order})
        self._kv_norm = self._norm(parts, f"{prefix}.kv_a_layernorm", rank)
        expand = parts.weights.read_floats(
            f"{prefix}.kv_b_proj.weight", config.heads * (plain + latent.value_dim), rank
        ).view(config.heads, -1, rank)[heads]
        self._to_latent = parts.kernels.pack_group(expand[:, :plain].mT, parts.dtype)
        self._to_value = parts.kernels.pack_group(expand[:, plain:], parts.dtype)
        self._output = parts.output_linear(
            f"{prefix}.o_proj", config.heads * latent.value_dim, _channels(heads, latent.value_dim)
        )
        self._layer = AttentionLayer(index, first=first)

    def __call__(self, x: Tensor, norm: Norm | None, residual: Tensor, attend: Attend) -> Tensor:
        latent, tokens, count = self._latent, len(x), len(self._heads)
        heads = self._heads.repeat(tokens, 1)
        if self._compress_query:
            queries = self._query(self._compress_query(x, norm=norm), norm=self._query_norm)
        else:
            queries = self._query(x, norm=norm)
        by_head = queries.view(tokens * count, self._query.outputs // count)
        plain, rotated = by_head.tensor_split([latent.plain_dim], 1)
        absorbed = torch.cat([self._to_latent(plain.contiguous(), heads), rotated], 1)
        kv, rotated_key = self._compress_kv(x, norm=norm).tensor_split([latent.kv_rank], 1)
        kv = self._kernels.rms_norm(kv.contiguous(), self._kv_norm)
        qkv = torch.cat([absorbed.view(tokens, count * absorbed.shape[1]), kv, rotated_key], 1)
        mixed = attend(qkv, self._layer).view(tokens * count, latent.kv_rank)
        values = self._to_value(mixed, heads).view(tokens, count * latent.value_dim)
        return self._output(values, residual=residual)

    @staticmethod
    def _norm(parts: Parts, name: str, width: int) -> Norm:
        return Norm(parts.vector(f"{name}.weight", width), _LATENT_NORM_EPSILON)

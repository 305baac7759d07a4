"""The blocks of a decoder layer."""

from torch import Tensor

from specdecode_kernels.interface import Attend, AttentionLayer, Norm
from specdecode_runtime.models.parts import Parts
from specdecode_runtime.models.stages import Stages


class SelfAttention:
    """Qwen2's biases and Qwen3's query and key norms apply when the checkpoint has them."""

    def __init__(
        self, parts: Parts, prefix: str, index: int, *, inputs: int | None = None, first: int = 0
    ) -> None:
        config = parts.config
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self._qkv = parts.linear(
            {f"{prefix}.q_proj": queries, f"{prefix}.k_proj": keys, f"{prefix}.v_proj": keys},
            inputs or config.hidden_size,
        )
        self._output = parts.linear({f"{prefix}.o_proj": config.hidden_size}, queries)
        norms = None
        if f"{prefix}.q_norm.weight" in parts.weights:
            norms = (
                parts.norm(f"{prefix}.q_norm", config.head_dim),
                parts.norm(f"{prefix}.k_norm", config.head_dim),
            )
        self._layer = AttentionLayer(index, config.windows[index], norms, first)

    def __call__(self, x: Tensor, norm: Norm | None, residual: Tensor, attend: Attend) -> Tensor:
        return self._output(attend(self._qkv(x, norm=norm), self._layer), residual=residual)


class Mlp:
    def __init__(self, parts: Parts, prefix: str) -> None:
        outer, inner = parts.config.hidden_size, parts.config.intermediate_size
        self._gate_and_up = parts.linear(
            {f"{prefix}.gate_proj": inner, f"{prefix}.up_proj": inner}, outer, gated=True
        )
        self._down = parts.linear({f"{prefix}.down_proj": outer}, inner)

    def __call__(self, x: Tensor, norm: Norm) -> Tensor:
        return self._down(self._gate_and_up(x, norm=norm), residual=x)


class DecoderLayer:
    def __init__(
        self, parts: Parts, prefix: str, index: int, *, first: int = 0, input_norm: bool = True
    ) -> None:
        self._attention_norm = parts.norm(f"{prefix}.input_layernorm") if input_norm else None
        self._attention = SelfAttention(parts, f"{prefix}.self_attn", index, first=first)
        self._mlp_norm = parts.norm(f"{prefix}.post_attention_layernorm")
        self._mlp = Mlp(parts, f"{prefix}.mlp")

    def stages(self, hidden: Tensor, attend: Attend) -> Stages[Tensor]:
        hidden = self._attention(hidden, self._attention_norm, hidden, attend)
        yield
        return self._mlp(hidden, self._mlp_norm)

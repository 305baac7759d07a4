"""Reads config.json, in the styles of transformers 4 and 5."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specdecode_control.failures import LoadError, Reason
from specdecode_kernels.block_scaled import BLOCK
from specdecode_runtime.checkpoint.families import FAMILIES, Experts, Family, Latent, Multipliers
from specdecode_runtime.checkpoint.source import CONFIG_FILE, read_json


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    """Under latent attention, the rotated part alone."""
    norm_epsilon: float
    max_positions: int
    rope: dict[str, Any]
    """Always has `rope_type` and `rope_theta`."""
    windows: tuple[int, ...]
    """Each layer's sliding window, or zero."""
    tied_embeddings: bool
    dtype: str | None
    experts: Experts | None
    latent: Latent | None
    multipliers: Multipliers

    @property
    def layers(self) -> int:
        return len(self.windows)


def read_config(folder: Path) -> ModelConfig:
    raw = read_json(folder / CONFIG_FILE)
    return parse_config(raw, _family(raw), folder / CONFIG_FILE)


def parse_config(raw: dict[str, Any], family: Family, path: Path) -> ModelConfig:
    _refuse_unsupported(raw)
    try:
        return _parse(raw, family)
    except KeyError as error:
        raise LoadError(Reason.MODEL_UNREADABLE, f"{path} has no {error}") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise LoadError(Reason.MODEL_UNREADABLE, f"{path} is not valid: {error}") from None


def _family(raw: dict[str, Any]) -> Family:
    names = raw.get("architectures") or [f"{str(raw.get('model_type')).title()}ForCausalLM"]
    if names[0] not in FAMILIES:
        raise LoadError(
            Reason.MODEL_UNSUPPORTED,
            f"the architecture {names[0]} is not supported; these are: {', '.join(FAMILIES)}",
        )
    return FAMILIES[names[0]]


def _unsupported_method(quantization: Any) -> str | None:
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if method != "fp8":
        return str(method or quantization)
    if (size := quantization.get("weight_block_size")) != [BLOCK, BLOCK]:
        return f"fp8 in blocks of {size}" if size else "fp8 with no blocks"
    if quantization.get("activation_scheme", "dynamic") != "dynamic":
        return "fp8 with fixed activation scales"
    return None


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    quantization = raw.get("quantization_config") or raw.get("quantization")
    if quantization and (method := _unsupported_method(quantization)):
        raise LoadError(
            Reason.MODEL_UNSUPPORTED,
            f"checkpoints quantized with {method} are not supported; use one in fp8 with blocks "
            f"of {BLOCK} x {BLOCK}, or the unquantized one with int8 quantization",
        )
    if (activation := raw.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise LoadError(Reason.MODEL_UNSUPPORTED, f"the activation {activation} is not supported")
    if (share := _rope(raw).get("partial_rotary_factor", raw.get("partial_rotary_factor"))) not in (
        None,
        1,
    ):
        raise LoadError(Reason.MODEL_UNSUPPORTED, f"partial_rotary_factor {share} is not supported")


def _parse(raw: dict[str, Any], family: Family) -> ModelConfig:
    hidden_size, heads = int(raw["hidden_size"]), int(raw["num_attention_heads"])
    kv_heads = int(raw.get("num_key_value_heads") or heads)
    if heads % kv_heads:
        raise ValueError(f"{heads} attention heads cannot share {kv_heads} KV heads")
    max_positions = int(raw.get("max_position_embeddings") or family.max_positions)
    rope = {"rope_theta": family.rope_theta} | _rope(raw)
    if rope["rope_type"] in ("llama3", "yarn"):
        original = raw.get("original_max_position_embeddings", max_positions)
        original = rope.setdefault("original_max_position_embeddings", original)
        rope["factor"] = rope.get("factor") or max_positions / original
        if rope["rope_type"] == "yarn":  # Qwen's cards add YaRN and leave the limit as it was.
            max_positions = max(max_positions, int(original * rope["factor"]))
    head_dim = raw.get("head_dim") or family.head_dim or hidden_size // heads
    return ModelConfig(
        vocab_size=int(raw["vocab_size"]),
        hidden_size=hidden_size,
        intermediate_size=int(raw["intermediate_size"]),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=int(raw["qk_rope_head_dim"] if family.latent else head_dim),
        norm_epsilon=float(raw.get("rms_norm_eps", 1e-6)),
        max_positions=max_positions,
        rope=rope,
        windows=_windows(raw, family),
        tied_embeddings=bool(raw.get("tie_word_embeddings", False)),
        dtype=raw.get("dtype") or raw.get("torch_dtype"),
        experts=family.experts(raw) if family.experts else None,
        latent=family.latent(raw) if family.latent else None,
        multipliers=family.multipliers(raw),
    )


def _rope(raw: dict[str, Any]) -> dict[str, Any]:
    rope = dict(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    rope.setdefault("rope_type", rope.get("type", "default"))
    theta = (raw.get("rope_parameters") or {}).get("rope_theta") or raw.get("rope_theta")
    return {"rope_theta": theta} | rope if theta else rope


def _windows(raw: dict[str, Any], family: Family) -> tuple[int, ...]:
    layers = int(raw["num_hidden_layers"])
    window = int(raw.get("sliding_window", family.sliding_window) or 0)
    opted_out = family.window_is_opt_in and not raw.get("use_sliding_window")
    if family.sliding_window is None or opted_out:
        return (0,) * layers
    if kinds := raw.get("layer_types"):
        return tuple(window if kind == "sliding_attention" else 0 for kind in kinds[:layers])
    first = (
        raw.get("max_window_layers", 28) if family.window_is_opt_in and not family.experts else 0
    )
    return tuple(window if layer >= first else 0 for layer in range(layers))

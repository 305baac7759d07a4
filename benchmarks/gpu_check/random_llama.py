"""Writes a Llama checkpoint of random bf16 weights, a layer at a time."""

import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file

Shapes = dict[str, tuple[int, ...]]


def _layer(config: dict[str, int], index: int) -> Shapes:
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes: Shapes = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    return {f"model.layers.{index}.{name}": shape for name, shape in shapes.items()}


def write_llama(folder: Path, config: dict[str, int], device: torch.device) -> int:
    """Gives the bytes that one step must read, which leave out the embedding."""
    table = config["vocab_size"], config["hidden_size"]
    shards: list[Shapes] = [
        {"model.embed_tokens": table},
        {"lm_head": table, "model.norm": table[1:]},
        *(_layer(config, index) for index in range(config["num_hidden_layers"])),
    ]
    folder.mkdir()
    files = {}
    for index, shapes in enumerate(shards):
        tensors = {}
        for name, shape in shapes.items():
            tensor = torch.ones(shape, dtype=torch.bfloat16, device=device)
            tensors[f"{name}.weight"] = (tensor.normal_(0, 0.02) if shape[1:] else tensor).cpu()
        save_file(tensors, folder / f"{index}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(tensors, f"{index}.safetensors")
    named = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(named | config))
    index_file = folder / "model.safetensors.index.json"
    index_file.write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return sum(2 * math.prod(shape) for shapes in shards[1:] for shape in shapes.values())

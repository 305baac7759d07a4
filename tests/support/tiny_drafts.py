"""Drafts of every kind for the EAGLE fixture's target, an 8-layer Llama."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from engines import NGRAM, model_draft
from tiny_models import write_noisy_copy

FIXTURE = Path(__file__).parents[1] / "fixtures" / "eagle"
TARGET = FIXTURE / "target"
VOCAB = 256
FEATURE_DRAFTS = ["eagle", "eagle3", "multi-layer"]
MODEL_DRAFTS = ["standalone", *FEATURE_DRAFTS]
ALL_DRAFTS = ["ngram", *MODEL_DRAFTS, "token map", "merged standalone", "merged eagle3"]

_STEP_MATRICES = {
    "eh_proj": (64, 128),
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64),
    "mlp.gate_proj": (128, 64),
    "mlp.up_proj": (128, 64),
    "mlp.down_proj": (64, 128),
}
_STEP_NORMS = ["enorm", "hnorm", "input_layernorm", "post_attention_layernorm", "final_layernorm"]


def write_multi_layer(folder, steps=3):
    folder.mkdir()
    shutil.copy(FIXTURE / "eagle" / "config.json", folder)
    generator, tensors = torch.Generator().manual_seed(0), {}
    for step in range(steps):
        for name, shape in (_STEP_MATRICES | dict.fromkeys(_STEP_NORMS, 64)).items():
            noise = 0.15 * torch.randn(shape, generator=generator)
            tensors[f"model.mtp.layers.{step}.{name}.weight"] = noise + (name in _STEP_NORMS)
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_drafts(folder):
    small = write_noisy_copy(TARGET, folder / "small")
    (folder / "even.json").write_text(json.dumps(list(range(0, VOCAB, 2))))
    return {
        "ngram": NGRAM,
        "standalone": model_draft("STANDALONE", small),
        "eagle": model_draft("EAGLE", FIXTURE / "eagle"),
        "eagle3": model_draft("EAGLE3", FIXTURE / "eagle3"),
        "multi-layer": model_draft("EAGLE", write_multi_layer(folder / "mtp"), multi_layer=True),
        "token map": model_draft("STANDALONE", small, token_map=str(folder / "even.json")),
        "merged standalone": model_draft("STANDALONE", small, merged=True, quantization="int8"),
        "merged eagle3": model_draft("EAGLE3", FIXTURE / "eagle3", merged=True),
    }

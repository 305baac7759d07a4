"""Layouts that the fixture lacks, against their formulas written out with no cache or shift."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import scaled_dot_product_attention, silu
from transformers import AutoModelForCausalLM

from engines import CHAIN, job, model_draft, prompt_of, record_trees, run_one, start
from tiny_drafts import FIXTURE, TARGET, VOCAB, add_next_token_layer
from tiny_models import edit_config, edit_weights, write_model

PROMPT = prompt_of(11, vocab=VOCAB)


@pytest.fixture(scope="module")
def target():
    model = AutoModelForCausalLM.from_pretrained(TARGET).requires_grad_(False)
    model.model.norm = torch.nn.Identity()  # So that the last state comes un-normed.
    model.states = [
        h[0] for h in model(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states
    ]
    return model


class Formulas:
    def __init__(self, folder, theta):
        self.w, self.theta = load_file(f"{folder}/model.safetensors"), theta

    def linear(self, name, x):
        return x @ self.w[f"{name}.weight"].T

    def norm(self, name, x):
        return x * (x.square().mean(-1, True) + 1e-5).rsqrt() * self.w[f"{name}.weight"]

    def block(self, name, x, residual):
        q, k, v = (
            self.linear(f"{name}.self_attn.{part}_proj", x).view(len(x), -1, 16).transpose(0, 1)
            for part in "qkv"
        )
        angles = torch.arange(len(x))[:, None] * self.theta ** (-torch.arange(8) / 8)
        turn = torch.polar(torch.ones(1), angles)
        q, k = (
            torch.view_as_real(torch.complex(*h.chunk(2, -1)) * turn).flatten(2) for h in (q, k)
        )
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        hidden = residual + self.linear(
            f"{name}.self_attn.o_proj", mixed.transpose(0, 1).flatten(1)
        )
        x = self.norm(f"{name}.post_attention_layernorm", hidden)
        inner = silu(self.linear(f"{name}.mlp.gate_proj", x)) * self.linear(
            f"{name}.mlp.up_proj", x
        )
        return hidden + self.linear(f"{name}.mlp.down_proj", inner)


def first_chain(draft, target=TARGET):
    engine, one = start(target, draft, CHAIN), job(PROMPT, 6)
    trees = record_trees(engine)
    root = run_one(engine, one).tokens[0]
    return [*PROMPT, root], trees[one.id, len(PROMPT) + 1]


def assert_step(tree, step, logits, offsets=None):
    share, best = logits.softmax(0).max(0)
    assert tree.tokens[step] == best + (0 if offsets is None else offsets[best])
    before = tree.probabilities[step - 1] if step else 1
    assert tree.probabilities[step] / before == pytest.approx(float(share), abs=1e-3)


def test_step_j_of_a_multi_layer_draft_uses_layer_j(drafts, target):
    draft = drafts["multi-layer"]
    f, (text, tree) = Formulas(draft.source, 50000.0), first_chain(draft)
    for step in range(3):
        name = f"model.mtp.layers.{step}"
        embedded = target.model.embed_tokens(torch.tensor(text[step + 1 :]))
        halves = [f.norm(f"{name}.enorm", embedded), f.norm(f"{name}.hnorm", target.states[-1])]
        x = f.linear(f"{name}.eh_proj", torch.cat(halves, 1))
        hidden = f.block(name, f.norm(f"{name}.input_layernorm", x), x)
        assert_step(tree, step, target.lm_head(f.norm(f"{name}.final_layernorm", hidden[-1])))
        text.append(tree.tokens[step])


@pytest.mark.parametrize(
    "flag", ["norm_before_residual", "norm_before_fc", "fc_norm", "norm_output", "no head norm"]
)
def test_each_eagle3_flag(tmp_path, target, flag):
    folder = shutil.copytree(FIXTURE / "eagle3", tmp_path / "draft")
    extra = {
        "norm_before_fc": {"input_norm.weight": torch.linspace(0.5, 2, 192)},
        "fc_norm": {f"fc_norm.{tap}.weight": torch.linspace(tap, 2, 64) for tap in range(3)},
    }
    edit_weights(folder, lambda tensors: tensors.update(extra.get(flag, {})))
    if flag == "no head norm":  # SpecForge's meaning of the key.
        edit_config(folder, norm_output=False)
    else:
        decoder = json.loads((folder / "config.json").read_text())
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": decoder}
        (folder / "config.json").write_text(json.dumps(config | {flag: True}))

    f, (text, tree) = Formulas(folder, 10000.0), first_chain(model_draft("EAGLE3", folder))
    taps = [target.states[layer] for layer in (2, 4, 5)]
    if flag == "fc_norm":
        taps = [f.norm(f"fc_norm.{index}", tap) for index, tap in enumerate(taps)]
    joined = torch.cat(taps, 1)
    features = f.linear("fc", f.norm("input_norm", joined) if flag == "norm_before_fc" else joined)
    for step in range(3):
        embedded = target.model.embed_tokens(torch.tensor(text[1:]))
        normed = f.norm("midlayer.hidden_norm", features)
        x = torch.cat([f.norm("midlayer.input_layernorm", embedded), normed], 1)
        hidden = f.block("midlayer", x, normed if flag == "norm_before_residual" else features)[-1]
        for_head = hidden if flag == "no head norm" else f.norm("norm", hidden)
        assert_step(tree, step, f.linear("lm_head", for_head), f.w["d2t"])
        features = torch.cat([features, (for_head if flag == "norm_output" else hidden)[None]])
        text.append(tree.tokens[step])


def test_deepseeks_mtp_layer_drafts_from_the_targets_own_checkpoint(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(write_model(tmp_path, "deepseek_v3"))
    body = model.requires_grad_(False).model
    features = body(torch.tensor([PROMPT])).last_hidden_state[0]
    f = Formulas(add_next_token_layer(tmp_path), theta=None)
    text, tree = first_chain(model_draft("EAGLE", tmp_path), tmp_path)
    body.layers, body.norm = body.layers[2:], torch.nn.Identity()  # The MTP block is its copy.
    for step in range(3):
        embedded = body.embed_tokens(torch.tensor(text[1:]))
        halves = [
            f.norm("model.layers.3.enorm", embedded),
            f.norm("model.layers.3.hnorm", features),
        ]
        x = f.linear("model.layers.3.eh_proj", torch.cat(halves, 1))
        hidden = body(inputs_embeds=x[None], use_cache=False).last_hidden_state[0, -1]
        hidden = f.norm("model.layers.3.shared_head.norm", hidden)
        assert_step(tree, step, model.lm_head(hidden))
        features = torch.cat([features, hidden[None]])
        text.append(tree.tokens[step])

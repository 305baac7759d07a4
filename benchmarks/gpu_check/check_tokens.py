"""The same tokens alone or in a batch, with a draft or none, and with graphs on or off."""

from dataclasses import replace
from pathlib import Path

import torch

from engines import TREE, job, model_draft, prompt_of, run, use
from specdecode_runtime.engine.config import EngineConfig
from specdecode_runtime.engine.engine import Engine
from specdecode_runtime.engine.messages import Sampling
from tiny_models import write_model, write_noisy_copy

_WIDE = {"hidden_size": 256, "intermediate_size": 1536, "max_position_embeddings": 2048}
_MODELS = {
    "llama": _WIDE | {"num_attention_heads": 8, "head_dim": 128},
    "deepseek_v3": _WIDE
    | {
        "moe_intermediate_size": 128,
        "q_lora_rank": 128,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "head_dim": 64,
        "v_head_dim": 128,
    },
}
_SAMPLINGS = Sampling(), Sampling(temperature=0.8, top_k=50, top_p=0.95, seed=1)


def check(device: torch.device, folder: Path) -> list[str]:
    if device.type == "cpu":
        return _compare(device, folder / "llama", "llama", {"num_hidden_layers": 1}, [2, 3], 3)
    lengths = [1, 7, 60, 250, 251, 700, 1500, *range(20, 33)]
    return [
        failure
        for family, shape in _MODELS.items()
        for failure in _compare(device, folder / family, family, shape, lengths, 48)
    ]


def _compare(
    device: torch.device,
    folder: Path,
    family: str,
    shape: dict[str, int],
    lengths: list[int],
    tokens: int,
) -> list[str]:
    target = write_model(folder / "target", family, dtype="bfloat16", **shape)
    draft = model_draft("STANDALONE", write_noisy_copy(target, folder / "draft", 0.003))
    config = EngineConfig(
        folder=target,
        device="cuda" if device.type == "cuda" else "cpu",
        kernel_backend="triton",
        max_total_tokens=len(lengths) * (max(lengths) + 128),
        max_running_requests=len(lengths),
        context_length=max(lengths) + 64,
        prefix_cache=False,
    )
    # Logprobs show a single changed bit.
    jobs = [
        job(prompt_of(length, index), tokens, sampling=_SAMPLINGS[index % 2], logprobs=0)
        for index, length in enumerate(lengths)
    ]
    plain = Engine(replace(config, cuda_graphs=False, overlap_schedule=False))
    expected = [run(plain, [each])[0] for each in jobs]
    fast = Engine(replace(config, cuda_graphs=True, overlap_schedule=True))

    failures = []
    for name, engine, drafts in [
        ("graphs and overlap on, no draft", fast, False),
        ("graphs and overlap on, a draft tree", fast, True),
        ("graphs and overlap off, a draft tree", plain, True),
    ]:
        if drafts:
            use(engine, draft, replace(TREE, steps=min(TREE.steps, tokens - 2)))
        outputs = run(engine, jobs)
        same = sum(
            (ours.tokens, ours.logprobs) == (alone.tokens, alone.logprobs)
            for ours, alone in zip(outputs, expected, strict=True)
        )
        accepted = sum(output.accepted for output in outputs)
        line = f"{family}, {name}: {same} of {len(jobs)} as when alone, {accepted} drafts accepted"
        print(line, flush=True)
        if same < len(jobs) or (drafts and not accepted) or any(each.error for each in outputs):
            failures.append(line)
    return failures

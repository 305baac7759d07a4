"""What the engine does for a GPU, as far as that shows without one."""

from dataclasses import replace

import pytest
import torch

from engines import TREE, job, model_draft, prompt_of, run, start, use
from pretend_gpu import GPU, PretendGpu
from servers import Server
from specdecode_control.failures import LoadError
from specdecode_runtime.core.config import EngineConfig
from specdecode_runtime.core.messages import SamplingParams
from specdecode_runtime.distributed.groups import Ranks
from specdecode_runtime.engine.engine import Engine
from tiny_drafts import TARGET, add_next_token_layer, write_heads_for
from tiny_families import write_variant
from tiny_models import write_model, write_noisy_copy

SAMPLED = SamplingParams(temperature=0.8, top_k=40, top_p=0.9, seed=3)


@pytest.mark.integration
def test_a_server_with_the_triton_kernels_speculates_and_gives_the_references_tokens(tmp_path):
    folder = write_model(tmp_path / "target", num_hidden_layers=1)
    draft = write_noisy_copy(folder, tmp_path / "draft")
    samplings, prompt = [SamplingParams(), SAMPLED], prompt_of(5)
    jobs = [job(prompt, 6, sampling=each) for each in samplings]
    expected = run(start(folder, kernel_backend="reference"), jobs)

    flags = ["--kernel-backend=triton", "--context-length=64", "--no-speculative-ngram"]
    flags += [f"--speculative-draft-model-path={draft}", "--speculative-num-steps=2"]
    flags += ["--speculative-eagle-topk=2", "--speculative-num-draft-tokens=4"]
    flags += ["--speculative-draft-model-quantization=none", "--skip-tokenizer-init"]
    with Server(folder, *flags) as server:
        for sampling, output in zip(samplings, expected, strict=True):
            fields = {name: getattr(sampling, name) for name in ("temperature", "top_p", "seed")}
            fields |= {"top_k": sampling.top_k, "max_tokens": 6, "ignore_eos": True}
            reply = server.complete(prompt, **fields)
            assert reply.choices[0].token_ids == output.tokens
            assert reply.usage.completion_tokens_details.accepted_prediction_tokens > 0
        stats = server.stats()
    assert (stats.kernel_backend, stats.fallbacks) == ("triton", ())


def on_pretend_gpu(folder, drafts, **settings):
    config = EngineConfig(
        folder=folder, kernel_backend="reference", max_total_tokens=256, overlap_schedule=True
    )
    config = replace(config, **settings)
    biased = replace(SAMPLED, repetition_penalty=1.2, presence_penalty=0.1, logit_bias={5: 1.0})
    extras = {"logprobs": 2, "prompt_logprobs": True, "hidden_states": True}
    with PretendGpu():
        engine = Engine(config, Ranks(GPU))
        assert engine.target.cache.device == GPU
        for draft in drafts:
            use(engine, draft, replace(TREE, steps=2, draft_tokens=3))
            for sampling in (biased, SAMPLED):
                [output] = run(engine, [job([5, 6], 4, sampling=sampling, **extras)])
                assert len(output.tokens) == 4
                assert output.drafted


def test_the_pretend_gpu_refuses_what_a_real_one_would():
    with PretendGpu():
        there, here = torch.ones(2, device=GPU), torch.ones(2)
        assert (there + here.to(GPU))[here.long()].cpu().device != GPU
        for mistake in (lambda: there + here, lambda: here[there.long()], there.numpy):
            with pytest.raises(RuntimeError, match="both devices"):
                mistake()


def test_no_drafter_makes_a_tensor_on_the_wrong_device(tmp_path):
    folder = write_model(tmp_path / "target", num_hidden_layers=1)
    (tmp_path / "even.json").write_text(str(list(range(0, 256, 2))))
    small = model_draft("STANDALONE", folder, token_map=str(tmp_path / "even.json"))
    merged = model_draft("STANDALONE", folder, merged=True)
    on_pretend_gpu(folder, [small, merged, *write_heads_for(folder, tmp_path)])


def test_experts_and_latent_attention_make_no_tensor_on_the_wrong_device(tmp_path):
    folder = add_next_token_layer(write_model(tmp_path, "deepseek_v3"))
    on_pretend_gpu(folder, [model_draft("EAGLE", folder)])


@pytest.mark.parametrize("variant", ["gemma4 with everything", "gpt-oss", "minimax"])
def test_other_families_and_an_fp8_cache_make_no_tensor_on_the_wrong_device(tmp_path, variant):
    folder = write_variant(tmp_path / "target", variant)
    on_pretend_gpu(folder, write_heads_for(folder, tmp_path)[1:2], kv_cache_dtype="fp8_e4m3")


@pytest.mark.parametrize(("device", "chunk"), [("cpu", 512), ("cuda", 2048)])
def test_the_default_prompt_chunk_follows_the_device(device, chunk):
    config = EngineConfig(folder=TARGET)
    assert config.resolved_for(device).prefill_chunk == chunk
    assert replace(config, device=device).prefill_chunk == chunk
    assert replace(config, chunked_prefill_size=9).resolved_for(device).prefill_chunk == 9


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_cuda_where_there_is_none_fails_clearly():
    with pytest.raises(LoadError, match="DeviceUnavailable: the device cuda was asked for, but"):
        Engine(EngineConfig(folder=TARGET, device="cuda"))


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("config", "why"),
    [
        ({"kernel_backend": "reference"}, "the reference kernels have no vendor matmul"),
        ({"kernel_backend": "triton", "quantization": "int8"}, "int8 weights have no vendor"),
    ],
)
def test_giving_up_determinism_for_nothing_is_refused(config, why):
    with pytest.raises(LoadError, match=f"--no-deterministic would change nothing: {why}"):
        start(TARGET, deterministic=False, **config)


@pytest.mark.usefixtures("interpreted")
def test_w8a8_is_refused_by_the_gpus_kernels():
    with pytest.raises(LoadError, match="w8a8_int8 has kernels only for a CPU"):
        start(TARGET, kernel_backend="triton", quantization="w8a8_int8")


def test_a_cache_that_does_not_fit_names_the_flag(monkeypatch):
    def too_large(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("specdecode_runtime.runner.target.KvStorage", too_large)
    with pytest.raises(
        LoadError, match=r"OutOfMemory: .*1024 tokens .* does not fit.*--max-total-tokens"
    ):
        start(TARGET)

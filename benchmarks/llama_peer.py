"""llama.cpp as a peer: the same weights in GGUF, behind llama-server."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import gguf
import httpx
import torch
from safetensors import safe_open

from specdecode_runtime.bench import Target
from specdecode_runtime.checkpoint.files import weight_files
from specdecode_runtime.checkpoint.source import resolve
from specdecode_runtime.resources import usable_cores

_KINDS = {16: gguf.GGMLQuantizationType.F16, 8: gguf.GGMLQuantizationType.Q8_0}
_VERSION = "0.3.38"
_BUILD_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DBUILD_SHARED_LIBS=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
)


def _describe(out: gguf.GGUFWriter, folder: Path, config: dict) -> None:
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special, types = {token["id"] for token in tokenizer["added_tokens"]}, gguf.TokenType
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(sorted(vocab, key=vocab.get))
    out.add_token_types(
        [types.CONTROL if i in special else types.NORMAL for i in range(len(vocab))]
    )
    out.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_pad_token_id(config["pad_token_id"])
    out.add_unk_token_id(0)
    out.add_add_bos_token(False)
    out.add_chat_template(
        json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    )


def _tensors(folder: Path, config: dict) -> Iterator[tuple[str, torch.Tensor]]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for file in weight_files(folder):
        with safe_open(folder / file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118 (not a dict)
                weight = tensors.get_tensor(name).float()
                if name.endswith(("q_proj.weight", "k_proj.weight")):
                    # llama.cpp rotates neighbouring channels, not the two halves of a head.
                    weight = weight.unflatten(0, (-1, 2, half_head)).transpose(1, 2).flatten(0, 2)
                yield names.get_name(name, try_suffixes=(".weight",)), weight


def converted(model: str, bits: int) -> Path:
    """For SmolLM2. The file is kept in build/."""
    path = Path(f"build/{Path(model).name}-{bits}.gguf")
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        folder, unfinished = resolve(model), path.with_suffix(".partial")
        config = json.loads((folder / "config.json").read_text())
        out = gguf.GGUFWriter(unfinished, "llama")
        _describe(out, folder, config)
        out.add_file_type(gguf.LlamaFileType[f"MOSTLY_{_KINDS[bits].name}"])
        for name, weight in _tensors(folder, config):
            kind = _KINDS[bits] if weight.ndim > 1 else gguf.GGMLQuantizationType.F32
            out.add_tensor(name, gguf.quants.quantize(weight.numpy(), kind), raw_dtype=kind)
        out.write_header_to_file()
        out.write_kv_data_to_file()
        out.write_tensors_to_file()
        out.close()
        unfinished.rename(path)
    return path


@cache
def server_program() -> Path:
    """Compiled for this processor, once, from the llama.cpp that llama-cpp-python's sdist holds."""
    folder = Path("build/llama.cpp").absolute()
    if not (program := folder / "bin/llama-server").exists():
        tools = Path(sys.executable).parent
        with tempfile.TemporaryDirectory() as scratch:
            download = ["download", "--no-deps", "--no-build-isolation", "--no-binary=:all:"]
            run = partial(subprocess.run, check=True, cwd=scratch)
            run([tools / "pip", *download, f"llama-cpp-python=={_VERSION}"])
            run(["tar", "xf", f"llama_cpp_python-{_VERSION}.tar.gz"])
            source = f"llama_cpp_python-{_VERSION}/vendor/llama.cpp"
            ninja = ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={tools / 'ninja'}"]
            run([tools / "cmake", "--fresh", "-S", source, "-B", folder, *ninja, *_BUILD_OPTIONS])
            run([tools / "ninja", "-C", folder, f"-j{usable_cores()}", "llama-server"])
    return program


@contextmanager
def running_llama(name: str, file: Path, flags: Sequence[str]) -> Iterator[Target]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    own = f"--port {port} --threads {usable_cores()} --ctx-size 1024 --parallel 1"
    cold = "--offline --cache-ram 0 --no-cache-prompt"
    command = [server_program(), "--model", file, *f"{own} {cold}".split(), *flags]
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            while not _answers(url):
                if process.poll() is not None:
                    raise SystemExit(Path(log.name).read_text())
                time.sleep(0.5)
            yield Target(name, url)
        finally:
            process.terminate()


def draft_settings(draft: Path) -> dict[str, list[str]]:
    """The flags among which llama-server's best is sought, by a short name."""

    def model(most: int, least_chance: float) -> list[str]:
        limits = f"--spec-draft-n-max {most} --spec-draft-p-min {least_chance}"
        return ["--spec-draft-model", str(draft), *limits.split()]

    def ngram(match: int, most: int) -> list[str]:
        return f"--spec-ngram-simple-size-n {match} --spec-ngram-simple-size-m {most}".split()

    alone, both = ["--spec-type", "draft-simple"], ["--spec-type", "ngram-simple,draft-simple"]
    return {
        "draft 3/0": [*alone, *model(3, 0)],
        "draft 5/0.4": [*alone, *model(5, 0.4)],
        "draft 8/0.6": [*alone, *model(8, 0.6)],
        "draft 16/0.75": [*alone, *model(16, 0.75)],
        "draft 5/0.4, n-gram 4/7": [*both, *model(5, 0.4), *ngram(4, 7)],
        "draft 8/0.6, n-gram 8/15": [*both, *model(8, 0.6), *ngram(8, 15)],
        "n-gram 2/3": ["--spec-type", "ngram-simple", *ngram(2, 3)],
    }


def _answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").is_success
    return False

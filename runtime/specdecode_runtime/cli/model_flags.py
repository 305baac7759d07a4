"""The flags that choose a model and size its engine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from specdecode_control.failures import LoadError, Reason
from specdecode_kernels.specs import Rounding
from specdecode_runtime.core.config import CPU_PREFILL_CHUNK, GPU_PREFILL_CHUNK, EngineConfig
from specdecode_runtime.server.text.prompt.template_file import read_template


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    model_path: Annotated[
        str, Option("--model-path", "--model", help="A hub name, or a checkpoint's folder.")
    ]
    chat_template: Annotated[
        Path | None, Option(help="A Jinja file that replaces the checkpoint's chat template.")
    ] = None
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        Option(help="Of the weights. auto follows the checkpoint."),
    ] = EngineConfig.dtype
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8_e4m3"],
        Option(help="Of the model's keys and values. auto follows --dtype."),
    ] = EngineConfig.kv_cache_dtype
    quantization: Annotated[
        Rounding, Option(help="Quantizes the weights as they load; w8a8_int8 their inputs too.")
    ] = EngineConfig.quantization
    context_length: Annotated[
        int | None, Option(min=2, help="The longest prompt plus output.  [default: the model's]")
    ] = None
    device: Annotated[
        Literal["auto", "cpu", "cuda"], Option(help="auto takes a GPU if there is one.")
    ] = EngineConfig.device
    kernel_backend: Annotated[
        Literal["auto", "cpu", "reference", "triton", "sgl"],
        Option(help="auto takes triton on a GPU, and cpu elsewhere."),
    ] = EngineConfig.kernel_backend
    no_deterministic: Annotated[
        bool,
        Option(
            "--no-deterministic",
            help="Takes vendor matmuls and all-reduce. A near-tie may then depend on the batch.",
        ),
    ] = False
    threads: Annotated[
        int | None,
        Option(min=1, max=1024, help="CPU threads of a rank.  [default: its share of the cores]"),
    ] = None
    max_running_requests: Annotated[int, Option(min=1, help="The most sequences in a batch.")] = (
        EngineConfig.max_running_requests
    )
    max_total_tokens: Annotated[
        int | None, Option(min=1, help="The KV cache's size.  [default: by the memory at hand]")
    ] = None
    page_size: Annotated[int, Option(min=1, help="Tokens in a page of the KV cache.")] = (
        EngineConfig.page_size
    )
    chunked_prefill_size: Annotated[
        int | None,
        Option(
            min=1,
            help="The most prompt tokens in one step.  "
            f"[default: {GPU_PREFILL_CHUNK} on a GPU, {CPU_PREFILL_CHUNK} on a CPU]",
        ),
    ] = EngineConfig.chunked_prefill_size
    disable_radix_cache: Annotated[
        bool, Option("--disable-radix-cache", help="Turns the prefix cache off.")
    ] = False
    overlap_schedule: Annotated[
        bool | None,
        Option(
            "--enable-overlap-schedule/--disable-overlap-schedule",
            help="Plans each step while the one before it runs.  [default: on a GPU]",
            show_default=False,
        ),
    ] = EngineConfig.overlap_schedule
    disable_cuda_graph: Annotated[
        bool, Option("--disable-cuda-graph", help="Launches each of a GPU's kernels on its own.")
    ] = False

    def template_source(self, *, unused_with: str | None) -> str | None:
        """`unused_with` names a flag that was given and that leaves no use for a template."""
        if self.chat_template is None:
            return None
        if unused_with:
            problem = f"--chat-template has no effect with {unused_with}"
            raise LoadError(Reason.INVALID_SETTINGS, problem)
        return read_template(self.chat_template)

    def engine_config(self) -> EngineConfig:
        if self.disable_cuda_graph and self.device == "cpu":
            problem = "--disable-cuda-graph has no effect with --device cpu, which has no graphs"
            raise LoadError(Reason.INVALID_SETTINGS, problem)
        return EngineConfig(
            folder=Path(self.model_path),
            dtype=self.dtype,
            kv_cache_dtype=self.kv_cache_dtype,
            quantization=self.quantization,
            context_length=self.context_length,
            device=self.device,
            kernel_backend=self.kernel_backend,
            deterministic=not self.no_deterministic,
            threads=self.threads,
            max_running_requests=self.max_running_requests,
            max_total_tokens=self.max_total_tokens,
            page_size=self.page_size,
            chunked_prefill_size=self.chunked_prefill_size,
            prefix_cache=not self.disable_radix_cache,
            overlap_schedule=self.overlap_schedule,
            cuda_graphs=not self.disable_cuda_graph,
        )

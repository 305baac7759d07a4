"""What an engine is started with. Drafts and the policy are set while it runs."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from specdecode_control.drafts import Draft
from specdecode_kernels.specs import Rounding
from specdecode_runtime.core.parallelism import Parallelism

MAX_GRAPH_TOKENS = 512
"""No CUDA graph holds a larger pass, which takes longer than launching its kernels does."""

CPU_PREFILL_CHUNK = 512
GPU_PREFILL_CHUNK = 2048
"""Even a matrix of 4,096 outputs then has about four tiles for each multiprocessor of an H100."""


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    folder: Path
    eos_token_ids: tuple[int, ...] = ()
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """Of the weights. `auto` follows the checkpoint."""
    kv_cache_dtype: Literal["auto", "fp8_e4m3"] = "auto"
    """Of the target's keys and values. `auto` is `dtype`."""
    quantization: Rounding = "none"
    context_length: int | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    kernel_backend: Literal["auto", "cpu", "reference", "triton", "sgl"] = "auto"
    deterministic: bool = True
    """False takes vendor matmuls and all-reduce, whose results depend on the batch."""
    threads: int | None = None
    """By default, the cores that the cgroup allows, shared among the node's ranks."""
    max_running_requests: int = 64
    max_total_tokens: int | None = None
    """The KV cache's size. By default it follows the memory at hand, and on a GPU the drafts."""
    first_drafts: tuple[Draft, ...] = ()
    """Those that will be loaded at once. A GPU's cache leaves room for them from the start."""
    gpu_memory_share: float = 1.0
    """Of a GPU's free memory, what the cache and the drafts may take."""
    page_size: int = 16
    chunked_prefill_size: int | None = None
    """The most prompt tokens in one step. `prefill_chunk` has the default."""
    prefix_cache: bool = True
    overlap_schedule: bool | None = None
    """Plans each step while the one before it runs. By default, on a GPU."""
    cuda_graphs: bool = True
    """On a GPU, replays the passes that fit a recorded size."""
    parallelism: Parallelism = field(default_factory=Parallelism)
    draft_load_timeout: float = 3600
    """Seconds in which new drafts must download and load."""
    timeline_folder: Path | None = None
    """Gets a trace of each rank's computing and waiting."""

    @property
    def prefill_chunk(self) -> int:
        """Until `resolved_for` is called, the device `auto` counts as a GPU, which needs more."""
        return self._prefill_chunk(on_gpu=self.device != "cpu")

    def resolved_for(self, device_type: str) -> Self:
        """With the prompt chunk of the device that the engine has been given."""
        return replace(self, chunked_prefill_size=self._prefill_chunk(on_gpu=device_type == "cuda"))

    def _prefill_chunk(self, *, on_gpu: bool) -> int:
        return self.chunked_prefill_size or (GPU_PREFILL_CHUNK if on_gpu else CPU_PREFILL_CHUNK)

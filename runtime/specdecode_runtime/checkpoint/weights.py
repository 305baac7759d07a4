"""Reads a checkpoint's tensors one at a time, so that only the packed copy stays in memory."""

import math
from pathlib import Path
from types import TracebackType
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from specdecode_control.failures import LoadError, Reason
from specdecode_runtime.checkpoint.source import weight_files

FLOAT_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Weights:
    """Shows a progress bar on a terminal while it is open."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for file in weight_files(folder):
            self._list(folder / file)
        self._unread = set(self.shapes)

    def __enter__(self) -> Self:
        total = sum(math.prod(shape) for shape in self.shapes.values())
        self._progress = tqdm(
            desc="Loading weights", total=total, unit="", unit_scale=True, leave=False, disable=None
        )
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._progress.close()

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise LoadError(Reason.MODEL_UNREADABLE, f"{self._folder} has no tensor {name}")
        if self.shapes[name] != shape:
            raise LoadError(
                Reason.MODEL_UNREADABLE,
                f"{name} in {self._folder} has shape {list(self.shapes[name])}, "
                f"but the config calls for {list(shape)}",
            )
        # Opened afresh, so that the mapping goes with the tensor.
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        self._unread.discard(name)
        self._progress.update(tensor.numel())
        return tensor

    def read_floats(self, name: str, *shape: int) -> Tensor:
        tensor = self.read(name, *shape)
        if tensor.dtype not in FLOAT_TYPES.values():
            raise LoadError(
                Reason.MODEL_UNSUPPORTED,
                f"{name} is stored as {tensor.dtype}, which is not supported",
            )
        return tensor

    def require_all_read(self, *spare_suffixes: str) -> None:
        """A tensor that nothing asked for means a model that we would compute wrongly."""
        if unread := sorted(name for name in self._unread if not name.endswith(spare_suffixes)):
            raise LoadError(
                Reason.MODEL_UNSUPPORTED,
                f"{self._folder} holds {unread[0]}, which its config has no place for",
            )

    def _list(self, path: Path) -> None:
        if not path.is_file():
            raise LoadError(
                Reason.MODEL_UNREADABLE,
                f"{path} is missing; a model's weights must be safetensors files",
            )
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    self._files[name] = path
                    self.shapes[name] = tuple(file.get_slice(name).get_shape())
        except (OSError, SafetensorError) as error:
            raise LoadError(Reason.MODEL_UNREADABLE, f"cannot read {path}: {error}") from error

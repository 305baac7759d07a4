"""Reads a list of frequent token ids: JSON, or the .pt file that FR-Spec publishes."""

import json

import torch
from torch import Tensor

from specdecode_control.failures import LoadError, Reason
from specdecode_runtime.checkpoint.source import resolve_file
from specdecode_runtime.checkpoint.weights import read_pickle

_TORCH_SIGNATURES = b"PK", b"\x80"  # A zip file, or the older bare pickle.


def read_token_map(source: str, vocab_size: int) -> Tensor:
    path = resolve_file(source)
    try:
        data = path.read_bytes()
        ids = read_pickle(path) if data.startswith(_TORCH_SIGNATURES) else json.loads(data)
    except (OSError, ValueError) as error:
        problem = f"cannot read {source} as a JSON list or a .pt file: {error}"
        raise LoadError(Reason.MODEL_UNREADABLE, problem) from error
    ids = ids.tolist() if isinstance(ids, Tensor) else ids
    if not ids or not isinstance(ids, list) or any(type(id) is not int for id in ids):
        raise LoadError(Reason.MODEL_UNREADABLE, f"the token map {source} is not a list of ids")
    if strays := [id for id in ids if not 0 <= id < vocab_size]:
        raise LoadError(
            Reason.DRAFT_INCOMPATIBLE,
            f"the token map {source} holds the id {strays[0]}; the target has {vocab_size} tokens",
        )
    return torch.tensor(ids)

"""Builds the drafter that a `Draft` names. Safe to run beside a serving engine."""

from collections.abc import Callable
from pathlib import Path

import torch

from specdecode_control.drafts import Algorithm, Draft
from specdecode_control.failures import LoadError, Reason
from specdecode_runtime.cache.storage import KvStorage
from specdecode_runtime.checkpoint.config import read_config
from specdecode_runtime.checkpoint.source import read_json, resolve
from specdecode_runtime.engine.target import Target
from specdecode_runtime.models.decoder import load_decoder, storage_dtype
from specdecode_runtime.speculative.drafter import Drafter
from specdecode_runtime.speculative.ngram import NgramDrafter
from specdecode_runtime.speculative.standalone import StandaloneDrafter


def _vocabulary(folder: Path) -> dict[str, int] | None:
    """Leaves out added tokens, which sizes of one family name and pad differently."""
    if (folder / "tokenizer.json").is_file():
        vocab = read_json(folder / "tokenizer.json").get("model", {}).get("vocab", {})
        return vocab if isinstance(vocab, dict) else {e[0]: id for id, e in enumerate(vocab)}
    return read_json(folder / "vocab.json") if (folder / "vocab.json").is_file() else None


def _require_same_tokenizer(folder: Path, vocab_size: int, target: Target) -> None:
    ours, theirs = _vocabulary(target.folder), _vocabulary(folder)
    if ours is None or theirs is None:
        if vocab_size == target.model.config.vocab_size:
            return
        difference = f"{vocab_size} tokens, and the target's {target.model.config.vocab_size}"
    else:
        shared = min(len(ours), len(theirs))
        names = {id: text for text, id in theirs.items()}
        clashes = [(id, text) for text, id in ours.items() if id < shared and names.get(id) != text]
        if not clashes:
            return
        id, text = min(clashes)
        difference = f"{names.get(id)!r} as token {id}, and the target's {text!r}"
    raise LoadError(
        Reason.DRAFT_INCOMPATIBLE, f"the tokenizers differ: the draft's has {difference}"
    )


def _standalone(draft: Draft, target: Target) -> Drafter:
    folder = resolve(draft.source or "")
    config = read_config(folder)
    _require_same_tokenizer(folder, config.vocab_size, target)
    kernels, dtype = target.model.kernels, storage_dtype(config)
    int8 = {"int8": True, "none": False, "auto": kernels.device.type == "cpu"}[draft.quantization]
    packed_dtype = torch.int8 if int8 else dtype
    positions = min(config.max_positions, target.context_length)
    model = load_decoder(folder, config, kernels, packed_dtype, positions)
    cache = KvStorage(config, target.pool.total * target.pool.page_size, dtype, kernels.device)
    return StandaloneDrafter(model, cache, target)


_LOADERS: dict[Algorithm, Callable[[Draft, Target], Drafter | None]] = {
    Algorithm.NONE: lambda draft, target: None,
    Algorithm.NGRAM: lambda draft, target: NgramDrafter(draft.ngram),
    Algorithm.STANDALONE: _standalone,
}


def load_drafter(draft: Draft, target: Target) -> Drafter | None:
    return _LOADERS[draft.algorithm](draft, target)

"""Turns a model's name or path into a local folder."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, snapshot_download

from specdecode_control.failures import LoadError, Reason

_log = logging.getLogger(__name__)

CONFIG_FILE = "config.json"
INDEX_FILE = "model.safetensors.index.json"
WEIGHTS_FILE = "model.safetensors"
PICKLE_FILE = "pytorch_model.bin"
# No code: a checkpoint is only ever read as data.
_SMALL_FILES = [
    CONFIG_FILE,
    INDEX_FILE,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]


def resolve(source: str, *, pickles: bool = False) -> Path:
    """Takes a folder, `file:///folder`, a hub name or `hf://org/name[@revision]`.

    With `pickles`, a repository without safetensors supplies its .bin file.
    """
    if path := _as_path(source):
        if not (path / CONFIG_FILE).is_file():
            why = f"holds no {CONFIG_FILE}" if path.is_dir() else "is not a folder that exists"
            raise LoadError(Reason.MODEL_NOT_FOUND, f"the model {source} was not found: it {why}")
        return path.resolve()
    name, _, revision = source.removeprefix("hf://").partition("@")
    return _from_hub(name, revision or None, partial(_fetch_model, pickles=pickles))


def resolve_file(source: str) -> Path:
    """Takes a path, `file:///path` or `[hf://]org/name[@revision]/path`."""
    parts = source.removeprefix("hf://").split("/", 2)
    path = _as_path(source)
    if path and path.is_file():
        return path
    if path or len(parts) < 3:
        raise LoadError(Reason.MODEL_NOT_FOUND, f"the file {source} was not found")
    name, _, revision = "/".join(parts[:2]).partition("@")
    return _from_hub(name, revision or None, partial(_fetch_file, parts[2]))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise LoadError(Reason.MODEL_UNREADABLE, f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise LoadError(Reason.MODEL_UNREADABLE, f"{path} does not hold a JSON object")
    return content


def weight_files(folder: Path, *, pickles: bool = False) -> list[str]:
    if not (folder / INDEX_FILE).is_file():
        return [PICKLE_FILE if pickles and not (folder / WEIGHTS_FILE).is_file() else WEIGHTS_FILE]
    shards = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise LoadError(Reason.MODEL_UNREADABLE, f"{folder / INDEX_FILE} has no weight_map")
    return sorted({str(shard) for shard in shards.values()})


def _as_path(source: str) -> Path | None:
    path = Path(source.removeprefix("file://")).expanduser()
    is_path = source.startswith(("file://", "/", ".", "~"))
    return path if is_path or (not source.startswith("hf://") and path.exists()) else None


def _from_hub(
    name: str, revision: str | None, fetch: Callable[[str, str | None, bool], Path]
) -> Path:
    try:
        return fetch(name, revision, False)
    except errors.HFValidationError:
        why = "it is neither a folder nor a name like org/model"
    except errors.GatedRepoError:
        why = "it is gated; accept its terms on the hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        why = f"it has no revision {revision}"
    except errors.RepositoryNotFoundError:
        why = "it does not exist on the hub, or it is private and needs HF_TOKEN"
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        detail = "offline mode is on" if constants.HF_HUB_OFFLINE else str(error).partition("\n")[0]
        with suppress(errors.LocalEntryNotFoundError):
            cached = fetch(name, revision, True)
            _log.warning("using the cached copy of %s, since the download failed: %s", name, detail)
            return cached
        why = f"it is not in the model cache, and the hub did not supply it ({detail})"
    raise LoadError(Reason.MODEL_NOT_FOUND, f"the model {name} was not found: {why}")


def _fetch_file(file: str, name: str, revision: str | None, cached_only: bool) -> Path:
    return Path(hf_hub_download(name, file, revision=revision, local_files_only=cached_only))


def _fetch_model(name: str, revision: str | None, cached_only: bool, *, pickles: bool) -> Path:
    folder = _fetch_file(CONFIG_FILE, name, revision, cached_only).parent  # The most exact errors.
    if cached_only:
        for file in weight_files(folder, pickles=pickles):
            _fetch_file(file, name, revision, cached_only)
        return folder
    download = partial(snapshot_download, name, revision=revision)
    download(allow_patterns=_SMALL_FILES)
    # Only the files that the index names: some repositories hold the weights twice.
    download(allow_patterns=weight_files(folder))
    if pickles and PICKLE_FILE in weight_files(folder, pickles=True):
        download(allow_patterns=PICKLE_FILE)
    return folder

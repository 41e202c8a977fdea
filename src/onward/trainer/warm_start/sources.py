"""Tells what kind of thing `init.from` is, and opens it."""

import json
from contextlib import ExitStack
from typing import Any

from onward.checkpoint.layout import EXPORT_NOTE, is_run
from onward.checkpoint.manifest import MANIFEST
from onward.errors import OnwardError
from onward.storage.folder import Folder, open_folder
from onward.trainer.warm_start.contents import (
    Contents,
    run_contents,
    safetensors_weights,
    torch_contents,
    unreadable,
)
from onward.trainer.warm_start.settings import InitSettings

_SAFETENSORS, _INDEX = ".safetensors", ".index.json"
_TORCH = (".pt", ".pth", ".bin", ".ckpt", ".pth.tar")
_IN_A_FOLDER = [name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", _INDEX)]


def open_source(source: InitSettings, files: ExitStack) -> Contents:
    """Open a run, an export, a folder of weights or a file. It is closed with `files`."""
    folder = open_folder(source.location)
    names = folder.names()
    if names and is_run(folder):
        contents = run_contents(folder, source.checkpoint, source.state)
        files.callback(contents.close)
        return contents
    folder, name = (folder, _weights_among(folder, names)) if names else _as_file(folder)
    if source.checkpoint is not None:
        raise OnwardError(f"init.checkpoint picks from a run, and {source.location} is none. Leave it out.")
    contents = _shards(folder, name, files) if name.endswith(_INDEX) else _file(folder, name, files)
    if EXPORT_NOTE in names and type(step := _json(folder, EXPORT_NOTE).get("step")) is int:
        contents.step = step
    return contents


def _as_file(place: Folder) -> tuple[Folder, str]:
    parent, _, name = place.location.rstrip("/").rpartition("/")
    if parent == "s3:/" or (folder := open_folder(parent or "/")).size(name) is None:
        raise OnwardError(
            f"init.from is {place}, which is missing or empty. Give a run, an export, a file of weights or a "
            "downloaded Hugging Face folder. A run needs it for its first start, and with "
            "checkpoint.leave_out_frozen for every start."
        )
    return folder, name


def _weights_among(folder: Folder, names: list[str]) -> str:
    if MANIFEST in names and folder.location.rstrip("/").rpartition("/")[2].startswith("step-"):
        run, _, step = folder.location.rstrip("/").rsplit("/", 2)
        raise OnwardError(f"{folder} is a part of a run. Give init.from={run} init.checkpoint={step}.")
    if usual := [name for name in _IN_A_FOLDER if name in names]:
        return usual[0]
    if "adapter_model.safetensors" in names:
        raise OnwardError(f"init.from is {folder}, a LoRA adapter. Start from `onward export --merge` of it.")
    others = [name for name in names if name.endswith((_SAFETENSORS, *_TORCH))]
    raise OnwardError(
        f"init.from is {folder}, which is no run and holds none of {', '.join(_IN_A_FOLDER)}. "
        + (f"Name a file, such as {folder.where(others[-1])}." if others else "Give the folder that does.")
    )


def _file(folder: Folder, name: str, files: ExitStack) -> Contents:
    place = folder.where(name)
    if (size := folder.size(name)) is None:
        raise OnwardError(f"init.from needs {place}, which is missing. Copy or download the whole folder.")
    if name.lower().endswith(_SAFETENSORS):
        file: Any = files.enter_context(folder.open(name))
        return Contents(place, safetensors_weights(file, size, place))
    if name.lower().endswith(_TORCH):
        return torch_contents(folder, name)
    raise OnwardError(
        f"init.from is {place}, but a file of weights ends in {_SAFETENSORS}, {', '.join(_TORCH)}."
    )


def _shards(folder: Folder, index: str, files: ExitStack) -> Contents:
    shard_of = _json(folder, index).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
        raise unreadable(folder.where(index), "it has no weight_map")
    shards = {shard: _file(folder, shard, files).weights for shard in dict.fromkeys(shard_of.values())}
    if lost := [key for key, shard in shard_of.items() if key not in shards[shard]]:
        raise unreadable(folder.where(shard_of[lost[0]]), f"it lacks {lost[0]}, which {index} puts there")
    return Contents(str(folder), {key: shards[shard][key] for key, shard in shard_of.items()})


def _json(folder: Folder, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(folder.read(name)))
    except (ValueError, TypeError, RecursionError) as error:
        raise unreadable(folder.where(name), error) from None

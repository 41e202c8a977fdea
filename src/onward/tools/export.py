"""Writes a checkpoint's weights for use outside Onward."""

import json
from collections.abc import Iterator

from torch import Tensor

from onward.errors import DamageError, OnwardError
from onward.loop.journal import explained
from onward.store.checkpoint import Checkpoint, pick
from onward.store.folder import PARTIAL, Folder, open_folder
from onward.store.layout import ASSETS, CONFIG, is_run, require_run
from onward.store.manifest import FORMAT
from onward.store.modules import ModuleState
from onward.store.tensor_files import lay_out, read_tensor
from onward.store.tracked import restore_part
from onward.training.job import job_from_name
from onward.training.trainer import Trainer

_WEIGHTS = "model.safetensors"
_NOTE = "export.json"


def export_run(location: str, out: str, which: str | None) -> str:
    folder, target = open_folder(location), open_folder(out)
    require_run(folder)
    if target.local.is_file() or is_run(target) or (target.names() and _NOTE not in target.names()):
        raise OnwardError(f"{out} is in use, and not by an earlier export. Give --out a new or empty folder.")
    try:
        with pick(folder, which) as checkpoint:
            weights = _weight_files(checkpoint)
    except DamageError as error:
        raise DamageError(
            f"{error}.\nNothing was written. `onward check {folder}` lists the whole checkpoints; "
            "choose one with --checkpoint."
        ) from None

    with explained(target, "write to"):
        note = {"format": FORMAT, "step": checkpoint.step, "digest": checkpoint.manifest.digest}
        target.write(_NOTE, [json.dumps(note, indent=2).encode(), b"\n"])
        for name in _files_under(folder, ASSETS):
            target.write(name.removeprefix(f"{ASSETS}/"), [folder.read(name)])
        if folder.size(CONFIG) is not None:
            target.write("onward.yaml", [folder.read(CONFIG)])
        for file, tensors in weights.items():
            target.write(file, lay_out(file, tensors)[0])
    return f"Wrote step {checkpoint.step} of {folder} to {target.where(_WEIGHTS)}."


def _weight_files(checkpoint: Checkpoint) -> dict[str, dict[str, Tensor]]:
    modules = [name for name, stored in checkpoint.manifest.objects.items() if stored.kind == "module"]
    if not modules:
        raise OnwardError(f"{checkpoint.folder} tracks no module, so it has no weights to export.")
    main = "model" if "model" in modules else modules[0]
    return {
        _WEIGHTS if name == main else f"{name}.safetensors": _weights(checkpoint, name) for name in modules
    }


def _weights(checkpoint: Checkpoint, name: str) -> dict[str, Tensor]:
    """Tied weights appear under each of their names, so that a strict `load_state_dict` takes the file."""
    stored = checkpoint.manifest.objects[name]
    if any(entry.is_left_out for entry in stored.tensors.values()):
        return _rebuilt_weights(checkpoint, name)
    nodes = {key: node for key, node in stored.state["weights"].items() if isinstance(node, dict)}
    if odd := [key for key, node in nodes.items() if node.keys() & {"$sparse", "$complex128"}]:
        raise OnwardError(
            f"{name}.{odd[0]} is sparse or complex128, which safetensors cannot hold. Nothing was written. "
            "Restore the model with Run(...), and save it in another format from there."
        )
    names = {key: node["$tensor"]["name"] for key, node in nodes.items() if "$tensor" in node}
    tensors = {tensor: read_tensor(checkpoint, name, tensor) for tensor in set(names.values())}
    return {key: tensors[tensor] for key, tensor in names.items()}


def _rebuilt_weights(checkpoint: Checkpoint, name: str) -> dict[str, Tensor]:
    if checkpoint.folder.size(CONFIG) is None:
        raise OnwardError(
            f"{checkpoint} leaves out frozen weights that only your script can build. "
            "There, after Run(...) has restored the model, save it with safetensors.torch.save_model."
        )
    model = Trainer(job_from_name(checkpoint.folder.where(""), {"device": "cpu"})).model
    restore_part(checkpoint, name, ModuleState(name, model).restore_weights)
    return {key: value for key, value in model.state_dict().items() if isinstance(value, Tensor)}


def _files_under(folder: Folder, directory: str) -> Iterator[str]:
    for name in folder.names(directory):
        path = f"{directory}/{name}"
        if not name.endswith(PARTIAL):  # left by a kill
            yield from [path] if folder.size(path) is not None else _files_under(folder, path)

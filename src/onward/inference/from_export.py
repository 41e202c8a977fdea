"""What `onward export` or `onward average` wrote, as a trained model."""

import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import nn

from onward.checkpoint.layout import EXPORT_NOTE
from onward.checkpoint.manifest import DTYPES, require_known_format
from onward.errors import OnwardError, OnwardWarning
from onward.inference.overrides import BUILDING
from onward.inference.staging import is_local
from onward.inference.trained import SETTINGS, WEIGHTS, Trained, files_under
from onward.inference.weight_files import Weight
from onward.storage.folder import Folder
from onward.trainer.config.train_config import TrainConfig
from onward.trainer.config.trees import parse_config

_TORCH_NAMES = {code: name for name, (code, _) in DTYPES.items()}
_CURE = "Copy the export again, or export the run again."


def read_note(folder: Folder) -> dict[str, Any] | None:
    """None unless it is one of ours: other tools write an export.json too."""
    try:
        note = json.loads(folder.read(EXPORT_NOTE)) if folder.size(EXPORT_NOTE) else None
    except (ValueError, RecursionError):
        return None
    if not isinstance(note, dict) or not all(type(note.get(key, 0)) is int for key in ("step", "epoch")):
        return None
    if not {"format", "step"} <= note.keys() or not all(
        isinstance(names := note.get(key, []), list) and all(isinstance(name, str) for name in names)
        for key in ("only", "assets", "weights", "reshaped")
    ):
        return None
    require_known_format(note, folder.where(EXPORT_NOTE))
    return note


class FromExport(Trained):
    def __init__(self, folder: Folder, held: ExitStack, note: dict[str, Any]) -> None:
        super().__init__(folder, held, note)
        self._files = list(files_under(folder))
        for name in [WEIGHTS, *note.get("weights", ()), *note.get("assets", ())]:
            if name not in self._files:
                raise OnwardError(f"{folder.where(name)} is missing. {_CURE}")

    def config(self) -> dict[str, Any] | None:
        text = self.folder.read_if_there(SETTINGS)
        if text is None:
            return None
        return parse_config(text.decode(errors="replace"), self.folder.where(SETTINGS))

    def assets(self) -> dict[str, str]:
        unlisted = [name for name in self._files if name not in (WEIGHTS, EXPORT_NOTE, SETTINGS)]
        return {name: name for name in self.note.get("assets", unlisted)}

    def weight_files(self) -> dict[str, dict[str, Weight]]:
        return {name: self._weights(name) for name in self.note.get("weights", [WEIGHTS])}

    def train_config(
        self, overrides: Mapping[str, Any], read: Sequence[str] = BUILDING, split: str | None = None
    ) -> TrainConfig:
        if only := self.note.get("only"):
            raise OnwardError(
                f"{self.folder} holds only a part of a model ({', '.join(only)}). Start a run from it with "
                f"init.from={self.folder}, or export the whole model, without --only."
            )
        return super().train_config(overrides, read, split)

    def fill(self, model: nn.Module) -> None:
        weights = {key: weight.value() for key, weight in self._weights(WEIGHTS).items()}
        modules = dict(model.named_modules())
        for key in weights.keys() & set(self.note.get("reshaped", ())):  # buffers that training resized
            owner, _, attribute = key.rpartition(".")
            if owner in modules:
                modules[owner].register_buffer(attribute, weights[key].clone())
        try:
            missing, unexpected = model.load_state_dict(weights, strict=False)
        except RuntimeError as error:
            raise self._misfit(str(error).split("\n\t")[:2][-1].rstrip(". ")) from None
        if lacking := [key for key in missing if not key.endswith("_extra_state")]:
            raise self._misfit(f"it lacks {lacking[0]}")
        if unexpected:
            raise self._misfit(f"the model has no {unexpected[0]}")
        if missing:
            warnings.warn(
                f"{self.folder} holds only tensors, so {missing[0]} is as the task built it. Use the run "
                "folder to have it as trained.",
                OnwardWarning,
                stacklevel=2,
            )

    def _misfit(self, fault: str) -> OnwardError:
        return OnwardError(
            f"{self.folder.where(WEIGHTS)} does not fit the model that the task builds now: {fault}. "
            "Use the code and the task settings that it was trained with."
        )

    def _weights(self, name: str) -> dict[str, Weight]:
        directory = self.folder.root if is_local(self.folder) else self._local_copy({name: name})
        try:
            file = self._held.enter_context(safe_open(directory / name, "pt"))
            parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {
                key: Weight(_TORCH_NAMES[part.get_dtype()], part.get_shape(), partial(file.get_tensor, key))
                for key, part in parts.items()
            }
        except (SafetensorError, KeyError) as error:
            raise OnwardError(f"{self.folder.where(name)} is damaged ({error}). {_CURE}") from None

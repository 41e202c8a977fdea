"""Defines a trained model in a folder, and builds it from its task. `opening.py` has the two kinds."""

import json
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onward import seeds
from onward.checkpoint.layout import LORA
from onward.errors import OnwardError
from onward.inference.overrides import BUILDING, SCORING, require_effect_in_use
from onward.inference.trust import require_code_outside
from onward.metrics.progress import say
from onward.redaction import PLACEHOLDER
from onward.run.hub_kernels import drop_hub_kernels
from onward.storage.folder import PARTIAL, Folder
from onward.trainer.config.train_config import TrainConfig, config_from_tree
from onward.trainer.config.trees import hidden_in, merged

WEIGHTS = "model.safetensors"
SETTINGS = "onward.yaml"


class Weight(NamedTuple):
    """A tensor that is read only when asked for, so that a model of any size can be exported."""

    dtype: str
    shape: list[int]
    read: Callable[[], Tensor]
    """May give a wider type than `dtype`, so that an average is rounded only once."""
    checksum: str | None = None
    """That of the stored tensor, where it is known without reading."""

    def value(self) -> Tensor:
        return self.read().to(dtype=getattr(torch, self.dtype))


class Trained(ABC):
    """A trained model in a folder: its config, the files that its task wrote, and its weights."""

    def __init__(self, folder: Folder, held: ExitStack, note: dict[str, Any]) -> None:
        self.folder = folder
        self.note = note
        """What `export.json` says, or would."""
        self._held = held

    @abstractmethod
    def config(self) -> dict[str, Any] | None:
        """Return the stored settings, or None if a loop of the user's own trained the model."""

    @abstractmethod
    def assets(self) -> dict[str, str]:
        """Return where each file that `Task.export` wrote now lies, by the name that it was given."""

    @abstractmethod
    def weight_files(self) -> dict[str, dict[str, Weight]]:
        """Return the weight files of an export, each with its weights under the module's own keys."""

    @abstractmethod
    def fill(self, model: nn.Module, name: str | None = None) -> None:
        """Load the trained weights into a model that the task has just built."""

    @property
    def lora(self) -> dict[str, Any] | None:
        """The config of the model's adapter, if it has one."""
        path = self.assets().get(LORA)
        try:
            return dict(json.loads(self.folder.read(path))) if path else None
        except (ValueError, TypeError) as error:
            raise OnwardError(
                f"{self.folder.where(path or LORA)} is damaged ({error}). Copy it again."
            ) from None

    @property
    def moment(self) -> seeds.Moment:
        return seeds.Moment(self.note["step"], self.note.get("epoch", 0))

    def train_config(
        self, overrides: Mapping[str, Any], read: Sequence[str] = BUILDING, split: str | None = None
    ) -> TrainConfig:
        """Build and reopen the task, and set the run's thread count. `read` is what may be overridden."""
        if (config := self.config()) is None:
            raise OnwardError(
                f"A loop of your own made {self.folder}, so it names no task that could build the model. "
                "Build it in your script, and fill it with onward.load(path, into=model)."
            )
        require_code_outside(self.folder, used := self._used_part(config), overrides)
        train_config = config_from_tree(_without_hidden(merged(used, overrides)))
        torch.set_num_threads(train_config.settings.threads or torch.get_num_threads())
        self._reopen(train_config)
        require_effect_in_use(
            train_config, config, overrides, [*read, "init"] if used.get("init") else read, split
        )
        return train_config

    def model(self, train_config: TrainConfig) -> nn.Module:
        model = self._fresh_model(train_config)
        self.fill(model)
        return model.eval()

    def _reopen(self, train_config: TrainConfig) -> None:
        train_config.task.reopen(self._local_copy(self.assets()))

    def _fresh_model(self, train_config: TrainConfig) -> nn.Module:
        seeds.seed_globals(train_config.settings.seed, "model")
        model = train_config.task.model()
        drop_hub_kernels([model])  # as in training, so that the scores are the same
        return model

    def _used_part(self, config: dict[str, Any]) -> dict[str, Any]:
        # The other settings only concern training, and reading an optimizer's name would import it.
        tree = {key: config[key] for key in SCORING if key in config}
        if isinstance(section := config.get("eval"), dict):
            tree["eval"] = {"batch_size": section.get("batch_size")}
        # The GPU that it trained on need not be here.
        return tree | {"steps": 0, "device": "cpu" if config.get("device") == "cpu" else "auto"}

    def _local_copy(self, files: Mapping[str, str]) -> Path:
        directory = Path(self._held.enter_context(tempfile.TemporaryDirectory(prefix="onward-")))
        for name, stored_as in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            with self.folder.open(stored_as) as source, open(directory / name, "wb") as copy:
                shutil.copyfileobj(source, copy)
        return directory


def _without_hidden(tree: dict[str, Any]) -> dict[str, Any]:
    """Drop the secrets that were not stored and are not given again, so that the task's defaults apply."""
    for key in hidden_in(tree):
        say(f"{key} held a secret, which was not stored. If it is needed here, add {key}=VALUE.")
    if isinstance(task := tree.get("task"), dict):
        tree["task"] = {
            k: v for k, v in task.items() if not (isinstance(v, str) and PLACEHOLDER.fullmatch(v))
        }
    return tree


def files_under(folder: Folder, directory: str = "") -> Iterator[str]:
    for name in folder.names(directory):
        path = f"{directory}/{name}".lstrip("/")
        # A kill leaves partial files, and a bucket allows names that would lead out of a folder.
        if name not in ("", ".", "..") and not name.endswith(PARTIAL):
            yield from [path] if folder.size(path) is not None else files_under(folder, path)

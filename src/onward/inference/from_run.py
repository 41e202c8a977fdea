"""One checkpoint of a run, as a trained model. The moving average takes the place of what it averages."""

from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from onward.checkpoint.codec.modules import ModuleState
from onward.checkpoint.layout import ASSETS, CONFIG
from onward.checkpoint.manifest import FORMAT
from onward.checkpoint.reading import Checkpoint
from onward.checkpoint.tensor_files import read_into, read_tensor
from onward.checkpoint.tracked import restore_part
from onward.checkpoint.weights import Stored, stored_weights
from onward.errors import OnwardError
from onward.inference.trained import WEIGHTS, Trained, files_under
from onward.inference.weight_files import Weight
from onward.redaction import HIDDEN
from onward.trainer.callbacks.averaging import apply_stored_average
from onward.trainer.config.train_config import TrainConfig
from onward.trainer.config.trees import merged, nested, parse_config, with_secrets
from onward.trainer.train_state import data_of
from onward.trainer.warm_start.loading import warm_start

_DECIDE_THE_SCORES = ("batch_size", "max_tokens", "slices", "threads", "precision", "eval.batch_size")


class FromRun(Trained):
    def __init__(self, checkpoint: Checkpoint, held: ExitStack) -> None:
        manifest = checkpoint.manifest
        note = {"format": FORMAT, "step": manifest.step, "epoch": manifest.progress.epoch}
        super().__init__(checkpoint.folder, held, note | {"digest": manifest.digest})
        self._checkpoint = held.enter_context(checkpoint)
        self._modules = [name for name, stored in manifest.objects.items() if stored.kind == "module"]
        if not self._modules:
            raise OnwardError(f"{self.folder} tracks no module, so it has no weights.")
        self._main = "model" if "model" in self._modules else self._modules[0]
        # Also where this checkpoint is whole, since an average may take in earlier ones.
        settings = (self.config() or {}).get("checkpoint")
        self._leaves_out = bool(isinstance(settings, dict) and settings.get("leave_out_frozen")) or any(
            entry.is_left_out for entry in manifest.objects[self._main].tensors.values()
        )
        if reshaped := manifest.objects[self._main].state["reshaped"]:
            self.note["reshaped"] = reshaped

    def config(self) -> dict[str, Any] | None:
        if (text := self.folder.read_if_there(CONFIG)) is None:
            return None
        config = parse_config(text.decode(errors="replace"), self.folder.where(CONFIG))
        # The file holds the latest settings, and changes may have been accepted since this step.
        task = config["task"] if isinstance(config.get("task"), dict) else {}
        keys = [*_DECIDE_THE_SCORES, *(f"task.{key}" for key in task if key != "name")]
        identity = self._checkpoint.manifest.identity
        return merged(
            config, nested({key: identity[key] for key in keys if identity.get(key, HIDDEN) != HIDDEN})
        )

    def assets(self) -> dict[str, str]:
        return {name.removeprefix(f"{ASSETS}/"): name for name in files_under(self.folder, ASSETS)}

    def weight_files(self, checkpoint: Checkpoint | None = None) -> dict[str, dict[str, Weight]]:
        """Of another checkpoint of the run, if one is given. Tied weights appear under each name."""
        checkpoint = checkpoint or self._checkpoint
        files = {}
        for module in (name for name in self._modules if name in checkpoint.manifest.objects):
            own = stored_weights(checkpoint, module, averaged=False)
            files[WEIGHTS if module == self._main else f"{module}.safetensors"] = {
                key: Weight(
                    own[key].entry.dtype, used.entry.shape, partial(self._read, checkpoint, key, used)
                )
                for key, used in stored_weights(checkpoint, module).items()
            }
        return files

    def fill(self, model: nn.Module) -> None:
        checkpoint = self._checkpoint
        # With what was frozen, because torch chooses some kernels by that.
        restore_part(checkpoint, self._main, ModuleState(self._main, model).restore)
        if self._main == "model":
            apply_stored_average(model, checkpoint)

    def _reopen(self, train_config: TrainConfig) -> None:
        """Weights that are left out must be built as they were for training, from the same data."""
        if self._leaves_out:
            data_of(train_config.task, "train", train_config.settings.seed)
        else:
            super()._reopen(train_config)

    def _used_part(self, config: dict[str, Any]) -> dict[str, Any]:
        """What a checkpoint leaves out may have come from `init`."""
        return dict(with_secrets(super()._used_part(config))) | {
            "init": config.get("init", []) if self._leaves_out else []
        }

    def _fresh_model(self, train_config: TrainConfig) -> nn.Module:
        model = super()._fresh_model(train_config)
        if train_config.settings.init:
            warm_start(model, train_config.settings.init)
        return model

    def _read(self, checkpoint: Checkpoint, key: str, stored: Stored) -> Tensor:
        if not stored.entry.is_left_out:
            return read_tensor(checkpoint, stored.owner, stored.name)
        if self.config() is None:
            raise OnwardError(
                f"{checkpoint} leaves out frozen weights that only your script can build. "
                "There, after Run(...) has restored the model, save it with safetensors.torch.save_model."
            )
        rebuilt = self._rebuilt.get(key, torch.empty(0))
        read_into(checkpoint, stored.owner, stored.name, rebuilt)  # which only compares the checksum
        return rebuilt

    @cached_property
    def _rebuilt(self) -> dict[str, Tensor]:
        return self._fresh_model(self.train_config({})).state_dict()

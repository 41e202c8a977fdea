"""Opens a run's checkpoint or an export, for Python and for the commands that use a model."""

import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from onward import seeds
from onward.checkpoint.codec.modules import ModuleState
from onward.checkpoint.codec.values import dtype_name
from onward.checkpoint.layout import ASSETS, CONFIG, EXPORT_NOTE, is_run
from onward.checkpoint.manifest import DTYPES, FORMAT, require_known_format
from onward.checkpoint.reading import Checkpoint, pick
from onward.checkpoint.tensor_files import read_into, read_tensor
from onward.checkpoint.tracked import restore_part
from onward.checkpoint.weights import Stored, stored_weights
from onward.distributed.group import Group
from onward.errors import DamageError, OnwardError, OnwardWarning, suggestion
from onward.inference.lora import ADAPTER, IN_AN_ADAPTER, adapter_keys, digest_of_base
from onward.inference.overrides import BUILDING
from onward.inference.trained import SETTINGS, WEIGHTS, Trained, Weight, files_under
from onward.redaction import HIDDEN
from onward.script_seeds import leaving_no_trace
from onward.storage.folder import Folder, open_folder
from onward.trainer.callbacks.averaging import apply_stored_average
from onward.trainer.config.train_config import TrainConfig
from onward.trainer.config.trees import merged, nested, read_stored, with_secrets
from onward.trainer.devices import choose_device
from onward.trainer.objective import Objective
from onward.trainer.train_state import data_of
from onward.trainer.warm_start.loading import warm_start

_DECIDE_THE_SCORES = ("batch_size", "max_tokens", "slices", "threads", "precision", "eval.batch_size")
_TORCH_NAMES = {code: name for name, (code, _) in DTYPES.items()}
_CURE = "Copy the export again, or export the run again."


def load(
    path: str | os.PathLike[str],
    checkpoint: str | int | None = None,
    *,
    into: nn.Module | Mapping[str, nn.Module] | None = None,
    **settings: Any,
) -> Any:
    """Return the model of a run or an export, on the CPU and in eval mode. It needs no training data.

    `checkpoint` is "last", "best", a step or a kept name: by default the best, or else the last. `settings`
    are as in a config; `task="file.py:Class"` names a task whose file has moved. A loop of your own has no
    task to build its model, so give one `into`, or several by their tracked names. They stay where they are.
    """
    with leaving_no_trace(), opened(path, None if checkpoint is None else str(checkpoint)) as trained:
        if into is None:
            return trained.model(trained.train_config(nested(settings))).cpu()
        if settings:
            raise OnwardError(
                f"{next(iter(settings))} has no effect, since the model is given. Leave it out."
            )
        for name, module in into.items() if isinstance(into, Mapping) else [(None, into)]:
            trained.fill(module, name)
            module.eval()
        return into


@contextmanager
def opened(
    location: str | os.PathLike[str], which: str | None, group: Group | None = None
) -> Iterator[Trained]:
    """Open the checkpoint `which` of a run, or an export, and close its files afterwards."""
    folder = open_folder(location)
    with ExitStack() as held, damage_explained(folder):
        if is_run(folder):
            # Rank 0 chooses, because a live run may save another checkpoint in between.
            step = (group or Group()).on_rank_zero(
                "the checkpoint", lambda: pick(folder, which, "weights").step
            )
            yield FromRun(Checkpoint(folder, step).as_kept(which or "best"), held)
        elif (note := read_note(folder)) is None:
            fault = (
                f"it has no checkpoints, and no readable {EXPORT_NOTE}"
                if folder.names()
                else "it is missing or empty"
            )
            raise OnwardError(
                f"{folder} is not a run folder or an export: {fault}. Give the `dir` that the run trained "
                "in, or the --out of `onward export`."
            )
        elif which not in (None, str(note["step"])):
            raise OnwardError(f"{folder} is an export, which holds one set of weights. Name no checkpoint.")
        else:
            yield (FromAdapter if "base" in note else FromExport)(folder, held, note)


@contextmanager
def damage_explained(folder: Folder, cure: str = "; choose one with --checkpoint") -> Iterator[None]:
    """Add to a `DamageError` how to find a checkpoint that is whole."""
    try:
        yield
    except DamageError as error:
        raise DamageError(
            f"{error}.\nNothing was written. `onward check {folder}` lists the whole checkpoints{cure}."
        ) from None


def objective_of(trained: Trained, train_config: TrainConfig, group: Group) -> Objective:
    """Build the model on its device, and set `onward.now()` to the step at which it was validated."""
    settings = train_config.settings
    device = choose_device(settings.device, settings.deterministic, group.size)
    model = trained.model(train_config).to(device)
    seeds.set_now(trained.moment)
    return Objective(train_config.task, model, device, settings.precision)


class FromRun(Trained):
    """Reads one checkpoint of a run. The moving average, if there is one, replaces what it averages."""

    def __init__(self, checkpoint: Checkpoint, held: ExitStack) -> None:
        manifest = checkpoint.manifest
        note = {"format": FORMAT, "step": manifest.step, "epoch": manifest.progress.epoch}
        super().__init__(checkpoint.folder, held, note | {"digest": manifest.digest})
        self._checkpoint = held.enter_context(checkpoint)
        self._modules = [name for name, stored in manifest.objects.items() if stored.kind == "module"]
        if not self._modules:
            raise OnwardError(f"{self.folder} tracks no module, so it has no weights.")
        self._main = "model" if "model" in self._modules else self._modules[0]
        if self._main != "model":
            self.note["main"] = self._main
        # The setting counts even if this checkpoint has every tensor, since an average may use earlier ones.
        settings = (self.config() or {}).get("checkpoint")
        self._leaves_out = bool(isinstance(settings, dict) and settings.get("leave_out_frozen")) or any(
            entry.is_left_out for entry in manifest.objects[self._main].tensors.values()
        )
        if reshaped := manifest.objects[self._main].state["reshaped"]:
            self.note["reshaped"] = reshaped

    def config(self) -> dict[str, Any] | None:
        if (config := read_stored(self.folder, CONFIG)) is None:
            return None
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
        """Return this checkpoint's weights, or another's of the run. Tied ones appear under each name."""
        checkpoint = checkpoint or self._checkpoint
        files = {}
        for module in (name for name in self._modules if name in checkpoint.manifest.objects):
            own = stored_weights(checkpoint, module, averaged=False)
            files[WEIGHTS if module == self._main else f"{module}.safetensors"] = {
                key: Weight(
                    own[key].entry.dtype,
                    used.entry.shape,
                    partial(self._read, checkpoint, key, used),
                    used.entry.checksum,
                )
                for key, used in stored_weights(checkpoint, module).items()
            }
        return files

    def fill(self, model: nn.Module, name: str | None = None) -> None:
        checkpoint, name = self._checkpoint, name or self._main
        if name not in self._modules:
            raise OnwardError(f"{self.folder} tracks no module {name!r}. {suggestion(name, self._modules)}")
        # This restores requires_grad too, because torch chooses some kernels by it.
        restore_part(checkpoint, name, ModuleState(name, model).restore)
        if name == "model":
            apply_stored_average(model, checkpoint)

    def _reopen(self, train_config: TrainConfig) -> None:
        """Read the training data if weights were left out, since they must be built as for training."""
        if self._leaves_out:
            data_of(train_config.task, "train", train_config.settings.seed)
        else:
            super()._reopen(train_config)

    def _used_part(self, config: dict[str, Any]) -> dict[str, Any]:
        """Keep `init` too if weights were left out, since they may have come from it."""
        return dict(with_secrets(super()._used_part(config))) | {
            "init": config.get("init", []) if self._leaves_out else []
        }

    def _fresh_model(self, train_config: TrainConfig) -> nn.Module:
        model = super()._fresh_model(train_config)
        if train_config.settings.init:
            warm_start(model, train_config.settings.init)
        return model

    def _read(self, checkpoint: Checkpoint, key: str, stored: Stored) -> Tensor:
        if not stored.entry.is_left_out or checkpoint.frozen_holder:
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


def read_note(folder: Folder) -> dict[str, Any] | None:
    """Read a folder's export.json. Return None unless it is Onward's, since other tools write one too."""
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
    """Reads what `onward export` or `onward average` wrote."""

    def __init__(self, folder: Folder, held: ExitStack, note: dict[str, Any]) -> None:
        super().__init__(folder, held, note)
        self._files = list(files_under(folder))
        for name in [*(note.get("weights") or [WEIGHTS]), *note.get("assets", ())]:
            if name not in self._files:
                raise OnwardError(f"{folder.where(name)} is missing. {_CURE}")

    def config(self) -> dict[str, Any] | None:
        return read_stored(self.folder, SETTINGS)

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

    def fill(self, model: nn.Module, name: str | None = None) -> None:
        files = {each.removesuffix(".safetensors"): each for each in self.note.get("weights", [WEIGHTS])}
        files[self.note.get("main", "model")] = files.pop("model")
        if name is not None and name not in files:
            raise OnwardError(f"{self.folder} holds no module {name!r}. {suggestion(name, files)}")
        weights = {
            key: weight.value() for key, weight in self._weights(files[name] if name else WEIGHTS).items()
        }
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
        directory = self.folder.root if self.folder.is_local else self._local_copy({name: name})
        try:
            file = self._held.enter_context(safe_open(directory / name, "pt"))
            parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {
                key: Weight(_TORCH_NAMES[part.get_dtype()], part.get_shape(), partial(file.get_tensor, key))
                for key, part in parts.items()
            }
        except (SafetensorError, KeyError) as error:
            raise OnwardError(f"{self.folder.where(name)} is damaged ({error}). {_CURE}") from None


class FromAdapter(FromExport):
    """Reads the export of a LoRA adapter. Its task loads the base model."""

    def assets(self) -> dict[str, str]:
        first_names = {now: name for name, now in IN_AN_ADAPTER.items()}
        return {first_names.get(name, name): path for name, path in super().assets().items()}

    def weight_files(self) -> dict[str, dict[str, Weight]]:
        return {WEIGHTS: _weights_of(self.model(self.train_config({})))}

    def fill(self, model: nn.Module, name: str | None = None) -> None:
        live, stored = _weights_of(model), self._weights(ADAPTER)
        names = adapter_keys(live, self.lora or {})
        if {n: live[key].shape for key, n in names.items()} != {n: w.shape for n, w in stored.items()}:
            raise OnwardError(
                f"{self.folder.where(ADAPTER)} does not fit the model. Leave task.lora as it was."
            )
        if digest_of_base(live, names) != self.note["base"]:
            raise OnwardError(
                f"{self.folder} is an adapter for other weights than task.model has now. Give the model that "
                "it was trained on as task.model."
            )
        model.load_state_dict({key: stored[each].value() for key, each in names.items()}, strict=False)


def _weights_of(model: nn.Module) -> dict[str, Weight]:
    return {key: Weight(dtype_name(t), list(t.shape), t.detach) for key, t in model.state_dict().items()}

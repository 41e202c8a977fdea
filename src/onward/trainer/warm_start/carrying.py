"""Takes the moving average, the loss scale and the counters from the source runs that have `init.state`."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from onward.checkpoint.codec.modules import PlainNames
from onward.checkpoint.layout import is_run
from onward.checkpoint.manifest import STATE
from onward.checkpoint.reading import Checkpoint
from onward.checkpoint.weights import EMA
from onward.data.plan import fingerprint
from onward.storage.folder import open_folder
from onward.trainer.callbacks.averaging import MovingAverage
from onward.trainer.callbacks.validation import carried_validation_state
from onward.trainer.config.settings import Settings
from onward.trainer.train_state import TrainState
from onward.trainer.warm_start.contents import Weight, decode, reading
from onward.trainer.warm_start.optimizer_state import laid_out
from onward.trainer.warm_start.selection import Selection, targets_in
from onward.trainer.warm_start.settings import InitSettings
from onward.trainer.warm_start.sources import open_source

_COUNTS = ("tokens", "skipped_steps")


class Carried:
    """What a new run takes from its source runs, besides the weights, the optimizer's state and the step."""

    def __init__(self, parts: TrainState, settings: Settings, scaler: torch.GradScaler | None) -> None:
        """Load the moving average and the loss scale, and collect `state` and `report`."""
        self.state: dict[Any, Any] = {}
        """What `run.state` begins with."""
        self.report = ""
        if not parts.start:
            return
        sources, taken = _SourceRuns(settings.init, parts.start.step), []
        if parts.average and sources.load_average(parts.average, parts.model):
            taken.append("the moving average")
        if scaler and sources.load_loss_scale(scaler):
            taken.append("the loss scale")
        for state, validated_on in sources.trainer_states()[:1]:
            valid = fingerprint(parts.data["valid"]) if "valid" in parts.data else None
            # Another model's score, or one on other data, cannot be compared with this run's scores.
            is_comparable = valid == validated_on and parts.start.is_whole and len(settings.init) == 1
            self.state = {key: state[key] for key in _COUNTS if key in state}
            self.state |= carried_validation_state(state, parts.optimizer_groups, is_comparable)
        for group in parts.optimizer_groups:
            if drops := group.drops(self.state):
                taken.append(f"{drops} drop{'s' * (drops > 1)} of {group.column('lr')} on a plateau")
        if taken:
            self.report = f"\n  Also taken: {', '.join(taken)}."


class _SourceRuns:
    """Reads the sources that are runs and have `state`, at the step that they share."""

    def __init__(self, sources: Sequence[InitSettings], step: int) -> None:
        self._checkpoints = []
        for source in (source for source in sources if source.state):
            with reading(source.location):
                if (folder := open_folder(source.location)).names() and is_run(folder):
                    self._checkpoints.append((source, Checkpoint(folder, step)))

    def trainer_states(self) -> list[tuple[dict[Any, Any], Any]]:
        """Return the `run.state` of each that the trainer made, with its validation data's fingerprint."""
        return [
            (_decoded(source, checkpoint, STATE), checkpoint.manifest.identity["validation data"])
            for source, checkpoint in self._checkpoints
            if "validation data" in checkpoint.manifest.identity
        ]

    def load_loss_scale(self, scaler: torch.GradScaler) -> bool:
        for source, checkpoint in self._checkpoints:
            for name, stored in checkpoint.manifest.objects.items():
                if stored.kind == "GradScaler" and (saved := _decoded(source, checkpoint, name)):
                    scaler.load_state_dict(
                        scaler.state_dict() | {key: saved[key] for key in ("scale", "_growth_tracker")}
                    )
                    return True
        return False

    @torch.no_grad()
    def load_average(self, average: MovingAverage, model: nn.Module) -> bool:
        """Load the whole moving average or none of it, and return which.

        A fresh parameter's first values would linger in an average that is under way.
        """
        plain, state = PlainNames(model), average.state_dict()
        targets = targets_in(model.state_dict(), plain)
        with ExitStack() as files:
            found: dict[str, tuple[InitSettings, Weight]] = {}
            counts = set()
            for source, checkpoint in self._checkpoints:
                stored = checkpoint.manifest.objects.get(EMA)
                if stored and stored.kind == MovingAverage.__name__:
                    # Without `state`, a source gives its average in the place of its weights.
                    averaged = source.model_copy(update={"state": False, "checkpoint": str(checkpoint.step)})
                    with reading(source.location):
                        selection = Selection(averaged, open_source(averaged, files), targets)
                    found |= {name: (source, selection.weights[key]) for key, name in selection.taken.items()}
                    counts.add(stored.state["updates"])
            averages = {
                state["weights"][name]: plain(name) for name in state["weights"] if plain(name) in found
            }
            if len(counts) != 1 or len(averages) < len(set(state["weights"].values())):
                return False
            for tensor, name in averages.items():
                source, weight = found[name]
                if not weight.left_out:  # a frozen tensor is its own average
                    with reading(source.location):
                        tensor.copy_(laid_out(weight.read(), tensor))
        average.load_state_dict(state | {"updates": counts.pop()})
        return True


def _decoded(source: InitSettings, checkpoint: Checkpoint, name: str) -> Any:
    with reading(source.location), checkpoint:
        return decode(checkpoint, name, checkpoint.manifest.objects[name].state)

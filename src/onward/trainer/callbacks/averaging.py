"""A moving (Polyak) average of the weights, which is what gets validated, sampled and exported."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from onward.checkpoint.reading import Checkpoint
from onward.checkpoint.tensor_files import read_into
from onward.checkpoint.weights import EMA, stored_weights
from onward.run.callback import LoopCallback


class MovingAverage:
    """Averages the weights. It is corrected for its start, as Adam's moments are."""

    restores_in_place = True

    def __init__(self, model: nn.Module, decay: float, trained: Collection[str]) -> None:
        self._decay = decay
        self._updates = 0
        named = {name: p for name, p in model.named_parameters(remove_duplicate=False) if name in trained}
        # In 16 bits, a thousandth of a change would be rounded away.
        self._of = {
            parameter: parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32), copy=True)
            for parameter in named.values()
        }
        self._by_name = {name: self._of[parameter] for name, parameter in named.items()}

    @torch.no_grad()
    def update(self) -> None:
        self._updates += 1
        weights = [parameter.to(average.dtype) for parameter, average in self._of.items()]
        torch._foreach_lerp_(
            list(self._of.values()), weights, (1 - self._decay) / (1 - self._decay**self._updates)
        )

    @torch.no_grad()
    def put_in_place(self) -> None:
        for parameter, average in self._of.items():
            parameter.copy_(average)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        own = [parameter.detach().clone() for parameter in self._of]
        self.put_in_place()
        try:
            yield
        finally:
            for parameter, weight in zip(self._of, own, strict=True):
                parameter.detach().copy_(weight)

    def catch_up(self) -> None:
        """Until its first update it is the weights, which may have been restored since it was made."""
        if not self._updates:
            self.load_state_dict({"updates": 0, "weights": {}})

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._updates, "weights": dict(self._by_name)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The tensors were filled in place. One that was frozen until now has its weight as its average."""
        self._updates = state["updates"]
        stored = {self._by_name[name] for name in state["weights"].keys() & self._by_name.keys()}
        for parameter, average in self._of.items():
            if average not in stored:
                average.copy_(parameter.detach())


class AveragingCallback(LoopCallback):
    """Updates the average after each step that has moved the weights."""

    def __init__(self, average: MovingAverage, has_moved: Callable[[], bool]) -> None:
        self._average = average
        self._has_moved = has_moved

    def on_step_end(self, run: object) -> None:
        if self._has_moved():
            self._average.update()


def apply_stored_average(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Put the checkpoint's average, if it has one, in the place of the weights."""
    if EMA not in checkpoint.manifest.objects:
        return
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for key, stored in stored_weights(checkpoint, "model").items():
        if stored.owner == EMA:
            average = torch.empty_like(parameters[key].detach(), dtype=getattr(torch, stored.entry.dtype))
            read_into(checkpoint, EMA, stored.name, average)
            parameters[key].detach().copy_(average)

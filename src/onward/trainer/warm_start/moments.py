"""Puts saved per-parameter state into the optimizers now configured, if it is what they would keep.

`Optimizer.load_state_dict` is not used: it casts, checks nothing, and brings back the old rate.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from onward.checkpoint.codec.shards import local_part, shard_of
from onward.checkpoint.codec.values import dtype_name
from onward.errors import OnwardError
from onward.trainer.optim.optimizers import trial_shape, trial_state


class Moments:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._homes = {
            parameter: (optimizer, group)
            for optimizer in optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        self._samples: dict[Any, dict[str, Any]] = {}

    def give(self, parameter: Tensor, saved: dict[str, Any], what: str) -> None:
        optimizer, group = self._homes[parameter]
        kind = id(group), parameter.dtype, parameter.ndim
        if kind not in self._samples:
            self._samples[kind] = trial_state(optimizer, group, parameter)
        trial, name = self._samples[kind], type(optimizer).__name__
        if saved.keys() != trial.keys():
            raise OnwardError(
                f"init.state: the optimizer state of {what} is {', '.join(saved) or 'empty'}, but {name} as "
                f"it is set now keeps {', '.join(trial) or 'none'}. Set the optimizer that trained it, with "
                "its momentum or amsgrad, or leave out init.state."
            )
        state = {}
        for key, value in saved.items():
            like = trial[key]
            if key == "step":  # a number in some optimizers and versions, and a tensor in others
                state[key] = like.new_tensor(int(value)) if isinstance(like, Tensor) else int(value)
            elif not isinstance(like, Tensor):
                state[key] = value
            else:
                is_moment = like.shape == trial_shape(parameter)
                shape = list(parameter.shape if is_moment else torch.as_tensor(value).shape)
                if (found := _described(value)) != (needed := f"{dtype_name(like)}{shape}"):
                    raise OnwardError(
                        f"init.state: {key} of {what} is {found}, but {name} needs {needed}, and state is "
                        "never cast. Build the model in the type that it had, or leave out init.state."
                    )
                state[key] = laid_out(value, parameter) if is_moment else value.to(like.device, copy=True)
        if trial:
            optimizer.state[parameter] = state


def _described(value: Any) -> str:
    return f"{dtype_name(value)}{list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def laid_out(whole: Tensor, parameter: Tensor) -> Tensor:
    """On the parameter's device, with its strides, and sharded as it is."""
    moment = torch.empty_like(parameter, dtype=whole.dtype)
    local = local_part(moment)
    if shard := shard_of(moment):
        whole = whole.reshape(-1)[shard.start // whole.element_size() :][: local.numel()].view(local.shape)
    local.copy_(whole)
    return moment

"""Shards a model with FSDP2, block by block, so that no process ever holds the whole."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from onward.distributed.group import Group
from onward.distributed.launch import ensure_process_group, join
from onward.distributed.sharded.building import HandingOver, keeping_parts
from onward.distributed.sharded.shards import is_sharded
from onward.distributed.sharded.units import units_of
from onward.errors import OnwardError
from onward.trainer.blocks import blocks_of
from onward.trainer.devices import AUTOCAST_TYPES, choose_device
from onward.trainer.task import Loss

Model = TypeVar("Model", bound=nn.Module)
_MULTIPLYING = {"Linear", "NonDynamicallyQuantizableLinear", "Conv1D", "Conv1d", "Conv2d", "Conv3d"}


def shard(build: Callable[[], Model], *, device: str = "auto", precision: str = "fp32") -> Model:
    """Build a model and shard it among the processes, for `run.steps`. All must call this, after one seed.

    It has the weights that `build()` alone gives. Name the `precision` of your autocast, "bf16" or "fp16",
    to have the weights of linear layers and convolutions gathered in it.
    """
    if isinstance(build, nn.Module) or not callable(build):
        raise OnwardError("shard() takes a function that builds the model, as in shard(lambda: Net(width)).")
    if precision not in ("fp32", *AUTOCAST_TYPES):
        raise OnwardError(f"precision is {precision!r}. Choose from: fp32, {', '.join(AUTOCAST_TYPES)}.")
    group = join()
    chosen = choose_device(device, torch.are_deterministic_algorithms_enabled(), group.size)
    with keeping_parts(group) as handing_over:
        model = build()
        shard_blocks(model, model, group, chosen, precision, handing_over)
    return model


class Root(nn.Module):
    """Wraps the loss in a module's call, where FSDP gathers weights. A task may call parts of a model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Any]) -> tuple[Any, Any]:
        loss = compute()
        # FSDP must find the terms, to learn when the backward pass begins.
        return dict(loss.terms) if isinstance(loss, Loss) else loss, lambda: loss

    def through(self, compute: Callable[[], Any]) -> Any:
        terms, whole = self(compute)
        return replace(whole(), terms=terms) if isinstance(whole(), Loss) else terms


def shard_blocks(
    root: nn.Module,
    model: nn.Module,
    group: Group,
    device: torch.device,
    precision: str,
    handing_over: HandingOver,
) -> None:
    """Make a unit of each block, and one of the rest for `root`. Scalars stay whole in every process."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    _require_shardable(model)
    ensure_process_group()  # one process is sharded too, since code may see that its weights have 16 bits
    mesh, uses = init_device_mesh(device.type, (group.size,)), _uses(model)
    # The root holds a block that shares a weight with another.
    blocks = [b for b in blocks_of(model) if all(uses[name] == count for name, count in _uses(b).items())]
    for unit in (*blocks, root):
        whole = [parameter for parameter in unit.parameters() if not is_sharded(parameter)]
        with handing_over([*whole, *unit.buffers()]):
            _move(unit, whole, device)
            del whole
            scalars = {parameter for parameter in unit.parameters() if not parameter.ndim}
            fully_shard(unit, mesh=mesh, reshard_after_forward=unit is not root, ignored_params=scalars)
    narrowed = {p for block in blocks if precision in AUTOCAST_TYPES for p in _multiplied(block)}
    for each in units_of([root]):
        each.gather_as(AUTOCAST_TYPES.get(precision, torch.float32), narrowed)
        each.keep_sharded()


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _require_shardable(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise OnwardError(f"{name} is lazy, so it cannot be sharded. Give its layer the input's size.")
        if not parameter.is_contiguous():
            raise OnwardError(f"{name} cannot be sharded, since it is not contiguous. Drop channels_last.")


def _move(unit: nn.Module, parameters: list[nn.Parameter], device: torch.device) -> None:
    """Bring to the device what FSDP would not. A parameter that has no values yet gets memory there."""
    empty = {
        p: nn.Parameter(torch.empty_like(p, device=device), p.requires_grad) for p in parameters if p.is_meta
    }
    for module in unit.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter in empty:
                setattr(module, name, empty[parameter])
            elif not parameter.ndim:  # FSDP moves the others
                parameter.data = parameter.data.to(device)


def _multiplied(block: nn.Module) -> set[Tensor]:
    """Find the weights that autocast would narrow anyway. It would keep a copy of each, all at once."""
    chosen, others = set[Tensor](), set[Tensor]()
    for module in block.modules():
        is_known = type(module).__module__.startswith(("torch.", "transformers."))
        for name, parameter in module.named_parameters(recurse=False):
            multiplies = type(module).__name__ in _MULTIPLYING and name in ("weight", "bias")
            is_chosen = is_known and (multiplies or name.startswith("in_proj_"))
            (chosen if is_chosen and parameter.dtype is torch.float32 else others).add(parameter)
    return chosen - others

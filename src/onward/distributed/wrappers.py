"""Checks and prepares models that the user has wrapped in DistributedDataParallel or sharded with FSDP2."""

import gc
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from onward.distributed.exchange import Pipeline
from onward.distributed.group import Group
from onward.distributed.ordered_sum import OrderedSum, Subtree, spans_by_process
from onward.distributed.sharded.shards import is_sharded
from onward.distributed.sharded.units import Unit
from onward.errors import OnwardError, OnwardWarning

_prepared: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def require_unwrapped(group: Group, parameters: list[Tensor], units: list[Unit]) -> None:
    """Refuse a model whose gradients `run.steps` cannot sum: a wrapped, oddly sharded or lazy one."""
    if _wrappers_of(parameters):
        raise OnwardError(
            "run.steps() sums the gradients itself, so the model needs no DistributedDataParallel. "
            "Drop the wrapper, or keep it and use run.batches(), which is exact on one number of processes."
        )
    in_units = {parameter for unit in units for parameter in unit.parameters}
    every = list(range(group.size))
    sharded: list[Any] = list(filter(is_sharded, parameters))
    if not all(
        p in in_units and p.device_mesh.mesh.tolist() == every and p.placements[0].is_shard(0)
        for p in sharded
    ):
        raise OnwardError(
            "run.steps() takes a model that fully_shard() has cut by rows among all processes, as it does by "
            "default. Give Run the outermost sharded module. For another mesh or placement, use "
            "run.batches(), which is exact on one number of processes."
        )
    if group.size > 1 and any(map(nn.parameter.is_lazy, parameters)):
        raise OnwardError(
            "A lazy module would be built from another slice in each process. Pass one batch through the "
            "model before the loop."
        )


def prepare_wrappers(group: Group, parameters: list[Tensor]) -> None:
    """Fix the order of DDP's sums for `run.batches`, and warn if nothing averages the gradients."""
    if (
        group.size > 1
        and parameters
        and not order_sums(group, parameters)
        and not any(map(is_sharded, parameters))
    ):
        _warn(
            f"run.batches() gives each of the {group.size} processes its share of a batch, and Onward sees "
            "nothing that averages their gradients. Use run.steps(), or DistributedDataParallel."
        )


def order_sums(group: Group, parameters: list[Tensor]) -> bool:
    """Have DistributedDataParallel add in a fixed order, and say whether there is one.

    It regroups its buckets after the first step of each start, and the order of an all-reduce's sum depends
    on the grouping.
    """
    wrappers = _wrappers_of(parameters) if group.size > 1 else []
    for wrapper in wrappers:
        if wrapper not in _prepared:
            _prepared.add(wrapper)
            try:
                wrapper.register_comm_hook(_Mean(wrapper.process_group), _ordered_mean)
            except RuntimeError:
                _warn("This DistributedDataParallel has a hook of its own, so a resume may not be bit-exact.")
    return bool(wrappers)


class _Mean:
    """The state of DDP's communication hook, `_ordered_mean`."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self.process_group = process_group
        self.processes = process_group.size()
        self.pipeline = Pipeline(spans_by_process(self.processes, self.processes), process_group)


def _ordered_mean(mean: _Mean, bucket: dist.GradBucket) -> Future[Tensor]:  # type: ignore[name-defined]
    gradients = bucket.buffer()
    future: Future[Tensor] = Future() if gradients.is_cpu else Future(devices=[gradients.device])
    if gradients.is_sparse:
        parts: list[Any] = [None] * mean.processes
        dist.all_gather_object(parts, gradients.cpu() / mean.processes, mean.process_group)
        total = OrderedSum(Subtree(rank, 1, {0: part}) for rank, part in enumerate(parts)).total()[0]
        future.set_result(total.to(gradients.device))
    else:
        length = len(gradients)
        held = gradients.new_empty(1, length + -length % mean.processes)
        torch.div(gradients, mean.processes, out=held[0, :length])
        mean.pipeline.put(held, lambda total: future.set_result(total[:length]))
    if bucket.is_last():
        mean.pipeline.drain()
    return future


def _wrappers_of(parameters: list[Tensor]) -> list[DistributedDataParallel]:
    """Find the DDP wrappers of the parameters. `Run` is often given the bare model, with no link to them."""
    if not dist.is_initialized():
        return []
    ours = set(parameters)
    wrappers = (found for found in gc.get_objects() if issubclass(type(found), DistributedDataParallel))
    return [wrapper for wrapper in wrappers if not ours.isdisjoint(wrapper.parameters())]


def _warn(message: str) -> None:
    warnings.warn(message, OnwardWarning, stacklevel=1)

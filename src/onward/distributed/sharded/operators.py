"""Replaces the operators on sharded tensors whose bytes would depend on where the shards are cut.

With these, clipping, LAMB and the optimizers give what they give on unsharded tensors, whoever calls them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from onward.distributed.sharded.owners import owned_wholes
from onward.distributed.sharded.shards import as_bytes, is_sharded, local_part, replicated_like, shard_of

_SUMS = "linalg_vector_norm", "norm", "sum", "mean", "prod", "dot", "mm", "addmm", "mv", "_foreach_powsum"
_DRAWS = "randn_like", "rand_like", "normal_", "uniform_", "bernoulli_"
_FUSED_OPTIMIZERS = "_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"
_WIDEST_VECTOR = 64  # numbers


@contextmanager
def exact_operators() -> Iterator[None]:
    from torch.distributed.tensor import DTensor

    ours: dict[str, Any] = dict.fromkeys(_SUMS, _on_wholes) | dict.fromkeys(_FUSED_OPTIMIZERS, _fused_step)
    ours |= dict.fromkeys(_DRAWS, _drawn_whole) | {"_foreach_norm": _norms}
    handlers = DTensor._op_dispatcher._custom_op_handlers
    before = dict(handlers)
    for name, handler in ours.items():
        if packet := getattr(torch.ops.aten, name, None):
            handlers |= {getattr(packet, each): handler for each in packet.overloads() if "out" not in each}
    try:
        yield
    finally:
        handlers.clear()
        handlers |= before


def _on_wholes(operator: Any, args: Any, kwargs: Any) -> Any:
    """Gather the operands, so that the unsharded kernel adds in its own order."""
    model = next(filter(is_sharded, tree_leaves(args)))
    args, kwargs = tree_map_only(type(model), _whole, (args, kwargs))
    return tree_map_only(Tensor, lambda result: replicated_like(model, result), operator(*args, **kwargs))


def _drawn_whole(operator: Any, args: Any, kwargs: Any) -> Tensor:
    """Draw the whole tensor's noise, as every rank does alike, and keep this rank's rows."""
    target, *options = args
    whole = local_part(target).new_empty(target.shape)
    drawn = operator(whole, *tree_map_only(type(target), _whole, options), **kwargs)
    result: Tensor = target if drawn is whole else torch.empty_like(target, dtype=drawn.dtype)
    shard, local = shard_of(target), local_part(result)
    local.copy_(
        drawn.view(-1)[shard.start // target.itemsize if shard else 0 :][: local.numel()].view_as(local)
    )
    return result


def _whole(tensor: Any) -> Tensor:
    if all(placement.is_replicate() for placement in tensor.placements):
        return local_part(tensor)
    with torch.no_grad():
        whole = tensor.detach().full_tensor()
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=whole.dtype, device=whole.device).copy_(
        whole
    )


def _norms(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """Have each tensor's norm taken by one rank, since clipping wants those of all gradients in each step."""
    tensors, *options = args
    model = next(filter(is_sharded, tensors))
    mesh = model.device_mesh
    if mesh.ndim > 1 or mesh.size() == 1 or not all(map(_is_cut_by_rows, filter(is_sharded, tensors))):
        return _on_wholes(operator, args, kwargs)  # type: ignore[no-any-return]
    sizes = [_bytes_by_rank(each, mesh.size()) for each in tensors]
    rank = mesh.get_local_rank()
    parts = [
        local_part(t).reshape(-1)[: own[rank] // t.itemsize] for t, own in zip(tensors, sizes, strict=True)
    ]
    kinds = operator([part.new_zeros(1) for part in parts], *options, **kwargs)
    found = torch.zeros(len(tensors), dtype=torch.float64, device=parts[0].device)
    for number, whole in owned_wholes(parts, sizes, mesh.get_group()):
        whole = whole.view(tensors[number].dtype).view(tensors[number].shape)
        found[number] = operator([whole], *options, **kwargs)[0]
    dist.all_reduce(as_bytes(found), group=mesh.get_group())  # all but the owner have zeros there
    return [replicated_like(model, norm.to(kind.dtype)) for norm, kind in zip(found, kinds, strict=True)]


def _is_cut_by_rows(tensor: Any) -> bool:
    return bool(tensor.placements[0].is_shard(0) and tensor.is_contiguous())


def _bytes_by_rank(tensor: Tensor, ranks: int) -> list[int]:
    """Rank 0 stands for all where the tensor is not sharded."""
    total = tensor.numel() * tensor.itemsize
    most = -(-len(tensor) // ranks) * (total // max(1, len(tensor))) if is_sharded(tensor) else total
    return [max(0, min(most, total - rank * most)) for rank in range(ranks)]


def _fused_step(operator: Any, args: Any, kwargs: Any) -> None:
    """Step the local parts. `args` are lists with an entry for each parameter, or empty ones."""
    lists: list[list[Tensor]] = [[] for _ in args]
    copies: list[tuple[Tensor, Tensor]] = []
    for number, parameter in enumerate(args[0]):
        pieces = {}
        for which, tensors in enumerate(args):
            if tensors and tensors[number].shape == parameter.shape:
                pieces[which] = _as_in_the_whole(tensors[number], copies)
        for which, tensors in enumerate(args):
            if tensors:  # the count of steps goes with each piece
                lists[which] += pieces.get(which, [local_part(tensors[number])] * len(pieces[0]))
    if lists[0]:
        operator(*lists, **tree_map_only(Tensor, local_part, kwargs))
    for place, stepped in copies:
        place.copy_(stepped)


def _as_in_the_whole(tensor: Tensor, copies: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """Cut a shard into pieces in which each number takes the code path that it takes in the whole tensor.

    The CPU's fused kernels round a tensor's last few numbers, which do not fill a vector, otherwise. So whole
    vectors stay in place, and the rest is copied to a buffer of one vector and the whole tensor's tail.
    """
    shard, local = shard_of(tensor), local_part(tensor)
    if shard is None or not local.is_cpu or local.numel() in (0, tensor.numel()):
        return [local] if local.numel() else []
    flat, tail = local.view(-1), tensor.numel() % _WIDEST_VECTOR
    tail_start = tensor.numel() - tail - shard.start // tensor.itemsize  # counted from the shard's start
    before, in_tail = flat[: max(0, tail_start)], flat[max(0, tail_start) :]
    vectors, rest = before.tensor_split([len(before) - len(before) % _WIDEST_VECTOR])
    if len(vectors) == len(flat):
        return [vectors]
    buffer = flat.new_zeros(_WIDEST_VECTOR + tail)
    for part, start in ((rest, 0), (in_tail, _WIDEST_VECTOR + max(0, -tail_start))):
        copies.append((part, buffer[start:][: len(part)].copy_(part)))
    return [vectors, buffer] if len(vectors) else [buffer]

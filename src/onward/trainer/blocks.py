"""Recomputes or compiles a model's repeated blocks, without changing the keys of its state dict."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from onward.distributed.buffers import Buffers
from onward.errors import OnwardError

_MAX_SHAPES = 4096
_OWN_FORWARD = "_onward_own_forward"


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Find the members with weights of the outermost ModuleLists and Sequentials: a transformer's layers."""
    found = []
    for child in model.children():
        is_member = isinstance(model, nn.ModuleList | nn.Sequential) and _can_be_called(child)
        found += [child] * any(True for _ in child.parameters()) if is_member else blocks_of(child)
    return list(dict.fromkeys(found))


def recompute_activations(model: nn.Module) -> None:
    if not (blocks := blocks_of(model)):
        raise OnwardError(
            "activation_checkpointing found no blocks in the model. Put its layers in an nn.ModuleList or an "
            "nn.Sequential, or call torch.utils.checkpoint in its forward()."
        )
    for block in blocks:
        _replace_forward(block, partial(_checkpointed, block, block.forward))


def compile_model(model: nn.Module, by_block: bool) -> None:
    """Compile for each shape apart.

    Which kernel runs must not depend on the shapes seen before, since a resumed run has seen fewer.
    """
    config: Any = torch._dynamo.config
    # Past these limits a new shape would run uncompiled.
    config.recompile_limit = config.accumulated_recompile_limit = _MAX_SHAPES
    config.fail_on_recompile_limit_hit = True
    for module in blocks_of(model) if by_block else _outermost(model):
        # Not module.compile(), which leaves torch's own classes, such as Sequential, uncompiled.
        _replace_forward(module, torch.compile(partial(_call, module.forward), dynamic=False))


def spare_recurrent_layers(model: nn.Module) -> bool:
    """Keep recurrent layers out of autocast, and return whether there are any.

    This is for bf16 on a GPU: cuDNN's layers would compute in fp16, where no loss scale protects their
    gradients.
    """
    layers = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    for layer in layers:
        _replace_forward(layer, partial(_without_autocast, layer, layer.forward))
    return bool(layers)


def restore_forwards(model: nn.Module) -> None:
    """Give each module its own `forward` back, so that the model can be copied and pickled as before."""
    for module in model.modules():
        if _OWN_FORWARD in vars(module):
            del module.forward
            vars(module).update(vars(module).pop(_OWN_FORWARD))


def _replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    vars(module).setdefault(_OWN_FORWARD, {key: v for key, v in vars(module).items() if key == "forward"})
    module.forward = forward


def _call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _without_autocast(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    weight = next(layer.parameters())
    args, kwargs = tree_map_only(
        Tensor, lambda t: t.to(weight.dtype) if t.is_floating_point() else t, (args, kwargs)
    )
    with torch.autocast(weight.device.type, enabled=False):
        return forward(*args, **kwargs)


def _checkpointed(block: nn.Module, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from torch.utils.checkpoint import checkpoint

    forward = partial(plain, **kwargs)
    if not torch.is_grad_enabled():
        return forward(*args)
    if torch.compiler.is_compiling():
        return checkpoint(forward, *args, use_reentrant=False)
    return checkpoint(
        forward, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), _keeping_buffers(block))
    )


@contextmanager
def _keeping_buffers(block: nn.Module) -> Iterator[None]:
    """Restore the block's buffers after a recomputation, or batch norm would count the batch twice."""
    buffers = Buffers([block])
    try:
        yield
    finally:
        buffers.put_back()


def _outermost(model: nn.Module) -> list[nn.Module]:
    return (
        [model]
        if _can_be_called(model)
        else [part for child in model.children() for part in _outermost(child)]
    )


def _can_be_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward

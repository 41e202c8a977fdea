"""Takes each slice's gradients out of FSDP2's hands. All use of its private parts is in this file.

FSDP2 still gathers and frees the weights. Its own reduce-scatter finds no gradients, and so does nothing.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


class Unit:
    """The parameters that FSDP2 gathers together."""

    def __init__(self, group: Any) -> None:
        self._group = group

    @property
    def parameters(self) -> list[Tensor]:
        return [each.sharded_param for each in self._group.fsdp_params]

    def reshard(self) -> None:
        self._group._to_sharded()

    def keep_sharded(self) -> None:
        """Free the gathered weights now, and after each forward pass outside the slices.

        A root keeps them for a backward pass. With none, `zero_grad` or a save would find those copies.
        """
        group, post_forward = self._group, self._group.post_forward

        def then_reshard(*args: Any) -> Any:
            output = post_forward(*args)
            if "post_backward" not in vars(group):
                self.reshard()
            return output

        self.reshard()
        vars(group).setdefault("post_forward", then_reshard)

    def gather_as(self, dtype: torch.dtype, chosen: Collection[Tensor]) -> None:
        """Apply FSDP's mixed-precision policy to some parameters. Its own interface takes all or none."""
        group = self._group
        narrow = replace(group.mp_policy, param_dtype=dtype)
        policies = [(p, narrow if p.sharded_param in chosen else group.mp_policy) for p in group.fsdp_params]

        def set_types() -> None:
            for parameter, policy in policies:
                parameter.init_dtype_attrs(policy)
                group._orig_dtype = group._reduce_dtype = parameter.orig_dtype

        group._init_mp_dtypes = set_types

    @contextmanager
    def handing_over(
        self, on_forward: Callable[[], None], on_gradients: Callable[[list[Tensor | None]], None]
    ) -> Iterator[None]:
        """Report each call of the unit, and the whole gradients that each backward pass through it leaves."""
        group = self._group
        reshard, add_node = group.post_backward, group._register_post_backward_hook

        def post_backward(*_: Any) -> None:
            wholes = [getattr(each, "_unsharded_param", None) for each in group.fsdp_params]
            gradients = [None if whole is None else _taken_gradient(whole) for whole in wholes]
            reshard()
            on_gradients(gradients)

        def watch_inputs(args: Any, kwargs: Any) -> Any:
            on_forward()
            return (args, kwargs) if _call_after(post_backward, (args, kwargs)) else add_node(args, kwargs)

        group.post_backward, group._register_post_backward_hook = post_backward, watch_inputs
        group.reduce_scatter_unused_params = False  # or FSDP2 would find zeros to reduce
        try:
            yield
        finally:
            del group.post_backward, group._register_post_backward_hook


def units_of(modules: Iterable[nn.Module]) -> list[Unit]:
    owners = (sub for module in modules for sub in module.modules())
    states = dict.fromkeys(sub._get_fsdp_state() for sub in owners if hasattr(type(sub), "_get_fsdp_state"))  # type: ignore[operator]
    return [Unit(group) for state in states for group in _groups_of(state) if group]


def _groups_of(state: Any) -> list[Any]:
    return vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]  # one alone before torch 2.12


def _taken_gradient(whole: Tensor) -> Tensor | None:
    gradient, whole.grad = whole.grad, None
    return gradient


def _call_after(callback: Callable[[Any], None], inputs: Any) -> bool:
    """Call back when the backward pass has been through all that is computed from here on, if it can tell.

    FSDP2 would put a node into the graph, which regroups the sum for a tensor that is also used elsewhere.
    A hook is enough, because autograd runs the newer nodes first.
    """
    computed = [each for each in tree_leaves(inputs) if isinstance(each, Tensor) and each.grad_fn]
    if not computed or not torch.is_grad_enabled():
        return False
    newest: Any = max(computed, key=lambda each: each.grad_fn._sequence_nr())  # type: ignore[union-attr]
    newest.register_hook(callback)
    hooks = newest._backward_hooks
    for key in list(hooks)[:-1]:  # the block before may be this one, so it must gather after this has freed
        hooks[key] = hooks.pop(key)
    return True

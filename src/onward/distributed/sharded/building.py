"""Builds a model that is too large for one process, with the very values that it has when built whole.

Every rank runs the same code, but keeps only its part of each weight that the code has not used lately.
When the code reads such a weight again, the ranks give each other their parts.
"""

import ctypes
import gc
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from onward.distributed.group import Group

WHOLE_BYTES = 2**26
"""How much of the weights that were used last stays whole."""

_OVERWRITING = {"uniform_", "normal_", "kaiming_uniform_", "constant_", "fill_", "zero_", "copy_"}
_NOT_READING = {
    *("shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "layout", "element_size"),
    *("itemsize", "nbytes", "stride", "storage_offset", "is_contiguous", "is_floating_point", "is_complex"),
    *("is_meta", "is_cpu", "is_cuda", "is_sparse", "is_conj", "is_neg", "is_leaf", "data_ptr", "__hash__"),
    *("requires_grad", "requires_grad_", "grad", "grad_fn", "_version", "data", "detach"),
    "_has_compatible_shallow_copy_type",
}
_COPYING = {"clone", "__deepcopy__", "to", "float", "double", "half", "bfloat16"}  # into a new weight
_OTHER = -1  # the number of a tensor that is no weight
# After these, the memory may be read where no mode sees it.
_HANDING_OUT = {"untyped_storage", "storage", "numpy", "__array__", "__dlpack__", "share_memory_"}


class KeepingParts(TorchFunctionMode):
    """Frees the memory of weights but for this rank's part. All ranks must run the same code under it.

    The addresses stay, so views and tied weights hold. On leaving, all that is still alive is whole again.
    """

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group = group
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._storages: list[weakref.ref[Any]] = []
        # The ranks may collect garbage at different times, so what is freed must not depend on what is alive.
        self._whole: dict[int, int] = {}
        """The sizes of those that may be freed, in the order of their last use."""
        self._in_parts: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name
        tensors = list(filter(_is_in_memory, tree_leaves((args, kwargs))))
        for tensor in tensors:
            if isinstance(tensor, nn.Parameter):
                self._follow(tensor)
        numbers = [self._numbers.get(tensor.untyped_storage(), _OTHER) for tensor in tensors]
        if name == "copy_" and len(tensors) == 2 and tensors[0].is_set_to(tensors[1]):
            return args[0]  # as in loading a model's own state dict
        if (
            name in _OVERWRITING
            and tensors
            and _fills_its_storage(tensors[0])
            and numbers[0] not in numbers[1:]
        ):
            self._use(numbers[0], is_read=False)
        for number in () if name in _NOT_READING else numbers:
            self._use(number, is_read=True, for_good=name in _HANDING_OUT)
        self._free_all_but(numbers)
        result = func(*args, **kwargs)
        if name in _COPYING and numbers[:1] not in ([], [_OTHER]) and _is_in_memory(result):
            self._follow(result)
        return result

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if kind is None:
            gc.collect()
            alive = {number: each for number in self._in_parts if (each := self._storages[number]())}
            for number in sorted(set.intersection(*self._group.share("the model", set(alive)))):
                self._use(number, is_read=True)

    def make_whole(self, tensors: list[Tensor]) -> None:
        """Keep these whole from now on, for code that runs where the mode does not see it."""
        with torch._C.DisableTorchFunction():
            for tensor in filter(_is_in_memory, tensors):
                self._use(self._numbers.get(tensor.untyped_storage(), _OTHER), is_read=True, for_good=True)

    def _follow(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        # One that cannot be resized belongs to a mapped file, or to NumPy.
        if storage not in self._numbers and storage.resizable() and storage.nbytes() > 4 * mmap.PAGESIZE:
            self._numbers[storage] = len(self._storages)
            self._whole[len(self._storages)] = storage.nbytes()
            self._storages.append(weakref.ref(storage))

    def _use(self, number: int, is_read: bool, for_good: bool = False) -> None:
        if number in self._whole:
            self._whole[number] = self._whole.pop(number)
        elif number in self._in_parts:
            self._in_parts.remove(number)
            storage: Any = self._storages[number]()
            self._whole[number] = storage.nbytes()
            if is_read:
                self._group.share(f"building the model, at its weight {number}", None)
                with self._group.connected():
                    for rank, part in enumerate(self._parts(storage)):
                        dist.broadcast(part, rank, self._group.channel)
        if for_good:
            self._whole.pop(number, None)

    def _free_all_but(self, in_use: list[int]) -> None:
        excess = sum(self._whole.values()) - WHOLE_BYTES
        for number in [number for number in self._whole if number not in in_use] if excess > 0 else ():
            excess -= self._whole.pop(number)
            self._in_parts.add(number)
            if storage := self._storages[number]():
                own = self._parts(storage)[self._group.rank]
                _release(storage.data_ptr(), own.data_ptr())
                _release(own.data_ptr() + len(own), storage.data_ptr() + storage.nbytes())
            if excess <= 0:
                return

    def _parts(self, storage: Any) -> tuple[Tensor, ...]:
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).tensor_split(self._group.size)


@contextmanager
def keeping_parts(group: Group) -> Iterator[Callable[[list[Tensor]], None]]:
    """Build a model under this. It gives the function that makes tensors whole for good."""
    if group.size == 1:
        yield lambda _: None
        return
    # transformers would load the weights on other threads, which have no mode.
    with patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"), KeepingParts(group) as mode:
        yield mode.make_whole


def on_meta(build: Callable[[], Any]) -> Any:
    """Build a model whose parameters a checkpoint will fill, with no memory or time spent on them.

    Return None if anything else might then come out otherwise than when they have values.
    """
    earlier, draws = _meta_tensors(), torch.get_rng_state()
    moved: dict[int, tuple[weakref.ref[Tensor], nn.Parameter]] = {}

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or is_lazy(parameter):
            return parameter
        if id(parameter) not in moved or moved[id(parameter)][0]() is not parameter:  # else it is tied
            empty = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
            vars(empty).update(vars(parameter))
            moved[id(parameter)] = weakref.ref(parameter), empty
        return moved[id(parameter)][1]

    try:
        with nn.modules.module.register_module_parameter_registration_hook(to_meta):
            model = build()
    except Exception:  # as from reading a weight. A true fault comes again in the plain build.
        return None
    is_held = any(parameter() is not None for parameter, _ in moved.values())
    moved.clear()
    own = set(map(id, model.parameters())) if isinstance(model, nn.Module) else set()
    is_plain = not is_held and _meta_tensors().keys() <= own | earlier.keys()
    return model if is_plain and torch.get_rng_state().equal(draws) else None


def _meta_tensors() -> dict[int, Tensor]:
    gc.collect()
    return {id(each): each for each in gc.get_objects() if issubclass(type(each), Tensor) and each.is_meta}


def _is_in_memory(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.is_cpu and value.layout is torch.strided


def _fills_its_storage(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _release(start: int, end: int) -> None:
    """Give the whole pages between two addresses back to the system."""
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if end > start:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)

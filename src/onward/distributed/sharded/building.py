"""Builds a model that is too large for one process, with the very values that it has when built whole.

Every rank runs the same code, but keeps only its part of each weight that the code has not used lately.
When the code reads such a weight again, the ranks give each other their parts.
"""

import gc
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from onward.distributed.group import Group
from onward.distributed.sharded.memory import give_back, trim_heap

HandingOver = Callable[[list[Tensor]], AbstractContextManager[None]]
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
        self._part_bytes: list[int] = []
        # The ranks may collect garbage at different times, so what is freed must not depend on what is alive.
        self._whole: dict[int, int] = {}
        """The sizes of those that may be freed, in the order of their last use."""
        self._in_parts: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _disable_current_modes():
            return self._call(func, args, kwargs or {})

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name
        tensors = list(filter(_is_in_memory, tree_leaves((args, kwargs))))
        for tensor in tensors:
            if isinstance(tensor, nn.Parameter):
                self._follow(tensor)
        numbers = [self._number(tensor) for tensor in tensors]
        if name == "copy_" and len(tensors) == 2 and self._copied_by_rows(*tensors):
            return args[0]
        if name in ("to", "float") and tensors and _is_mapped(source := tensors[0]) and source is args[0]:
            kind = func(source[:0], *args[1:], **kwargs)
            if kind.is_cpu and kind.dtype != source.dtype:  # as in loading a file of 16-bit weights
                self._follow(result := kind.new_empty(source.shape), is_whole=False)
                return result if self._copied_by_rows(result, source) else result.copy_(source)
        is_overwritten = name in _OVERWRITING and tensors and _fills_its_storage(tensors[0])
        if is_overwritten and numbers[0] not in numbers[1:]:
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

    def make_whole(self, values: Any, but_for_rows: bool = False) -> None:
        """Ready tensors for code that this mode does not see. FSDP needs only a parameter's own rows."""
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            for tensor in filter(_is_in_memory, tree_leaves(values)):
                if not (but_for_rows and isinstance(tensor, nn.Parameter) and self._is_cut_by_rows(tensor)):
                    self._use(self._number(tensor), is_read=True, for_good=but_for_rows)

    def _number(self, tensor: Tensor) -> int:
        return self._numbers.get(tensor.untyped_storage(), _OTHER)

    def _follow(self, tensor: Tensor, is_whole: bool = True) -> None:
        storage, number = tensor.untyped_storage(), len(self._storages)
        if storage not in self._numbers and storage.resizable() and storage.nbytes() > 4 * mmap.PAGESIZE:
            self._numbers[storage] = number
            self._storages.append(weakref.ref(storage))
            self._part_bytes.append(self._bytes_of_rows(tensor) or -(-storage.nbytes() // self._group.size))
            self._whole.update({number: storage.nbytes()}) if is_whole else self._in_parts.add(number)

    def _bytes_of_rows(self, tensor: Tensor) -> int | None:
        """Measure one rank's rows, as FSDP cuts them."""
        if not tensor.ndim or not _fills_its_storage(tensor):
            return None
        return -(-len(tensor) // self._group.size) * (tensor.nbytes // len(tensor))

    def _is_cut_by_rows(self, tensor: Tensor) -> bool:
        number = self._number(tensor)
        return number in self._in_parts and self._part_bytes[number] == self._bytes_of_rows(tensor)

    def _copied_by_rows(self, target: Tensor, source: Tensor) -> bool:
        """Copy this rank's rows alone, if that is enough. The rest of a mapped file is then never read."""
        if target.is_set_to(source):  # as in loading a model's own state dict
            return True
        if not self._is_cut_by_rows(target) or source.shape != target.shape or self._number(source) != _OTHER:
            return False
        rows = -(-len(target) // self._group.size)
        own = slice(rows * self._group.rank, rows * (self._group.rank + 1))
        target.detach()[own].copy_(source.detach()[own])
        return True

    def _use(self, number: int, is_read: bool, for_good: bool = False) -> None:
        if number in self._whole:
            self._whole[number] = self._whole.pop(number)
        elif number in self._in_parts:
            self._in_parts.remove(number)
            storage: Any = self._storages[number]()
            self._whole[number] = storage.nbytes()
            if is_read:
                self._group.share(f"weight {number} of the model, which all must build alike", None)
                with self._group.connected():
                    for rank, part in enumerate(self._parts(number)):
                        dist.broadcast(part, rank, self._group.channel)
        if for_good:
            self._whole.pop(number, None)

    def _free_all_but(self, in_use: list[int]) -> None:
        excess = sum(self._whole.values()) - WHOLE_BYTES
        for number in [number for number in self._whole if number not in in_use] if excess > 0 else ():
            excess -= self._whole.pop(number)
            self._in_parts.add(number)
            if storage := self._storages[number]():
                start, size = storage.data_ptr(), storage.nbytes()
                own = [min(size, self._part_bytes[number] * (self._group.rank + end)) for end in (0, 1)]
                give_back(start, start + own[0])
                give_back(start + own[1], start + size)
            if excess <= 0:
                return

    def _parts(self, number: int) -> tuple[Tensor, ...]:
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._storages[number]())  # type: ignore[arg-type]
        return whole.split(self._part_bytes[number])  # type: ignore[no-any-return]


class _OutsidePython(TorchDispatchMode):
    """Sees the operations of TorchScript and of extensions, which no function mode does."""

    def __init__(self, parts: KeepingParts) -> None:
        super().__init__()
        self._parts = parts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            self._parts.make_whole((args, kwargs))
        with torch._C.DisableTorchFunction():
            return func(*args, **(kwargs or {}))


@contextmanager
def keeping_parts(group: Group) -> Iterator[HandingOver]:
    """Build a model under this. It gives the context in which FSDP may take some of its tensors."""
    parts = KeepingParts(group)

    @contextmanager
    def handing_over(tensors: list[Tensor]) -> Iterator[None]:
        parts.make_whole(tensors, but_for_rows=True)
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            yield

    with ExitStack() as modes:
        # transformers would load the weights on other threads, which have no mode.
        in_turn = patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")
        for mode in (in_turn, parts, _OutsidePython(parts)) if group.size > 1 else ():
            modes.enter_context(mode)
        yield handing_over
    trim_heap()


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


def _is_mapped(tensor: Tensor) -> bool:
    """Tell whether it lies in memory that is not torch's: a mapped file's, or NumPy's."""
    return bool(tensor.ndim) and tensor.is_contiguous() and not tensor.untyped_storage().resizable()


def _fills_its_storage(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()

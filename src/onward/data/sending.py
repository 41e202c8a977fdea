"""Pickles a data set for a spawned worker, and a worker's batches for the training process.

What a script, a notebook or the user's other files define goes by value, with their globals as they are
now. So the worker sees what a forked one would, and need not run the script again.
"""

import functools
import io
import mmap
import os
import pickle
import random
import sys
import sysconfig
import threading
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.reduction import DupFd, ForkingPickler
from pathlib import Path
from tempfile import TemporaryFile
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

import cloudpickle
import numpy as np
import torch
from numpy.typing import NDArray

from onward.errors import OnwardError

_ALIGNMENT = 64  # torch's own. A kernel may add in another order on other addresses.
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_CACHED_FUNCTION = type(functools.cache(len))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_GLOBAL_GENERATORS = (vars(random)["_inst"], vars(np.random.mtrand)["_rand"], torch.default_generator)
_GLOBAL_IDS = tuple(map(id, _GLOBAL_GENERATORS))

# A class that went by value has no name to come back under, so it goes by its id in the training process.
_classes: WeakValueDictionary[int, type] = WeakValueDictionary()
_ids: dict[type, int] = {}
_shared: list[Any] = []


class PickleFile:
    """Pickles a value into an unnamed file, which no kill can leave behind. All workers map its arrays."""

    def __init__(self, value: Any) -> None:
        self._file = TemporaryFile()  # noqa: SIM115
        try:
            try:
                with _own_files_by_value():
                    self._write(value)
            except Exception:  # a global of theirs, such as a connection, which an import would make anew
                self._write(value)
        except BaseException:
            with suppress(OSError):
                self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Arrive in a worker as a function that returns the value."""
        return functools.partial, (_unpack, DupFd(self._file.fileno()), self._spans, self._shared)

    def _write(self, value: Any) -> None:
        self._spans: list[tuple[int, int]] = []
        self._file.seek(0)
        pickler = _ToWorker(stream := io.BytesIO(), self._append)
        pickler.dump(value)
        pickler.dump({kind: id(kind) for kind in pickler.classes})
        self._append(stream.getbuffer())
        self._file.flush()
        self._shared = pickler.shared

    def _append(self, data: Any) -> None:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        raw = pickle.PickleBuffer(data).raw()
        self._spans.append((self._file.tell(), self._file.tell() + self._file.write(raw)))


def pack_result(result: Any) -> bytes:
    """Pickle a worker's result. Tensors go through shared memory, as from any loader worker."""
    _FromWorker(stream := io.BytesIO()).dump(result)
    return stream.getvalue()


def pack_rows(rows: Any) -> bytes:
    """Pickle a stream's examples for another process."""
    try:
        _OfRows(stream := io.BytesIO(), protocol=5).dump(rows)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise OnwardError(
            f"A stream's examples or its state cannot be sent to another process: {error}. Make them of "
            "tensors, arrays, plain values and classes from a file's top level."
        ) from None
    return stream.getvalue()


def _unpack(descriptor: Any, spans: list[tuple[int, int]], shared: list[Any]) -> Any:
    _shared[:] = shared
    whole = memoryview(mmap.mmap(descriptor.detach(), 0, access=mmap.ACCESS_COPY))
    *buffers, stream = (whole[start:end] for start, end in spans)
    unpickler = pickle.Unpickler(io.BytesIO(stream), buffers=buffers)
    value = unpickler.load()
    _ids.update(unpickler.load())
    return value


class _ToWorker(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles for a spawned worker, with arrays and tensors as buffers outside the pickle."""

    def __init__(self, stream: io.BytesIO, write_buffer: Callable[[Any], None]) -> None:
        super().__init__(stream, protocol=5, buffer_callback=write_buffer)
        self.classes: list[type] = []
        self.shared: list[Any] = []
        """Such as a `multiprocessing.Value`, which only multiprocessing can send."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, type):
            self.classes.append(_classes.setdefault(id(value), value))
        elif kind in (np.ndarray, np.memmap) and not value.dtype.hasobject and value.size:
            return _reduce_array(value)
        elif kind is torch.TypedStorage and value._untyped_storage.device.type == "cpu":
            return _typed_storage, (value._untyped_storage, value.dtype)
        elif kind is torch.UntypedStorage and value.device.type == "cpu":
            as_bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(value)
            return _storage, (np.from_dlpack(as_bytes),)  # .numpy() would forbid it ever to be resized
        elif id(value) in _GLOBAL_IDS:  # a copy would not be seeded with them
            return _global_generator, (_GLOBAL_IDS.index(id(value)),)
        elif kind in _LOCKS:
            return _LOCKS[kind], ()
        elif kind is _CACHED_FUNCTION and _goes_by_value(value.__module__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        elif kind is zipfile.ZipFile and value.mode == "r" and value.filename:
            return zipfile.ZipFile, (value.filename,)
        elif str(kind.__module__).startswith("multiprocessing."):
            self.shared.append(value)
            return _shared_object, (len(self.shared) - 1,)
        return super().reducer_override(value)


class _FromWorker(ForkingPickler):
    """Pickles a worker's result, naming each class that came by value by its id in the training process."""

    def reducer_override(self, value: Any) -> Any:
        return (_class_of, (_ids[value],)) if isinstance(value, type) and value in _ids else NotImplemented


class _OfRows(pickle.Pickler):
    """Pickles tensors by value, since shared memory would take an open file for each example.

    Strides are kept: they decide those of the collated batch, and so the order of its sums.
    """

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided and value.numel():
            if value.requires_grad or value.is_quantized or value.is_conj() or value.is_neg():
                return NotImplemented
            span = 1 + sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
            data = value.as_strided([span], [1]).view(torch.uint8).numpy().tobytes()
            return _strided, (data, value.dtype, tuple(value.shape), value.stride())
        if type(value) is np.ndarray and not value.flags.forc:
            axes = np.argsort([-abs(step) for step in value.strides], kind="stable")
            return np.transpose, (np.ascontiguousarray(value.transpose(axes)), np.argsort(axes).tolist())
        return (_class_of, (_ids[value],)) if isinstance(value, type) and value in _ids else NotImplemented


def _strided(data: bytes, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype).clone().as_strided(shape, strides)


@contextmanager
def _own_files_by_value() -> Iterator[None]:
    """Pickle by value the modules that are neither installed nor in a package.

    A fresh import would undo an assignment such as `config.size = 64`.
    """
    with ExitStack() as registered:
        for name, module in list(sys.modules.items()):
            if (
                type(module) is not ModuleType
                or module.__name__ != name
                or "." in name
                or _goes_by_value(name)
            ):
                continue
            path = Path(vars(module).get("__file__") or "")
            is_installed = path.is_relative_to(_STANDARD_LIBRARY) or path.parent.name.endswith("-packages")
            if path.suffix == ".py" and not module.__package__ and not is_installed:
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _goes_by_value(module: str) -> bool:
    return module == "__main__" or module in cloudpickle.list_registry_pickle_by_value()


def _reduce_array(array: NDArray[Any]) -> Any:
    """Pickle a view or a mapped file as what it is.

    NumPy would read a mapped file whole, and copy each view, with other strides and so other sums.
    """
    root, base = array, array.base
    while base is not None:
        root, base = base if isinstance(base, np.ndarray) else root, getattr(base, "base", None)
    if root is not array and root.flags.forc and not root.dtype.hasobject:
        offset = array.ctypes.data - root.ctypes.data
        return _view, (root, array.shape, array.dtype, offset, array.strides)
    if root is array and isinstance(array, np.memmap) and os.path.isfile(array.filename or ""):
        mode, order = "r" if array.mode == "r" else "r+", "C" if array.flags.c_contiguous else "F"
        if array.mode != "c":  # whose changes are not in the file
            return np.memmap, (array.filename, array.dtype, mode, array.offset, array.shape, order)
    return NotImplemented


def _view(root: NDArray[Any], shape: Any, dtype: Any, offset: int, strides: Any) -> NDArray[Any]:
    return np.ndarray(shape, dtype, root.ravel("K").view(np.uint8), offset, strides)


def _storage(array: NDArray[Any]) -> Any:
    return torch.from_numpy(array)._typed_storage()


def _typed_storage(storage: Any, dtype: torch.dtype) -> Any:
    return torch.TypedStorage(wrap_storage=storage._untyped_storage, dtype=dtype, _internal=True)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _global_generator(number: int) -> Any:
    return _GLOBAL_GENERATORS[number]


def _shared_object(number: int) -> Any:
    return _shared[number]


def _class_of(number: int) -> type:
    return _classes[number]

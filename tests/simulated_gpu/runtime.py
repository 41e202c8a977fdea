"""Supplies the bindings that a CUDA build has in `torch._C`. The Python of `torch.cuda` stays torch's own."""

import ctypes
import time
from types import SimpleNamespace

import torch

from simulated_gpu import library

_C, _lib = torch._C, library()
_MEMORY = 2**34


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", torch.cuda._get_device_index(device, True)))

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


def _start():
    _lib.note_driver()
    torch.cuda._tls.is_initializing = True  # making a generator would start CUDA again
    generators = [torch.Generator(f"cuda:{index}") for index in range(_lib.visible_devices())]
    del torch.cuda._tls.is_initializing
    if not generators:
        raise RuntimeError("No CUDA GPUs are available")
    for index, generator in enumerate(generators):
        _lib.set_default_generator(index, ctypes.c_void_p(generator._cdata))
    torch.cuda.default_generators = tuple(generators)


def _count_through_the_driver():
    _lib.note_driver()  # so `is_available()` keeps forked processes from CUDA, as it really does
    return _lib.visible_devices()


def _exchange_device(index):
    if index < 0:
        return -1
    was = _C._accelerator_getDeviceIndex()
    _C._accelerator_setDeviceIndex(index)
    return was


def _current_stream(index):
    stream = _C._accelerator_getStream(index)
    return stream.stream_id, stream.device_index, stream.device_type


def _properties(index):
    return SimpleNamespace(
        name="Simulated GPU", major=8, minor=0, total_memory=_MEMORY, multi_processor_count=1
    )


def _new_storage(cls, *given, **options):
    if torch.device(options.get("device") or "cpu").type != "cuda":
        return _C.StorageBase.__new__(cls, *given, **options)
    return torch.empty(given or 0, dtype=torch.uint8, **options).untyped_storage()


def _resize_storage(storage, size):
    if storage.device.type != "cuda":
        return _C.StorageBase.resize_(storage, size)
    _lib.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
    return storage


_BINDINGS = {
    "init": _start,
    "getDeviceCount": _count_through_the_driver,
    "getDevice": _C._accelerator_getDeviceIndex,
    "setDevice": _C._accelerator_setDeviceIndex,
    "getCurrentStream": _current_stream,
    "getCurrentRawStream": lambda index: _current_stream(index)[0],
    "getDefaultStream": lambda index: (0, *_current_stream(index)[1:]),
    "setStream": lambda **identity: _C._accelerator_setStream(torch.Stream(**identity)),
    "synchronize": lambda: _C._accelerator_synchronizeDevice(_C._accelerator_getDeviceIndex()),
    "get_sync_debug_mode": lambda: _lib.get_sync_mode(),
    "set_sync_debug_mode": lambda mode: _lib.set_sync_mode(mode),
    "hasPrimaryContext": lambda index: bool(_lib.devices_used() >> index & 1),
    "getArchFlags": lambda: "sm_80",
    "sleep": lambda cycles: time.sleep(cycles / 1e9),
    "memoryStats": lambda index: {"reserved_bytes": {"all": {"current": _lib.devices_used() >> index & 1}}},
    **dict.fromkeys(("emptyCache", "resetPeakMemoryStats", "clearCublasWorkspaces"), lambda *_: None),
}
_CUDART = SimpleNamespace(
    cudaHostRegister=lambda at, size, flags: _lib.host_register(ctypes.c_void_p(at), ctypes.c_size_t(size)),
    cudaHostUnregister=lambda at: _lib.host_unregister(ctypes.c_void_p(at)),
    cudaMemGetInfo=lambda index: (_MEMORY, _MEMORY),
    cudaError=SimpleNamespace(success=0),
)


def install():
    for name, binding in _BINDINGS.items():
        setattr(_C, f"_cuda_{name}", binding)
    cuda = torch.cuda
    cuda._queued_calls.clear()  # checks of the build's architectures
    cuda._cudart, cuda._get_device_properties = _CUDART, _properties
    cuda._is_in_bad_fork = lambda: _lib.is_in_bad_fork()  # Dynamo needs functions that it can hash
    cuda._device_count_nvml = lambda: _lib.visible_devices()
    cuda._exchange_device = cuda._maybe_exchange_device = _exchange_device
    cuda.Stream, cuda.Event = cuda.streams.Stream, cuda.streams.Event = Stream, Event
    cuda.is_current_stream_capturing = cuda.graphs.is_current_stream_capturing = lambda: False
    torch.backends.cuda.is_built = lambda: True
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # without the warning that there is no cuDNN
    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = _new_storage, _resize_storage

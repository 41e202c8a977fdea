"""Host memory of an exact size that a GPU can copy to while the host goes on.

torch's own pinned memory is rounded up to a power of two for each tensor, and never given back.
"""

import mmap
import os
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable


def pinned_memory(size: int, device: torch.device) -> Tensor:
    """Allocate bytes that stay pinned while any view of them lives. If CUDA refuses, copies to them block."""
    mapping = mmap.mmap(-1, max(1, size))  # shared, so that a fork copies none of it
    array = np.frombuffer(mapping, np.uint8)
    address = array.ctypes.data
    with torch.cuda.device(device):  # or a new thread would open a context on the first GPU
        if int(torch.cuda.cudart().cudaHostRegister(address, len(array), _FOR_ALL_DEVICES)) == 0:
            weakref.finalize(array, _unpin, mapping, address, device, os.getpid()).atexit = False
        else:
            with suppress(RuntimeError):  # CUDA reports the refusal once more, at the next kernel
                torch.ones(1, device=device)
    return torch.from_numpy(array)


def _unpin(_kept_until_now: mmap.mmap, address: int, device: torch.device, process: int) -> None:
    if os.getpid() == process:
        with suppress(RuntimeError), torch.cuda.device(device):  # a GPU that has failed fails here too
            torch.cuda.synchronize()  # a save that was given up may have left a copy under way
            torch.cuda.cudart().cudaHostUnregister(address)

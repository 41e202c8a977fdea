"""Gives host memory back to the system, which a sharded model needs more than it needs speed."""

import ctypes
import mmap


def give_back(start: int, end: int) -> None:
    """Free the whole pages between two addresses. They stay mapped, and their contents are lost."""
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if end > start:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """Free the gaps that glibc keeps between blocks in use, and that another thread cannot use."""
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)

"""What equal bytes depend on besides the run itself: the processor, the libraries, the kernels."""

import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

_LIBRARIES = ("torch", "numpy", "transformers", "tokenizers", "scipy")


def describe_environment() -> dict[str, Any]:
    found: dict[str, Any] = {
        "processor": _processor(),
        "python": ".".join(platform.python_version_tuple()[:2]),
        **{name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules},
        "gpu": None,
    }
    if torch.cuda.is_initialized():
        found |= {
            "gpu": torch.cuda.get_device_name(),
            "cudnn": torch.backends.cudnn.version(),
            "cublas_workspace": os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
        }
    return found


def reasons_for_inexactness(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    reasons = [
        f"{key} changed from {was[key]} to {now[key]}" for key in now if was.get(key, now[key]) != now[key]
    ]
    strict = (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    )
    if now["gpu"] and (not strict or torch.backends.cudnn.benchmark):
        reasons.append("the GPU's kernels are not set to be deterministic")
    return reasons


@contextmanager
def deterministic_cpu_kernels() -> Iterator[None]:
    """With several threads, the backward pass of `x[indices]` adds in whatever order they arrive."""
    settings: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    if not mode:
        torch.set_deterministic_debug_mode("warn")
        settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        if not mode and torch.get_deterministic_debug_mode() == 1:
            torch.set_deterministic_debug_mode(mode)
            settings.fill_uninitialized_memory = fills


def _processor() -> str:
    name = platform.machine()
    with suppress(OSError):
        if model := re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            name = model[1]
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"

"""What equal bytes depend on besides the run itself: the processor, the libraries, the kernels."""

import os
import platform
import re
import sys
from contextlib import suppress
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
            "gpu": _gpus_in_use(),
            "cudnn": torch.backends.cudnn.version(),
            "cublas_workspace": os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
        }
    return found


def reasons_for_inexactness(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    reasons = [
        f"{key} changed from {was[key]} to {now[key]}" for key in now if was.get(key, now[key]) != now[key]
    ]
    if now["gpu"] and (not torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.benchmark):
        reasons.append("the GPU's kernels are not set to be deterministic")
    return reasons


def _gpus_in_use() -> str:
    """Name the kinds of GPU that hold tensors. A model need not be on the current one."""
    used = [index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index)]
    return " and ".join(sorted(set(map(torch.cuda.get_device_name, used or [torch.cuda.current_device()]))))


def _processor() -> str:
    name = platform.machine()
    with suppress(OSError):
        if model := re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            name = model[1]
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"

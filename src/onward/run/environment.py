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
            "gpu": torch.cuda.get_device_name(),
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


def _processor() -> str:
    name = platform.machine()
    with suppress(OSError):
        if model := re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            name = model[1]
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"

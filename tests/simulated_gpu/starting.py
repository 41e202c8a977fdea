"""Gives the processes of tests/processes.py GPUs: the machine's if it has any, and else simulated ones."""

import multiprocessing
import os
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

import processes
import simulated_gpu

IS_SIMULATED = not torch.cuda.device_count()
GPUS = torch.cuda.device_count() or 2
_VISIBLE = (not IS_SIMULATED and os.environ.get("CUDA_VISIBLE_DEVICES")) or ",".join(map(str, range(GPUS)))


@contextmanager
def processes_with_gpus(*preloaded):
    """For a module's fixture, since the simulation needs a fork server of its own. Skips if it cannot run."""
    if IS_SIMULATED and (reason := simulated_gpu.obstacle()):
        pytest.skip(f"there is no GPU, and {reason}")
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=_VISIBLE):
        if IS_SIMULATED:
            with patch.dict(os.environ, simulated_gpu.environment()), processes.preloading(*preloaded):
                yield
        else:  # an import in the server might start the driver, which does not survive a fork
            with patch.object(processes, "_context", multiprocessing.get_context("spawn")):
                yield

"""Starts Python with the simulated devices, and passes it all arguments."""

import os
import sys
from importlib import import_module
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])
simulated_gpu = import_module("simulated_gpu")

if reason := simulated_gpu.obstacle():
    sys.exit(reason)
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | simulated_gpu.environment())

"""What runs in a generated script's own process for the trial's sake. None of it keeps any state."""

import json
import os
import runpy
import signal
import sys
import time
from collections import deque
from pathlib import Path

import numpy as np
import torch

KILL, RESULT = "SCRIPT_KILL", "result.json"


def run_script(folder, kill):
    os.chdir(folder)
    os.environ.update({KILL: json.dumps(kill)} if kill else {}, TQDM_MININTERVAL="60")
    sys.path.insert(0, str(folder))
    sys.argv = [str(folder / "train.py")]
    runpy.run_path(sys.argv[0], run_name="__main__")


def may_die(place, number=0):
    """Send the signal that is planned for this place. A pause lets a save that is under way finish."""
    if KILL in os.environ:
        planned_place, planned_number, name, pause = json.loads(os.environ[KILL])
        if (planned_place, planned_number) == (place, number):
            time.sleep(pause)
            os.kill(os.getpid(), signal.Signals[name])


def report(**values):
    Path(RESULT).write_text(json.dumps({name: _exactly(value) for name, value in values.items()}))


def _exactly(value):
    """Give plain values that are equal only where the types and the bytes are."""
    if isinstance(value, torch.Tensor):
        return ["tensor", _exactly(value.detach().numpy())]
    if isinstance(value, np.ndarray):
        return [str(value.dtype), value.shape, value.tobytes().hex()]
    if isinstance(value, dict):
        return [type(value).__name__, [[repr(key), _exactly(item)] for key, item in value.items()]]
    if isinstance(value, list | tuple | deque):
        return [type(value).__name__, [_exactly(item) for item in value]]
    if isinstance(value, set):
        return sorted(map(repr, value))
    return _exactly(value.state_dict()) if hasattr(value, "state_dict") else repr(value)

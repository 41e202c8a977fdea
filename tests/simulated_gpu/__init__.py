"""Makes the CPU build of torch offer CUDA devices. docs/gpus.md says what that shows.

    python tests/simulated_gpu -m onward train ...     # or a script, or -m torch.distributed.run

The simulation must be there before torch is imported. `environment()` sees to that, for an interpreter
and for all that it starts. There are two devices, or as many as CUDA_VISIBLE_DEVICES lists.
"""

import ctypes
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_BUILD = _HERE.parents[1] / "build" / "simulated_gpu"


def _torch_folder():
    return Path(PathFinder.find_spec("torch").origin).resolve().parent


def obstacle():
    """Why the simulation cannot run here, or None."""
    if sys.platform != "linux" or not shutil.which("g++"):
        return "the simulated GPU needs Linux and g++"
    if any((_torch_folder() / f"lib/libtorch_{kind}.so").exists() for kind in ("cuda", "hip", "xpu")):
        return "the simulated GPU needs the CPU build of torch"
    return None


def build():
    """Compile the library, unless these sources have been compiled for this torch. Return its path."""
    torch, sources = _torch_folder(), sorted(_HERE.glob("*.cpp"))
    files = (*sources, _HERE / "device.h", Path(__file__), torch / "version.py")
    inputs = b"".join(file.read_bytes() for file in files)
    path = _BUILD / f"{hashlib.sha256(inputs + bytes(torch)).hexdigest()[:16]}.so"
    _BUILD.mkdir(parents=True, exist_ok=True)
    with open(_BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            options = [
                "-std=c++20",
                "-O1",
                "-shared",
                "-fPIC",
                f"-I{torch}/include",
                "-o",
                path.with_suffix(".tmp"),
            ]
            linked = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            unit = "".join(f'#include "{source}"\n' for source in sources)  # torch's headers are read once
            subprocess.run(["g++", *options, "-xc++", "-", *linked], input=unit, text=True, check=True)
            path.with_suffix(".tmp").rename(path)
    return path


def environment():
    """The variables under which Python has the simulated devices."""
    build()
    paths = [_HERE / "startup", os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}


@cache
def library():
    loaded = ctypes.CDLL(str(build()))
    loaded.pinned_bytes.restype, loaded.is_in_bad_fork.restype = ctypes.c_size_t, ctypes.c_bool
    return loaded


def pinned_bytes():
    """The host memory that this process has pinned, with what torch's allocator rounds up and keeps."""
    return library().pinned_bytes()


def devices_used():
    """The devices on which this process has a context. Each costs some 500 MB on a real GPU."""
    return [index for index in range(8) if library().devices_used() >> index & 1]

"""Real processes for tests, started in milliseconds.

Each is forked from a server that has imported torch and done nothing else. Its function travels by
value, so a test can define the loop that it kills right where it is used.
"""

import atexit
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

_PRELOADED = ["processes", "pytest", "torch._dynamo", "onward.cli", "onward.training.trainer"]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([*_PRELOADED, "tensorboard.summary.writer.record_writer"])
_running = set()

KILLED = -signal.SIGKILL
PATIENCE = 180


@dataclass
class Outcome:
    status: int
    out: str
    err: str
    value: object

    def ok(self):
        assert self.status == 0, self.err
        return self

    def killed(self):
        assert self.status == KILLED, self.err
        return self

    def refused(self):
        """The message of a clean refusal."""
        assert self.status == 2, self.err
        assert "Traceback" not in self.err
        return self.err


class Process:
    """Runs `function(*args, **kwargs)` in a process group of its own, in the caller's directory."""

    def __init__(self, function, /, *args, **kwargs):
        self._scratch = tempfile.TemporaryDirectory()
        self._files = Path(self._scratch.name)
        for name in ("out", "err"):
            (self._files / name).touch()
        # pytest imports test modules under names that another process could not.
        for module in list(sys.modules.values()):
            if Path(vars(module).get("__file__") or "").name.startswith("test_"):
                cloudpickle.register_pickle_by_value(module)
        job = cloudpickle.dumps((function, args, kwargs))
        self._process = _context.Process(target=_child, args=(job, dict(os.environ), self._files))
        self._process.start()
        self.pid = self._process.pid
        _running.add(self)

    @property
    def err(self):
        return (self._files / "err").read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self._process.is_alive() or condition(), self.err
            assert time.monotonic() < deadline, self.err
            time.sleep(0.005)
        return self

    def wait(self):
        self._process.join(PATIENCE)
        assert not self._process.is_alive(), f"still running\n{self.err}"
        result = self._files / "value"
        value = cloudpickle.loads(result.read_bytes()) if result.exists() else None
        return Outcome(self._process.exitcode, (self._files / "out").read_text(), self.err, value)


def call(function, /, *args, **kwargs):
    return Process(function, *args, **kwargs).wait()


def command(*arguments):
    """The `onward` command, for `call` or `Process`."""
    from onward.cli import main

    sys.argv = ["onward", *map(str, arguments)]
    main()


def onward(*arguments):
    return call(command, *arguments)


def script(path, *arguments):
    """A Python file, for `call` or `Process`."""
    sys.argv = [str(path), *map(str, arguments)]
    runpy.run_path(str(path), run_name="__main__")


def die():
    os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(PATIENCE)


def end_all():
    while _running:
        process = _running.pop()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process._scratch.cleanup()


def _child(job, environment, files):
    import torch

    from onward import OnwardError

    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    for descriptor, name in enumerate(("out", "err"), start=1):
        os.dup2(os.open(files / name, os.O_WRONLY | os.O_APPEND), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    try:
        function, args, kwargs = cloudpickle.loads(job)
        (files / "value").write_bytes(cloudpickle.dumps(function(*args, **kwargs)))
    except OnwardError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
    except (Exception, KeyboardInterrupt):
        traceback.print_exc()
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()  # which multiprocessing skips

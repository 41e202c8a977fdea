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
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

import cloudpickle

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["preloaded"])
_running = set()
# With the server's heap in huge pages, a fork and its exit take a quarter of the time.
_HUGE_PAGES = {"PYTHONMALLOC": "malloc", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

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
        for name in [name for name in sys.modules if "test_" in name]:
            if name.rpartition(".")[2].startswith("test_"):
                cloudpickle.register_pickle_by_value(sys.modules[name])
        job = cloudpickle.dumps((function, args, kwargs))
        self._process = _context.Process(target=_child, args=(job, dict(os.environ), self._files))
        # The server is not told this process's sys.path, so it would not find what to preload.
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        with patch.dict(os.environ, _HUGE_PAGES, PYTHONPATH=path):
            self._process.start()
        self.pid = self._process.pid
        _running.add(self)

    @property
    def out(self):
        return (self._files / "out").read_text()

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
        return Outcome(self._process.exitcode, self.out, self.err, value)


class Team:
    """Runs a function in `count` processes that find each other as torchrun's do."""

    def __init__(self, count, function, /, *args, **kwargs):
        from torch.distributed import TCPStore

        self._store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self._store.port)}
        shared["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        self.members = []
        for number in range(count):
            with patch.dict(os.environ, shared, RANK=str(number), LOCAL_RANK=str(number)):
                self.members.append(Process(function, *args, **kwargs))

    def wait(self):
        return Outcomes(member.wait() for member in self.members)


class Outcomes(list):
    @property
    def statuses(self):
        return [outcome.status for outcome in self]

    @property
    def err(self):
        return "".join(outcome.err for outcome in self)

    def ok(self):
        assert set(self.statuses) == {0}, self.err
        return self

    def killed(self):
        """One was killed, and the others have ended by themselves."""
        assert KILLED in self.statuses, self.err
        assert 0 not in self.statuses
        return self


@contextmanager
def preloading(*modules):
    """Fork from a second server, which has also imported what only a few tests need."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload([*modules, "preloaded"])
    with patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
        try:
            yield
        finally:
            end_all()
            server._stop()


def together(count, function, /, *args, **kwargs):
    return Team(count, function, *args, **kwargs).wait()


def rank():
    return int(os.environ.get("RANK", 0))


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
    from onward.distributed.launch import is_first_to_tell

    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    for descriptor, name in enumerate(("out", "err"), start=1):
        os.dup2(os.open(files / name, os.O_WRONLY | os.O_APPEND), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method(None, force=True)  # as in a new interpreter
    torch.set_num_threads(1)
    try:
        function, args, kwargs = cloudpickle.loads(job)
        (files / "value").write_bytes(cloudpickle.dumps(function(*args, **kwargs)))
    except OnwardError as error:
        if is_first_to_tell(error):
            print(error, file=sys.stderr)
        sys.exit(error.exit_status)
    except (Exception, KeyboardInterrupt):
        sys.excepthook(*sys.exc_info())
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()  # which multiprocessing skips

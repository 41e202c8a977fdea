"""One writer to a folder: with file locks, on a mount that has none, and in a bucket."""

import errno
import fcntl
import json
import os
import signal
import socket
import time
from pathlib import Path

import pytest
from torch import nn

import buckets
import internals
import onward
from onward.errors import OnwardError
from onward.storage.folder import open_folder
from onward.storage.lock import Lock
from processes import Process, call, die
from runs import assert_same_run, contents, saved, starts

LEASE_SECONDS = 1.5
WITHOUT_LOCKS = ["mount", "bucket"]
EVERYWHERE = ["disk", *WITHOUT_LOCKS]


class Store:
    def __init__(self, kind, monkeypatch):
        self.kind = kind
        self.folder = buckets.new_place(monkeypatch) if kind == "bucket" else "run"

    def files(self):
        if self.kind == "bucket":
            return buckets.objects(self.folder)
        return {str(path.relative_to("run")): data for path, data in contents("run").items()}

    def copy(self):
        return buckets.download(self.folder, "copy") if self.kind == "bucket" else self.folder

    def train(self, *args, **kwargs):
        return Process(train, self.folder, *args, has_locks=self.kind == "disk", **kwargs)


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    buckets.keep_to_loopback(monkeypatch)
    monkeypatch.setenv("ONWARD_LEASE_SECONDS", str(LEASE_SECONDS))


@pytest.fixture
def store(request, monkeypatch):
    return Store(request.param, monkeypatch)


def on(kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


def train(folder, at_step_3=None, has_locks=True, host=None):
    def unsupported(*_, **__):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    if not has_locks:
        fcntl.flock = os.link = os.symlink = unsupported
    if host:
        socket.gethostname = lambda: host
    onward.seed(0)
    model = nn.Linear(2, 2)
    with onward.Run(folder, save_every=2, model=model) as run:
        for _ in run.batches(steps=6):
            if run.step == 3 and at_step_3:
                internals.wait_for_save(run)
                at_step_3()
            run.log(drawn=model.weight.data.normal_().sum())


def hold():
    Path("holding").touch()
    while not Path("go").exists():
        time.sleep(0.01)


def assert_undisturbed(folder):
    call(train, "whole").ok()
    assert_same_run(folder, "whole")


@pytest.mark.slow
@on(EVERYWHERE)
def test_a_second_writer_is_refused_and_told_who_holds_the_folder(store):
    first = store.train(hold).wait_until(Path("holding").exists)
    message = store.train().wait().refused()
    Path("go").touch()
    first.wait().ok()

    assert f"is in use by process {first.pid} on {socket.gethostname()}" in message
    assert ("Waiting" in message) == (store.kind != "disk")
    assert ".lease" not in store.files()
    assert starts(store.copy()) == [0]


@pytest.mark.slow
@on(EVERYWHERE)
def test_a_holder_that_died_on_another_host_is_waited_out(store):
    store.train(die, host="elsewhere").wait().killed()
    outcome = store.train().wait().ok()

    assert "on elsewhere" in outcome.err
    assert f"Waiting up to {LEASE_SECONDS} s" in outcome.err
    assert starts(store.copy()) == [0, 2]
    assert_undisturbed(store.copy())


@pytest.mark.slow
@on(["disk", "mount"])
def test_a_holder_that_died_on_this_host_is_not_waited_for(store):
    store.train(die).wait().killed()

    assert "Waiting" not in store.train().wait().ok().err
    assert starts("run") == [0, 2]


@pytest.mark.slow
@on(WITHOUT_LOCKS)
def test_a_paused_holder_that_lost_its_lease_writes_nothing_more(store):
    paused = store.train(hold).wait_until(Path("holding").exists)
    os.kill(paused.pid, signal.SIGSTOP)
    successor = store.train(die)
    successor.wait().killed()
    before = store.files()
    Path("go").touch()
    os.kill(paused.pid, signal.SIGCONT)
    outcome = paused.wait()

    assert outcome.status == 1
    assert f"now belongs to process {successor.pid}" in outcome.err
    assert "Traceback" not in outcome.err
    assert store.files() == before
    store.train().wait().ok()
    assert_undisturbed(store.copy())


@pytest.mark.slow
@on(WITHOUT_LOCKS)
def test_a_lease_lost_during_a_save_stops_it_before_the_manifest(store):
    def lose_the_lease_during_the_next_save():
        thief = open_folder(store.folder)
        write = type(thief).write

        def write_and_steal(folder, name, pieces):
            write(folder, name, pieces)
            while name.endswith("model.safetensors") and b"thief" not in (lease := thief.read(".lease")):
                thief.swap(".lease", lease, b'{"pid": 7, "host": "thief", "seconds": 1}')
                time.sleep(0.1)

        type(thief).write = write_and_steal

    outcome = store.train(lose_the_lease_during_the_next_save).wait()

    assert "now belongs to process 7 on thief" in outcome.err
    assert saved(store.copy()) == [0, 2]
    assert b"thief" in store.files()[".lease"]


@pytest.mark.slow
def test_a_renewal_that_hung_cannot_take_the_lease_back():
    def pause_inside_a_renewal():
        replace = os.replace

        def pause_first(source, target):
            os.replace = replace
            Path("paused").touch()
            os.kill(os.getpid(), signal.SIGSTOP)
            replace(source, target)

        os.replace = pause_first
        hold()

    paused = Process(train, "run", pause_inside_a_renewal, has_locks=False).wait_until(Path("paused").exists)
    successor = Process(train, "run", die, has_locks=False)
    successor.wait().killed()
    Path("go").touch()
    os.kill(paused.pid, signal.SIGCONT)

    assert f"now belongs to process {successor.pid}" in paused.wait().err


@pytest.mark.slow
@on(EVERYWHERE)
def test_of_several_that_start_together_one_wins(store):
    def contend(number):
        folder = open_folder(store.folder)
        folder.has_file_locks = store.kind == "disk"
        Path(f"ready-{number}").touch()
        hold()
        try:
            lock = Lock(folder, print)
        except OnwardError:
            return Path(f"done-{number}").touch()
        Path(f"done-{number}").touch()
        while len(list(Path().glob("done-*"))) < 3:
            time.sleep(0.01)
        return lock.holds()

    contenders = [Process(contend, number) for number in range(3)]
    contenders[0].wait_until(lambda: len(list(Path().glob("ready-*"))) == 3)
    Path("go").touch()

    assert [value for process in contenders if (value := process.wait().ok().value) is not None] == [True]


def test_a_forked_worker_does_not_keep_the_lock():
    def leave_an_orphan():
        if not os.fork():
            hold()
            os._exit(0)
        while not Path("holding").exists():
            time.sleep(0.01)
        die()

    parent = Process(train, "run", leave_an_orphan).wait_until(Path("holding").exists)
    parent.wait_until(lambda: not parent._process.is_alive())
    outcome = call(train, "run")
    os.killpg(parent.pid, 0)  # the orphan still lives

    assert "Waiting" not in outcome.ok().err
    assert starts("run") == [0, 2]


@pytest.mark.slow
@on(["disk", "bucket"])
def test_a_new_run_in_the_same_process_takes_over(store):
    def run_a_cell_twice():
        onward.seed(0)
        model = nn.Linear(2, 2)
        run = onward.Run(f"{store.folder}/", save_every=2, model=model)
        batches = run.batches(steps=6)
        for _ in range(4):
            next(batches)
            run.log(drawn=model.weight.data.normal_().sum())
        train(store.folder)

    assert "Waiting" not in call(run_a_cell_twice).ok().err
    assert starts(store.copy()) == [0, 2]
    assert_undisturbed(store.copy())


@on(["disk", "bucket"])
def test_a_folder_that_is_not_a_run_is_left_untouched(store):
    theirs = {"notes.txt": b"mine", "run.json": b'{"tool": "another"}', "checkpoints/last.pt": b"weights"}
    for name, data in theirs.items():
        open_folder(store.folder).write(name, [data])

    with pytest.raises(OnwardError, match="is not a run folder and is not empty"):
        onward.Run(store.folder)
    with pytest.raises(OnwardError, match="is a file"):
        onward.Run(f"{store.folder}/notes.txt")
    assert store.files() == theirs


@pytest.mark.parametrize(
    "lease",
    [b"", b"\xff", b"[]", b"[" * 10**5, b'{"pid": Infinity, "seconds": 1}', b'{"pid": 1, "seconds": NaN}'],
    ids=["empty", "binary", "list", "deep", "endless pid", "no length"],
)
def test_an_unreadable_lease_holds_nobody_back(lease):
    folder = open_folder("run")
    folder.write(".lease", [lease])
    lock = Lock(folder, print)

    assert json.loads(folder.read(".lease"))["pid"] == os.getpid()
    lock.release()


def test_a_run_that_never_began_leaves_no_trace(monkeypatch):
    Lock(open_folder("deep/run"), print).release()
    monkeypatch.setenv("ONWARD_LEASE_SECONDS", "0")
    with pytest.raises(OnwardError, match="ONWARD_LEASE_SECONDS"):
        Lock(open_folder("deep/run"), print)

    assert not Path("deep").exists()

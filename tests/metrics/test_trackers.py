"""Against a real MLflow server on loopback, and the real wandb client, offline and with a stand-in server."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

import pytest

import internals
import toy
from metrics.wandb_server import WandbServer
from onward import Run
from processes import PATIENCE, call, die, onward
from runs import assert_same_run, events, metrics
from trainer.toy import train, trained


class Server:
    def __init__(self, port):
        self.address = f"http://127.0.0.1:{port}"

    def ask(self, path, body=None, **query):
        request = Request(
            f"{self.address}/api/2.0/mlflow/{path}?{urlencode(query)}", body and json.dumps(body).encode()
        )
        request.add_header("Content-Type", "application/json")
        with build_opener(ProxyHandler({})).open(request, timeout=PATIENCE) as answer:
            return json.load(answer)

    def runs(self):
        with suppress(OSError):
            name = os.environ["MLFLOW_EXPERIMENT_NAME"]
            experiment = self.ask("experiments/get-by-name", experiment_name=name)["experiment"]
            return self.ask("runs/search", {"experiment_ids": [experiment["experiment_id"]]}).get("runs", [])
        return []

    def history(self, key):
        found = [
            self.ask("metrics/get-history", run_id=run["info"]["run_id"], metric_key=key, max_results=999)
            for run in self.runs()
        ]
        return sorted((int(m["step"]), m["value"]) for each in found for m in each.get("metrics", []))


@contextmanager
def closed_port():
    """Held, so that nothing else can come to listen on it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    with closed_port() as port:
        pass
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(
            [*command, "--backend-store-uri", f"sqlite:///{folder}/db"],
            cwd=folder,
            env=os.environ | quiet,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        server, deadline = Server(port), time.monotonic() + PATIENCE
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                server.ask("experiments/get", experiment_id=0)
                break
            time.sleep(0.2)
        else:
            pytest.fail((folder / "log").read_text())
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def server(running_server, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", running_server.address)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    return running_server


def logged(folder, split="train"):
    return [(row["step"], row["loss"]) for row in metrics(folder, split)]


def dying_in_step_9(once):
    """Its last checkpoint is that of step 6, so steps 7 and 8 are logged twice."""

    def in_step(run, _objects):
        run.log(**{"odd name (%)/../x": 1, "bad": float("nan"), "text": "no number"})
        if run.step == 8 and once:
            internals.settle(run)
            while not once():
                time.sleep(0.1)
            die()

    return in_step


@pytest.mark.slow
def test_a_killed_run_stays_one_mlflow_run_with_each_step_once(server):
    call(
        toy.train,
        "run",
        trackers="mlflow",
        in_step=dying_in_step_9(lambda: len(server.history("train/loss")) == 8),
    ).killed()
    resumed = call(toy.train, "run", trackers=["mlflow"], in_step=dying_in_step_9(None)).ok()
    call(toy.train, "untracked", in_step=dying_in_step_9(None)).ok()

    (run,) = server.runs()
    assert (run["info"]["run_name"], run["info"]["status"]) == ("run", "FINISHED")
    assert {"key": "optimizer.lr", "value": "0.01"} in run["data"]["params"]
    assert server.history("train/loss") == logged("run")
    assert len(server.history("train/odd name ___/_../x")) == len(server.history("train/bad")) == 12
    assert re.fullmatch(r"run: resuming from step 6\.\nrun: verified\..*\n", resumed.err)
    assert_same_run("run", "untracked")


@pytest.mark.slow
def test_a_loop_that_is_left_early_is_not_finished_and_waits_for_its_rows(server):
    def leave_early():
        no_wait_after_a_signal = patch("onward.metrics.trackers.sidecars._SECONDS_WHEN_STOPPED", 0)
        with no_wait_after_a_signal, Run("run", trackers="mlflow") as run:
            for step in run.batches(steps=9):
                run.log(loss=1.0)
                if step == 2:
                    break

    call(leave_early).ok()

    assert [run["info"]["status"] for run in server.runs()] == ["KILLED"]
    assert [event["step"] for event in events("run", "leave")] == [3]
    assert server.history("train/loss") == logged("run") != []


@pytest.mark.slow
def test_a_start_that_ends_at_its_first_boundary_has_one_sender():
    def senders(**settings):
        with internals.mock_tracker_starts() as sidecars:
            train("run", optimizer={"lr": 0}, eval={"every": 1, "patience": 1}, **settings)
        return sidecars.call_count

    assert call(senders).ok().value == 0
    assert call(senders, log={"trackers": "mlflow"}, seed=1, accept_changes=True).ok().value == 1


@pytest.mark.slow
def test_a_server_that_is_down_stops_nothing_and_gets_all_later(server, monkeypatch):
    with closed_port() as port, monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        outcome = trained("run", log={"trackers": "mlflow"}).ok()
    assert "mlflow has not got the whole log" in outcome.err and "Traceback" not in outcome.err
    assert server.runs() == []

    onward("train", "run").ok()

    assert all(
        server.history(f"{split}/loss") == logged("run", split) for split in ("train", "valid", "test")
    )
    onward("fork", "run", "fork").ok()
    onward("train", "fork").ok()
    assert sorted(run["info"]["run_name"] for run in server.runs()) == ["fork", "run"]


@pytest.mark.slow
def test_a_server_that_never_answers_holds_up_neither_training_nor_a_stop():
    def train_beside_it():
        def stop_once_asked(run, _objects):
            if run.step == 2:
                connections.append(silent.accept())
            if run.step == 9:
                os.kill(os.getpid(), signal.SIGTERM)

        silent, connections = socket.create_server(("127.0.0.1", 0)), []
        os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        toy.train("run", trackers="mlflow", in_step=stop_once_asked)

    outcome = call(train_beside_it)

    assert (outcome.status, len(metrics("run"))) == (143, 10)


def history_in(file):
    """The rows of a .wandb file: LevelDB's log format, after a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts, rows = file.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        parts, at = parts + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if kind in (1, 4):
            items, parts = Record.FromString(parts).history.item, b""
            rows += [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}]
    return list(filter(None, rows))


@pytest.fixture
def wandb_server(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith("WANDB_") or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / "home" / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    with WandbServer() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.address)
        yield server


ROWS = [
    (1, {"train/loss": 4.0}),
    (2, {"train/loss": 3.0}),
    (2, {"train/loss": 2.5}),  # an epoch's mean, say
    (2, {"valid/loss": 3.5}),
    (3, {"train/loss": 2.0}),
    (3, {"valid/loss": 3.5}),
    (3, {"test/loss": 1.0}),
]


def send_in_starts(tracker, *lengths):
    """Each start finds more of the log than the one before, which ended between two rows of a step."""
    for length in lengths:
        sender = import_module(f"onward.metrics.trackers.to_{tracker}").Tracker("abc", "run", {})
        sender.send(ROWS[:length])
        sender.end("stopped")


def points(key):
    return sorted((step, values[key]) for step, values in ROWS if key in values)


@pytest.mark.slow
def test_mlflow_gets_each_row_of_a_stop_step_once(server):
    call(send_in_starts, "mlflow", 2, 3, 7).ok()

    for key in ("train/loss", "valid/loss", "test/loss"):
        assert server.history(key) == points(key)


@pytest.mark.slow
def test_online_wandb_gets_each_row_of_a_stop_step_once(wandb_server):
    outcome = call(send_in_starts, "wandb", 2, 2, 6, 6, 7).ok()

    for key in ("train/loss", "valid/loss", "test/loss"):
        assert sorted((row["step"], row[key]) for row in wandb_server.history if key in row) == points(key)
    assert "WARNING" not in outcome.err


@pytest.mark.slow
def test_a_killed_run_stays_one_offline_wandb_run_with_each_step_once(wandb_server, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")

    def files():
        return list(Path("wandb").glob("offline-run-*/*.wandb"))

    call(toy.train, "run", trackers="wandb", in_step=dying_in_step_9(files)).killed()
    (first,) = files()
    resumed = call(toy.train, "run", trackers="wandb", in_step=dying_in_step_9(None)).ok()

    (file,) = files()
    assert file.name == first.name
    assert [(row["_step"], row["train/loss"]) for row in history_in(file)] == logged("run")
    assert re.fullmatch(r"run: resuming from step 6\.\nrun: verified\..*\n", resumed.err)


def test_an_unknown_or_missing_tracker_is_refused_before_anything_is_written():
    def without_wandb():
        sys.modules["wandb"] = None
        toy.train("run", trackers="wandb")

    assert "Did you mean mlflow?" in call(toy.train, "run", trackers="mlfow").refused()
    assert "[wandb]" in call(without_wandb).refused()
    assert os.listdir() == []

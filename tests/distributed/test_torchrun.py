"""Real torchrun, on loopback. Each process that it starts is a new interpreter, so the starts are few."""

import os
import re
import shlex
import shutil
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

import internals
from processes import KILLED, PATIENCE, Process, call, command, onward, script
from runs import EXAMPLES, assert_same_run, events, saved, starts

pytestmark = pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs /proc")

# It has no optimizer, whose import would double the cost of a start.
SCRIPT = """
import os, sys, time
from pathlib import Path
import internals, onward, torch

folder, *words = sys.argv[1:]
rank = os.environ.get("RANK", "0")


class Rows:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        Path(f"pid-{os.getpid()}").touch()
        return torch.arange(3.0).add(index).sin()


onward.seed(0)
model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
limit = "1s" if "hurry" in words else None
with onward.Run(folder, model=model, save_every=3, threads=1, time_limit=limit) as run:
    for step in run.steps(Rows(), 4, slices=4, steps=12, workers=int("workers" in words)):
        for batch in step:
            loss = model(batch).square().mean()
            loss.backward()
            run.log(loss=loss)
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
        model.zero_grad()
        if run.step + 1 == 7 and "pause" in words and not Path("go").exists():
            internals.wait_for_save(run)
            if "slow" in words:
                os.fsync = lambda _: time.sleep(600)
            Path(f"pid-{os.getpid()}").touch()
            Path(f"paused-{rank}").write_text(str(os.getpid()))
            while not (Path("go").exists() or internals.has_a_signal(run)):
                time.sleep(0.01)
"""
ONE_NODE = ("--standalone", "--local-addr=127.0.0.1")


@pytest.fixture(autouse=True)
def train_py(tmp_path, monkeypatch):
    Path("train.py").write_text(SCRIPT)
    shutil.copy(internals.__file__, ".")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def torchrun(*arguments):
    """torchrun's own code, without the wait for its imports."""
    from torch.distributed.run import main

    main(list(arguments))


def paused(process, count=2):
    """The ids of the processes, once all are in step 7 and step 6 is saved."""
    paths = [Path(f"paused-{rank}") for rank in range(count)]
    process.wait_until(lambda: all(path.exists() and path.read_text() for path in paths))
    return [int(path.read_text()) for path in paths]


def assert_exact(resumed_at):
    call(script, "train.py", "whole").ok()
    assert starts("run") == [0, resumed_at]
    assert_same_run("run", "whole")


def is_alive(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def noted_pids():
    return [int(path.name.removeprefix("pid-")) for path in Path().glob("pid-*")]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.slow
def test_two_nodes_finish_by_themselves_after_a_worker_is_killed():
    options = ["--nnodes=2", "--max-restarts=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [Process(torchrun, *options, f"--node-rank={n}", "train.py", "run", "pause") for n in range(2)]

    os.kill(paused(nodes[0])[1], signal.SIGKILL)
    Path("go").touch()

    for node in nodes:
        # torchrun's agents race at their own exit barrier, and the loser logs a harmless traceback.
        output = re.sub(r"(?m)^.* Error waiting on exit barrier.*\n(E\d{4} .*\n)*", "", node.wait().ok().err)
        assert not re.search("Traceback|Warning|terminate called", output), output
    assert_exact(resumed_at=6)


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 1], ids=["directly", "through a shell script"])
def test_no_process_outlives_a_killed_torchrun(count):
    Path("train.sh").write_text(f'"{sys.executable}" train.py "$@"\necho done\n')
    program = ["train.py"] if count == 2 else ["--no-python", "sh", "train.sh"]
    launcher = Process(torchrun, *ONE_NODE, f"--nproc-per-node={count}", *program, "run", "pause", "workers")
    paused(launcher, count)
    assert [is_alive(pid) for pid in noted_pids()] == [True] * 2 * count  # each has a loader worker

    os.kill(launcher.pid, signal.SIGKILL)

    assert launcher.wait().status == KILLED
    deadline = time.monotonic() + PATIENCE
    while any(map(is_alive, noted_pids())):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_process_whose_torchrun_died_as_it_started_does_not_train(monkeypatch):
    left_behind = {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": "True", "WORLD_SIZE": "1"}
    for name, value in (left_behind | {"MASTER_ADDR": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MASTER_PORT", str(deaf.getsockname()[1]))

        assert call(script, "train.py", "run").err.startswith("torchrun has ended")
    assert not Path("run").exists()


@pytest.mark.slow
def test_sigterm_to_torchrun_alone_saves_at_the_next_step():
    options = ["--nproc-per-node=2", "--max-restarts=1"]
    launcher = Process(torchrun, *ONE_NODE, *options, "train.py", "run", "pause", "workers")
    paused(launcher)

    os.kill(launcher.pid, signal.SIGTERM)

    assert launcher.wait().err.count("saved step 7 and stopped for SIGTERM") == 1
    assert "stopped: SIGTERM" in onward("status", "run").ok().out
    call(script, "train.py", "run").ok()
    assert_exact(resumed_at=7)


@pytest.mark.slow
def test_a_save_too_slow_for_torchrun_leaves_the_one_before(monkeypatch):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1")
    launcher = Process(torchrun, *ONE_NODE, "--nproc-per-node=2", "train.py", "run", "pause", "slow")
    paused(launcher)

    os.kill(launcher.pid, signal.SIGTERM)

    assert "forcefully exiting" in launcher.wait().err
    assert saved("run")[-1] == 6
    onward("check", "run").ok()
    call(script, "train.py", "run").ok()
    assert_exact(resumed_at=6)


def test_torchrun_knows_every_option_of_the_examples():
    from torch.distributed.run import get_args_parser

    job = list(yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text()))[1]
    (container,) = job["spec"]["template"]["spec"]["containers"]
    batch_line = (EXAMPLES / "slurm.sbatch").read_text().partition("    torchrun ")[2].replace("\\\n", "")

    for words in (container["command"][1:], shlex.split(batch_line)):
        options = get_args_parser().parse_args([word.replace("$(NODE_RANK)", "0") for word in words])
        assert (options.training_script, options.training_script_args[0]) == ("onward", "train")


@pytest.mark.slow
def test_a_stop_for_the_time_limit_is_not_restarted():
    options = [*ONE_NODE, "--nproc-per-node=2", "--max-restarts=1"]
    words = [sys.executable, "-m", "torch.distributed.run", *options, "train.py", "run", "hurry"]

    outcome = call(os.execv, sys.executable, words)

    assert outcome.status == 1
    assert outcome.err.count("stopped for the time limit") == len(events("run", "start")) == 1


@pytest.mark.slow
def test_the_drill_passes_on_changing_numbers_of_processes():
    outcome = onward(
        "drill", "--processes", "2,1", "--kills", 1, "--", sys.executable, "train.py", "run"
    ).ok()

    assert "12 steps on 2 processes" in outcome.out
    assert re.search(r"went on from step [1-9]\d* on 1 process\.\n\nExact\.", outcome.out)


@pytest.mark.slow
def test_the_drill_shows_the_cause_of_a_failure_and_not_torchruns_account():
    message = onward("drill", "--processes", 2, "--", sys.executable, "-c", "exit('no data')").refused()

    assert "no data" in message


@pytest.mark.slow
def test_a_drill_that_is_stopped_leaves_no_process_even_before_the_run_has_begun():
    sleeper = "import os, time; open(f'pid-{os.getpid()}', 'w'); time.sleep(600)"
    process = Process(command, "drill", "--processes", 2, "--", sys.executable, "-c", sleeper)
    process.wait_until(lambda: len(noted_pids()) == 2)

    os.kill(process.pid, signal.SIGTERM)

    assert process.wait().status != 0
    assert not any(map(is_alive, noted_pids()))
    assert not [*Path().glob("onward-drill-*"), *Path().glob("torchelastic_*")]

"""What several processes agree on, and how they end."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch

import onward
import toy
from commands import cli, status
from onward.checkpoint.division import sums_of_bytes
from processes import call, command, die, rank, together
from runs import assert_same_run, checkpoint, events, manifest, metrics, saved, starts


def train(folder, steps=12, in_slice=None, in_step=None, build=toy.parts, **options):
    objects = build()
    with onward.Run(folder, **{"save_every": 3} | options, **objects) as run:
        for step in run.steps(toy.rows(), 4, slices=4, steps=steps):
            for batch in step:
                loss = objects["model"](batch).square().mean()
                loss.backward()
                run.log(loss=loss)
                if in_slice:
                    in_slice(run)
            objects["optimizer"].step()
            objects["optimizer"].zero_grad()
            if in_step and in_step(run) == "break":
                break
    return run.state


def when(step, who, action):
    return lambda run: action(run) if run.step + 1 == step and who in (rank(), "all") else None


@pytest.fixture
def whole():
    call(train, "whole").ok()


@pytest.mark.slow
def test_a_signal_to_one_process_stops_all_at_the_same_step(whole):
    stopped = together(3, train, "run", in_step=when(7, 2, lambda _: os.kill(os.getpid(), signal.SIGUSR1)))

    assert stopped.statuses == [128 + signal.SIGUSR1] * 3
    assert stopped.err == "run: saved step 7 and stopped for SIGUSR1. The same command resumes.\n"
    together(2, train, "run").ok()
    assert starts("run") == [0, 7]
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_saves_by_the_clock_are_agreed_though_the_clocks_differ(whole):
    def skewed():
        monotonic = time.monotonic
        time.monotonic = lambda: monotonic() * (1 + 3 * rank())
        train("run", save_every="0.05s", in_step=lambda _: time.sleep(0.02))

    together(3, skewed).ok()

    assert len(events("run", "save")) > 3
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_one_process_may_keep_and_finish_for_all():
    def stop_early(run):
        run.keep("best")
        run.finish()

    call(train, "alone", in_step=when(5, 0, stop_early)).ok()
    together(3, train, "run", in_step=when(5, 1, stop_early)).ok()

    assert manifest("run")["kept"] == {"best": 5}
    assert_same_run("run", "alone")


def test_a_break_by_all_leaves_the_same_log():
    for count in (1, 3):
        together(count, train, f"on{count}", in_step=when(5, "all", lambda _: "break")).ok()

    assert metrics("on3") == metrics("on1")
    assert metrics("on1")[-1]["step"] == 5


def test_processes_that_part_ways_are_told_so():
    outcomes = together(2, train, "run", in_step=when(5, 1, lambda run: run.finish() or "break"))

    assert 0 not in outcomes.statuses
    assert outcomes.err.count("parted ways") == 1


@pytest.mark.slow
@pytest.mark.parametrize("who", [0, 2, "all"])
def test_an_error_ends_all_and_is_shown_once(whole, who):
    outcomes = together(3, train, "run", in_slice=when(5, who, lambda _: 1 / 0))

    assert outcomes.statuses == [1] * 3
    assert outcomes.err.count("Traceback") == outcomes.err.count("ZeroDivisionError") == 1
    assert [status("run")[key] for key in ("state", "reason")] == ["failed", "ZeroDivisionError"]
    together(2, train, "run").ok()
    assert_same_run("run", "whole")


def test_a_death_ends_the_others_with_one_line():
    outcomes = together(3, train, "run", in_slice=when(5, 1, lambda _: die())).killed()

    assert outcomes.err.startswith("Another process of this run has ended")
    assert len(outcomes.err.splitlines()) == 1


def test_a_refusal_is_shown_once():
    outcomes = together(3, command, "train", "digits", "optimizer.rl=1")

    assert outcomes.statuses == [2] * 3
    assert outcomes.err == "There is no setting optimizer.rl. Did you mean optimizer.lr?\n"


@pytest.mark.parametrize(
    ("start", "row"),
    [
        (lambda: train("run", seed=rank()), "seed"),
        (lambda: train(f"run{rank()}"), "dir"),
        (lambda: list(onward.Run("run").steps(range(8 + rank()), 4, steps=1)), "data"),
    ],
)
def test_processes_that_were_set_up_differently_are_refused(start, row):
    outcomes = together(2, start)

    assert outcomes.statuses == [2, 2]
    assert outcomes.err.count(f"process 1\n  {row} ") == 1
    assert not list(Path().glob("run*"))


@pytest.mark.slow
def test_all_start_from_the_state_of_process_0(whole):
    together(3, train, "run", build=lambda: toy.parts(rank()), seed=0).ok()

    assert_same_run("run", "whole")


@pytest.mark.slow
def test_a_value_that_differs_comes_back_to_each_process():
    def count(run):
        run.state["seen"] = run.state.get("seen", 0) + rank()
        run.state.setdefault("hot", torch.zeros(3))[rank()] += 1

    first = together(3, train, "run", 6, in_step=count).ok()
    resumed = together(3, train, "run", 8, in_step=count).ok()

    assert first.err.count("`run.state` differs between the processes at step 3") == 1
    assert [outcome.value["seen"] for outcome in resumed] == [0, 8, 16]
    assert torch.stack([outcome.value["hot"] for outcome in resumed]).equal(8 * torch.eye(3))
    cli("check", "run")
    assert "no longer bit-exact: the processes changed from 3 to 2" in together(2, train, "run").ok().err


@pytest.mark.parametrize("length", [0, 5, 8 * 1021, 50_000])
def test_the_stand_in_for_a_checksum_sees_a_value_that_has_moved(length):
    tensors = [torch.zeros(length + 1)[1:] for _ in range(5)]
    for tensor, place in zip(tensors, (0, 1, 2 * 1021, length - 1), strict=False):
        tensor[place : place + 1] = 1

    assert len({sums_of_bytes(tensor) for tensor in tensors}) == len({t.numpy().tobytes() for t in tensors})
    assert sums_of_bytes(tensors[0]) == sums_of_bytes(tensors[0].clone())


@pytest.mark.slow
def test_all_share_the_writing_and_one_slow_process_breaks_nothing(whole):
    def slow():
        fsync = os.fsync
        os.fsync = lambda descriptor: time.sleep(0.01 * (rank() == 2)) or fsync(descriptor)
        train("run", save_every=1, keep=1)

    assert together(4, slow).ok().err == ""

    files = manifest("run")["files"]
    written = [sum(f["size"] for name, f in files.items() if name.count(f".p{r}.")) for r in (1, 2, 3)]
    assert min(written) > sum(file["size"] for file in files.values()) / 8
    assert saved("run") == [12]
    assert_same_run("run", "whole")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["dies", "fails", "writes elsewhere"])
def test_a_checkpoint_exists_only_when_every_part_does(whole, fault):
    def lose_a_part():
        replace = os.replace

        def faulty(source, target):
            if "step-00000006" not in str(target) or rank() != 2:
                return replace(source, target)
            if fault == "fails":
                raise OSError(28, "No space left on device")
            return die() if fault == "dies" else os.remove(source)

        os.replace = faulty
        train("run")

    outcomes = together(3, lose_a_part)

    assert 0 not in outcomes.statuses
    message = {"dies": "has ended", "fails": "No space left", "writes elsewhere": "that all hosts share"}[
        fault
    ]
    assert outcomes.err.count(message) == len(outcomes.err.splitlines()) - (fault == "fails") == 1
    together(2, train, "run").ok()
    assert starts("run") == [0, 3]
    assert not events("run", "damage")
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_damage_to_one_processs_own_part_sends_all_back():
    def mark(run):
        run.state["mine"] = torch.full((2,), rank())

    together(2, train, "run", 6, in_step=mark).ok()
    path = checkpoint("run", 6) / "run.state.p1.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"x")

    together(2, train, "run", 8, in_step=mark).ok()

    assert starts("run") == [0, 3]
    assert len(events("run", "damage")) == 1


def test_a_break_by_all_with_a_finish_by_one_names_the_cure():
    outcomes = together(
        2, train, "run", in_step=when(5, "all", lambda run: (rank() or run.finish(), "break")[1])
    )

    assert outcomes.statuses == [1, 0]
    assert "every process must call run.finish()" in outcomes.err

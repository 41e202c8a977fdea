"""Cases of found state that random scripts have shown to need care."""

import os
import signal
import time
from collections import defaultdict

import pytest
import torch

import onward
import toy
from runs import assert_same_run


def stop(run, after):
    if run.step + 1 == after:
        os.kill(os.getpid(), signal.SIGINT)


def resumed(train, stop_after=3, **edits):
    with pytest.raises(SystemExit):
        train("run", stop_after)
    return train("run", None, **edits)


def test_a_scaler_that_nobody_named_comes_back_and_nothing_is_said_to_be_lost(capsys):
    def train(folder, stop_after):
        objects, scaler = toy.parts(), torch.GradScaler("cpu", init_scale=4.0, growth_interval=2)
        with onward.Run(folder, **objects) as run:
            for rows in run.batches(toy.rows(), 4, steps=6):
                scaler.scale(objects["model"](rows).square().mean()).backward()
                scaler.step(objects["optimizer"])
                scaler.update()
                objects["optimizer"].zero_grad()
                stop(run, stop_after)
        return scaler.get_scale()

    assert resumed(train) == 32
    assert "Not saved" not in capsys.readouterr().err


class Meter:
    total = 0


def test_a_defaultdict_keeps_a_factory_of_the_scripts_own():
    def train(folder, stop_after):
        objects, grid, meters = toy.parts(), defaultdict(lambda: defaultdict(lambda: 10)), None
        with onward.Run(folder, **objects) as run:
            for rows in run.batches(toy.rows(), 4, steps=6):
                toy.learn(run, objects, rows)
                meters = meters or defaultdict(Meter)
                meters[run.step // 4].total += 1
                grid["all"][run.step // 2] += 1
                stop(run, stop_after)
        return grid, [meter.total for meter in meters.values()]

    assert resumed(train) == ({"all": {0: 12, 1: 12, 2: 12}}, [4, 2])


def test_a_part_of_a_larger_tensor_keeps_its_strides_since_kernels_round_by_them():
    def train(folder, stop_after):
        objects, ahead, layouts = toy.parts(), torch.randn(4, 5)[:, 1:4], []
        with onward.Run(folder, **objects) as run:
            for _ in run.batches(steps=6):
                toy.learn(run, objects, ahead)
                layouts.append((ahead.stride(), ahead.storage_offset()))
                ahead = torch.randn(4, 5)[:, 1:4]
                stop(run, stop_after)
        return layouts

    assert resumed(train) == train("twin", None) == [((5, 1), 1)] * 6
    assert_same_run("run", "twin")


def test_a_value_from_the_top_of_an_epoch_comes_back_though_it_equals_a_number_in_the_code():
    def train(folder, stop_after):
        objects, seen = toy.parts(), []
        with onward.Run(folder, **objects) as run:
            for _ in run.epochs(2):
                first_step, is_early = run.step, run.step < 5
                for rows in run.batches(toy.rows(16), 4):
                    toy.learn(run, objects, rows)
                    stop(run, stop_after)
                seen.append((first_step, is_early))
        return seen

    assert resumed(train, stop_after=6) == [(0, True), (4, True)]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"is_flipped": True}, "is_flipped +False +True"),
        ({"phase": "main"}, "phase +'warm' +'main'"),
        ({"best": 2.5}, "best +inf +2.5"),
        ({"is_heavy": True}, r"weights +\[1, 1\] +\[2, 1\]"),
    ],
)
def test_an_edited_first_value_is_refused_also_where_it_is_no_finite_number(edit, message):
    def train(folder, stop_after, is_flipped=False, phase="warm", best=float("inf"), is_heavy=False):
        objects, weights = toy.parts(), [2.0, 1.0] if is_heavy else [1.0, 1.0]
        with onward.Run(folder, **objects, save_every=1) as run:
            for rows in run.batches(toy.rows(), 4, steps=6):
                toy.learn(run, objects, rows)
                is_flipped, best = not is_flipped, min(best, 1.0)
                phase = "main" if phase == "warm" else "late"
                weights[0] *= 0.5
                stop(run, stop_after)
        return "warm", "main"

    with pytest.raises(onward.OnwardError, match=message):
        resumed(train, stop_after=2, **edit)


def test_a_list_that_starts_from_a_clock_or_the_step_is_no_edit():
    def train(folder, stop_after):
        objects, times = toy.parts(), [time.time()]
        with onward.Run(folder, **objects) as run:
            steps = [run.step]
            for rows in run.batches(toy.rows(), 4, steps=6):
                toy.learn(run, objects, rows)
                times.append(time.time())
                steps.append(run.step)
                stop(run, stop_after)
        return len(times), steps

    assert resumed(train, stop_after=4) == (7, [0, 0, 1, 2, 3, 4, 5])


@pytest.mark.parametrize("stop_after", [7, 12])
def test_a_parameter_outside_the_model_may_join_the_tracked_optimizer_later(stop_after):
    def train(folder, stop_after):
        objects, gain = toy.parts(), torch.nn.Parameter(torch.ones(3))
        with onward.Run(folder, **objects) as run:
            for epoch in run.epochs(3):
                if epoch == 1:
                    objects["optimizer"].add_param_group({"params": [gain], "lr": 0.1})
                for rows in run.batches(toy.rows(), 4):
                    toy.learn(run, objects, rows * gain)
                    stop(run, stop_after)
        return gain.tolist()

    assert resumed(train, stop_after) == train("twin", None) != [1, 1, 1]
    assert_same_run("run", "twin")

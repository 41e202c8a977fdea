"""Half-done steps and values that are not finite never pass for a finished run."""

import contextlib
import itertools
import math

import numpy as np
import pytest
import torch
from tqdm import tqdm

import onward
import toy
from commands import cli, failing, status
from onward import OnwardError
from runs import manifest, saved
from trainer.toy import Toy

WRAPPERS = {
    "plain": lambda batches: batches,
    "tqdm": lambda batches: enumerate(tqdm(batches, disable=True)),
    "a generator": lambda batches: (batch for batch in batches),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt, None])
def test_finish_saves_after_a_break_and_never_after_an_exception(wrap, error):
    with onward.Run("run") as run:
        with contextlib.suppress(MemoryError, KeyboardInterrupt):
            for _ in wrap(run.batches(steps=9)):
                if run.step == 4 and error:
                    raise error
                if run.step == 4:
                    break
        with pytest.raises(OnwardError, match="half done") if error else contextlib.nullcontext():
            run.finish()

    assert saved("run") == ([0] if error else [0, 5])


def test_so_it_does_where_a_variable_holds_the_iterator():
    with onward.Run("left") as run:
        bar = tqdm(enumerate(run.batches(steps=9)), disable=True)
        for number, _ in bar:
            if number == 4:
                break
        run.finish()
        assert saved("left") == [0, 5]
    with onward.Run("failed") as run:
        bar = tqdm(enumerate(run.batches(steps=9)), disable=True)
        try:
            for number, _ in bar:
                1 / (4 - number)
        except ZeroDivisionError:
            pass
        with pytest.raises(OnwardError, match="half done"):
            run.finish()

    assert saved("failed") == [0]


@pytest.mark.parametrize("error", [MemoryError, StopIteration])
def test_a_break_in_an_except_block_is_an_exception(error):
    with onward.Run("run") as run:
        for _ in run.batches(steps=9):
            try:
                raise error
            except MemoryError as caught:
                print(caught)
                break
            except StopIteration:
                break
        with contextlib.suppress(OnwardError):
            run.finish()

    assert saved("run") == ([0] if error is MemoryError else [0, 1])


def test_so_it_does_after_a_return_or_the_end_of_an_islice():
    def train(run):
        for _ in run.batches(steps=9):
            return

    with onward.Run("a") as run:
        train(run)
        run.finish()
    with onward.Run("b") as run:
        for _ in itertools.islice(run.batches(steps=9), 2):
            pass
        run.finish()

    with onward.Run("c") as run:
        (lambda batches: next(batches))(iter(run.batches(steps=9)))
        run.finish()

    assert (saved("a"), saved("b"), saved("c")) == ([0, 1], [0, 2], [0, 1])


def test_an_exception_that_is_caught_inside_the_loops_counts_too():
    with onward.Run("in a step") as run:
        for _ in run.batches(steps=3):
            try:
                raise MemoryError
            except MemoryError:
                with pytest.raises(OnwardError, match="half done"):
                    run.finish()
    with onward.Run("in an epoch") as run:
        for _ in run.epochs(3):
            with contextlib.suppress(ZeroDivisionError):
                for batch in run.batches(range(4), 2):
                    1 / batch.numel() / 0
            break
        with pytest.raises(OnwardError, match="half done"):
            run.finish()

    assert not any(manifest(name)["progress"]["ended_for_good"] for name in ("in a step", "in an epoch"))


class Meter:
    def __init__(self):
        self.values = {"mean": 0.5, "counts": np.ones(3), "lowest": math.inf, "total": torch.ones(1)}

    def state_dict(self):
        return self.values

    def load_state_dict(self, values):
        self.values = values


POISONS = {
    "model.0.weight": lambda o: o["model"][0].weight.data.fill_(math.nan),
    "model.spare": lambda o: o["model"].spare.fill_(math.nan),
    "optimizer.state.model.0.bias.exp_avg_sq": lambda o: (
        o["optimizer"].state[o["model"][0].bias]["exp_avg_sq"].fill_(math.inf)
    ),
    "meter.total": lambda o: o["meter"].values["total"].fill_(math.nan),
}
HARMLESS = {
    "run.state.scores": lambda o: o["run"].state.update(scores=[0.5, math.nan]),
    "meter.mean": lambda o: o["meter"].values.update(mean=math.nan),
    "meter.counts": lambda o: o["meter"].values["counts"].fill(math.nan),
    "model.spare": lambda o: o["model"].spare.fill_(math.inf),
}


def train(poison, **options):
    objects = toy.parts() | {"meter": Meter()}
    objects["model"].register_buffer("mask", torch.full((2, 2), -math.inf).triu(1))
    objects["model"].register_buffer("spare", torch.zeros(2, dtype=torch.bfloat16))
    with onward.Run("run", save_every=1, keep=2, **objects, **options) as run:
        run.state.setdefault("best", math.inf)
        for batch in run.batches(toy.rows(), 4, steps=8):
            toy.learn(run, objects, batch)
            if run.step == 3:
                poison(objects | {"run": run})
            run.keep("best")


@pytest.mark.parametrize(("place", "poison"), POISONS.items(), ids=POISONS)
def test_what_turns_non_finite_is_reported_and_displaces_nothing(place, poison, capsys):
    train(poison)
    found = status("run")

    assert f"Step 4 is unhealthy: {place} is not finite" in capsys.readouterr().err
    assert (found["state"], found["finished"], found["last_healthy"]) == ("failed", False, 3)
    assert (found["checkpoints"], found["kept"]) == ([2, 3, 7, 8], {"best": 3})
    lines = cli("check", "run", exits=1).splitlines()
    assert [line.split(":")[1] for line in lines] == [" whole"] * 2 + [" UNHEALTHY"] * 2
    with pytest.raises(OnwardError, match="last healthy checkpoint is 3"):
        cli("fork", "run", "fork")


def test_such_weights_are_exported_only_by_their_step_and_a_mended_script_goes_back():
    train(POISONS["model.0.weight"])

    with pytest.raises(OnwardError, match="last healthy checkpoint is 3"):
        cli("export", "run", "--out", "out", "--checkpoint=last")
    assert "step 8" in cli("export", "run", "--out", "out", "--checkpoint=8")

    train(lambda _: None, accept_changes=True)
    assert status("run")["state"] == "finished"


def test_masks_and_first_values_are_healthy():
    train(lambda objects: objects["model"].spare.fill_(-math.inf))

    cli("check", "run")
    assert saved("run") == [7, 8]


@pytest.mark.parametrize(("place", "change"), HARMLESS.items(), ids=HARMLESS)
def test_what_training_can_go_on_from_is_reported_and_stops_nothing(place, change):
    train(change)
    found = status("run")

    assert (found["state"], found["unhealthy"]) == ("finished", f"{place} is not finite")
    assert (found["checkpoints"], found["kept"]) == ([2, 3, 7, 8], {"best": 8})


def test_statistics_that_go_wrong_before_the_first_save_are_no_design():
    model = torch.nn.BatchNorm1d(2)
    with onward.Run("run", model=model) as run:
        for _ in run.epochs(2):
            model(torch.full((2, 2), math.nan))

    with pytest.raises(OnwardError, match="No earlier one is healthy"):
        cli("export", "run", "--out", "out")


def test_the_trainer_fails():
    class Overflowing(Toy):
        def loss(self, model, batch):
            if onward.now().step == 4 and model.training:
                model[1].running_var.fill_(math.inf)
            return super().loss(model, batch)

    with failing(r"has failed: model\.1\.running_var is not finite"):
        onward.train(Overflowing(editions={"valid": None}), dir="run", steps=6, eval={"best": "loss"})

    assert status("run")["state"] == "failed"

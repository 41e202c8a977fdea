"""A name holds the weights as they were when `run.keep` was called."""

import pytest
import torch
from safetensors.torch import load_file

import internals
import onward
import toy
from commands import cli
from processes import call, die, rank, together
from runs import assert_same_run, checkpoint, manifest


def weights(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def exported(folder, which):
    cli("export", folder, "--out", f"{folder}-{which}", "--checkpoint", which)
    return {name: t.tolist() for name, t in load_file(f"{folder}-{which}/model.safetensors").items()}


def validating_first(folder, kill_at=None, steps=6):
    objects, scored = toy.parts(), {}
    with onward.Run(folder, save_every=2, **objects) as run:
        for batch in run.batches(toy.rows(), 4, steps=steps):
            if run.step == 2:
                scored["best"] = scored["also"] = weights(objects["model"])
                run.keep("best")
                run.keep("also")
            toy.learn(run, objects, batch)
            if run.step == 2:
                scored["after"] = weights(objects["model"])
                run.keep("after")
            if run.step == kill_at:
                internals.settle(run)
                die()
    return scored


@pytest.mark.slow
def test_each_name_holds_what_was_scored_also_after_a_kill_and_in_a_fork():
    scored = validating_first("whole")
    call(validating_first, "run", kill_at=3).killed()
    validating_first("run")
    cli("fork", "run", "fork", "--checkpoint=best")

    assert scored["best"] != scored["after"]
    assert {name: exported("run", name) for name in scored} == scored
    assert exported("run", "3") == scored["after"]
    assert exported("fork", "last") == scored["best"]
    assert_same_run("whole", "run")
    cli("check", "run")
    cli("check", "fork")
    assert sorted(path.name for path in checkpoint("run", 3).glob("model*")) == [
        "model.kept0.safetensors",
        "model.safetensors",
    ]


def test_weights_that_have_not_changed_are_stored_once():
    toy.train("run", 4, in_step=lambda run, _: run.keep("best"))

    assert manifest("run")["kept"] == {"best": 4}
    assert manifest("run")["kept_weights"] == []


def test_a_name_given_after_the_loop_holds_the_weights_of_then_and_outlasts_a_new_save_of_its_step():
    def train(steps, factor):
        objects = toy.parts()
        with onward.Run("run", **objects) as run:
            for epoch in run.epochs(steps):
                if epoch == 1:
                    run.keep("second-epoch")
                for batch in run.batches(toy.rows(4), 4):
                    toy.learn(run, objects, batch)
            last = weights(objects["model"])
            if factor:
                objects["model"][0].weight.data.mul_(factor)
                run.keep("averaged")
        return last, weights(objects["model"])

    last, averaged = train(1, 0.5)
    assert (exported("run", "last"), exported("run", "averaged")) == (last, averaged)

    train(2, None)
    assert (exported("run", "1"), exported("run", "averaged")) == (last, averaged)


@pytest.mark.slow
@pytest.mark.parametrize("callers", [(0, 1), (1,)], ids=["all call", "one calls"])
def test_on_several_processes(callers):
    def train():
        objects = toy.parts()
        with onward.Run("run", **objects) as run:
            for step in run.steps(toy.rows(), 4, steps=3):
                if run.step == 1:
                    scored = weights(objects["model"])
                    if rank() in callers:
                        run.keep("best")
                for batch in step:
                    objects["model"](batch).square().mean().backward()
                objects["optimizer"].step()
                objects["optimizer"].zero_grad()
        return scored

    scored = together(2, train).ok()[0].value

    assert exported("run", "best") == scored != exported("run", "2")


def test_good_weights_are_kept_though_the_step_then_ruins_the_model():
    model = torch.nn.Linear(2, 1)
    good = weights(model)
    with onward.Run("run", model=model) as run:
        for _ in run.batches(steps=1):
            run.keep("best")
            model.weight.data.fill_(torch.nan)

    assert exported("run", "best") == good

"""One Run with several loops, and `run.load`."""

import json
import os
import signal

import pytest
import torch
from torch import nn

import onward
from internals import drill, settle
from processes import Outcomes, call, die, together
from processes import onward as command
from runs import assert_same_run, checkpoint, contents, manifest, metrics, saved, starts

DATA = torch.arange(36.0).reshape(12, 3) / 36


def build():
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.2), nn.Linear(4, 1))
    return model, torch.optim.Adam(model.parameters(), 0.05)


def kill_if(run, is_due, by=signal.SIGKILL):
    if is_due:
        settle(run)
        die() if by == signal.SIGKILL else os.kill(os.getpid(), by)


def weights_of(model):
    return [weight.tolist() for weight in model.parameters()]


def unfreezing(folder, kill_at=None, by=signal.SIGKILL, first_epochs=2, rate=0.01, **options):
    torch.manual_seed(0)
    model, _ = build()
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model[2].parameters(), 0.05)
    run = onward.Run(folder, model=model, optimizer=optimizer, save_every=4, keep=1, **options)
    for epoch in run.epochs(first_epochs):
        for step in run.steps(DATA, 4, slices=2):
            kill_if(run, run.step == kill_at, by)
            for batch in step:
                (loss := model(batch).square().mean()).backward()
                run.log(loss=loss, epoch=epoch)
            optimizer.step()
            optimizer.zero_grad()
    run.log("frozen", score=model.eval()(DATA).sum(), noise=torch.rand(()))
    kill_if(run, kill_at == "between")
    model.train().requires_grad_(True)
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for number, step in enumerate(run.steps(DATA, 2, slices=2, steps=9)):
        kill_if(run, run.step == kill_at, by)
        for batch in step:
            (loss := model(batch).square().mean()).backward()
            run.log(loss=loss, number=number)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    run.log("test", score=model.eval()(DATA).sum())


@pytest.mark.slow
@pytest.mark.parametrize("by", [signal.SIGKILL, signal.SIGTERM])
def test_freezing_and_then_unfreezing_resumes_from_anywhere(by):
    call(unfreezing, "twin").ok()
    for place in (5, "between", 7, 10, 14) if by == signal.SIGKILL else (5, 6, 10):
        assert call(unfreezing, "run", place, by).status in (-signal.SIGKILL, 128 + by)
        is_over = json.loads(command("status", "run", "--json").out)["finished"]
        assert not is_over or place == "between"
    assert "verified" in call(unfreezing, "run").ok().err
    call(unfreezing, "run").ok()

    assert starts("run") == ([0, 4, 6, 6, 8, 12, 15] if by == signal.SIGKILL else [0, 6, 7, 11, 15])
    assert_same_run("run", "twin")
    assert saved("run") == [6, 15]
    assert [row["number"] for row in metrics("run") if "number" in row] == list(range(9))
    assert manifest("run")["objects"]["optimizer"]["kind"] == "SGD"


@pytest.mark.slow
def test_several_loops_are_the_same_on_any_number_of_processes():
    call(unfreezing, "twin").ok()
    together(2, unfreezing, "run", 10).killed()
    together(2, unfreezing, "run", 14).killed()
    call(unfreezing, "run").ok()

    assert_same_run("run", "twin")


def test_changes_to_any_loop_are_refused_with_nothing_lost():
    call(unfreezing, "run", 14).killed()
    before = contents("run/checkpoints"), metrics("run")

    assert "loop 1 ended at step 6" in call(unfreezing, "run", first_epochs=3).refused()
    assert "optimizer.initial_lr" in call(unfreezing, "run", rate=0.02).refused()
    assert (contents("run/checkpoints"), metrics("run")) == before


def test_damage_to_an_earlier_loops_end_is_never_trained_on():
    call(unfreezing, "run", 14).killed()
    file = checkpoint("run", 6) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x55")

    assert "step-00000006/model.safetensors" in call(unfreezing, "run").refused()


def folds(folder, kill_at=None, is_named=True):
    torch.manual_seed(0)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    placeholders = {"model": model, "optimizer": optimizer} if is_named == "by placeholders" else {}
    run, results = onward.Run(folder, save_every=2, keep=1, **placeholders), []
    for fold in range(3):
        (model, optimizer), best = build(), float("inf")
        first = weights_of(model)
        if is_named is True:
            run.track(model=model, optimizer=optimizer)
        for epoch in run.epochs(4):
            for batch in run.batches(DATA[fold:], 5):
                kill_if(run, run.step == kill_at)
                optimizer.zero_grad()
                model.train()(batch).square().mean().backward()
                optimizer.step()
            if (score := abs(epoch - 1)) < best:
                best, best_weights = score, weights_of(model)
                run.keep("best")
            if fold == 1 and epoch == 2:
                run.finish()
                break
        last = weights_of(model)
        if is_named:
            run.load("best")
            assert weights_of(model) == best_weights != last
        run.log("test", fold=fold, score=model.eval()(DATA).sum())
        results.append((first, last, score, epoch))
    return results


@pytest.mark.slow
@pytest.mark.parametrize("is_named", [True, False, "by placeholders"])
def test_the_code_between_folds_sees_what_it_saw_at_first(is_named):
    expected = call(folds, "twin", None, is_named).ok().value
    for step in (3, 17, 25):
        call(folds, "run", step, is_named).killed()

    assert call(folds, "run", None, is_named).ok().value == expected
    assert call(folds, "run", None, is_named).ok().value == expected
    assert [epoch for *_, epoch in expected] == [3, 2, 3]
    assert expected[0][0] != expected[1][0] != expected[2][0]
    assert_same_run("run", "twin")


def test_a_fork_takes_the_earlier_loops_along():
    expected = call(folds, "run").ok().value
    command("fork", "run", "branch").ok()

    assert call(folds, "branch").ok().value == expected


@pytest.mark.slow
def test_the_drill_passes_several_loops(tmp_path):
    passed, lines, *_ = drill(lambda _: Outcomes([call(folds, "run")]), [], 6, tmp_path / "drill")

    assert passed, lines


def test_each_loop_has_an_order_of_its_own():
    run = onward.Run("run")
    first = [int(each) for each in run.batches(torch.arange(20), 1, epochs=1)]
    second = [int(each) for each in run.batches(torch.arange(20), 1, epochs=1)]

    assert first != second
    assert sorted(first) == sorted(second)
    assert list(run.batches(steps=2)) == [0, 1]
    assert run.step == 42


def test_a_loop_with_no_steps_leaves_the_checkpoint_before_it_alone():
    def train():
        with onward.Run("run") as run:
            run.state.setdefault("total", 0)
            totals = []
            for steps in (2, 0, 3):
                for _ in run.batches(steps=steps):
                    run.state["total"] += 1
                totals.append(run.state["total"])
                run.state["total"] *= 10
            return totals

    assert call(train).ok().value == call(train).ok().value == [2, 20, 203]


def test_a_loop_cannot_begin_inside_another_or_after_a_bare_break():
    run = onward.Run("run")
    for _ in run.batches(steps=3):
        with pytest.raises(onward.OnwardError, match="Another loop of this Run is under way"):
            run.batches(steps=1)
        break
    with pytest.raises(onward.OnwardError, match=r"call run\.finish\(\) before the `break`"):
        run.batches(steps=1)
    run.close()


def test_load_takes_weights_that_are_not_saved_yet_and_leaves_the_modes():
    model, optimizer = build()
    run = onward.Run("run", model=model, optimizer=optimizer)
    for _ in run.batches(steps=1):
        kept = weights_of(model)
        run.keep("early")
        model(DATA).sum().backward()
        optimizer.step()
        model.eval().requires_grad_(False)
        run.load("early")

        assert weights_of(model) == kept
        assert not (model.training or model[0].weight.requires_grad)
    with pytest.raises(onward.OnwardError, match=r"no weights as 'erly'\. Did you mean early"):
        run.load("erly")

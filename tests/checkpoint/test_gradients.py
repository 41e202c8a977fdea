"""Gradients are saved whenever a later step could use them."""

import pytest
import torch
from torch import nn

import internals
import onward
from processes import call, die
from runs import assert_same_run, starts, tensors

STEPS = 7


def usual(backward, optimizer, step):
    optimizer.zero_grad()
    backward()
    optimizer.step()


def zeroed_in_place(backward, optimizer, step):
    optimizer.zero_grad(set_to_none=False)
    if step % 3 != 2:  # a gradient of zeros still moves the weights, unlike none
        backward()
    optimizer.step()


def accumulated(backward, optimizer, step):
    backward()
    if step % 3 == 2:
        optimizer.step()
        optimizer.zero_grad()


def never_zeroed(backward, optimizer, step):
    backward()
    optimizer.step()


def zeroed_now_and_then(backward, optimizer, step):
    if step % 3 == 0:
        optimizer.zero_grad()
    backward()
    optimizer.step()


def added_to_after_the_step(backward, optimizer, step):
    usual(backward, optimizer, step) if step % 2 == 0 else optimizer.step()
    backward()


def dense():
    return nn.Embedding(5, 2)


def sparse():
    return nn.Embedding(5, 2, sparse=True)


def wide():
    model = dense().bfloat16()
    model.weight.grad_dtype = torch.float32
    return model


def train(folder, update, steps=STEPS, kill_at=None, build=dense, slices=1):
    onward.seed(0)
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    with onward.Run(folder, save_every=1 if kill_at else "1h", model=model, optimizer=optimizer) as run:
        for step in run.steps(steps=steps, slices=slices):
            if run.step == kill_at:
                internals.wait_for_save(run)
                die()

            def backward(step=step):
                for _ in step:
                    model(torch.randint(5, (3,))).square().sum().backward()

            update(backward, optimizer, run.step)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("update", "options"),
    [
        (usual, {}),
        (usual, {"build": sparse}),
        (usual, {"build": wide}),
        (zeroed_in_place, {}),
        (accumulated, {"slices": 2}),
        (accumulated, {"build": sparse}),
        (never_zeroed, {}),
        (never_zeroed, {"slices": 2}),
        (zeroed_now_and_then, {}),
        (added_to_after_the_step, {}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or "".join(value),
)
def test_a_stop_at_any_step_loses_no_gradient(update, options):
    train("whole", update, **options)
    for steps in range(STEPS + 1):
        train("parts", update, steps, **options)

    assert starts("parts") == [0, *range(STEPS)]
    assert_same_run("parts", "whole")


def test_accumulation_goes_on_across_kills():
    call(train, "whole", accumulated).ok()
    for step in (2, 4):
        call(train, "killed", accumulated, kill_at=step).killed()
        assert ("run.gradients", "model.weight") in tensors("killed")
    call(train, "killed", accumulated).ok()

    assert starts("killed") == [0, 2, 4]
    assert_same_run("killed", "whole")


def test_spent_gradients_take_no_room():
    train("run", usual)

    assert {owner for owner, _ in tensors("run")} == {"model", "optimizer"}

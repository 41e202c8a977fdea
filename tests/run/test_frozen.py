"""Frozen weights that are stored once, and the weights of an own loop outside it."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import onward
from internals import settle
from processes import call, die
from processes import onward as command
from runs import assert_same_run, checkpoint, saved


def build():
    return nn.Sequential(nn.Linear(200, 200).requires_grad_(False), nn.Linear(200, 1))


def train(folder, seed, kill_at=None, edit_at=None):
    torch.manual_seed(seed)
    model, critic = build(), nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model[1].parameters(), 0.01)
    options = {"seed": 0, "save_every": 2, "keep": 2, "leave_out_frozen": "after_first"}
    run = onward.Run(folder, net=model, critic=critic, optimizer=optimizer, **options)
    for step in run.batches(steps=10):
        if step == kill_at:
            settle(run)
            die()
        if step == edit_at:
            model[0].weight.data += 1
        optimizer.zero_grad()
        model(torch.randn(4, 200)).square().mean().backward()
        optimizer.step()
    return {key: value.tolist() for key, value in model.state_dict().items()}, critic.bias.tolist()


def size(step):
    return (checkpoint("run", step) / "net.safetensors").stat().st_size


def test_a_base_that_is_built_otherwise_comes_back_from_the_first_checkpoint():
    call(train, "twin", 0).ok()
    call(train, "run", 0, kill_at=1).killed()
    call(train, "run", 1, kill_at=5).killed()
    call(train, "run", 2).ok()

    assert_same_run("run", "twin")
    assert saved("run") == [0, 8, 10]
    assert size(10) < size(0) / 50


def test_a_frozen_weight_that_is_written_to_is_stored_again():
    expected = call(train, "twin", 0, edit_at=3).ok().value
    call(train, "run", 0, kill_at=7, edit_at=3).killed()

    assert call(train, "run", 0, edit_at=3).ok().value == expected


def test_an_own_loops_weights_can_be_loaded_exported_and_averaged():
    weights, bias = call(train, "run", 0).ok().value
    command("export", "run", "--out", "out").ok()
    command("average", "run", "--last", 2, "--out", "mean").ok()

    for source in ("run", "out"):
        model = onward.load(source, into=build())
        both = onward.load(source, into={"net": build(), "critic": nn.Linear(2, 2)})
        assert {key: value.tolist() for key, value in model.state_dict().items()} == weights
        assert (both["critic"].bias.tolist(), both["net"][1].bias.tolist()) == (bias, weights["1.bias"])
        assert not model.training
        with pytest.raises(onward.OnwardError, match="Did you mean critic"):
            onward.load(source, into={"critik": build()})
        with pytest.raises(onward.OnwardError, match="into="):
            onward.load(source)
    earlier, mean = onward.load("run", 8, into=build()), load_file("mean/model.safetensors")
    assert mean["0.weight"].tolist() == weights["0.weight"]
    assert torch.equal(mean["1.bias"], ((earlier[1].bias.double() + weights["1.bias"][0]) / 2).float())

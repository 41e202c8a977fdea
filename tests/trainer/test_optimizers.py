"""The trainer's optimizers, groups and models, against plain torch and NumPy."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch import nn

import onward
from onward.trainer.optim.lamb import Lamb
from runs import manifest, metrics

INPUTS = torch.linspace(-1, 1, 12, dtype=torch.float64).view(4, 3).sin()


def build():
    torch.manual_seed(0)
    return nn.ModuleDict(
        {"a": nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4)), "b": nn.Linear(4, 1)}
    ).double()


def loss_of(model):
    return (model["b"](model["a"](INPUTS)) - 1).square().mean()


@dataclass
class Fixed(onward.Task):
    defaults: ClassVar = {"steps": 6, "batch_size": 1, "log": {"every": 1}}

    def model(self):
        return build()

    def data(self, split):
        return [0] if split == "train" else None

    def loss(self, model, batch):
        return loss_of(model)


def assert_trains_like(settings, optimizers_of, before_step=lambda model, step, optimizers: None):
    ours, model = onward.train(Fixed(), dir="run", **settings).model, build()
    optimizers = optimizers_of(model)
    for step in range(6):
        model.zero_grad()
        loss_of(model).backward()
        before_step(model, step, optimizers)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), model.state_dict(), rtol=1e-9, atol=1e-12)
    assert not model["b"].weight.equal(build()["b"].weight)


@pytest.mark.parametrize(
    ("settings", "kind", "options"),
    [
        (
            {"name": "SGD", "momentum": 0.9, "options": {"nesterov": True}},
            torch.optim.SGD,
            {"momentum": 0.9, "nesterov": True},
        ),
        ({"name": "adam", "weight_decay": 0.1}, torch.optim.Adam, {"weight_decay": 0.1}),
        ({}, torch.optim.AdamW, {}),
        ({"name": "adamax", "betas": [0.8, 0.9]}, torch.optim.Adamax, {"betas": (0.8, 0.9)}),
        ({"name": "adagrad"}, torch.optim.Adagrad, {}),
        ({"name": "lamb"}, Lamb, {}),
        ({"name": "torch.optim.RMSprop", "options": {"alpha": "9e-1"}}, torch.optim.RMSprop, {"alpha": 0.9}),
        ({"name": "torch.optim:NAdam"}, torch.optim.NAdam, {}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_an_optimizer_is_built_as_asked(settings, kind, options):
    assert_trains_like(
        {"optimizer": {"lr": 0.05, **settings}}, lambda m: [kind(m.parameters(), lr=0.05, **options)]
    )


@pytest.mark.parametrize("variant", [{}, {"debias": False, "max_norm": 10}])
def test_lamb_follows_the_paper(variant):
    rng = np.random.default_rng(0)
    expected = [rng.normal(size=(5, 4)) * 9, rng.normal(size=3), np.zeros(2)]
    weights = [torch.tensor(values, requires_grad=True) for values in expected]
    optimizer, moments = Lamb(weights, lr=0.1, weight_decay=0.02, **variant), [[0, 0] for _ in weights]

    for count in range(1, 8):
        for weight, x, state in zip(weights, expected, moments, strict=True):
            weight.grad = torch.tensor(gradient := rng.normal(size=x.shape))
            m, v = state[:] = 0.9 * state[0] + 0.1 * gradient, 0.999 * state[1] + 0.001 * gradient**2
            if not variant:
                m, v = m / (1 - 0.9**count), v / (1 - 0.999**count)
            u = m / (np.sqrt(v) + 1e-6) + 0.02 * x
            size = min(np.linalg.norm(x), variant.get("max_norm", np.inf))
            x -= 0.1 * (size / np.linalg.norm(u) if size else 1) * u
        optimizer.step()

    for weight, x in zip(weights, expected, strict=True):
        np.testing.assert_allclose(weight.detach(), x, rtol=1e-12)


def test_rules_for_groups_combine_and_keep_their_ratio_under_a_schedule():
    groups = [{"match": "a", "lr_scale": 0.1}, {"match": ["*.bias", "a.1.*"], "weight_decay": 0}]

    def optimizers(model):
        (first, norm), last = model["a"], model["b"]
        members = [[first.weight], [first.bias, *norm.parameters()], [last.weight], [last.bias]]
        return [
            torch.optim.AdamW(
                [{"params": p, "weight_decay": 0.5 * (1 - n % 2)} for n, p in enumerate(members)]
            )
        ]

    def set_rates(_model, step, optimizers):
        for group, peak in zip(optimizers[0].param_groups, (0.01, 0.01, 0.1, 0.1), strict=True):
            group["lr"] = peak * (1 - step / 6)

    settings = {
        "optimizer": {"lr": 0.1, "weight_decay": 0.5, "groups": groups},
        "schedule": {"name": "linear"},
    }
    assert_trains_like(settings, optimizers, set_rates)


def test_each_model_has_its_own_optimizer_schedule_clipping_and_columns():
    models = {"a": {"optimizer": {"name": "sgd", "clip": 0.01}, "schedule": {"warmup": 4}}}

    def before_step(model, step, optimizers):
        nn.utils.clip_grad_norm_(model["a"].parameters(), 0.01)
        optimizers[0].param_groups[0]["lr"] = 0.1 * min(1, step / 4)

    assert_trains_like(
        {"optimizer": {"lr": 0.1}, "models": models},
        lambda m: [torch.optim.SGD(m["a"].parameters()), torch.optim.AdamW(m["b"].parameters(), 0.1)],
        before_step,
    )
    row = metrics("run")[2]
    assert (row["a/lr"], row["lr"]) == (0.05, 0.1)
    assert row["a/grad_norm"] != row["grad_norm"]
    assert manifest("run")["objects"]["optimizer_a"]["kind"] == "SGD"


def test_a_model_goes_on_inheriting_when_the_run_is_given_by_its_folder():
    onward.train("digits", dir="run", steps=1, threads=1, models={"0": {"optimizer": {"name": "sgd"}}})
    onward.train("run", steps=2, optimizer={"lr": 0.5}, schedule={"warmup": 0}, accept_changes=True)

    assert metrics("run", "train")[-1]["0/lr"] == 0.5


@pytest.mark.parametrize(
    "change",
    [{"optimizer": {"options": {"amsgrad": True}}}, {"models": {"a": {}}}, {"ema": 0.9}, {"freeze": "a"}],
    ids=str,
)
def test_a_setting_that_is_added_on_resume_is_a_change(change):
    onward.train(Fixed(), dir="run", steps=2)

    with pytest.raises(onward.OnwardError, match="cannot resume"):
        onward.train(Fixed(), dir="run", steps=4, **change)
    assert onward.train(Fixed(), dir="run", steps=4, accept_changes=True, **change).step == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": {"name": "adamx"}}, "Did you mean adamax"),
        ({"optimizer": {"name": "torch.nn.Linear"}}, "not a subclass"),
        ({"optimizer": {"name": "no.such:Class"}}, "cannot be imported"),
        ({"optimizer": {"name": "torch.optim.LBFGS"}}, "Use an own loop"),
        ({"optimizer": {"momentum": 0.9}}, "adamw takes no momentum"),
        ({"optimizer": {"name": "sgd", "options": {"nesterov": True}}}, "refuses its settings: Nesterov"),
        ({"optimizer": {"groups": [{"match": "c.*", "lr_scale": 0}]}}, r"'c\.\*', which matches no tensor"),
        ({"optimizer": {"groups": [{"match": "a", "lr": 0}]}}, "no setting optimizer.groups.lr"),
        ({"models": {"c": {}}}, "no part of the task's model"),
        ({"models": {"a": {"optimiser": {}}}}, "no setting models.a.optimiser"),
        ({"freeze": "*"}, "leaves nothing to train"),
    ],
    ids=str,
)
def test_a_mistake_is_named_before_a_folder_is_made(tmp_path, settings, message):
    with pytest.raises(onward.OnwardError, match=message):
        onward.train(Fixed(), dir="run", **settings)

    assert not (tmp_path / "run").exists()

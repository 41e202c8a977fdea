"""A model comes back in place, under its own key names, in the modes that it was in."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import internals
import onward
from onward import OnwardError
from processes import call, die
from runs import assert_same_run, contents, manifest, starts, tensors


def plain(width=4):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 4))


def tied():
    model = plain()
    model[3].weight = model[0].weight
    return model


def channels_last():
    layers = [nn.Linear(4, 48), nn.Unflatten(1, (3, 4, 4)), nn.Conv2d(3, 5, 3), nn.Flatten()]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


class Buffered(nn.Linear):
    """Does to its buffers all that real models do."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("queue", torch.empty(0))
        self.register_buffer("late", None)
        self.register_buffer("total", torch.tensor(0))
        self.register_buffer("expanded", torch.arange(4.0).expand(8, 4))
        self.register_buffer("graph", torch.eye(8).to_sparse())

    def forward(self, inputs):
        self.queue = torch.cat([self.queue, inputs[0]])
        self.late = inputs if self.late is None else self.late
        self.total = self.total + inputs.sum()  # now a float
        return super().forward(
            self.graph @ inputs + self.expanded + self.late + self.queue.mean() + self.total
        )


class Extra(nn.Linear):
    def __init__(self, first, advance):
        super().__init__(4, 4)
        self.extra, self.advance = first, advance

    def forward(self, inputs):
        self.extra = self.advance(self.extra)
        return super().forward(inputs + len(repr(self.extra)))

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        if isinstance(state, list):
            self.extra.clear()
            self.extra += state
        else:
            self.extra = state


MODELS = {
    "tied": tied,
    "shared layer": lambda: nn.Sequential(*[plain()] * 2),
    "bf16": lambda: plain().bfloat16(),
    "channels last": channels_last,
    "lazy": lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()),
    "parametrized": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "buffers": Buffered,
    "extra list": lambda: Extra([], lambda extra: [*extra, 1]),
    "extra tensor": lambda: Extra(torch.ones(1), lambda extra: extra.repeat(2)),
    "extra None": lambda: Extra("first", lambda extra: None if extra == "first" else (extra,)),
}


def train(folder, build, steps=4, kill_at=None, within=lambda model, step: None):
    onward.seed(0)
    model = build()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with onward.Run(folder, save_every=1 if kill_at else "1h", model=model, optimizer=optimizer) as run:
        for step in run.batches(steps=steps):
            if step == kill_at:
                internals.wait_for_save(run)
                die()
            within(model, step)
            optimizer.zero_grad()
            model(torch.randn(8, 4, dtype=next(model.parameters()).dtype)).square().mean().backward()
            optimizer.step()
    return model


@pytest.mark.parametrize("name", MODELS)
def test_a_model_stopped_twice_goes_on_exactly(name):
    train("whole", MODELS[name])
    for steps in (0, 1, 2, 4):
        train("parts", MODELS[name], steps)

    assert starts("parts") == [0, 0, 1, 2]
    assert_same_run("parts", "whole")


def test_tied_weights_are_stored_once_and_stay_one_tensor():
    train("run", tied, 1)
    model = train("run", tied, 2)

    assert model[3].weight is model[0].weight
    assert ("model", "3.weight") not in tensors("run")


def test_weights_that_are_tied_only_now_are_refused():
    onward.seed(0)
    with onward.Run("run", model=plain()) as run:
        list(run.batches(steps=0))

    with pytest.raises(OnwardError, match=r"3\.weight: was float32\[4, 4\], now tied to 0\.weight"):
        onward.Run("run", model=tied())


def compiled():
    return torch.compile(plain(), backend="eager")


def partly_compiled():
    model = plain()
    model[1] = torch.compile(model[1], backend="eager")
    return model


@pytest.mark.slow
def test_compiling_a_model_or_a_part_of_it_changes_no_name():
    def switch(folder, builds):
        for steps, build in enumerate(builds, start=1):
            train(folder, build, steps, within=lambda model, step: step == 1 and model.eval())
            assert "_orig_mod" not in str(manifest(folder))

    call(switch, "switched", [compiled, plain, compiled, partly_compiled, plain]).ok()
    call(switch, "whole", [plain] * 5).ok()

    assert_same_run("switched", "whole")


def test_a_data_parallel_wrapper_changes_no_name_and_a_part_called_module_keeps_its_own():
    def build():
        return nn.Sequential(*[nn.ModuleDict({"module": nn.Linear(2, 2)})])

    stored, live = build(), build()
    with onward.Run("run", model=nn.DataParallel(stored)) as run:
        list(run.batches(steps=0))
    onward.Run("run", model=live).close()

    assert set(tensors("run")) == {("model", "0.module.weight"), ("model", "0.module.bias")}
    assert torch.equal(live[0].module.weight, stored[0].module.weight)


@pytest.mark.parametrize("build", [plain, channels_last])
def test_the_restore_is_in_place(build):
    trained, model = train("run", build), build()
    held = model.state_dict(keep_vars=True)
    places = {key: (id(tensor), tensor.data_ptr(), tensor.stride()) for key, tensor in held.items()}
    onward.Run("run", model=model, optimizer=torch.optim.Adam(model.parameters(), lr=0.01)).close()

    assert {
        k: (id(t), t.data_ptr(), t.stride()) for k, t in model.state_dict(keep_vars=True).items()
    } == places
    assert all(torch.equal(held[key], tensor) for key, tensor in trained.state_dict().items())


def test_modes_and_frozen_parameters_survive_kills():
    def within(model, step):
        if step == 1:
            model[1].eval()
            model[3].bias.requires_grad = False
            model[0].requires_grad_(True)

    def build():
        model = plain()
        model[0].requires_grad_(False)
        return model

    call(train, "whole", build, within=within).ok()
    for step in (2, 3):
        call(train, "killed", build, kill_at=step, within=within).killed()
    model = call(train, "killed", build, within=within).ok().value

    assert [layer.training for layer in model] == [True, False, True, True]
    assert [name for name, p in model.named_parameters() if not p.requires_grad] == ["3.bias"]
    assert starts("killed") == [0, 2, 3]
    assert_same_run("killed", "whole")


@pytest.mark.parametrize(
    ("build", "rows"),
    [
        (
            lambda: plain(6),
            ["0.weight: was float32[4, 4], now float32[6, 4]", "1.running_var: was float32[4]"],
        ),
        (lambda: plain().double(), ["3.bias: was float32[4], now float64[4]"]),
        (lambda: plain()[:3], ["3.weight: was float32[4, 4], now absent"]),
        (lambda: plain().append(nn.Linear(4, 1)), ["4.bias: was absent, now"]),
        (lambda: nn.Sequential(plain()), ["and 6 more"]),
    ],
    ids=["shape", "type", "fewer", "more", "many"],
)
def test_a_changed_model_is_refused_with_the_names_of_its_tensors(build, rows):
    with onward.Run("run", model=plain()) as run:
        list(run.batches(steps=1))
    before = contents("run/checkpoints")

    with pytest.raises(OnwardError) as refusal:
        onward.Run("run", model=build(), accept_changes=True)

    assert [row for row in rows if row not in str(refusal.value)] == []
    assert contents("run/checkpoints") == before

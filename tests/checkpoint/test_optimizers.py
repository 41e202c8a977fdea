"""Optimizers, schedulers and the loss scale go on as if never stopped."""

import inspect
from functools import partial

import pytest
import torch
from torch import Tensor, nn, optim
from torch.optim import lr_scheduler as schedules
from torch.optim import swa_utils

import internals
import onward
from onward import OnwardError
from processes import call, die
from runs import assert_same_run, manifest, metrics, starts


def kinds(base, *modules):
    found = {name: kind for module in modules for name, kind in vars(module).items() if inspect.isclass(kind)}
    return {
        n: kind for n, kind in found.items() if issubclass(kind, base) and kind is not base and n[0] != "_"
    }


OPTIMIZERS = kinds(optim.Optimizer, optim)
SCHEDULERS = kinds(schedules.LRScheduler, schedules, swa_utils)
VARIANTS = [
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adam", {"amsgrad": True, "foreach": True}),
    ("AdamW", {"fused": True}),
    ("AdamW", {"lr": torch.tensor(0.01), "betas": (torch.tensor(0.8), torch.tensor(0.9))}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    ("LBFGS", {"max_iter": 2, "history_size": 2, "line_search_fn": "strong_wolfe"}),
]


def pair(optimizer):
    return [schedules.LinearLR(optimizer, 0.1, total_iters=4), schedules.ExponentialLR(optimizer, 0.8)]


ARGUMENTS = {
    "ChainedScheduler": lambda o: {"schedulers": pair(o)},
    "CosineAnnealingLR": lambda o: {"T_max": 7},
    "CosineAnnealingWarmRestarts": lambda o: {"T_0": 2, "T_mult": 2},
    "CyclicLR": lambda o: {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2, "mode": "triangular2"},
    "ExponentialLR": lambda o: {"gamma": 0.9},
    "LambdaLR": lambda o: {"lr_lambda": lambda step: 1 / (step + 1)},
    "MultiStepLR": lambda o: {"milestones": [2, 5, 5]},
    "MultiplicativeLR": lambda o: {"lr_lambda": lambda step: 0.9},
    "OneCycleLR": lambda o: {"max_lr": 0.1, "total_steps": 10},
    "ReduceLROnPlateau": lambda o: {"patience": 1},
    "SWALR": lambda o: {"swa_lr": 0.01, "anneal_epochs": 6},
    "SequentialLR": lambda o: {"schedulers": pair(o), "milestones": [4]},
    "StepLR": lambda o: {"step_size": 2},
}


def exact(value):
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.detach().reshape(-1).view(torch.uint8).tolist()
    if isinstance(value, dict):
        return type(value), {key: exact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [exact(item) for item in value]
    return type(value), repr(value)


def states(objects):
    return {name: exact(value.state_dict()) for name, value in objects.items()}


def build(name="SGD", options=(), schedule=None, dtype=torch.float32):
    onward.seed(0)
    model = nn.Embedding(5, 3, sparse=name == "SparseAdam").to(dtype)
    objects = {"model": model}
    options = {key: v.clone() if isinstance(v, Tensor) else v for key, v in dict(options).items()}
    optimizer = objects["optimizer"] = OPTIMIZERS[name](model.parameters(), **{"lr": 0.05} | options)
    if schedule:
        arguments = ARGUMENTS.get(schedule, lambda _: {})(optimizer)
        objects["scheduler"] = SCHEDULERS[schedule](optimizer=optimizer, **arguments)
    return objects


def train(folder, objects, steps, kill_at=None):
    model, optimizer, scheduler = map(objects.get, ("model", "optimizer", "scheduler"))

    def compute():
        optimizer.zero_grad()
        loss = (model(torch.randint(5, (4,))) - 1).pow(4).mean()
        loss.backward()
        return loss

    with onward.Run(folder, seed=0, save_every=1 if kill_at else "1h", **objects) as run:
        for step in run.batches(steps=steps):
            die_at(run, kill_at)
            optimizer.step(compute)
            if scheduler:
                scheduler.step(*[step] * isinstance(scheduler, schedules.ReduceLROnPlateau))
            run.log(rate=optimizer.param_groups[0]["lr"])


def die_at(run, step):
    if run.step == step:
        internals.wait_for_save(run)
        die()


def assert_goes_on_exactly(build):
    whole, stopped, resumed = build(), build(), build()
    train("whole", whole, 7)
    train("parts", stopped, 3)
    onward.Run("parts", **resumed).close()
    assert states(resumed) == states(stopped)

    resumed = build()
    train("parts", resumed, 7)
    assert states(resumed) == states(whole) != states(stopped)
    assert starts("parts") == [0, 3]
    assert_same_run("parts", "whole")


def assert_survives_kills(train, *kills):
    call(train, "whole", None).ok()
    for step in kills:
        call(train, "killed", step).killed()
    call(train, "killed", None).ok()

    assert starts("killed") == [0, *kills]
    assert_same_run("killed", "whole")


def test_the_search_finds_torchs_optimizers_and_schedulers():
    assert len(OPTIMIZERS) >= 15 and len(SCHEDULERS) >= 16


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in OPTIMIZERS), *VARIANTS])
def test_every_optimizer_goes_on_exactly(name, options):
    assert_goes_on_exactly(partial(build, name, options))


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_every_scheduler_goes_on_exactly(schedule):
    assert_goes_on_exactly(partial(build, "SGD", {"momentum": 0.9}, schedule))


def test_a_scheduled_rate_that_is_a_tensor_goes_on_exactly():
    assert_goes_on_exactly(partial(build, "Adam", {"lr": torch.tensor(0.05)}, "SequentialLR"))


class WideMoments(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure):
        closure()
        (parameter,) = self.param_groups[0]["params"]
        state = self.state[parameter]
        state["moment"] = state.get("moment", 0) * 0.9 + parameter.grad.float() / 3
        state["count"] = state.get("count", torch.tensor(1000)) + 1
        state["kind"] = "wide"
        self.state["calls"] = self.state.get("calls", 0) + 1
        parameter.data -= state["moment"] * self.param_groups[0]["lr"]


@pytest.mark.parametrize("name", ["WideMoments", "NAdam", "ASGD"])
def test_bf16_weights_keep_their_fp32_moments(name, monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, "WideMoments", WideMoments)
    assert_goes_on_exactly(partial(build, name, dtype=torch.bfloat16))

    assert "float32" in {t["dtype"] for t in manifest("parts")["objects"]["optimizer"]["tensors"].values()}


@pytest.mark.slow
def test_kills_before_at_and_after_a_milestone_leave_the_rates_alone():
    assert_survives_kills(
        lambda folder, kill: train(folder, build(schedule="SequentialLR"), 8, kill), 3, 4, 5
    )


@pytest.mark.slow
def test_the_loss_scale_and_its_skipped_steps_survive():
    def scaled(folder, kill_at):
        objects = build("Adam") | {"scaler": torch.GradScaler("cpu", init_scale=1024, growth_interval=3)}
        model, optimizer, scaler = objects.values()
        run = onward.Run(folder, save_every=1, **objects)
        for step in run.batches(steps=8):
            die_at(run, kill_at)
            optimizer.zero_grad()
            scaler.scale(model.weight.square().sum() * (torch.inf if step in (1, 2) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            run.log(scale=scaler.get_scale(), taken=optimizer.state[model.weight]["step"].item())

    assert_survives_kills(scaled, 2, 3, 5)
    assert [row["scale"] for row in metrics("killed")] == [1024, 512, 256, 256, 256, 512, 512, 512]
    assert [row["taken"] for row in metrics("killed")] == [1, 1, 1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("steps", [0, 2])
def test_loading_takes_no_optimizer_step(steps):
    train("run", build("AdamW"), steps)
    before, objects = manifest("run")["objects"], build("AdamW")
    objects["optimizer"].register_step_pre_hook(lambda *_: pytest.fail("a step was taken"))

    with onward.Run("run", **objects) as run:
        assert {name: internals.digest(run, name) for name in before} == {
            name: stored["digest"] for name, stored in before.items()
        }


@pytest.mark.slow
def test_state_that_comes_late_or_is_frozen_survives():
    def staged(folder, kill_at):
        onward.seed(0)
        model = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("early", "body", "head")})
        optimizer = optim.AdamW(model.parameters())
        run = onward.Run(folder, save_every=1, model=model, optimizer=optimizer)
        for step in run.batches(steps=7):
            die_at(run, kill_at)
            if step == 2:
                model.early.requires_grad_(False)
            optimizer.zero_grad()
            hidden = model.body(model.early(torch.randn(3, 2)))
            (model.head(hidden) if step >= 5 else hidden).square().sum().backward()
            optimizer.step()

    assert_survives_kills(staged, 3, 6)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["step", "top of the epoch"])
def test_a_group_that_the_run_adds_survives(where):
    def unfreezing(folder, kill_at):
        onward.seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        optimizer = optim.Adam(model[1].parameters())
        run = onward.Run(folder, save_every=1, model=model, optimizer=optimizer)
        for epoch in run.epochs(3):
            if (where, epoch) == ("top of the epoch", 1):
                optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.1})
            for _ in run.batches(range(3), 1):
                die_at(run, kill_at)
                if (where, run.step) == ("step", 3):
                    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.1})
                model.zero_grad()
                model(torch.randn(3, 2)).square().sum().backward()
                optimizer.step()

    assert_survives_kills(unfreezing, 3, 4, 7)


def test_a_parameter_that_no_module_holds_survives():
    def tempered(folder, kill_at):
        temperature = nn.Parameter(torch.tensor(2.0))
        optimizer = optim.Adam([temperature], lr=0.1)
        run = onward.Run(folder, save_every=1, optimizer=optimizer)
        for step in run.batches(steps=5):
            die_at(run, kill_at)
            optimizer.zero_grad()
            if temperature.requires_grad:
                (temperature * torch.randn(())).backward()
            optimizer.step()
            if step == 2:
                temperature.requires_grad = False
            run.log(temperature=temperature)

    assert_survives_kills(tempered, 2, 4)


def test_moments_find_their_parameter_by_name():
    def build_in_order(names):
        model = nn.ParameterDict([(name, torch.ones(2)) for name in names])
        return model, optim.Adam(model.parameters())

    model, optimizer = build_in_order("ab")
    with onward.Run("run", model=model, optimizer=optimizer) as run:
        for _ in run.batches(steps=1):
            (model["a"] + 2 * model["b"]).sum().backward()
            optimizer.step()
    reordered, restored = build_in_order("ba")
    onward.Run("run", model=reordered, optimizer=restored).close()

    assert [exact(restored.state[reordered[n]]) for n in "ab"] == [
        exact(optimizer.state[model[n]]) for n in "ab"
    ]


def test_an_optimizer_whose_model_is_no_longer_tracked_is_refused():
    train("run", build(), 1)

    with pytest.raises(OnwardError, match=r"trains model\.weight, which no tracked object holds"):
        onward.Run("run", optimizer=build()["optimizer"], accept_changes=True)

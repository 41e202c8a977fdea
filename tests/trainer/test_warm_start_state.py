"""`init.state`: another script's run goes on under Onward as it would have by itself."""

import copy
from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch
from torch import nn

import onward
from onward import OnwardError
from onward.trainer.optim.lamb import Lamb
from onward.trainer.warm_start.loading import warm_start
from onward.trainer.warm_start.settings import InitSettings
from runs import saved

POINTS = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def net():
    layers = [nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(4, 2))


def error_of(model, points):
    points = points.to(next(model.parameters()).dtype)
    return (model(points) - points[:, :2]).square().mean()


@dataclass
class Fit(onward.Task):
    defaults: ClassVar = {"batch_size": len(POINTS), "threads": 1}

    def model(self):
        return net()

    def data(self, split):
        return list(POINTS) if split == "train" else None

    def loss(self, model, batch):
        return error_of(model, batch)


def learn(model, optimizers, steps):
    for _ in range(steps):
        model.zero_grad()
        error_of(model, POINTS).backward()
        for optimizer in optimizers:
            optimizer.step()


def script(build, model=None, path="a.pt", steps=3, **more):
    """Trains and saves. `build` gives its optimizers."""
    model = model or net()
    learn(model, optimizers := build(model), steps)
    states = {f"optimizer_{index}": optimizer.state_dict() for index, optimizer in enumerate(optimizers)}
    torch.save({"model": model.state_dict(), **states, **more}, path)
    return model, optimizers


def adam(model):
    return [torch.optim.Adam(model.parameters(), lr=0.1)]


def take_over(model, optimizers, **settings):
    start = warm_start(model, [InitSettings.model_validate({"from": "a.pt", "state": True} | settings)])
    start.give_state(model, optimizers)
    return start


def moments(model, optimizers):
    states = {parameter: state for optimizer in optimizers for parameter, state in optimizer.state.items()}
    return {name: states[p]["exp_avg"] for name, p in model.named_parameters() if states.get(p)}


@pytest.mark.parametrize(
    ("kind", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9}), ("SGD", {}), ("Adagrad", {})]
)
def test_a_plain_script_goes_on_with_its_moments_at_the_new_rate(kind, options, capsys):
    model, (optimizer,) = script(
        lambda m: [getattr(torch.optim, kind)(m.parameters(), 0.1, **options)], step=3
    )
    optimizer.param_groups[0]["lr"] = 0.05
    learn(model, [optimizer], 1)

    settings = {"name": kind, "lr": 0.05, "groups": {"match": "*.bias", "lr_scale": 1}, **options}
    result = onward.train(Fit(), dir="b", steps=4, optimizer=settings, init={"from": "a.pt", "state": True})

    assert saved("b") == [3, 4]
    assert "a.pt, step 3" in "".join(capsys.readouterr())
    torch.testing.assert_close(result.model.state_dict(), model.state_dict())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_lightning_run_goes_on_with_its_moments():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net()

        def training_step(self, batch):
            return error_of(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.05)

    def fit(steps, **options):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, enable_model_summary=False, **quiet)
        trainer.fit(Module(), torch.utils.data.DataLoader(POINTS, len(POINTS)), **options)
        return trainer

    fit(3).save_checkpoint("a.ckpt")
    expected = fit(4, ckpt_path="a.ckpt").model.net

    init = {"from": "a.ckpt", "state": True, "rename": {"net.*": "*"}}
    result = onward.train(Fit(), dir="b", steps=4, optimizer={"lr": 0.05}, init=init)

    assert saved("b") == [3, 4]
    torch.testing.assert_close(result.model.state_dict(), expected.state_dict())


def by_rank(model):
    groups = [{"params": [p for p in model.parameters() if p.ndim == rank]} for rank in (1, 2)]
    return [torch.optim.Adam(groups)]


def with_frozen(model):
    model[1].requires_grad_(False)
    return adam(model)


@pytest.mark.parametrize(
    "build",
    [
        by_rank,
        with_frozen,
        lambda model: adam(model[3:]),
        lambda model: adam(model[5]) + adam(model[:5]),
        lambda model: [torch.optim.Adam(list(model.named_parameters(prefix="module"))[::-1])],
        lambda model: [Lamb(model.parameters())],
    ],
    ids=["groups", "frozen", "a part", "two optimizers", "named", "step as a number"],
)
def test_each_moment_reaches_its_own_parameter(build):
    def without_twins():
        layers = [nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 6), nn.Linear(6, 6)]
        return nn.Sequential(*layers, nn.Linear(6, 2))

    expected, model = moments(*script(build, without_twins())), without_twins()
    optimizers = adam(model[:4]) + by_rank(model[4:])

    assert take_over(model, optimizers).step == 3
    torch.testing.assert_close(moments(model, optimizers), expected, rtol=0, atol=0)
    learn(model, optimizers, 1)


def test_a_skipped_head_starts_without_state_and_a_tied_weight_has_one():
    def tied():
        model = net()
        model[3].weight = model[0].weight
        return model

    expected, model = moments(*script(adam, tied())), tied()
    take_over(model, optimizers := adam(model), skip=["5", "0"])
    del expected["5.weight"], expected["5.bias"]
    torch.testing.assert_close(moments(model, optimizers), expected, rtol=0, atol=0)


class WideMomentum(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["exp_avg"] = state.get("exp_avg", 0) * 0.9 + parameter.grad.float()


def test_moments_keep_their_type():
    source, theirs = script(lambda model: [WideMomentum(model.parameters())], net().bfloat16(), step=3)
    model = copy.deepcopy(source)
    take_over(model, ours := [WideMomentum(model.parameters())])
    assert moments(model, ours)["0.weight"].dtype is torch.float32
    torch.testing.assert_close(moments(model, ours), moments(source, theirs), rtol=0, atol=0)


def sgd(momentum):
    return lambda model: [torch.optim.SGD(model.parameters(), momentum=momentum)]


@pytest.mark.parametrize(
    ("build", "more", "words"),
    [
        (lambda m: [torch.optim.Adam([m[3].weight])], {}, "whose, among 0.weight, 3.weight"),
        (lambda m: adam(m[3]) + adam(m[0]), {}, "whose optimizer state is whose"),
        (lambda m: [torch.optim.Adam(list(m.parameters())[::-1])], {}, "by order and shape"),
        (lambda m: [torch.optim.Adamax(m.parameters())], {}, "exp_inf, but Adam"),
        (sgd(0.9), {"step": 3}, "is momentum_buffer, but Adam"),
        (sgd(0), {"step": 3}, "is empty, but Adam"),
        (sgd(0.9), {"epoch": 1}, "does not tell its step"),
        (adam, {"model": net().double()}, r"float64\[4, 4\], but Adam needs float32"),
    ],
)
def test_state_that_is_unclear_or_does_not_suit_is_refused(build, more, words):
    script(build, **more)
    with pytest.raises(OnwardError, match=words):
        take_over(model := net(), adam(model))


def test_sources_with_state_must_agree_on_the_step():
    script(adam)
    script(adam, path="b.pt", steps=2)
    init = [{"from": "a.pt", "only": "0", "state": True}, {"from": "b.pt", "skip": "0", "state": True}]
    with pytest.raises(OnwardError, match="A run has one step"):
        onward.train(Fit(), dir="c", steps=4, init=init)

"""The same bytes on any number of processes."""

import copy
import os

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import TensorDataset

import internals
import onward
import toy
from commands import status
from onward.distributed import exchange
from onward.distributed.exchange import Pipeline
from processes import call, command, die, rank, together
from runs import assert_same_run, events, manifest, metrics, starts, tensors
from trainer.toy import SIZES, Toy
from trainer.toy import train as train_task

DIGITS = ("train", "digits", "steps=30", "slices=4", "threads=1", "eval.every=12", "checkpoint.every=4")


def digits(folder, kill_after=None):
    def die_when_due(*_):
        if runs[0].step == kill_after:
            internals.settle(runs[0])
            if rank() == int(os.environ["WORLD_SIZE"]) - 1:
                die()

    runs = internals.note_runs()
    if kill_after:
        register_optimizer_step_pre_hook(die_when_due)
    command(*DIGITS, f"dir={folder}")


@pytest.mark.slow
def test_digits_is_the_same_on_1_2_3_and_4_processes_and_across_kills():
    for count in (1, 2, 3, 4):
        outcomes = together(count, digits, f"on{count}").ok()
        assert outcomes.err == outcomes[0].err
        assert_same_run(f"on{count}", "on1")
    for count, kill_after in ((4, 6), (1, 13), (3, 25)):
        together(count, digits, "killed", kill_after).killed()
    together(2, digits, "killed").ok()

    assert [(row["step"], row["processes"]) for row in events("killed", "start")] == [
        (0, 4),
        (4, 1),
        (12, 3),
        (24, 2),
    ]
    assert_same_run("killed", "on1")
    assert len({status(run)["digest"] for run in ("on1", "on2", "on3", "on4", "killed")}) == 1
    assert status("killed")["inexact"] == []


class Awkward(nn.Module):
    """Every kind of parameter that a sum over processes can get wrong."""

    def __init__(self):
        super().__init__()
        self.sparse = nn.Embedding(9, 4, sparse=True)
        self.sometimes_dense = nn.Embedding(9, 4, sparse=True)
        self.conv = nn.Conv2d(2, 2, 2, padding=1).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(2)
        self.first, self.tied, self.rare, self.unused, self.frozen = (nn.Linear(4, 4) for _ in range(5))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.narrow = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
        self.minus_zero = nn.Parameter(torch.ones(()))

    def forward(self, tokens):
        hidden = self.sparse(tokens) + self.sometimes_dense(tokens) + torch.randn(4)
        hidden = hidden + self.norm(self.conv(hidden.view(-1, 2, 2, 3))).mean()
        hidden = self.tied(self.frozen(self.first(hidden)).tanh()) * self.narrow.mean()
        if tokens[0, 0] % 3 == 0:
            hidden = self.rare(hidden) + self.sometimes_dense.weight.mean() + self.minus_zero * -0.0
        return hidden.square().mean(-1)


def awkward(folder, slices, kill_at=None):
    exchange.BUCKET_BYTES = 1024
    onward.seed(0)
    tokens = torch.randint(9, (30, 3))  # the last batch has two examples
    model = Awkward()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    gradients = []
    with onward.Run(folder, model=model, optimizer=optimizer, save_every=2, log_every=3) as run:
        for epoch in run.epochs(2):
            for step in run.steps(tokens, 14, slices=slices, count=lambda batch: (batch > 2).sum()):
                for batch in step:
                    loss = model(batch)[batch > 2].mean()
                    loss.backward()
                    run.log(loss=loss)
                    run.log("seen", ids=batch[:, 0].tolist())
                gradients.append({name: described(p.grad) for name, p in model.named_parameters()})
                optimizer.step()
                optimizer.zero_grad(set_to_none=run.step % 3 != 0)
                run.log(noise=torch.rand(()))
                if run.step == kill_at:
                    internals.settle(run)
                    die()
            run.log("valid", epoch=epoch)
    return gradients


def described(gradient):
    if gradient is None:
        return None
    strides = gradient.is_sparse or [
        s for s, size in zip(gradient.stride(), gradient.shape, strict=True) if size > 1
    ]
    return (
        strides,
        gradient.dtype,
        (gradient._values() if gradient.is_sparse else gradient).float().numpy().tobytes(),
    )


@pytest.mark.slow
@pytest.mark.parametrize(("slices", "counts"), [(7, (2, 3, 4)), (2, (3,)), (1, (2,))])
def test_awkward_models_are_the_same_on_any_number(slices, counts):
    expected = call(awkward, "alone", slices).ok().value
    for count in counts:
        outcomes = together(count, awkward, f"on{count}", slices).ok()

        assert [outcome.value for outcome in outcomes] == [expected] * count
        assert outcomes.err.count("processes are idle") == (count > slices)
        assert_same_run(f"on{count}", "alone")
    assert {step["unused.weight"] for step in expected} == {None}


@pytest.mark.slow
def test_an_awkward_model_resumes_on_other_numbers():
    call(awkward, "alone", 7).ok()
    together(3, awkward, "run", 7, kill_at=2).killed()
    together(2, awkward, "run", 7, kill_at=5).killed()
    call(awkward, "run", 7).ok()

    assert starts("run") == [0, 2, 4]
    assert_same_run("run", "alone")


def gan(folder, kill_at=None):
    onward.seed(0)
    artist = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    critic = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.1), nn.LeakyReLU(), nn.Linear(8, 1))
    paint, judge = (torch.optim.Adam(model.parameters(), 0.01) for model in (artist, critic))
    softplus = nn.functional.softplus
    with onward.Run(folder, artist=artist, critic=critic, paint=paint, judge=judge, save_every=2) as run:
        for step in run.steps(toy.rows(48), 16, slices=4, epochs=3):
            judge.zero_grad()
            for real in step:
                fake = artist(torch.randn(len(real), 2)).detach()
                loss = softplus(-critic(real)).mean() + softplus(critic(fake)).mean()
                loss.backward()
                run.log(critic=loss)
            judge.step()
            paint.zero_grad()
            for real in step:
                loss = softplus(-critic(artist(torch.randn(len(real), 2)))).mean()
                loss.backward()
                run.log(artist=loss)
            paint.step()
            if run.step == kill_at:
                internals.settle(run)
                die()


@pytest.mark.slow
def test_a_gan_is_the_same_going_from_4_to_1_to_3_to_2():
    call(gan, "alone").ok()
    for count, kill_at in ((4, 2), (1, 5), (3, 6)):
        together(count, gan, "run", kill_at).killed()
    together(2, gan, "run").ok()

    assert starts("run") == [0, 2, 4, 6]
    assert_same_run("run", "alone")


def test_the_gradient_of_three_processes_is_that_of_one_big_batch():
    def gradients():
        onward.seed(0)
        inputs, mask = torch.randn(13, 6, 3, dtype=torch.float64), torch.rand(13, 6) < 0.5
        model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).double()
        whole = copy.deepcopy(model)
        whole(inputs)[mask].square().mean().backward()
        with onward.Run("run", model=model) as run:
            for step in run.steps(
                TensorDataset(inputs, mask), 13, slices=5, count=lambda b: b[1].sum(), steps=1
            ):
                for part, keep in step:
                    model(part)[keep].square().mean().backward()
        return [[parameter.grad for parameter in each.parameters()] for each in (model, whole)]

    for outcome in together(3, gradients).ok():
        torch.testing.assert_close(*outcome.value, rtol=1e-13, atol=1e-15)


class Counted(Toy):
    """Weighs by tokens, and scores by outputs that name each example."""

    def counts(self, batch):
        return {"loss": (batch[-1] % 3).sum()}

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        total = sum(loss.terms.values()) * (1e5 if onward.now().step == 3 and model.training else 1)
        return onward.Loss({"loss": total}, loss.log, {"ids": batch[-1]})

    def metrics(self, outputs):
        return super().metrics(outputs) | {"ids": outputs["ids"].tolist()}


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_trainer_is_the_same_with_token_weights_loss_scaling_and_idle_processes(precision):
    def train(folder):
        exchange.BUCKET_BYTES = 1024
        return train_task(folder, task=Counted(), slices=3, precision=precision, steps=16)["scores"]

    scores = call(train, "alone").ok().value
    for count in (2, 4):
        assert [outcome.value for outcome in together(count, train, f"on{count}").ok()] == [scores] * count
        assert_same_run(f"on{count}", "alone")
    assert scores["valid"]["ids"] == list(range(SIZES["valid"]))
    if precision == "fp16":
        assert manifest("alone")["objects"]["scaler"]["state"]["scale"] < 2**16


def test_the_trainer_sends_gradients_while_the_backward_pass_still_runs():
    def train():
        exchange.BUCKET_BYTES = 1
        put, during = Pipeline.put, []
        Pipeline.put = lambda *arguments: (
            during.append(torch._C._current_graph_task_id() >= 0) or put(*arguments)
        )
        train_task("run", steps=1, slices=4)
        return during

    for outcome in together(2, train).ok():
        assert len(outcome.value) > 2
        assert all(outcome.value)


@pytest.mark.slow
def test_slices_default_to_the_processes_of_the_first_start():
    together(3, train_task, "run", steps=7).ok()
    together(2, train_task, "run", steps=14).ok()
    call(train_task, "three", steps=14, slices=3).ok()

    assert manifest("run")["identity"]["slices"] == 3
    assert tensors("run") == tensors("three")


@pytest.mark.slow
def test_a_step_that_is_not_finite_in_one_process_is_skipped_or_stopped_by_all():
    class Poisoned(Toy):
        def loss(self, model, batch):
            loss = super().loss(model, batch)
            is_bad = model.training and 5 in batch[-1]
            return onward.Loss(
                {name: term + (torch.inf if is_bad else 0) for name, term in loss.terms.items()}
            )

    options = {"task": Poisoned(), "slices": 3, "steps": 9}
    call(train_task, "alone", nonfinite="skip", **options).ok()
    together(3, train_task, "run", nonfinite="skip", **options).ok()
    stopped = together(3, train_task, "stopped", **options)

    assert_same_run("run", "alone")
    assert stopped.statuses == [1] * 3
    assert stopped.err.count(f"loss of step {metrics('alone', 'skipped')[0]['step']} is not finite") == 1


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_a_slice_may_freeze_and_unfreeze(count):
    class Thawing(Toy):
        def loss(self, model, batch):
            model[0].requires_grad_(onward.now().step % 2 == 1)
            return super().loss(model, batch)

    def own_loop():
        weight = nn.Parameter(torch.zeros(()), requires_grad=False)
        with onward.Run("own", weight=weight) as run:
            for step in run.steps(slices=4, steps=1):
                for _ in step:
                    (weight.requires_grad_() * 1).backward()
        train_task("run", task=Thawing(), slices=4, steps=4)
        return weight.grad.item()

    outcomes = together(count, own_loop).ok()

    assert [outcome.value for outcome in outcomes] == [1.0] * count
    assert not any("own" in stored for stored in manifest("run")["objects"].values())


@pytest.mark.slow
def test_buffers_that_resize_themselves_are_the_same_on_any_number():
    def train(folder):
        onward.seed(0)
        model = nn.Linear(3, 3)
        model.register_buffer("seen", torch.zeros(1))
        with onward.Run(folder, model=model, save_every=1) as run:
            for step in run.steps(toy.rows(), 4, slices=4, steps=3):
                for batch in step:
                    model.seen.resize_(len(model.seen) + 1).fill_(batch.sum())
        return len(model.seen)

    assert call(train, "alone").ok().value == 4
    together(2, train, "run").ok()
    assert_same_run("run", "alone")

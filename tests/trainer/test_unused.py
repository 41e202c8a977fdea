"""A setting that has no effect is refused, unless it is a default or the run already has it."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import internals
from commands import cli, evaluate, replay
from onward import OnwardError, load, train
from runs import contents, saved
from tools.line import Line
from tools.using import train_words
from trainer.toy import Toy

NO_VALID = "task.editions={valid: null}"
ALL_MODELS = [f"models.{name}.optimizer.lr=0.1" for name in "013"]


@dataclass
class Noisy(Toy):
    noisy: bool = False
    amount: float = field(default=0.1, metadata={"setting": "noise"})

    def unused_fields(self):
        return {} if self.noisy else {"amount": "task.noisy is false"}


def start(*words, task="Noisy"):
    """Return the step at which the run ends."""
    cli("train", f"{__name__}:{task}", "dir=run", "steps=1", *words)
    return saved("run")[-1]


def refused(work, *arguments, **options):
    with pytest.raises(OnwardError, match="has no effect") as caught:
        work(*arguments, **options)
    return re.findall(r"(?m)^(\S+) has no effect", str(caught.value))


@pytest.mark.parametrize(
    ("words", "keys"),
    [
        (["schedule.floor=0.1", "schedule.patience=2"], ["schedule.floor", "schedule.patience"]),
        (["schedule={name: cosine, decay: 0.2, factor: 0.5}"], ["schedule.decay", "schedule.factor"]),
        (["models.0.schedule.metric=loss"], ["models.0.schedule.metric"]),
        (["optimizer.groups={match: '0'}"], ["optimizer.groups.0"]),
        (
            ["optimizer={name: torch.optim.Rprop, groups: {match: '0', weight_decay: 0.1}}"],
            ["optimizer.groups.0.weight_decay"],
        ),
        ([*ALL_MODELS, "optimizer.lr=0.5"], ["optimizer.lr"]),
        (["phases={lr: 0.1, freeze: '0'}", "freeze=1", "optimizer.lr=0.5"], ["freeze", "optimizer.lr"]),
        ([NO_VALID, "eval={every: 5, best: f1, top: 2}"], ["eval.every", "eval.best", "eval.top"]),
        (["eval={best: {loss: min}, mode: max}"], ["eval.mode"]),
        (["samples.every=5"], ["samples.every"]),
        (["checkpoint.leave_out_frozen=true"], ["checkpoint.leave_out_frozen"]),
        (["task.noise=0.5"], ["task.noise"]),
        (["phases.task.noise=0.5"], ["phases.0.task.noise"]),
    ],
)
def test_a_new_run_is_refused_before_its_folder_is_made(words, keys):
    assert refused(start, *words) == keys
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "words",
    [
        [NO_VALID, "eval={best: closeness, every: 1epoch}", "schedule.patience=10", "task.noise=0.1"],
        [NO_VALID, "eval={best: train_loss, every: 5}", "samples.every=null"],
        ["schedule.patience=2", "models.0.schedule.name=plateau"],
        ["task.noise=0.5", "phases.task.noisy=true"],
        [*ALL_MODELS, "optimizer.clip=2"],
    ],
)
def test_a_default_passes_and_so_does_what_one_model_or_phase_uses(words):
    assert start(*words) == 1


@pytest.mark.slow
def test_a_stored_run_keeps_what_it_has_and_takes_nothing_new(monkeypatch):
    idle = "schedule.patience=2", "task.noise=1e-200", "samples.every=5"
    with monkeypatch.context() as patch:
        internals.allow_unused_settings(patch)
        start(*idle)

    assert start(*idle, "steps=2") == 2
    assert replay("run", 2)["confirmed"]
    cli("fork", "run", "fork", "--checkpoint=0")
    assert train("fork").step == 2

    before = contents(".")
    assert refused(start, *idle, "schedule.patience=3", "--accept-changes") == ["schedule.patience"]
    assert refused(start, *idle, "init=fork") == ["init"]
    assert refused(cli, "fork", "run", "other", "schedule.floor=0.5") == ["schedule.floor"]
    assert refused(evaluate, "run", "task.noise=0.5") == ["task.noise"]
    assert evaluate("run", "task.width=8") == evaluate("run")
    assert contents(".") == before


def test_a_greater_length_is_refused_where_the_other_length_has_ended_the_run():
    train(Line(), dir="run")

    assert refused(train, "run", steps=8) == ["steps"]
    assert train("run", steps=8, epochs=None).step == 8
    assert refused(train, "run", epochs=3) == ["epochs"]


def test_a_trained_model_takes_only_what_its_use_reads():
    train_words("run", eval={"batch_size": 2})
    Path("other.txt").write_text("ab")
    training = [
        "ema=null",
        "steps=10",
        "dir=other",
        "eval.best=f1",
        "optimizer.lr=5",
        "init=run",
        "batch_size=3",
    ]
    keys = [word.partition("=")[0] for word in training]

    assert refused(evaluate, "run", *training) == keys
    assert refused(evaluate, "run", "--split=train", "task.valid=other.txt") == ["task.valid"]
    assert refused(cli, "predict", "run", "other.txt", "--out", "a.csv", "compile=true") == ["compile"]
    assert refused(load, "run", device="cuda", precision="bf16") == ["device", "precision"]
    assert refused(replay, "run", 1, "dir=a", "log.every=2") == ["dir", "log.every"]
    load("run", device="cpu")
    Path("words.txt").rename("moved.txt")
    moved = ["task.train=moved.txt", "task.valid=moved.txt", "eval.batch_size=3", "device=cpu", "workers=0"]
    assert evaluate("run", "--split=train", *moved)["split"] == "train"

"""The trainer, killed for real."""

import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import onward
from commands import recipe
from processes import call, command, die
from runs import assert_same_run, manifest, metrics, starts, tensors
from trainer.toy import STEPS_AN_EPOCH, Toy, trained

LAST = 4 * STEPS_AN_EPOCH


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    trained(folder).ok()
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kill_at", "expected_starts"),
    [
        (("score", 0), [0]),
        (("step", 1), [0, 0]),
        (("step", 14), [0, 12]),
        (("score", 14), [0, 12]),
        (("step", 15), [0, 14]),
        (("step", 23), [0, 21]),
        (("score", LAST), [0, 27]),
        (("save", 12), [0, 9]),
        (("save", 14), [0, 12]),
        (("save", LAST), [0, 27]),
    ],
    ids=str,
)
def test_a_kill_changes_nothing(whole, kill_at, expected_starts):
    trained("killed", kill_at=kill_at).killed()
    trained("killed").ok()

    assert starts("killed") == expected_starts
    assert manifest("killed")["kept"] == {"best": 14}
    assert_same_run("killed", whole)


@pytest.mark.slow
def test_kills_in_a_row_change_nothing(whole):
    for step in (11, 11, 20):
        trained("killed", kill_at=("step", step)).killed()
    trained("killed").ok()

    assert starts("killed") == [0, 9, 9, 18]
    assert_same_run("killed", whole)


@pytest.mark.slow
def test_workers_and_saving_may_change_at_each_kill(whole):
    trained("killed", kill_at=("step", 12), workers=2, checkpoint={"every": 5}).killed()
    trained("killed", kill_at=("step", 24), checkpoint={"every": "1epoch", "keep": 1}).killed()
    trained("killed", workers=1, checkpoint={"every": "10min"}, time_limit="1h", device="cpu").ok()

    assert starts("killed") == [0, 10, 21]
    assert_same_run("killed", whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"slices": 3, "schedule": {"name": "cosine", "warmup": 0.2}},
        {"precision": "bf16"},
        {"precision": "fp16", "slices": 2},
    ],
    ids=["slices", "bf16", "fp16"],
)
def test_a_kill_changes_nothing_with_other_arithmetic(whole, settings):
    trained("undisturbed", **settings).ok()
    trained("killed", kill_at=("step", 11), **settings).killed()
    settings.pop("slices", None)  # the run remembers them
    trained("killed", **settings).ok()

    assert starts("killed") == [0, 9]
    assert_same_run("killed", "undisturbed")
    assert tensors("killed")["model", "0.weight"] != tensors(whole)["model", "0.weight"]


@pytest.mark.slow
def test_a_kill_within_a_logging_window_changes_neither_log():
    settings = {"epochs": 6, "log": {"every": 10}, "checkpoint": {"every": 7}, "eval": {"every": 4}}
    settings["eval"]["best"] = "closeness"
    trained("undisturbed", **settings).ok()
    for step in (25, 32):
        trained("killed", kill_at=("step", step), **settings).killed()
    trained("killed", **settings).ok()

    assert starts("killed") == [0, 21, 28]
    assert_same_run("killed", "undisturbed")
    board = EventAccumulator("killed/tensorboard", tensor_size_guidance={"scalars": 0}).Reload()
    assert [event.step for event in board.Tensors("train/loss")] == [10, 20, 30, 40, 42]
    assert [event.step for event in board.Tensors("valid/loss")] == [*range(0, 41, 4), 42]


@dataclass
class Counting(Toy):
    def loss(self, model, batch):
        with open("batches", "a") as file:
            file.write("t" if model.training else "v")
        return super().loss(model, batch)


@pytest.mark.slow
@pytest.mark.parametrize("step", [0, 14, LAST])
def test_sigterm_cuts_a_validation_short_and_the_resumed_run_does_it_first(step):
    stopped = trained("stopped", stop_at=("score", step), task=Counting())

    assert stopped.status == 128 + signal.SIGTERM, stopped.err
    assert Path("batches").read_text().rpartition("t")[2] == "v"  # of three
    assert step not in [row["step"] for row in metrics("stopped", "valid")]
    trained("stopped", task=Counting()).ok()
    trained("undisturbed", task=Counting()).ok()
    assert starts("stopped") == [0, step]
    assert_same_run("stopped", "undisturbed")


@pytest.mark.slow
def test_the_digits_command_survives_a_kill():
    def train_until_step_40(*arguments):
        digits = recipe("digits")
        loss = digits.loss
        digits.loss = lambda *given: die() if onward.now().step == 40 else loss(*given)
        command(*arguments)

    arguments = ["train", "digits", "steps=60", "checkpoint.every=10", "task.width=4"]
    call(command, *arguments, "dir=undisturbed").ok()
    call(train_until_step_40, *arguments, "dir=killed").killed()
    call(command, *arguments, "dir=killed").ok()

    assert starts("killed") in ([0, 30], [0, 40])  # the kill races the writer
    assert_same_run("killed", "undisturbed")


@pytest.mark.slow
def test_another_seed_gives_another_run(whole):
    trained("other", seed=1).ok()

    assert tensors("other")["model", "0.weight"] != tensors(whole)["model", "0.weight"]
    assert metrics("other", "train")[0]["ids"] != metrics(whole, "train")[0]["ids"]


@pytest.mark.slow
def test_a_finished_run_stays_as_it_is(whole):
    first = trained("again").ok().value
    second = trained("again", kill_at=("step", LAST)).ok().value

    assert (second["step"], second["scores"]) == (first["step"], first["scores"])
    assert starts("again") == [0, LAST]
    assert_same_run("again", whole)

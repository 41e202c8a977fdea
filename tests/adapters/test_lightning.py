"""`onward.attach` on a Lightning Trainer. lightning_job.py is the script that is killed."""

import ast
import json
import os
import re
import shutil
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import internals
import onward
from commands import cli, status
from processes import Outcomes, call, script, together
from runs import assert_same_run, manifest, metrics, starts

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("lightning_job.py")
# An epoch has seven batches, and so four steps, the last of one batch.
USUAL = {"trainer": {"accumulate_grad_batches": 2}}


def _job(folder, job, path):
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    os.environ["JOB"] = json.dumps(job)
    script(path)


def start(folder, job, path=SCRIPT, **more):
    count = job.get("processes", 1)
    arguments = (_job, folder, job | more, path)
    return together(count, *arguments) if count > 1 else Outcomes([call(*arguments)])


def results(folder):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).glob("result-*.json"))]


def lightnings_files(folder):
    """The weights in each of Lightning's own checkpoints."""
    loaded = {path.relative_to(folder): torch.load(path) for path in Path(folder).rglob("*.ckpt")}
    return {path: [t.tolist() for t in each["state_dict"].values()] for path, each in loaded.items()}


def assert_twins(a="killed", b="twin"):
    assert results(a) == results(b) != []
    assert_same_run(f"{a}/run", f"{b}/run")
    assert lightnings_files(a) == lightnings_files(b) != {}


def assert_survives(job, kills, resumed_at):
    start("twin", job).ok()
    said = "".join(start("killed", job, kill=kill).killed().err for kill in kills)
    said += start("killed", job).ok().err

    assert starts("killed/run") == [0, *resumed_at]
    assert_twins()
    assert "verified. Computed again" in said
    assert "Not saved" not in said
    assert "this differs" not in said


def test_kills_in_accumulation_in_validation_and_in_either_save():
    kills = [["train", 0, 1], ["valid", 0, 2], ["lightning save", 0, "last"], ["train", 1, 5]]
    kills += [["lightning save", 1, "epoc"], ["onward save", 16], ["train", 2, 4]]

    assert_survives(USUAL | {"tested": True}, kills, resumed_at=[0, 3, 3, 6, 6, 6, 9])

    rows = metrics("killed/run")
    assert [row["step"] for row in rows if "loss_step" in row] == list(range(1, 13))
    assert [row["step"] for row in rows if "loss_epoch" in row] == [4, 8, 12]
    assert [row["step"] for row in metrics("killed/run", "valid")] == [4, 8, 12]
    assert rows[-1]["mean_epoch"] == results("killed")[0]["metrics"]["mean_epoch"]
    assert "val_loss" in Path("killed/lightning_logs/version_7/metrics.csv").read_text()


def test_lightnings_own_resume_gives_other_bytes():
    job = USUAL | {"attached": False, "ckpt_path": "last", "saving": {"dirpath": "saved"}}
    start("twin", job).ok()
    start("killed", job, kill=["train", 1, 5]).killed()

    assert "Restored all states" in start("killed", job).ok().err
    assert results("killed")[0]["weights"] != results("twin")[0]["weights"]


def test_two_processes():
    job = {"processes": 2, "trainer": {"accumulate_grad_batches": 2, "val_check_interval": 3}}
    kills = [["train", 1, 3], ["valid", 2, 1]]

    assert_survives(job | {"save_every": 2}, kills, resumed_at=[4, 8])


@pytest.mark.parametrize(
    ("job", "kills", "resumed_at"),
    [
        ({"gan": True}, [["train", 0, 4], ["train", 1, 3]], [3, 9]),
        (
            {"gan": True, "processes": 2, "trainer": {"strategy": "ddp_find_unused_parameters_true"}},
            [["train", 1, 3]],
            [9],
        ),
        (
            {
                "trainer": {
                    "accumulate_grad_batches": 2,
                    "limit_train_batches": 5,
                    "val_check_interval": 3,
                    "max_steps": 8,
                },
                "save_every": 2,
                "workers": 1,
            },
            [["train", 1, 3], ["train", 2, 3]],
            [4, 6],
        ),
        (USUAL | {"stream": 24}, [["valid", 0, 1], ["train", 1, 5]], [3, 3]),
        ({"fine_tuning": True, "save_every": 2}, [["train", 1, 4], ["train", 2, 4]], [8, 10]),
        ({"new_optimizer_at": 1}, [["train", 1, 4], ["train", 2, 3]], [9, 15]),
        (
            {
                "package": "pytorch_lightning",
                "trainer": {
                    "reload_dataloaders_every_n_epochs": 1,
                    "num_sanity_val_steps": 0,
                    "enable_progress_bar": True,
                    "precision": "bf16-mixed",
                },
            },
            [["train", 1, 4]],
            [9],
        ),
    ],
    ids=["gan", "gan on two", "limits", "stream", "fine-tuning", "new optimizer", "pytorch_lightning"],
)
def test_other_jobs(job, kills, resumed_at):
    assert_survives(job, kills, resumed_at)


@pytest.mark.parametrize(
    "job",
    [
        {
            "trainer": {
                "accumulate_grad_batches": 2,
                "limit_train_batches": 5,
                "val_check_interval": 3,
                "max_steps": 8,
            }
        },
        USUAL | {"stream": 24},
        {"gan": True},
    ],
    ids=["limits", "stream", "gan"],
)
def test_the_line_leaves_lightnings_course_as_it_is(job):
    """The random numbers differ, so the numbers do, but not when anything happens."""
    start("with", job).ok()
    start("without", job, attached=False).ok()

    def course(folder):
        rows = Path(folder, "lightning_logs/version_0/metrics.csv").read_text().splitlines()
        step = rows[0].split(",").index("step")
        return [(cells[step], list(map(bool, cells))) for cells in (row.split(",") for row in rows)]

    assert course("with") == course("without")
    assert results("with")[0]["progress"] == results("without")[0]["progress"]


@pytest.mark.parametrize("processes", [1, 2])
def test_sigterm_saves_at_the_next_step(processes):
    job = USUAL | {"processes": processes, "save_every": 100}
    start("twin", job).ok()

    # The step that follows as a witness is the epoch's last, with a validation and Lightning's save.
    stopped = start("killed", job, stop=["train", 1, 4])
    start("killed", job).ok()

    assert stopped.statuses == [128 + signal.SIGTERM] * processes, stopped.err
    assert starts("killed/run") == [0, 7]
    assert_twins()


def test_an_early_stop_is_remembered_and_a_finished_run_can_be_tested():
    job = {"stopping": {"patience": 2, "min_delta": 99}, "trainer": {"max_epochs": 9}, "tested": True}
    assert_survives(job, [["train", 2, 3]], resumed_at=[15])
    assert results("killed")[0]["progress"] == [3, 21, 21, 7]
    os.remove("killed/result-0.json")

    start("killed", job).ok()

    assert_twins()


def test_a_finished_run_goes_on_to_a_higher_limit():
    start("twin", USUAL).ok()
    start("killed", {"trainer": USUAL["trainer"] | {"max_steps": 4}}).ok()
    start("killed", {"trainer": USUAL["trainer"] | {"max_epochs": 2}}).ok()
    start("killed", USUAL).ok()

    assert starts("killed/run") == [0, 4, 8]
    assert_twins()


def test_a_script_with_no_seed_resumes():
    start("killed", USUAL, seeded=False, kill=["train", 2, 0]).killed()

    assert "verified. Computed again, steps 7 to 8" in start("killed", USUAL, seeded=False).ok().err


@pytest.mark.parametrize(
    ("saving", "step"),
    [({}, 4), ({"monitor": None, "save_top_k": 1, "every_n_train_steps": 5}, 5)],
    ids=["epoch", "step"],
)
def test_taking_over_from_lightnings_checkpoint(saving, step):
    job = USUAL | {"ckpt_path": "last", "saving": {"dirpath": "saved", **saving}}
    for folder in ("twin", "killed"):
        start(folder, job, attached=False, kill=["train", 1, 5]).killed()

    first = start("twin", job).ok()
    start("killed", job, kill=["train", 1, 3]).killed()
    start("killed", job, kill=["train", 2, 5]).killed()
    last = start("killed", job).ok()

    assert f"last.ckpt, at Lightning's step {step}" in first.err
    assert "ckpt_path is not used" in last.err
    assert "taking over" not in last.err
    assert results("killed")[0]["progress"][:2] == [3, 12]
    assert manifest("killed/run")["progress"]["step"] == 12
    assert starts("killed/run")[0] == step
    assert_twins()


def test_an_old_checkpoint_that_nobody_asked_for_is_left_alone():
    job = USUAL | {"saving": {"dirpath": "saved"}}
    start("old", job, attached=False).ok()
    before = lightnings_files("old")

    said = start("old", job, kill=["train", 2, 5]).killed().err
    start("old", job).ok()

    assert "starting from the beginning, not from" in said
    assert manifest("old/run")["progress"]["step"] == 12
    assert before.items() <= lightnings_files("old").items()


def test_a_damaged_checkpoint_to_take_over_is_named():
    Path("last.ckpt").write_bytes(b"PK\x03\x04 and no more")

    assert "Lightning cannot go on from last.ckpt" in start(".", {"ckpt_path": "last.ckpt"})[0].refused()


def test_an_edited_training_step_is_refused():
    path = Path(shutil.copy(SCRIPT, "train.py")).resolve()
    start(".", USUAL, path, kill=["train", 2, 0]).killed()
    path.write_text(path.read_text().replace("self.seen / 100", "self.seen / 50"))

    assert "train.py" in start(".", USUAL, path)[0].refused()


def test_the_commands_work_on_the_folder():
    start("a", USUAL).ok()
    start("b", USUAL, kill=["train", 1, 5]).killed()

    assert (status("b/run")["step"], status("b/run")["last_step"]) == (6, 12)
    assert "model.seen" in cli("status", "b/run")
    start("b", USUAL).ok()
    assert status("b/run")["state"] == "finished"
    cli("check", "b/run")
    cli("diff", "a/run", "b/run")
    cli("report", "b/run", "--out", "report.html")
    assert "val_loss" in Path("report.html").read_text()
    stored = {step: manifest("b/run", step)["objects"]["model"]["tensors"] for step in (0, 12)}
    assert [bool(each["base.weight"]["file"]) for each in stored.values()] == [True, False]


def test_the_drill_passes_and_leaves_the_users_checkpoints_alone():
    job = USUAL | {"ckpt_path": "last", "saving": {"dirpath": "saved"}}

    passed, lines, resumed_at, _ = internals.drill(
        lambda _: start(".", job), (1,), 2, Path("drill").resolve()
    )

    assert passed, "\n".join(lines)
    assert resumed_at > 0
    assert not Path("saved").exists()


def _refusals():
    import lightning.pytorch as pl
    from lightning.pytorch.strategies import FSDPStrategy

    class Plain(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Iterating(Plain):
        def training_step(self, dataloader_iter): ...

    loader = torch.utils.data.DataLoader(torch.ones(2, 1))

    def refusal(model=Plain, data=loader, before=lambda _: None, **settings):
        trainer = pl.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, **settings)
        with pytest.raises(onward.OnwardError) as caught:
            before(trainer)
            onward.attach(trainer, "run")
            trainer.fit(model(), data)
        return str(caught.value)

    def fit_twice(trainer):
        onward.attach(trainer, "other")
        for _ in range(2):
            trainer.fit(Plain(), loader)

    return {
        "FSDPStrategy": refusal(
            before=lambda t: setattr(t._accelerator_connector, "strategy", FSDPStrategy())
        ),
        '"spawn"': refusal(strategy="ddp_spawn", devices=2),
        "max_time": refusal(max_time="00:01:00:00"),
        "val_check_interval": refusal(val_check_interval="00:01:00:00"),
        "reload_dataloaders_every_n_epochs": refusal(reload_dataloaders_every_n_epochs=2),
        "StochasticWeightAveraging": refusal(callbacks=[pl.callbacks.StochasticWeightAveraging(0.1)]),
        "dataloader_iter": refusal(Iterating),
        "several training loaders": refusal(data={"a": loader, "b": loader}),
        "in a Tensor": refusal(data=torch.ones(2, 1)),
        "attached to a run already": refusal(before=lambda t: onward.attach(t, "other")),
        "a second fit()": refusal(before=fit_twice),
        "has no _detect_anomaly": refusal(before=lambda t: delattr(t, "_detect_anomaly")),
        "Lightning 3.0.0": refusal(before=lambda _: setattr(pl, "__version__", "3.0.0")),
    }


def test_what_cannot_be_exact_is_refused_by_name():
    refusals = call(_refusals).ok().value

    assert {name: said for name, said in refusals.items() if name not in said} == {}
    assert not Path("run").exists()


def test_private_names_are_in_one_file_and_lightning_still_has_them():
    def private_names(path):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        own = {n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") == "self"}
        names = {
            getattr(n, "attr", None) or getattr(n, "arg", None) or getattr(n, "value", None) for n in nodes
        }
        names = {name for name in names if isinstance(name, str) and name.isidentifier()}
        return {name for name in names - own if name[0] == "_" and name[1:2].isalpha()}

    used = {p.name: private_names(p) for p in Path(onward.__file__).parent.glob("adapters/lightning/*.py")}
    sources = [*Path(find_spec("lightning").origin).parent.glob("pytorch/**/*.py")]
    sources.append(Path(find_spec("torchmetrics").origin).with_name("metric.py"))
    words = set(re.findall(r"\w+", "".join(path.read_text() for path in sources)))

    assert [name for name, names in used.items() if names] == ["internals.py"]
    assert used["internals.py"] - words == set()

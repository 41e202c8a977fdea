"""Runs on the machine's GPUs if it has any, and else on simulated ones (docs/gpus.md)."""

import json
import os
import sys
import traceback
import warnings
from collections import Counter
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn

import internals
import onward
import simulated_gpu
from commands import cli, replay
from processes import call, die, together
from recipes.tiny_gpt import make_tiny_gpt, write_table, write_text
from recipes.translating import arguments, write_pairs
from runs import assert_same_run, events, manifest, metrics, starts, tensors
from simulated_gpu.starting import GPUS, IS_SIMULATED, processes_with_gpus
from tiny_encoder import make_tiny_encoder

pytestmark = pytest.mark.slow
RUNS_ALL = not IS_SIMULATED or "ONWARD_ALL_GPU_TESTS" in os.environ
on_request = pytest.mark.skipif(not RUNS_ALL, reason="needs a GPU, or ONWARD_ALL_GPU_TESTS=1")
needs_real = pytest.mark.skipif(IS_SIMULATED, reason="needs a real GPU")
needs_simulated = pytest.mark.skipif(not IS_SIMULATED, reason="asks the simulated GPU")
needs_two = pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
LAST_GPU = f"cuda:{GPUS - 1}"
PRECISIONS = ("bf16", "fp16", "fp32")
LAST_STEP = 5
"""Counted from 0. The runs save after their first step, and the next three are read for the witness."""

TASK = """
import dataclasses, os, torch, onward
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(50, 64), nn.LSTM(64, 64, 2, batch_first=True, dropout=0.2)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(64, 4, 64, batch_first=True) for _ in range(2))
        self.read = nn.Linear(64, 50)

    def forward(self, tokens):
        hidden = self.lstm(self.embed(tokens))[0]
        for layer in self.layers:
            hidden = layer(hidden)
        return self.read(hidden)

@dataclasses.dataclass
class Words(onward.Task):
    defaults = {"steps": 6, "batch_size": 4, "slices": 2, "threads": 1, "optimizer": {"clip": 1.0},
                "checkpoint": {"milestones": [1]}, "eval": {"every": 6}}

    def model(self):
        return Net()

    def data(self, split):
        return torch.randint(50, (12, int(os.environ["LENGTH"])))

    def loss(self, model, tokens):
        return nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.roll(1, 1).flatten())
"""


@pytest.fixture(autouse=True, scope="module")
def gpus():
    with processes_with_gpus("transformers.trainer"):
        yield


@pytest.fixture(autouse=True)
def words(alone, monkeypatch):
    Path("words.py").write_text(TASK)
    monkeypatch.setenv(
        "LENGTH", "4" if IS_SIMULATED else "256"
    )  # long enough for attention to split its sums
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def dying(function, *arguments):
    """Call a function that trains, and die in the backward pass of LAST_STEP.

    First print how often each line has waited for the GPU since the same point of the step before.
    """
    runs, backward, syncs = internals.note_runs(), torch.autograd.backward, Counter()

    def note(message, *_):
        if "synchronizing" in str(message):
            plumbing = ("/torch/", "/warnings.py", "/run/kernels.py")
            frames = reversed(traceback.extract_stack()[:-1])
            frame = next(each for each in frames if not any(part in each.filename for part in plumbing))
            syncs[f"{frame.filename}:{frame.lineno}"] += 1

    def backward_or_die(*given, **options):
        if runs and runs[-1].step == LAST_STEP - 1:
            warnings.filterwarnings("always", ".*synchronizing")
            torch.cuda.set_sync_debug_mode("warn")
        if runs and runs[-1].step == LAST_STEP:
            print(json.dumps(syncs), file=sys.__stdout__, flush=True)
            internals.settle(runs[-1])
            die()
        backward(*given, **options)

    warnings.showwarning, torch.autograd.backward = note, backward_or_die
    function(*arguments)


def onwards_syncs(outcome):
    """Leave out the syncs in other libraries, such as those for transformers' attention masks."""
    syncs = json.loads(outcome.out.splitlines()[-1])
    return {line: count for line, count in syncs.items() if line.startswith(onward.__path__[0])}


def train(folder, *settings):
    cli("train", "words.py:Words", f"dir={folder}", *settings)


def assert_survives_a_kill(function, *arguments, has_twin=True):
    """`function` takes the run's folder first. Returns Onward's syncs in one step that does not log."""
    killed = call(dying, function, "run", *arguments).killed()
    said = call(function, "run", *arguments).ok().err

    assert starts("run") == [0, 1]
    assert events("run", "verify")[-1]["steps"] == [2, 3, 4]
    assert manifest("run")["environment"]["gpu"]
    assert not events("run", "inexact")
    assert "Not saved" not in said
    assert "this differs" not in said
    if has_twin:
        call(function, "whole", *arguments).ok()
        assert_same_run("run", "whole")
    return onwards_syncs(killed)


@pytest.mark.parametrize(
    "settings",
    [
        "precision=bf16 activation_checkpointing=true workers=1 optimizer.name=sgd eval.best=train_loss",
        f"precision=fp16 device={LAST_GPU}",
        pytest.param("compile=true", marks=needs_real),
    ],
)
def test_a_killed_run_is_exact_and_a_step_does_not_wait_for_the_gpu(settings):
    assert not assert_survives_a_kill(train, *settings.split(), has_twin=RUNS_ALL or "fp16" in settings)


def test_a_step_that_logs_waits_for_the_gpu():
    assert onwards_syncs(call(dying, train, "run", "log.every=1").killed())


def test_a_loss_that_is_not_finite_is_found_late_and_its_step_can_be_replayed():
    Path("words.py").write_text(TASK.rstrip() + " * (torch.nan if onward.now().step == 2 else 1)")

    def failing():
        with pytest.raises(onward.OnwardError, match="loss of step 3 is not finite"):
            train("run", "log.every=5", "optimizer.name=lamb")
        return replay("run", 3)

    found = call(failing).ok().value

    assert events("run", "fail")[0]["step"] == 5
    assert not metrics("run", "train")
    assert (found["loss"], found["confirmed"]) == ("NaN", None)


def test_a_checkpoint_moves_between_the_gpu_and_the_cpu():
    for steps, device in ((1, "cuda"), (2, "cpu"), (3, "cuda")):
        call(train, "run", f"steps={steps}", f"device={device}").ok()

    assert starts("run") == [0, 1, 2]
    assert {row["step"] for row in events("run", "inexact")} == {1, 2}


@on_request
def test_kernels_that_are_not_deterministic_are_reported():
    for steps in (1, 2):
        call(train, "run", f"steps={steps}", "deterministic=false").ok()

    assert "not set to be deterministic" in events("run", "inexact")[0]["reason"]


@needs_two
def test_two_gpus_give_the_bytes_of_one():
    settings = ["precision=fp32", "eval.best=train_loss", "checkpoint.milestones=[1,5]"]
    call(train, "whole", *settings, "nonfinite=skip").ok()  # which reads each step's numbers at once
    together(2, dying, train, "run", *settings).killed()
    call(train, "run", *settings).ok()

    assert starts("run") == [0, 5]
    assert metrics("run", "valid")[-1]["train_loss"] > 0
    assert_same_run("run", "whole")


@needs_two
@on_request
def test_fsdp_resumes_exactly():
    together(2, train, "whole", "parallel=fsdp").ok()
    together(2, dying, train, "run", "parallel=fsdp").killed()
    together(2, train, "run", "parallel=fsdp").ok()

    assert starts("run") == [0, 1]
    assert tensors("run") == tensors("whole")


FLOWS = (
    "glow task.train=[images.npy,images.npy] task.levels=2 task.depth=1 task.width=8 task.temperatures=[1]"
)
TEXTS = "classify task.train=rows.csv task.valid=rows.csv task.text=a task.model=encoder"
SMALL = {"encoder_layers": 1, "decoder_layers": 1}
RECIPES = {
    "digits": "digits",
    "classify": f"{TEXTS} task.class_weights=sum",
    "classify-lstm": f"{TEXTS} task.lstm.width=8 task.lstm.summary=sum_outputs",
    "gpt": "gpt task.train=text.txt task.width=32 task.layers=1 task.context=16 task.sample_length=2",
    "gpt-choice": "gpt task.mode=choice task.train=rows.csv task.text=a task.choices=[b,c] task.model=causal",
    "ehr": "ehr task.train=events.csv task.layers=1",
    "transformer": arguments(**SMALL, adversary={"warmup_epochs": 0, "neighbours": 3}),
    "lstm": arguments(**SMALL, architecture="lstm", characters="lstm"),
    "hybrid": arguments(**SMALL, architecture="hybrid", characters="cnn"),
    "glow": f"{FLOWS} task.mode=paired task.latent_loss=l1",
    "dual-glow": f"{FLOWS} task.mode=conditional task.mixing=lu",
    "spectrogram": "spectrogram task.train=signal.npy task.valid=signal.npy task.test_size=0 task.rate=1000 "
    "task.window=1.5 task.layers=1 task.width=48 task.feed_forward=48",
    "chat": "gpt task.mode=chat task.train=chats.csv task.model=causal task.lora=true task.sample_length=2",
}


@pytest.fixture(scope="module")
def recipes_files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("files"))
        chance = np.random.default_rng(0)
        np.save("images.npy", chance.integers(256, size=(40, 8, 8), dtype=np.uint8))
        np.save("signal.npy", chance.normal(size=(4, 2000)))
        write_pairs(count=200), write_pairs("valid", 4), write_text(), write_table()
        rows = (f"{who},2020-01-{day + 10},C{chance.integers(9)}\n" for who in range(80) for day in range(5))
        Path("events.csv").write_text("patient,date,code\n" + "".join(rows))
        Path("chats.csv").write_text("prompt,completion\n" + "".join(f"film {n}, good\n" for n in range(30)))
        make_tiny_gpt("causal"), make_tiny_encoder(Path("encoder"))
    return folder


@pytest.fixture
def with_files(words, recipes_files):
    for path in recipes_files.iterdir():
        Path(path.name).symlink_to(path)


def train_recipe(folder, name, precision):
    given = RECIPES[name].split() if isinstance(RECIPES[name], str) else RECIPES[name]
    settings = ["steps=6", "batch_size=4", "checkpoint.milestones=[1]", "eval.every=6", "threads=1"]
    cli("train", *given, f"dir={folder}", *settings, f"precision={precision}", f"device={LAST_GPU}")
    assert not IS_SIMULATED or simulated_gpu.devices_used() == [GPUS - 1]


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        (name, precision)
        for number, name in enumerate(RECIPES)
        for precision in (PRECISIONS if RUNS_ALL else [PRECISIONS[number % 3]])
        if RUNS_ALL or name not in ("hybrid", "dual-glow", "gpt-choice")  # further modes of a recipe
    ],
)
def test_each_recipe_survives_a_kill_and_does_not_wait_for_the_gpu(with_files, name, precision):
    syncs = assert_survives_a_kill(train_recipe, name, precision, has_twin=RUNS_ALL)

    # Only a fused optimizer can pass over an overflow on the device, and Adamax and LAMB are not fused.
    assert not syncs or (precision == "fp16" and name in ("glow", "dual-glow", "spectrogram")), syncs


INPUTS = {
    **dict.fromkeys(("classify", "classify-lstm", "gpt-choice"), "rows.csv"),
    **dict.fromkeys(("transformer", "lstm", "hybrid", "gpt"), "valid.de"),
    **dict.fromkeys(("glow", "dual-glow"), "images.npy"),
    "ehr": "events.csv",
    "chat": "chats.csv",
    "spectrogram": "signal.npy",
}


@on_request
@pytest.mark.parametrize("name", INPUTS)
def test_each_recipes_model_is_scored_replayed_exported_and_used(with_files, name):
    def use():
        train_recipe("run", name, "bf16")
        cli("eval", "run")
        cli("replay", "run", "--step", 3)
        cli("export", "run", "--out", "model")
        cli("predict", "model", INPUTS[name], "--out", "out.npy" if "glow" in name else "out.jsonl")

    call(use).ok()


def own_loop(folder, precision, device=LAST_GPU, steps=6, pools=False):
    torch.manual_seed(0)
    kind, dtype = torch.device(device).type, {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    model = nn.Sequential(nn.Embedding(50, 64), nn.TransformerEncoderLayer(64, 4, 64, batch_first=True))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), fused=True)
    scaler = torch.GradScaler(kind, enabled=precision == "fp16")
    noise, recent = torch.Generator(device).manual_seed(1), []  # which the run has to find
    data = torch.utils.data.DataLoader(torch.randint(50, (16, int(os.environ["LENGTH"]))), 4, pin_memory=True)
    with onward.Run(folder, model=model, optimizer=optimizer, scaler=scaler, log_every=6) as run:
        for tokens in run.batches(data, steps=steps):
            with torch.autocast(kind, dtype, enabled=bool(dtype)):
                hidden = model(tokens.to(device, non_blocking=True))
            hidden = nn.functional.adaptive_avg_pool2d(hidden.float(), 3) if pools else hidden
            loss = (
                (hidden - torch.rand(64, device=device, generator=noise)[: hidden.shape[2]]).square().mean()
            )
            scaler.scale(loss + loss * sum(recent) / 10).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            recent.append(loss.detach())
            run.state["sum"] = run.state.get("sum", 0) + loss.detach()
            run.log("train", loss=loss)
            if run.step == 0:
                run.keep("first")
        assert run.state["sum"].device == loss.device == torch.device(device)


@pytest.mark.parametrize("precision", PRECISIONS if RUNS_ALL else ["bf16"])
def test_an_own_loop_is_exact_unasked_and_does_not_wait_for_the_gpu(precision):
    assert not assert_survives_a_kill(own_loop, precision)


@on_request
def test_an_own_loop_moves_between_the_gpu_and_the_cpu():
    for steps, device in ((1, LAST_GPU), (2, "cpu"), (3, "cuda:0")):
        call(own_loop, "run", "fp32", device, steps).ok()

    assert starts("run") == [0, 1, 2]
    assert {row["step"] for row in events("run", "inexact")} == {1, 2}


def test_an_own_loop_notes_an_operation_with_no_deterministic_kernel_and_the_gpu_that_it_uses():
    def pooling():
        with patch("torch.cuda.get_device_name", lambda index=0: f"kind {index}"):
            own_loop("run", "bf16", steps=2, pools=True)

    call(pooling).ok()

    assert "adaptive_avg_pool2d" in manifest("run")["inexact"][0]
    assert manifest("run")["environment"]["gpu"] == f"kind {GPUS - 1}"


@needs_simulated
@pytest.mark.parametrize("width", [24, 272], ids=["small", "large"])
def test_saving_pins_little_more_than_the_state_and_gives_it_back(width):
    def saving():
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(8))).to(LAST_GPU)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        with onward.Run("run", model=model, optimizer=optimizer, save_every=2) as run:
            for _ in run.batches(steps=5):
                model(torch.ones(width, device=LAST_GPU)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                pinned = simulated_gpu.pinned_bytes()
        return pinned, simulated_gpu.pinned_bytes(), simulated_gpu.devices_used()

    pinned, left, devices = call(saving).ok().value

    assert 1 <= pinned / sum(len(each["data"]) for each in tensors("run").values()) <= 1.1
    assert (left, devices) == (0, [1])


def lightning_script(folder, precision):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers, self.losses = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout()), []

        def training_step(self, batch):
            self.losses.append((loss := self.layers(batch).square().mean()).detach())
            self.log("loss", loss, on_epoch=True)
            return loss * sum(self.losses)

        def validation_step(self, batch):
            self.log("score", self.layers(batch).mean())

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_train_batch_end(self, *_):
            if runs[-1].step == 0:
                runs[-1].keep("first")

    if not os.path.exists(folder):  # the way from the run to Lightning's own checkpoints is state
        os.mkdir(f"{folder}-own"), os.symlink(f"{folder}-own/run", folder)
    os.chdir(f"{folder}-own")
    lightning.seed_everything(0)
    runs, loader = internals.note_runs(), partial(torch.utils.data.DataLoader, torch.randn(24, 3), 4)
    trainer = lightning.Trainer(
        devices=[GPUS - 1],
        precision={"bf16": "bf16-mixed", "fp16": "16-mixed", "fp32": 32}[precision],
        max_epochs=1,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    onward.attach(trainer, "run")
    trainer.fit(Module(), loader(shuffle=True, pin_memory=True), loader())


def hugging_face_script(folder, precision):
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[0]  # no DataParallel
    import transformers

    class Keeping(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            if runs[-1].step == 0:
                runs[-1].keep("first")

    torch.manual_seed(0)
    runs, rows = (
        internals.note_runs(),
        [{"input_ids": ids, "labels": ids} for ids in torch.randint(9, (12, 4))],
    )
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2))
    chosen = {"bf16": precision == "bf16", "fp16": precision == "fp16", "per_device_train_batch_size": 4}
    settings = transformers.TrainingArguments(f"{folder}-own", max_steps=6, **chosen)
    trainer = transformers.Trainer(model, settings, train_dataset=rows, callbacks=[Keeping()])
    onward.attach(trainer, folder)
    trainer.train()


@pytest.mark.parametrize("precision", PRECISIONS if RUNS_ALL else ["fp16"])
@pytest.mark.parametrize(
    ("package", "script"), [("lightning", lightning_script), ("accelerate", hugging_face_script)]
)
def test_an_attached_trainer_survives_a_kill_and_gains_no_sync(package, script, precision):
    if not find_spec(package):
        pytest.skip(f"needs {package}")

    assert not assert_survives_a_kill(script, precision)

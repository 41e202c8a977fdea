"""`onward.attach` on a Hugging Face Trainer. Only the forked processes import transformers."""

import json
import os
import random
import shutil
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import internals
import onward
import processes
from processes import Outcomes, call, die, rank, together
from runs import EXAMPLES, FOUND, assert_same_run, contents, manifest, metrics, saved, starts

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not all(map(find_spec, ("trl", "peft"))), reason="needs TRL and peft"),
]
WORDS = 24


@pytest.fixture(autouse=True, scope="module")
def trainers_imported():
    models = (f"transformers.models.{name}.modeling_{name}" for name in ("llama", "t5"))
    with processes.preloading("transformers.trainer_seq2seq", "trl.trainer.sft_trainer", *models):
        yield


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, "1")


def example(number, is_noisy=True):
    ids = [(number * step) % WORDS for step in range(1, 7)]
    ids[random.randrange(6) if is_noisy else 0] = int(torch.randint(WORDS, ())) if is_noisy else 0
    return {"input_ids": torch.tensor(ids), "labels": torch.tensor(ids)}


class Noisy(torch.utils.data.Dataset):
    def __init__(self, size, is_noisy=True):
        self.size, self.is_noisy = size, is_noisy

    def __len__(self):
        return self.size

    def __getitem__(self, number):
        return example(number, self.is_noisy)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(example, range(32))


def gpt(dropout=0.1):
    from transformers import GPT2Config, GPT2LMHeadModel

    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=WORDS, n_embd=8, n_layer=1, n_head=2, n_positions=8, **drops)
    )


def arguments(folder, **changes):
    """On 26 examples, an epoch has four steps, the last of which is one short batch."""
    return {
        "output_dir": f"{folder}-out",
        "use_cpu": True,
        "num_train_epochs": 3,
        "per_device_train_batch_size": 4 // int(os.environ.get("WORLD_SIZE", 1)),
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "logging_steps": 3,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "save_total_limit": 2,
        "load_best_model_at_end": True,
    } | changes


def counting(folder, data=None, scores=None, scale=1.0, dropout=0.1, patience=99, **changes):
    """A subclass and a callback whose counters decide the loss. `scores` gives each evaluation's by step."""
    from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

    class Events(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            self.heard = []
            vars(self).setdefault("anchor", model.lm_head.weight.detach().clone())

        def on_epoch_begin(self, args, state, control, **_):
            self.heard.append(f"begin {state.global_step}")

        def on_epoch_end(self, args, state, control, **_):
            self.heard.append(f"end {state.global_step}")

    class Counting(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            loss, outputs = super().compute_loss(model, inputs, True, **kwargs)
            if return_outputs:
                return loss, outputs
            self.batches_seen += 1
            drift = (self.model.lm_head.weight - events.anchor).square().sum()
            return loss * scale + drift / (self.batches_seen + len(events.heard))

    events = Events()
    trainer = Counting(
        gpt(dropout),
        TrainingArguments(
            **arguments(folder, **changes | ({"metric_for_best_model": "score"} if scores else {}))
        ),
        train_dataset=data or Noisy(26),
        eval_dataset=Noisy(4),
        compute_metrics=scores and (lambda _: {"score": scores[trainer.state.global_step]}),
        callbacks=[events, EarlyStoppingCallback(patience)],
    )
    trainer.batches_seen, trainer.heard = 0, lambda: events.heard
    return trainer


def plain(folder, **changes):
    """Draws no random numbers but those of the sampler."""
    from transformers import Trainer, TrainingArguments

    data = {"train_dataset": Noisy(26, is_noisy=False), "eval_dataset": Noisy(4, is_noisy=False)}
    return Trainer(gpt(0.0), TrainingArguments(**arguments(folder, **changes)), **data)


def chat(folder, **changes):
    from datasets import Dataset
    from peft import LoraConfig
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1", pad_token="w0")
    texts = [" ".join(f"w{n * step % WORDS}" for step in range(2 + n % 5)) + " " for n in range(26)]
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return SFTTrainer(
        LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, **sizes)),
        SFTConfig(**arguments(folder, **changes)),
        train_dataset=Dataset.from_dict({"text": texts}),
        eval_dataset=Dataset.from_dict({"text": texts[:4]}),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=2, lora_dropout=0.2, target_modules="all-linear", task_type="CAUSAL_LM"),
    )


def translating(folder, **changes):
    from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return Seq2SeqTrainer(
        T5ForConditionalGeneration(T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes)),
        Seq2SeqTrainingArguments(
            **arguments(folder, **changes), predict_with_generate=True, generation_max_length=3
        ),
        train_dataset=Noisy(26),
        eval_dataset=Noisy(4),
        compute_metrics=lambda output: {"tokens": output.predictions.sum()},
    )


def plan_the_kill(trainer, event, step, how):
    """`event` is a callback's, or the name of a file of the Trainer's checkpoint, or "manifest"."""
    from transformers import TrainerCallback

    runs = internals.note_runs()

    def kill(*_, **__):
        if trainer.state.global_step == step and rank() == 0:
            for run in runs if event != "manifest" else ():
                internals.settle(run)
            os.kill(os.getpid(), how)

    if event == "manifest":
        replace = os.replace
        os.replace = lambda a, b: die() if f"{step:08d}/manifest" in str(b) else replace(a, b)
    elif event.startswith("on_"):
        trainer.add_callback(type("Killer", (TrainerCallback,), {event: kill})())
    else:
        save = torch.save
        torch.save = lambda value, path: (str(path).endswith(event) and kill()) or save(value, path)


def train(
    folder, build=counting, kill=None, how=signal.SIGKILL, line=True, resume=None, options=None, **changes
):
    """A user's script. Returns all that must equal the twin's."""
    torch.manual_seed(0)
    trainer = build(folder, **changes)
    if kill:
        plan_the_kill(trainer, *kill, how)
    if line:
        onward.attach(trainer, folder, **{"save_every": 4} | (options or {}))
    output = trainer.train(resume)
    scores = trainer.evaluate()
    trainer.save_model(f"{folder}-model")
    history = [
        {name: value for name, value in row.items() if not name.endswith(("time", "second"))}
        for row in trainer.state.log_history
    ]
    return {
        "weights": rank() or next(Path(f"{folder}-model").glob("*.safetensors")).read_bytes(),
        "history": history,
        "ending": (output.global_step, output.training_loss, scores["eval_loss"]),
        "best": Path(trainer.state.best_model_checkpoint or "").name,
        "heard": getattr(trainer, "heard", list)(),
    }


def start(count, *args, **kwargs):
    return together(count, train, *args, **kwargs) if count > 1 else Outcomes([call(train, *args, **kwargs)])


def assert_resumes(kills, count=1, **settings):
    """Kill at each of these in turn, and compare with a twin. Returns the twin's result."""
    twin = [each.value for each in start(count, "twin", **settings).ok()]
    said = "".join(start(count, "run", kill=kill, **settings).killed().err for kill in kills)
    resumed = start(count, "run", **settings).ok()

    assert [each.value for each in resumed] == twin
    assert_same_run("run", "twin")
    assert "verified. Computed again" in said + resumed.err
    assert manifest("run")["objects"][FOUND]["state"]["lost"] == []
    assert manifest("run")["inexact"] == []
    return twin[0]


KILLS = [
    ("on_substep_end", 2),
    ("on_prediction_step", 4),  # the last step of an epoch
    ("on_optimizer_step", 4),  # the first of the next
    ("manifest", 6),
    ("scheduler.pt", 10),
]


@pytest.mark.parametrize("count", [1, 2])
def test_kills_anywhere_change_no_byte(count, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(count))

    twin = assert_resumes(KILLS, count, options={"save_every": 2})

    assert starts("run") == [0, 2, 2, 4, 4, 8]
    assert twin["heard"] == ["begin 0", "end 4", "begin 4", "end 8", "begin 8", "end 12"]
    logged = [(row["step"], row["loss"]) for row in twin["history"] if "loss" in row]
    assert [(row["step"], row["loss"]) for row in metrics("run", "train")] == logged
    assert [row["step"] for row in metrics("run", "valid")] == [2, 4, 6, 8, 10, 12]
    assert metrics("run", "summary")[0]["train_loss"] == twin["ending"][1]
    assert json.loads(Path("run-out/checkpoint-12/trainer_state.json").read_text())["global_step"] == 12


def test_the_trainers_own_resume_gives_other_bytes():
    twin = call(train, "twin", translating, line=False).ok().value
    call(train, "run", translating, ("on_substep_end", 6), line=False).killed()

    assert call(train, "run", translating, line=False, resume=True).ok().value["weights"] != twin["weights"]


def test_with_no_random_numbers_the_line_changes_nothing():
    quiet = {"data": Noisy(26, is_noisy=False), "dropout": 0.0, "load_best_model_at_end": False}
    quiet |= {"scores": [1] * 13, "num_train_epochs": 2.5}
    plain, attached = (call(train, f"run-{line}", line=line, **quiet).ok().value for line in (False, True))

    assert (attached["weights"], attached["heard"]) == (plain["weights"], plain["heard"])
    assert attached["ending"][:2] == plain["ending"][:2]


def test_early_stopping_the_best_model_and_a_finished_run():
    by_epoch = dict.fromkeys(("eval_strategy", "save_strategy", "logging_strategy"), "epoch")
    settings = by_epoch | {"scores": {0: 0, 4: 1, 8: 3, 12: 2, 16: 2}, "patience": 2, "eval_on_start": True}
    settings |= {"num_train_epochs": 9, "save_total_limit": 1, "resume": True}

    twin = assert_resumes([("on_prediction_step", 8), ("on_substep_end", 13), ("on_log", 16)], **settings)

    assert (twin["ending"][0], twin["best"]) == (16, "checkpoint-8")
    assert call(train, "run", **settings).ok().value == twin
    assert_same_run("run", "twin")
    shutil.rmtree("run-out")
    assert call(train, "run", **settings).ok().value == twin | {"best": ""}


@pytest.mark.parametrize("count", [1, 2])
def test_a_stream_resumes_also_where_its_pass_ends(count, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(count))
    kills = [("on_epoch_end", 4), ("on_substep_end", 5)]

    twin = assert_resumes(kills, count, data=Stream(), max_steps=9, logging_strategy="epoch")

    assert starts("run") == [0, 4, 4]
    assert twin["heard"] == ["begin 0", "end 4", "begin 4", "end 8", "begin 8", "end 9"]


def test_sft_with_an_adapter_stores_the_frozen_model_once():
    twin = assert_resumes([("on_substep_end", 5), ("optimizer.pt", 8)], build=chat, max_steps=10)

    assert any("mean_token_accuracy" in row for row in twin["history"])
    first, last = (manifest("run", step)["objects"]["model"]["tensors"] for step in (0, 10))
    assert all(entry["file"] for entry in first.values())
    assert {"lora" in name for name, entry in last.items() if entry["file"]} == {True}


def test_seq2seq_with_persistent_workers_and_generation():
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}

    assert_resumes([("on_substep_end", 5)], build=translating, max_steps=6, save_steps=6, **workers)


def test_sigterm_saves_at_the_next_step_and_a_finished_run_can_be_made_longer():
    settings = {"lr_scheduler_type": "constant", "options": {"save_every": 100}}
    settings |= {"build": plain, "load_best_model_at_end": False}
    twin = call(train, "twin", max_steps=12, **settings).ok().value
    stopped = call(train, "run", kill=("on_substep_end", 2), how=signal.SIGTERM, max_steps=6, **settings)

    assert (stopped.status, saved("run")[-1]) == (128 + signal.SIGTERM, 3), stopped.err
    assert "verified" in call(train, "run", max_steps=6, **settings).ok().err
    assert call(train, "run", max_steps=12, **settings).ok().value["weights"] == twin["weights"]


def test_an_edited_loss_or_argument_is_refused():
    call(train, "run", kill=("on_substep_end", 5), options={"save_every": 3}).killed()
    before = contents("run/checkpoints")

    assert "step 4" in call(train, "run", scale=2.0).refused()
    assert "args.max_grad_norm" in call(train, "run", max_grad_norm=0.5).refused()
    assert "args.schedule_length" in call(train, "run", num_train_epochs=4).refused()
    assert contents("run/checkpoints") == before
    call(train, "run", num_train_epochs=4, options={"accept_changes": True}).ok()
    assert saved("run")[-1] == 16


@pytest.mark.parametrize("data", [{}, {"data": Stream(), "max_steps": 12}], ids=["indexed", "stream"])
def test_a_job_is_taken_over_from_its_newest_whole_checkpoint(data):
    settings = data | {
        "scores": [5] * 5 + [1] * 8,
        "patience": 4,
        "restore_callback_states_from_checkpoint": True,
    }
    call(train, "run", kill=("scheduler.pt", 8), line=False, **settings).killed()
    shutil.copytree("run-out", "earlier")
    twin = call(train, "twin", resume="earlier/checkpoint-6", **settings).ok().value
    first = call(train, "run", kill=("on_substep_end", 6), **settings).killed()
    call(train, "run", kill=("on_substep_end", 9), **settings).killed()
    resumed = call(train, "run", resume="earlier/checkpoint-6", **settings).ok()

    assert "taking over from run-out/checkpoint-6" in first.err
    assert "checkpoint-6 is not read" in resumed.err
    assert resumed.value == twin
    assert (twin["ending"][0], twin["best"]) == (10, "checkpoint-2")
    assert [row["step"] for row in metrics("run", "valid")] == [8, 10]


def test_taking_over_goes_on_as_the_trainer_would():
    twin = call(train, "twin", plain, line=False).ok().value
    call(train, "run", plain, ("on_substep_end", 6), line=False).killed()
    shutil.copytree("run-out", "other-out")

    assert "another length" in call(train, "other", plain, learning_rate=0.02).ok().err
    assert call(train, "run", plain).ok().value["weights"] == twin["weights"]
    assert "has finished" in call(train, "twin", plain).ok().err
    shutil.move("run", "removed")
    assert "another of Onward's runs" in call(train, "run", plain).ok().err
    assert [starts(name) for name in ("other", "removed", "twin", "run")] == [[0], [6], [0], [0]]


def test_the_commands_work_on_the_folder():
    passed, lines, resumed_at, folders = internals.drill(
        lambda count: start(count, "run", resume=True), (1,), 2, Path("drill").resolve()
    )

    assert passed, "\n".join(lines)
    assert resumed_at > 0
    assert list(Path("run-out").iterdir()) == []
    assert "hf.trainer.batches_seen" in processes.onward("status", folders[1]).ok().out
    processes.onward("check", folders[1]).ok()
    processes.onward("diff", *folders).ok()
    processes.onward("report", folders[1], "--out", "report.html").ok()


def test_training_again_after_ctrl_c_in_the_same_process():
    def notebook():
        torch.manual_seed(0)
        trainer = counting("run")
        plan_the_kill(trainer, "on_substep_end", 5, signal.SIGINT)
        onward.attach(trainer, "run")
        with pytest.raises(SystemExit):
            trainer.train()
        trainer.train()

    call(train, "twin").ok()
    call(notebook).ok()

    assert starts("run") == [0, 6]
    assert_same_run("run", "twin")


def test_the_example_learns():
    call(processes.script, EXAMPLES / "huggingface.py").ok()

    assert metrics("runs/huggingface", "train")[-1]["loss"] < 0.2


def test_what_cannot_be_exact_is_refused_by_name():
    def refusals():
        import transformers

        def refused(match, change=lambda trainer: None, folder="run", run=lambda trainer: trainer.train()):
            change(trainer := counting("run"))
            with pytest.raises(onward.OnwardError, match=match):
                onward.attach(trainer, folder)
                run(trainer)

        def setting(name, value):
            return lambda trainer: setattr(trainer, name, value)

        class Skipping(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_epoch_stop = True

        refused("DeepSpeed", setting("is_deepspeed_enabled", True))
        refused("FSDP", setting("is_fsdp_enabled", True))
        refused("generated batches", setting("_buffered_inputs", None))
        refused("auto_find_batch_size", lambda trainer: setattr(trainer.args, "auto_find_batch_size", True))
        refused("its own _run_epoch", lambda trainer: setattr(type(trainer), "_run_epoch", print))
        refused("hyperparameter search", run=lambda trainer: trainer.train(trial={}))
        refused("a folder to itself", folder="run-out")
        refused("attached already", lambda trainer: onward.attach(trainer, "other"))
        refused("names missing", run=lambda trainer: trainer.train("missing"))
        refused("should_epoch_stop", lambda trainer: trainer.add_callback(Skipping))
        transformers.__version__ = "6.0.0"
        refused("transformers 6.0.0")

    call(refusals).ok()


def test_the_private_names_are_as_the_adapter_expects():
    def look():
        import inspect

        from transformers import Trainer
        from trl.trainer import grpo_trainer

        from onward.adapters.huggingface import private

        def parameters(name):
            return " ".join(inspect.signature(getattr(Trainer, name)).parameters)

        source = inspect.getsource(Trainer)
        assert all(hasattr(Trainer, name) for name in private.METHODS)
        assert all(f"self.{name} =" in source for name in private.SUMS + private.REMADE)
        assert f"self.{private.GENERATED_BATCHES} =" in inspect.getsource(grpo_trainer)
        assert parameters(private.RUN_EPOCH) == (
            "self model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial "
            "ignore_keys_for_eval start_time resume_from_checkpoint epochs_trained "
            "steps_trained_in_current_epoch"
        )
        assert parameters(private.AFTER_STEP) == (
            "self tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate"
        )

    call(look).ok()

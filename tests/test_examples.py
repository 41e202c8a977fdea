import gzip
import itertools
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from processes import KILLED, call, command, die, onward, script
from runs import DATA, EXAMPLES, assert_same_run, manifest, metrics, needs_data, starts, tensors

TEXTS = ["this film was very good, and it is not bad", "thanks!"]


def script_killed_in_step(step, *arguments):
    steps, take_step = itertools.count(1), torch.optim.AdamW.step
    torch.optim.AdamW.step = lambda self: die() if next(steps) == step else take_step(self)
    script(*arguments)


@pytest.mark.slow
def test_the_own_loop_learns_and_resumes_exactly():
    call(script, EXAMPLES / "own_loop.py").ok()
    call(script_killed_in_step, 130, EXAMPLES / "own_loop.py", "killed").killed()
    call(script, EXAMPLES / "own_loop.py", "killed").ok()

    assert metrics("runs/own-loop", "valid")[-1]["accuracy"] > 0.93
    assert starts("killed")[1] > 0
    assert_same_run("killed", "runs/own-loop")


@pytest.mark.slow
def test_the_demo_kills_a_careless_script_whose_restart_is_verified_and_exact():
    outcome = call(script, EXAMPLES.parent / "scripts" / "demo.py").ok()

    assert "killed: verified. Computed again, steps 401 to 403" in outcome.err
    assert float(re.search(r"best accuracy (\S+), after 17256 examples", outcome.out)[1]) > 0.93
    assert "The runs are the same at step 1080" in outcome.out


@pytest.mark.slow
def test_the_own_task_learns_and_its_script_and_the_command_resume_each_other():
    onward("train", f"{EXAMPLES / 'own_task.py'}:Spirals").ok()
    call(script_killed_in_step, 100, EXAMPLES / "own_task.py", "killed").killed()
    onward("train", "killed").ok()

    assert call(script, EXAMPLES / "own_task.py", "killed").ok().out.startswith("test accuracy")
    assert metrics("killed", "test")[0]["accuracy"] > 0.93
    assert starts("killed")[1] > 0
    assert_same_run("killed", "runs/spirals")


def copy_first_lines(*names):
    for name in names:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        opened = gzip.open if name.endswith(".gz") else open
        with opened(DATA / name, "rb") as source, opened(f"data/{name}", "wb") as head:
            head.writelines(itertools.islice(source, 300))


def succeeds(*arguments):
    """The `onward` command, in this process."""
    try:
        command(*arguments)
    except SystemExit as ending:
        assert not ending.code


@pytest.mark.slow
@needs_data
def test_the_goemotions_config_resumes_exports_predicts_and_warm_starts_the_next(monkeypatch):
    warm_config = EXAMPLES / "classify-warm-start.yaml"
    (export_encoder,) = re.findall(r"# +onward (export .*)", warm_config.read_text())

    def whole_story():  # in one process, because transformers takes seconds to import
        import transformers

        from onward import train
        from tiny_encoder import make_tiny_encoder

        tiny = {"task.model": str(make_tiny_encoder(Path("tiny"))), "threads": 1, "log.every": 1}
        tiny |= {"precision": "fp32", "seed": 0}
        settings = tiny | {
            "schedule": {"name": "constant", "warmup": 2},
            "eval.every": 3,
            "eval.best": "loss",
        }
        trained = train(EXAMPLES / "classify.yaml", steps=6, **settings).model
        train(EXAMPLES / "classify.yaml", steps=3, dir="resumed", **settings)
        train("resumed", steps=6)
        succeeds(*shlex.split(export_encoder))
        train(warm_config, steps=2, **tiny)

        succeeds("export", "resumed", "--out", "out")
        shutil.rmtree("tiny")
        Path("data/goemotions/train.tsv.gz").unlink()
        Path("new.txt").write_text("\n".join(TEXTS))
        succeeds("predict", "out", "new.txt", "--out", "new.jsonl", "task.embeddings=true")
        succeeds("eval", "out", "--split", "test", "--json", "task.per_class=true")

        loaded = transformers.AutoModelForSequenceClassification.from_pretrained("out")
        torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), rtol=0, atol=0)
        inputs = transformers.AutoTokenizer.from_pretrained("out")(TEXTS, padding=True, return_tensors="pt")
        return loaded.config.id2label, loaded(**inputs).logits.sigmoid().tolist()

    monkeypatch.delenv("ONWARD_DATA", raising=False)
    copy_first_lines(
        *(f"goemotions/{name}" for name in ("train.tsv.gz", "dev.tsv", "test.tsv", "labels.txt"))
    )
    copy_first_lines("sst2/train.tsv.gz", "sst2/dev.tsv")

    outcome = call(whole_story).ok()

    labels, chances = outcome.value
    assert (len(labels), labels[27]) == (28, "neutral")
    assert "f1_macro" in metrics("runs/emotions", "test")[0]
    assert starts("resumed") == [0, 3]
    assert_same_run("resumed", "runs/emotions")

    rows = [json.loads(line) for line in Path("new.jsonl").read_text().splitlines()]
    torch.testing.assert_close(
        [[row[f"p/{name}"] for name in labels.values()] for row in rows], chances, rtol=0, atol=1e-5
    )
    assert len(rows[0]["embedding"]) == 16
    assert '"f1/joy"' in outcome.out

    old, new = (
        tensors("runs/emotions", manifest("runs/emotions")["kept"]["best"]),
        tensors("runs/sentiment", 0),
    )
    fresh = {name for owner, name in new if owner == "model" and new[owner, name] != old[owner, name]}
    assert fresh == {"classifier.weight", "classifier.bias"}
    assert "accuracy" in metrics("runs/sentiment", "valid")[-1]


@pytest.mark.slow
def test_the_image_task_resumes_predicts_and_exports_what_transformers_opens():
    call(image_story).ok()  # in one process, which has transformers imported


def image_story():
    import transformers
    from PIL import Image

    torch.manual_seed(0)
    for channel, name in enumerate(("red", "green", "blue")):
        Path("photos", name).mkdir(parents=True)
        for number in range(10):
            pixels = torch.randint(100, (12, 10 + number, 3), dtype=torch.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels.numpy()).save(f"photos/{name}/{number}.png")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=5, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained("tiny")
    Path("tiny/preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": 8}'
    )
    train = (
        "train",
        f"{EXAMPLES / 'image_folder.py'}:ImageFolder",
        "task.folder=photos",
        "task.pretrained=tiny",
    )
    train += ("optimizer.lr=1e-3", "batch_size=4", "checkpoint.every=2")

    def killed_in_step_10():
        steps, take_step = itertools.count(1), torch.optim.AdamW.step
        torch.optim.AdamW.step = lambda self: die() if next(steps) == 10 else take_step(self)
        command(*train, "dir=killed")

    if not (child := os.fork()):
        killed_in_step_10()
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == KILLED
    succeeds(*train, "dir=killed")
    succeeds(*train, "dir=whole")
    succeeds("export", "killed", "--out", "out")
    shutil.rmtree("tiny")
    Path("photos").rename("new")
    succeeds("predict", "out", "new", "--out", "new.jsonl")

    assert starts("killed")[1] > 0
    assert_same_run("killed", "whole")
    assert metrics("whole", "valid")[-1]["accuracy"] == 1
    rows = [json.loads(line) for line in Path("new.jsonl").read_text().splitlines()]
    assert [row["label"] for row in rows] == ["blue"] * 10 + ["green"] * 10 + ["red"] * 10
    model = transformers.AutoModelForImageClassification.from_pretrained("out")
    inputs = transformers.AutoImageProcessor.from_pretrained("out")(
        Image.open(rows[0]["file"]), return_tensors="pt"
    )
    chances = model(**inputs).logits.softmax(dim=1)[0]
    assert chances[model.config.label2id["blue"]].item() == pytest.approx(rows[0]["probability"], abs=1e-5)

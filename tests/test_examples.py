import gzip
import itertools
from pathlib import Path

import torch

from processes import call, die, onward, script
from runs import DATA, EXAMPLES, assert_same_run, metrics, needs_data, starts


def script_killed_in_step(step, *arguments):
    steps, take_step = itertools.count(1), torch.optim.AdamW.step
    torch.optim.AdamW.step = lambda self: die() if next(steps) == step else take_step(self)
    script(*arguments)


def test_the_own_loop_learns_and_resumes_exactly():
    call(script, EXAMPLES / "own_loop.py").ok()
    call(script_killed_in_step, 130, EXAMPLES / "own_loop.py", "killed").killed()
    call(script, EXAMPLES / "own_loop.py", "killed").ok()

    assert metrics("runs/own-loop", "valid")[-1]["accuracy"] > 0.93
    assert starts("killed")[1] > 0
    assert_same_run("killed", "runs/own-loop")


def test_the_own_task_learns_and_its_script_and_the_command_resume_each_other():
    onward("train", f"{EXAMPLES / 'own_task.py'}:Spirals").ok()
    call(script_killed_in_step, 100, EXAMPLES / "own_task.py", "killed").killed()
    onward("train", "killed").ok()

    assert call(script, EXAMPLES / "own_task.py", "killed").ok().out.startswith("test accuracy")
    assert metrics("killed", "test")[0]["accuracy"] > 0.93
    assert starts("killed")[1] > 0
    assert_same_run("killed", "runs/spirals")


@needs_data
def test_the_goemotions_config_trains_resumes_and_exports(monkeypatch):
    def whole_story():  # in one process, because transformers takes seconds to import
        import transformers

        from onward import train
        from onward.tools.export import export_run
        from tiny_encoder import make_tiny_encoder

        settings = {"task.model": str(make_tiny_encoder(Path("tiny"))), "threads": 1, "log.every": 1}
        settings |= {"schedule": {"name": "constant", "warmup": 2}, "eval.every": 3}
        trained = train(EXAMPLES / "classify.yaml", steps=6, **settings).model
        train(EXAMPLES / "classify.yaml", steps=3, dir="resumed", **settings)
        train("resumed", steps=6)
        export_run("resumed", "out", None)
        loaded = transformers.AutoModelForSequenceClassification.from_pretrained("out")
        torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), rtol=0, atol=0)
        return loaded.config.id2label

    monkeypatch.delenv("ONWARD_DATA", raising=False)
    Path("data/goemotions").mkdir(parents=True)
    for name in ("train.tsv.gz", "dev.tsv", "test.tsv", "labels.txt"):
        opened = gzip.open if name.endswith(".gz") else open
        with (
            opened(DATA / "goemotions" / name, "rb") as source,
            opened(f"data/goemotions/{name}", "wb") as head,
        ):
            head.writelines(itertools.islice(source, 300))

    labels = call(whole_story).ok().value

    assert (len(labels), labels[27]) == (28, "neutral")
    assert "f1_macro" in metrics("runs/emotions", "test")[0]
    assert starts("resumed") == [0, 3]
    assert_same_run("resumed", "runs/emotions")

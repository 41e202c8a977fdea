import json
import subprocess
import sys
from pathlib import Path

import pytest

from processes import onward
from runs import metrics, saved

TASKS = """
import torch
import onward

class Empty(onward.Task):
    def model(self): return torch.nn.Linear(1, 1)
    def data(self, split): return []
    def loss(self, model, batch): return model(batch)

class Unreduced(Empty):
    def data(self, split): return torch.ones(4, 1)

class Unfinished(onward.Task):
    def model(self): return torch.nn.Linear(1, 1)
"""
FILES = {
    "tasks.py": TASKS,
    "bad.yaml": "task:\n  name: digits\n steps: [1\n",
    "reviews.csv": "text,label\ngood,yes\nbad,no\n",
    "header.csv": "text,label\n",
    "names.txt": "yes\nmaybe\n",
}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.yaml", "Cannot read missing.yaml"),
        ("bad.yaml", "bad.yaml, line 3: not valid YAML"),
        ("digit", "Did you mean digits?"),
        ("runs/typo", "runs/typo is not a run folder"),
        ("digits optimiser.lr=1", "Did you mean optimizer.lr?"),
        ("digits task.widht=1", "Did you mean task.width?"),
        ("digits steps 5", "Write steps=VALUE"),
        ("digits batch_size=0", "batch_size is 0"),
        ("digits task.dropout=high", "task.dropout is 'high'"),
        ("digits max_tokens=100", "max_tokens needs each example's length"),
        ("digits device=cuda:99", "no such device"),
        ("digits eval.best=acuracy", "Did you mean accuracy?"),
        ("classify", "task.train is missing"),
        ("classify task.train=missing.csv", "missing.csv"),
        ("classify task.train=reviews.csv task.label=lable", "Did you mean label?"),
        ("classify task.train=reviews.csv task.labels=names.txt", "line 3"),
        ("classify task.train=header.csv", "header.csv"),
        ("tasks.py", "Add the class"),
        ("tasks.py:Emty", "Did you mean Empty?"),
        ("tasks:Unfinished", "lacks the method data()"),
        ("tasks.py:Empty steps=1", "The train data is empty"),
        ("tasks.py:Unreduced steps=1", "Unreduced.loss() gave [[4, 1]]"),
    ],
)
def test_bad_input_gets_one_message_and_makes_no_folder(arguments, message):
    for name, text in FILES.items():
        Path(name).write_text(text)

    refusal = onward("train", *arguments.split(), "dir=runs/a").refused()

    (said,) = [line for line in refusal.splitlines() if not line.startswith(("train: ", "valid: ", "  "))]
    assert message in said
    assert not Path("runs").exists()


@pytest.mark.slow
def test_the_printed_config_trains():
    Path("digits.yaml").write_text(onward("init", "digits").ok().out)

    trained = onward("train", "digits.yaml", "steps=100").ok()

    assert trained.out == ""
    assert "runs/digits: finished at step 100." in trained.err
    assert saved("runs/digits")[-1] == 100
    assert metrics("runs/digits", "valid")[-1]["accuracy"] > 0.8
    assert json.loads(onward("status", "runs/digits", "--json").ok().out)["finished"]
    assert onward("check", "runs/digits").ok().out.endswith("step 100: whole\n")


def test_init_suggests_a_recipe():
    assert "Did you mean classify?" in onward("init", "clasify").refused()


@pytest.mark.parametrize("arguments", ["--help", "train --help", "--version", "status run", "check run"])
def test_quick_commands_do_not_load_torch(arguments):
    Path("run").mkdir()
    Path("run/run.json").write_text('{"format": 1, "onward": "0"}')
    command = [sys.executable, "-X", "importtime", "-m", "onward", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True)

    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout
    assert "typer" in imported
    assert "torch" not in imported

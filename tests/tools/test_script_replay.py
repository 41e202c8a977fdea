import json
import math
import os
import shutil
import sys
from pathlib import Path

import pytest

from processes import call, onward, script
from runs import checkpoint, contents, metrics, saved, to_line

SCRIPT = """
import sys
import torch
from torch.utils.data import DataLoader
import onward

class Numbers(list):
    def describe(self, index):
        return f"number {index}"

def learn(run, numbers):
    loss = model(torch.as_tensor(numbers).float().reshape(-1, 1) / 12).square().mean()
    loss.backward()
    run.log(loss=loss, ids=torch.as_tensor(numbers).reshape(-1).tolist())

def update(run):
    norm = torch.nn.utils.get_total_norm([each.grad for each in model[2].parameters()])
    optimizer.step()
    optimizer.zero_grad()
    run.log(norm=norm)

onward.seed(0)
model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
model[0].requires_grad_(False)
optimizer, data = torch.optim.Adam(model[2].parameters(), lr=0.01), Numbers(range(12))
options = {"model": model, "optimizer": optimizer, "threads": 1, "save_every": 2, "keep": 99}
with onward.Run("other", **options) as run:
    for epoch in run.epochs(3):
        for numbers in DataLoader(data, 4, shuffle=True):
            learn(run, numbers)
            update(run)
try:
    with onward.Run("run", log_every=int(sys.argv[1]), leave_out_frozen="after_first", **options) as run:
        for numbers in run.batches(DataLoader(data, 4, shuffle=True), epochs=2):  # steps 1 to 6
            learn(run, numbers)
            update(run)
        for epoch in run.epochs(2):  # 7 to 12
            for step in run.steps(data, 4, slices=2):
                for numbers in step:
                    learn(run, numbers)
                update(run)
        for number in run.batches(steps=3):  # 13 to 15
            learn(run, number)
            update(run)
finally:
    open("after", "w").close()
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The script's runs, by their `log_every`."""
    found = {every: tmp_path_factory.mktemp("script") for every in (1, 4)}
    for every, folder in found.items():
        (folder / "train.py").write_text(SCRIPT)
        call(lambda folder, every: (os.chdir(folder), script("train.py", every)), folder, every).ok()
        (folder / "after").unlink()
    return found


@pytest.fixture
def rows(folders):
    """Copies the run with a row for every four steps here, and gives the rows of the other by step."""
    shutil.copytree(folders[4], ".", dirs_exist_ok=True)
    return {row["step"]: row for row in metrics(folders[1] / "run", "train")}


def replay(folder, step, *options):
    before = contents(".")
    outcome = onward("replay", folder, "--step", step, *options, "--", sys.executable, "train.py", 4)
    assert contents(".") == before
    return outcome


@pytest.mark.slow
@pytest.mark.parametrize(("step", "start", "row"), [(2, None, 4), (11, 10, 12), (15, 14, 15)])
def test_a_step_of_any_loop_comes_out_as_it_was_logged(rows, step, start, row):
    for each in saved("run") if start is None else ():
        if each < step:
            shutil.rmtree(checkpoint("run", each))

    found = json.loads(replay("run", step, "--json").ok().out)

    assert (found["checkpoint"], found["confirmed"]) == (start, True)
    assert {(each["step"], each["name"]) for each in found["compared"]} == {
        (row, name) for name in ("loss", "ids", "norm")
    }
    losses = [each["values"]["loss"] for each in found["logged"] if "loss" in each["values"]]
    assert (len(losses), sum(losses) / len(losses)) == (2 if step == 11 else 1, rows[step]["loss"])
    examples = [(number, f"number {number}") for number in rows[step]["ids"] if step <= 12]
    assert [(each["number"], each["description"]) for each in found["examples"]] == examples
    assert found["gradient_norms"] == {"model.2": pytest.approx(rows[step]["norm"])}


@pytest.mark.slow
def test_a_step_around_the_users_own_loader_differs_in_its_last_bit(rows):
    logged = metrics("other")
    (row,) = (row for row in logged if row["step"] == 5 and "norm" in row)
    norm, row["norm"] = row["norm"], math.nextafter(row["norm"], 9)
    Path("other/metrics.jsonl").write_bytes(b"".join(map(to_line, logged)))

    outcome = replay("other", 5)

    assert outcome.status == 1, outcome.err
    assert "from checkpoint 3.\nNOT CONFIRMED" in outcome.out
    assert f"train/norm   {row['norm']!r}" in outcome.out and "train/loss" not in outcome.out
    assert f"{norm:.5g}"[:-1] in outcome.out.partition("Gradient norms")[2]


@pytest.mark.slow
def test_the_step_that_raised_can_be_replayed():
    Path("train.py").write_text(SCRIPT.replace("learn(run, number)", "learn(run, number); assert number < 1"))
    assert call(script, "train.py", 4).status == 1

    found = json.loads(replay("run", 14, "--json").ok().out)

    assert found["logged"][0]["values"]["ids"] == [1] and "AssertionError" in found["failure"]


@pytest.mark.slow
def test_a_missing_or_wrong_command_is_refused(rows):
    facts = json.loads(Path("run/run.json").read_text())
    facts["command"] = {"in": os.getcwd(), "words": ["touch", "was run"]}
    Path("run/run.json").write_text(json.dumps(facts))

    assert "onward replay run --step 3 -- touch 'was run'" in onward("replay", "run", "--step", 3).refused()
    assert not Path("was run").exists()
    assert "made no Run on" in onward("replay", "run", "--step", 3, "--", "true").refused()
    assert "  why" in onward("replay", "run", "--step", 3, "--", "sh", "-c", "echo why; exit 3").refused()

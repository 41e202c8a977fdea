"""Another package's storage carries a run, through nothing but its entry point."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import internals
import onward
import processes
from onward.storage import Storage
from processes import call, die
from runs import assert_same_run, saved, starts
from storage.sqlite_storage import SqliteStorage

PLACE = "sqlite://runs.db/a"


@pytest.fixture(autouse=True)
def package(monkeypatch):
    """Lay out the package as pip would."""
    monkeypatch.setenv("ONWARD_LEASE_SECONDS", "2")
    info = Path("site/sqlite_storage-1.dist-info")
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: sqlite-storage\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[onward.storages]\nsqlite = sqlite_storage:SqliteStorage\n")
    shutil.copy(Path(__file__).with_name("sqlite_storage.py"), "site")


def installed(function, *arguments):
    sys.path.insert(0, str(Path("site").absolute()))
    return function(*arguments)


def train(folder, kill_at=None):
    onward.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    data = torch.randn(40, 4)
    with onward.Run(folder, save_every=4, keep=2, model=model, optimizer=optimizer) as run:
        for inputs in run.batches(data, batch_size=8, epochs=4):
            if run.step == kill_at:
                internals.wait_for_save(run)
                die()
            loss = model(inputs).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)


def download(place, directory):
    storage = SqliteStorage(place)
    for name in storage.walk(""):
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_bytes(storage.open(name).read())
    return directory


@pytest.mark.slow
def test_a_run_that_is_killed_and_damaged_there_equals_a_local_run():
    call(train, "whole").ok()
    call(installed, train, PLACE, 6).killed()
    call(installed, train, PLACE, 14).killed()
    SqliteStorage(PLACE).put("checkpoints/step-00000012/model.safetensors", [b"damaged"])
    call(installed, train, PLACE).ok()

    assert starts(download(PLACE, "copy")) == [0, 4, 8]
    assert_same_run("copy", "whole")
    assert saved("copy") == saved("whole")
    assert Path("copy/damaged/step-00000012/model.safetensors").read_bytes() == b"damaged"


@pytest.mark.slow
def test_the_commands_take_its_addresses():
    def command(*arguments):
        return call(installed, processes.command, *arguments).ok().out

    for folder in (PLACE, "whole"):
        command("train", "digits", "steps=4", f"dir={folder}")
    command("check", PLACE)
    command("diff", PLACE, "whole")
    command("export", PLACE, "--out", "sqlite://runs.db/export")
    command("export", "whole", "--out", "local")

    assert json.loads(command("status", PLACE, "--json"))["state"] == "finished"
    download("sqlite://runs.db/export", "remote")
    assert Path("remote/model.safetensors").read_bytes() == Path("local/model.safetensors").read_bytes()


def test_a_storage_that_lacks_a_method_cannot_be_made():
    class Unfinished(Storage):
        pass

    with pytest.raises(TypeError, match="put_if"):
        Unfinished()

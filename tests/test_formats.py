"""Run folders of each format, as they were written then, must open whole and go on to the same bytes.

Never make the folders under formats/ again: add a set for a new format. `own-loop` was made by
`train(folder, 3)`, and the others by formats/programs.py.
"""

import json
import platform
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import onward
from commands import cli
from formats import programs
from onward.checkpoint.manifest import FORMAT
from processes import onward as onward_command
from runs import contents, metrics, starts, tensors

FOLDERS = Path(__file__).with_name("formats")
each_format = pytest.mark.parametrize("version", range(1, FORMAT + 1))


def status(folder):
    return json.loads(onward_command("status", folder, "--json").ok().out)


def build():
    onward.seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": np.random.default_rng(0)}


def train(folder, steps):
    objects = build()
    with onward.Run(folder, keep=1, threads=1, **objects) as run:
        for ids in run.batches(range(10), 4, steps=steps):
            objects["model"](torch.randn(len(ids), 2)).pow(3).mean().backward()
            objects["optimizer"].step()
            objects["optimizer"].zero_grad()
            objects["scheduler"].step()
            run.state.setdefault("draws", []).append((int(objects["rng"].integers(100)), float("inf")))
            run.log(ids=ids.tolist(), lr=objects["scheduler"].get_last_lr()[0])
    return run.state


@pytest.mark.slow
@each_format
def test_a_finished_run_opens_whole_and_can_be_made_longer(version):
    shutil.copytree(FOLDERS / str(version) / "own-loop", "run")
    stored, objects = tensors("run"), build()

    onward_command("check", "run").ok()
    assert (status("run")["step"], status("run")["finished"]) == (3, True)
    with onward.Run("run", **objects):
        for name, tensor in objects["model"].state_dict().items():
            assert tensor.numpy().tobytes() == stored["model", name]["data"]
        moment = objects["optimizer"].state[objects["model"][0].weight]["exp_avg"]
        assert moment.numpy().tobytes() == stored["optimizer", "state.model.0.weight.exp_avg"]["data"]

    # The weights may differ in their last bits on another processor, and the rest may not.
    assert train("run", 6) == train("whole", 6)
    assert metrics("run") == metrics("whole")
    assert starts("run") == [0, 3]


@pytest.mark.slow
@each_format
@pytest.mark.parametrize(("names", "processes"), [(programs.ALONE, 1), (programs.IN_PAIRS, 2)])
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not torch.__version__.startswith("2.13."),
    reason="the endings were computed on x86-64 with torch 2.13",
)
def test_killed_runs_go_on_to_the_bytes_that_their_release_gives(version, names, processes):
    endings = json.loads((FOLDERS / str(version) / "endings.json").read_text())
    folders = [folder for name in names for folder in programs.folders_of(name)]
    for folder in folders:
        shutil.copytree(FOLDERS / str(version) / folder, folder)
        onward_command("check", folder).ok()
    stood_at = {folder: status(folder)["step"] for folder in folders}

    statuses, errors = programs.launch(names, processes)

    assert not any(statuses), errors
    for folder in folders:
        assert starts(folder) == [0, stood_at[folder]] and stood_at[folder] > 0
        if (version, folder) == (1, "fsdp"):  # whose sums have had another order since
            assert "parallel=fsdp now adds in one order" in status(folder)["inexact"][-1]
            then, now = (json.loads(each["last row"]) for each in (endings[folder], programs.ending(folder)))
            assert (now["step"], now["loss"]) == (then["step"], pytest.approx(then["loss"], rel=1e-5))
        else:
            assert programs.ending(folder) == endings[folder]


@each_format
def test_an_export_holds_the_weights_of_its_run(version):
    export, run = (FOLDERS / str(version) / name for name in ("export", "trainer"))
    stored = load_file(export / "model.safetensors")

    for model in (onward.load(export), onward.load(run, "best")):
        assert {k: v.tolist() for k, v in model.state_dict().items()} == {
            k: v.tolist() for k, v in stored.items()
        }
    scored = json.loads(onward_command("eval", export, "--json").ok().out)
    assert (scored["step"], scored["closeness"]) == (2, 0)


def test_the_token_in_a_run_of_format_1_reaches_nothing_that_is_made_from_it():
    shutil.copytree(FOLDERS / "1" / "trainer", "run")
    token = json.loads(Path("run/checkpoints/step-00000008/manifest.json").read_text())["identity"][
        "task.api_token"
    ]

    cli("export", "run", "--out", "made/export")
    cli("fork", "run", "made/fork")
    cli("report", "run", "--out", "made/report.html")

    assert len(token) > 8
    assert [path for path, data in contents("made").items() if token.encode() in data] == []

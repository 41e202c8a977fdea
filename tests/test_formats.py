"""A run folder of each format, as it was written then, must open whole in every later version.

The folders under formats/ were made by `train(folder, 3)`. Never make them again: add one for a new format.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import onward
from onward.store.manifest import FORMAT
from onward.tools.check import check_run
from onward.tools.status import read_status
from runs import metrics, starts, tensors

FOLDERS = Path(__file__).with_name("formats")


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


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_folder_of_each_format_opens_whole_and_goes_on(version):
    shutil.copytree(FOLDERS / str(version), "run")
    stored, objects = tensors("run"), build()

    assert check_run("run", print)
    assert (read_status("run")["step"], read_status("run")["finished"]) == (3, True)
    with onward.Run("run", **objects):
        for name, tensor in objects["model"].state_dict().items():
            assert tensor.numpy().tobytes() == stored["model", name]["data"]
        moment = objects["optimizer"].state[objects["model"][0].weight]["exp_avg"]
        assert moment.numpy().tobytes() == stored["optimizer", "state.model.0.weight.exp_avg"]["data"]

    # The weights may differ in their last bits on another processor, and the rest may not.
    assert train("run", 6) == train("whole", 6)
    assert metrics("run") == metrics("whole")
    assert starts("run") == [0, 3]

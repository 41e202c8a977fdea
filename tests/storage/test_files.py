"""A run folder can be read without Onward, and without running anything in it."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import onward
from onward.checkpoint.manifest import DTYPES
from runs import checkpoint, manifest

ODD = {name: torch.arange(3).to(getattr(torch, name)) for name in DTYPES} | {
    "__metadata__": torch.ones(1),
    "conjugated": torch.tensor([1 + 2j]).conj(),
    "transposed": torch.arange(6).reshape(2, 3).T,
    "empty": torch.empty(0, 2),
    "scalar": torch.tensor(2.5),
    "caf\udce9": torch.ones(2),  # a file name that is not UTF-8
}


@pytest.fixture
def model():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(model.parameters())
    with onward.Run("run", model=model, optimizer=optimizer, generator=torch.Generator()) as run:
        run.state.update(ODD)
        for _ in run.batches(steps=2):
            model(torch.randn(4, 2)).sum().backward()
            optimizer.step()
            run.log(loss=1.0)
    return model


def test_every_file_is_json_safetensors_or_tensorboard_so_none_is_a_pickle(model):
    files = [path for path in Path("run").rglob("*") if path.is_file() and "tfevents" not in path.name]

    assert {path.suffix for path in files} >= {".safetensors", ".json", ".jsonl"}
    for path in files:
        if path.suffix == ".safetensors":
            assert load_file(path)
        else:
            text = path.read_text()
            for document in text.splitlines() if path.suffix == ".jsonl" else [text or "{}"]:
                json.loads(document, parse_constant=pytest.fail)


def test_the_safetensors_library_reads_the_values_that_were_saved(model):
    names = [node["$tensor"]["name"] for node in manifest("run")["objects"]["run.state"]["state"].values()]
    stored = load_file(checkpoint("run", 2) / "run.state.safetensors")

    assert [(stored[name].dtype, stored[name].tolist()) for name in names] == [
        (tensor.dtype, tensor.tolist()) for tensor in ODD.values()
    ]


def test_the_weights_file_holds_the_models_own_keys(model):
    stored = load_file(checkpoint("run", 2) / "model.safetensors")

    assert stored.keys() == model.state_dict().keys()
    assert all(torch.equal(stored[key], value) for key, value in model.state_dict().items())

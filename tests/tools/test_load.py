import pickle
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import onward
from commands import cli
from onward import OnwardError, load, seeds
from onward.script_seeds import script_seed
from processes import call, script
from tools.using import assert_same_weights, train_words

PLANTED = "open('ran', 'w').close()\nfrom tools.using import Words\n"


def test_the_model_needs_no_training_data_and_the_callers_state_stays():
    trained = train_words("run", ema=0.9).model
    cli("export", "run", "--out", "out")
    Path("words.txt").unlink()

    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state(), random.getstate()
        own = script_seed(), seeds.current_seed(), onward.now()
        return pickle.dumps((generators, own, torch.get_num_threads()))

    onward.seed(5)
    seeds.set_now(seeds.Moment(3, 1))
    torch.set_num_threads(2)
    before = state()
    for folder in ("run", Path("out")):
        model = load(folder)
        assert_same_weights(model, trained)
        assert not any(module.training for module in model.modules())
    assert state() == before
    assert load("run", 4).head.weight.is_cpu


@pytest.mark.parametrize(
    ("name", "file", "directory"),
    [
        ("out/planted.py", "out/planted.py", "."),
        ("link/../link/planted.py", "out/planted.py", "."),
        ("out.planted", "out/planted.py", "."),
        ("out.inner.planted", "out/inner/planted.py", "."),
        ("out.nothing", "out/__init__.py", "."),
        ("planted", "out/planted.py", "out"),
    ],
)
def test_code_inside_the_folder_runs_only_if_the_user_names_it(name, file, directory, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    train_words("run")
    cli("export", "run", "--out", "out")
    Path("link").symlink_to("out")
    Path(file).parent.mkdir(exist_ok=True)
    (planted := Path(file).absolute()).write_text(PLANTED)
    config = Path("out/onward.yaml").absolute()
    config.write_text(config.read_text().replace("tools.using:", f"{name}:"))
    monkeypatch.chdir(directory)

    with pytest.raises(OnwardError, match="lies inside that folder"):
        load(config.parent)
    assert not Path("ran").exists()
    load(config.parent, task=f"{planted}:Words")
    assert Path("ran").exists()


def test_no_module_is_imported_from_within_the_folder(monkeypatch):
    train_words("run")
    monkeypatch.chdir("run")

    with pytest.raises(OnwardError, match="The working directory lies inside"):
        load(".")
    load(".", task="tools.using:Words")


def test_a_script_that_loads_its_own_run_is_not_run_again():
    Path("mine.py").write_text(
        "import onward, trainer.toy\n"
        "class Mine(trainer.toy.Toy): pass\n"
        "print('ran')\n"
        "onward.train(Mine(), dir='run', steps=1)\n"
        "onward.load('run')\n"
    )

    assert call(script, "mine.py").ok().out == "ran\n"


def test_what_cannot_be_loaded_says_why():
    with onward.Run("own", model=nn.Linear(1, 1)) as run:
        list(run.batches(steps=1))
    train_words("run")
    cli("export", "own", "--out", "own-export")
    cli("export", "run", "--out", "part", "--only=encoder")
    cli("export", "run", "--out", "cut")
    for copy in ("misfit", "lacking"):
        shutil.copytree("cut", copy)
    Path("cut/model.safetensors").write_bytes(Path("cut/model.safetensors").read_bytes()[:-1])
    Path("misfit/letters.txt").write_text("ab")
    Path("lacking/letters.txt").unlink()

    for folder, message in [
        ("own", "A loop of your own made own"),
        ("own-export", "A loop of your own made own-export"),
        ("part", r"holds only a part of a model \(encoder\)"),
        ("cut", "model.safetensors is damaged"),
        ("misfit", "does not fit the model .* size mismatch for encoder.weight"),
        ("lacking", "letters.txt is missing"),
    ]:
        with pytest.raises(OnwardError, match=message):
            load(folder)

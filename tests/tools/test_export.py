import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from commands import cli
from onward import OnwardError, Run, train
from processes import onward
from runs import checkpoint, contents
from trainer.toy import Toy, flip_a_bit


def assert_holds(path, model):
    weights = load_file(path)
    assert weights.keys() == model.state_dict().keys()
    torch.testing.assert_close(weights, dict(model.state_dict()), rtol=0, atol=0)


@pytest.fixture
def best():
    return train(Toy(peak=7), dir="run", steps=10).model


def test_the_best_weights_and_the_tasks_files_are_written(best):
    Path("run/assets/notes/classes.txt.123.partial").touch()

    assert "Wrote step 7" in onward("export", "run", "--out", "out").ok().out
    assert_holds("out/model.safetensors", best)
    assert sorted(map(str, contents("out"))) == [
        "out/export.json",
        "out/model.safetensors",
        "out/notes/classes.txt",
        "out/onward.yaml",
    ]


def test_any_checkpoint_can_replace_an_earlier_export(best):
    shutil.copytree(Path(__file__).parents[1] / "formats/1/export", "out")  # which has no checksums
    files = set()
    for which, step in [("last", 10), ("best", 7), ("00000009", 9)]:
        cli("export", "run", "--out", "out", "--checkpoint", which)
        assert json.loads(Path("out/export.json").read_text())["step"] == step
        files.add(Path("out/model.safetensors").read_bytes())

    assert len(files) == 3


def test_a_refused_export_writes_nothing(best):
    Path("mine").mkdir()
    Path("mine/model.safetensors").write_text("precious")
    for out, only in [("tuned", []), ("part", ["--only=0"]), ("linked", ["--only=0"])]:
        cli("export", "run", "--out", out, *only)
    flip_a_bit(Path("tuned/model.safetensors"))
    Path("part/notes").mkdir()
    Path("part/notes/classes.txt").write_text("precious")
    Path("linked/notes").symlink_to("../mine")
    flip_a_bit(checkpoint("run", 7) / "model.safetensors")
    before = contents(".")

    for out, which, message in [
        ("mine", "last", "mine is in use"),
        ("mine/model.safetensors", "last", "is in use"),
        ("run", "last", "run is in use"),
        ("run/checkpoints/step-00000011", "last", "checkpoints belongs to the run"),
        ("tuned", "last", "tuned/model.safetensors would be replaced"),
        ("part", "last", "part/notes/classes.txt would be replaced"),
        ("linked", "last", "linked/notes/classes.txt would be replaced"),
        ("out", "8", "Choose from: last, best, 7, 9, 10"),
        ("out", "best", "(?s)does not match its checksum.*choose one with --checkpoint"),
    ]:
        with pytest.raises(OnwardError, match=message):
            cli("export", "run", "--out", out, "--checkpoint", which)
    assert contents(".") == before


def test_frozen_weights_that_were_left_out_are_built_again():
    model = train(Toy(frozen=True), dir="run", steps=3, checkpoint={"leave_out_frozen": True}).model
    cli("export", "run", "--out", "out")

    assert_holds("out/model.safetensors", model)


def test_an_own_loops_modules_keep_their_own_keys():
    model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5, bias=False)).bfloat16()
    model[1].weight = model[0].weight
    critic = nn.Linear(2, 1)
    with Run("run", critic=critic, model=model) as run:
        list(run.batches(steps=1))
    cli("export", "run", "--out", "out")

    assert_holds("out/model.safetensors", model)
    assert_holds("out/critic.safetensors", critic)


@pytest.mark.parametrize("odd", [torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.complex128)])
def test_a_weight_that_safetensors_cannot_hold_is_not_dropped_in_silence(odd):
    model = nn.Linear(1, 1)
    model.register_buffer("odd", odd)
    with Run("run", model=model) as run:
        list(run.batches(steps=1))

    with pytest.raises(OnwardError, match=r"model\.odd is sparse or complex128"):
        cli("export", "run", "--out", "out")


class Narrow(Toy):
    def model(self):
        return super().model().bfloat16()


def test_the_moving_average_is_written_in_the_weights_own_type():
    model = train(Narrow(), dir="run", steps=3, ema=0.9, precision="bf16").model
    cli("export", "run", "--out", "out")

    assert_holds("out/model.safetensors", model)


def test_a_part_keeps_its_keys_and_sets_aside_the_files_that_describe_the_whole(best):
    cli("export", "run", "--out", "whole")
    cli("export", "whole", "--out", "out")
    assert Path("out/notes/classes.txt").exists()
    Path("out/README").write_text("mine")

    assert "Wrote 4 of the 9 tensors" in cli("export", "whole", "--out", "out", "--only=0", "--only=*.bias")

    part = load_file("out/model.safetensors")
    assert part.keys() == {"0.weight", "0.bias", "1.bias", "3.bias"}
    assert all(torch.equal(tensor, best.state_dict()[key]) for key, tensor in part.items())
    assert {str(path.relative_to("out")) for path in contents("out")} == {
        "README",
        "assets/notes/classes.txt",
        "export.json",
        "model.safetensors",
        "onward.yaml",
    }
    with pytest.raises(OnwardError, match="--only has 'encoder', which matches no tensor"):
        cli("export", "run", "--out", "other", "--only=0", "--only=encoder")
    with pytest.raises(OnwardError, match="the export that is being read"):
        cli("export", "whole", "--out", "./whole", "--only=0")

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

from commands import cli, evaluate
from onward import OnwardError, Run, load, train
from processes import call, onward
from runs import checkpoint, contents, manifest, saved
from trainer.toy import Toy, flip_a_bit


def stored(step, owner):
    """By the model's keys."""
    nodes = manifest("run", step)["objects"][owner]["state"]["weights"]
    tensors = load_file(checkpoint("run", step) / f"{owner}.safetensors")
    return {key: tensors[node["$tensor"]["name"]] for key, node in nodes.items()}


@pytest.mark.parametrize(
    ("choice", "steps", "ema"), [("--last=3", [9, 12, 13], None), ("--best=3", [2, 4, 6], 0.9)]
)
def test_the_mean_is_numpys(choice, steps, ema):
    train(Toy(peak=4), dir="run", steps=13, eval={"every": 2, "top": 3}, ema=ema)

    assert f"steps {', '.join(map(str, steps))} of run" in cli("average", "run", "--out", "out", choice)

    sources = [stored(step, "model") | (stored(step, "ema") if ema else {}) for step in steps]
    averaged, model = load_file("out/model.safetensors"), load("out")
    assert averaged.keys() == sources[-1].keys()
    assert averaged.pop("1.num_batches_tracked") == steps[-1]
    for key, mean in averaged.items():
        expected = np.mean([source[key] for source in sources], axis=0, dtype=np.float64).astype(np.float32)
        assert mean.tobytes() == expected.tobytes() == model.state_dict()[key].numpy().tobytes()
    assert json.loads(Path("out/export.json").read_text())["averaged"] == steps
    assert evaluate("out")["loss"] != evaluate("run", "--checkpoint", steps[-1])["loss"]


@pytest.mark.slow
def test_the_last_are_never_filled_up_with_an_old_best_or_the_first_weights():
    train(Toy(peak=10), dir="run", steps=21, eval={"every": 10}, checkpoint={"keep": 2})
    cli("fork", "run", "fork", "--checkpoint=18")
    train(Toy(peak=4), dir="seldom", steps=20, eval={"every": 4}, checkpoint={"every": "1h"})
    assert [saved(folder) for folder in ("run", "fork", "seldom")] == [[10, 18, 21], [10, 18], [0, 4, 20]]

    assert "steps 18, 21 of" in cli("average", "run", "--out", "out", "--last=2")
    for folder, count, old in [("run", 3, 10), ("fork", 2, 10), ("seldom", 2, 4)]:
        with pytest.raises(OnwardError, match=rf"only {count - 1} of the {count} .* older one \({old}\)"):
            cli("average", folder, "--out", "out", "--last", count)
    assert "steps 10, 21 of" in cli(
        "average", "run", "--out", "out", "--checkpoint=last", "--checkpoint=best"
    )


def test_frozen_weights_that_were_left_out_are_built_again():
    model = train(Toy(frozen=True), dir="run", steps=9, checkpoint={"leave_out_frozen": True}).model
    cli("average", "run", "--out", "out", "--last=3")

    assert torch.equal(load("out")[0].weight, model[0].weight)
    assert torch.equal(load("run")[0].weight, model[0].weight)


def test_a_refusal_names_the_cure_and_writes_nothing():
    train(Toy(peak=7), dir="run", steps=9)
    flip_a_bit(checkpoint("run", 7) / "model.safetensors")
    before = contents(".")

    for choice, message in [
        ([], "one of --last, --best and --checkpoint"),
        (["--last=1", "--best=1"], "one of --last, --best and --checkpoint"),
        (["--last=9"], "checkpoint.keep=9"),
        (["--last=2"], "does not match its checksum"),
    ]:
        with pytest.raises(OnwardError, match=message):
            cli("average", "run", "--out", "out/deep", *choice)
    assert "eval.top=2" in onward("average", "run", "--best", 2, "--out", "out").refused()
    assert contents(".") == before
    assert not Path("out").exists()


def peak_growth():
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    cli("average", "small", "--out", "out", "--last=2")  # which pages in the code
    before = peak()
    cli("average", "large", "--out", "out", "--last=2")
    return peak() - before


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_memory_holds_one_tensor_and_not_the_model():
    tensor_bytes, count = 2**20, 64
    for folder, size in (("small", 1), ("large", tensor_bytes // 4)):
        model = nn.ParameterList(torch.ones(size) for _ in range(count))
        with Run(folder, model=model, save_every=1, keep=2) as run:
            list(run.batches(steps=2))

    assert call(peak_growth).ok().value < 16 * tensor_bytes
    assert Path("out/model.safetensors").stat().st_size > count * tensor_bytes

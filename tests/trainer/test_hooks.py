"""Samples, initialisation from data, and what is recorded of the pace."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import onward
from runs import assert_same_run, events, metrics, starts, tensors
from trainer.toy import Toy, trained


class Artist(Toy):
    def sample(self, model):
        assert not model.training
        images = torch.stack([torch.full((1, 2, 3), shade) for shade in (0.2, 1.5, float("nan"))])
        return {
            "grid": images,
            "../noise": torch.rand(3, 4, 4),
            "words": ["<b>*one*</b>", str(onward.now().step)],
        }


@pytest.mark.slow
def test_samples_go_to_files_and_tensorboard_once_and_change_nothing():
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    options = {"task": Artist(), "steps": 11, "samples": {"every": "1epoch", "at": 3}}
    trained("plain", steps=11).ok()
    trained("run", kill_at=("step", 9), **options).killed()
    trained("run", **options).ok()

    steps = [0, 3, 7, 11]
    assert sorted(path.name for path in Path("run/samples").glob("words*")) == [
        f"words-{s:08d}.txt" for s in steps
    ]
    assert Path("run/samples/words-00000007.txt").read_text() == "<b>*one*</b>\n7"
    assert (
        np.array(Image.open("run/samples/grid-00000003.png")).tolist()
        == [[51] * 3 + [255] * 3] * 2 + [[0] * 6] * 2
    )
    assert len({path.read_bytes() for path in Path("run/samples").glob("_noise-*")}) == 1
    board = EventAccumulator("run/tensorboard", size_guidance={"tensors": 0}).Reload()
    assert [event.step for event in board.Tensors("samples/grid")] == steps
    assert board.Tensors("samples/words")[0].tensor_proto.string_val == [b"    <b>*one*</b>\n    0"]
    assert tensors("run") == tensors("plain")


def test_a_sample_that_is_no_image_is_named():
    class Wrong(Toy):
        def sample(self, model):
            return {"odd": torch.zeros(5, 8, 8)}

    with pytest.raises(onward.OnwardError, match=r"`odd` has shape \[5, 8, 8\]"):
        onward.train(Wrong(), dir="run")


class Centred(Toy):
    def initialize(self, model, batch):
        print("initialised from", batch[-1].tolist(), flush=True)
        model[0].bias -= model[0](batch[0]).mean(0) + torch.randn(())


@pytest.mark.slow
def test_a_run_is_initialised_from_its_first_batch_once():
    options = {"task": Centred(), "steps": 9, "log": {"every": 1}}
    whole = trained("whole", **options).ok()
    trained("plain", steps=9).ok()
    outputs = [trained("run", kill_at=("step", step), **options).out for step in (2, 5, None)]

    assert outputs == [whole.out, "", ""]
    assert whole.out == f"initialised from {metrics('run', 'train')[0]['ids']}\n"
    assert tensors("whole", 9)["model", "0.bias"] != tensors("plain", 9)["model", "0.bias"]
    assert starts("run") == [0, 0, 3]
    assert_same_run("run", "whole")


def test_examples_tokens_and_time_are_recorded():
    class Long(Artist):
        def lengths(self, dataset):
            return list(range(1, len(dataset) + 1))

    for epochs in (1, 2):
        onward.train(Long(), dir="run", epochs=epochs)

    last, timing = metrics("run", "train")[-1], events("run", "timing")[-1]
    assert (last["examples"], last["tokens"]) == (timing["examples"], timing["tokens"]) == (108, 54 * 55)
    assert all(
        timing["seconds"][activity] > 0 for activity in ("training", "validating", "sampling", "saving")
    )
    assert timing["examples_per_second"] == pytest.approx(54 / timing["seconds"]["training"], rel=0.2)


def test_frozen_weights_that_initialize_has_set_are_not_left_out():
    class Scaled(Toy):
        def initialize(self, model, batch):
            model[0].weight.mul_(batch[0].std())

    for folder, steps in (("whole", 4), ("run", 2), ("run", 4)):
        onward.train(
            Scaled(frozen=True), dir=folder, seed=0, steps=steps, checkpoint={"leave_out_frozen": True}
        )

    assert tensors("run") == tensors("whole")
    assert ("model", "0.weight") in tensors("run")
    assert ("model", "0.bias") not in tensors("run")

"""The trainer's numbers, against plain PyTorch."""

import copy
import math
from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import internals
import onward
from commands import failing, status
from onward import OnwardError
from runs import checkpoint, contents, manifest, metrics, tensors
from trainer.toy import Toy, flip_a_bit


def rows(seed, size):
    generator = torch.Generator().manual_seed(seed)
    inputs, targets = torch.randn(2, size, 5, generator=generator, dtype=torch.float64)
    mask = torch.rand(size, 5, generator=generator) < torch.rand(size, 1, generator=generator)
    return TensorDataset(inputs, 3 * targets, mask, torch.arange(size))


SPLITS = {"train": rows(0, 23), "valid": rows(1, 11), "test": rows(2, 7)}


def new_model():
    model = nn.Linear(5, 5, dtype=torch.float64)
    model.weight.data, model.bias.data = (
        tensor.clone() for tensor in (SPLITS["train"][:5][0], torch.ones(5).double())
    )
    return model


@dataclass
class Plain(onward.Task):
    defaults: ClassVar = {"batch_size": 10, "threads": 1, "log": {"every": 1}}

    def __post_init__(self):
        self.seen = {}

    def model(self):
        return new_model()

    def data(self, split):
        return SPLITS[split]

    def loss(self, model, batch):
        if model.training:
            self.seen.setdefault(onward.now().step, []).extend(batch[3].tolist())
        return self.objective(model(batch[0]), *batch[1:])

    def objective(self, outputs, targets, mask, ids):
        return (outputs - targets).square().mean()

    def reference(self, outputs, targets, mask, ids):
        return {"loss": nn.functional.mse_loss(outputs, targets)}


class Masked(Plain):
    """One term is a mean over masked cells, of which rows have few or many; the other is over rows."""

    def counts(self, batch):
        return {"cells": batch[2].sum()}

    def objective(self, outputs, targets, mask, ids):
        terms = {"cells": (outputs - targets)[mask].square().sum(), "size": outputs[:, 0].abs().sum()}
        return onward.Loss(terms, log={"first": outputs[:, 0].mean()}, outputs={"ids": ids})

    def lengths(self, dataset):
        return dataset.tensors[2].sum(1).tolist()

    def metrics(self, outputs):
        return {"in_order": int(outputs["ids"].tolist() == list(range(len(outputs["ids"]))))}

    def reference(self, outputs, targets, mask, ids):
        cells, size = nn.functional.mse_loss(outputs[mask], targets[mask]), outputs[:, 0].abs().mean()
        return {"loss": cells + size, "cells": cells, "size": size, "first": outputs[:, 0].mean()}


def reference(task, model, batch):
    return task.reference(model(batch[0]), *batch[1:])


def assert_row(row, expected):
    for name, value in expected.items():
        assert row[name] == pytest.approx(value.item() if torch.is_tensor(value) else value, rel=1e-9), name


@pytest.mark.parametrize("slices", [1, 3])
@pytest.mark.parametrize("kind", [Plain, Masked])
def test_training_and_scoring_equal_a_plain_loop(kind, slices):
    task, clip = kind(), 3.0
    options = {"lr": 0.9, "weight_decay": 0.1, "betas": (0.8, 0.95), "eps": 1e-6}
    result = onward.train(
        task,
        dir="run",
        steps=9,
        slices=slices,
        optimizer={**options, "clip": clip},
        schedule={"name": "linear", "warmup": 3},
        eval={"every": 2},
    )

    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    history = [copy.deepcopy(model)]
    shares = [0, 1 / 3, 2 / 3, 1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]
    for step, (share, row) in enumerate(zip(shares, metrics("run", "train"), strict=True)):
        values = reference(task, model, SPLITS["train"][task.seen[step]])
        optimizer.zero_grad()
        values["loss"].backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.param_groups[0]["lr"] = 0.9 * share
        optimizer.step()
        history.append(copy.deepcopy(model))
        assert_row(
            row, {**values, "grad_norm": norm, "lr": 0.9 * share, "step": step + 1, "epoch": step // 3}
        )
    norms = [row["grad_norm"] for row in metrics("run", "train")]
    assert min(norms) < clip < max(norms)

    validations = metrics("run", "valid")
    assert [row["step"] for row in validations] == [0, 2, 4, 6, 8, 9]
    for row in validations:
        assert_row(row, reference(task, history[row["step"]], SPLITS["valid"][:]))
        assert row.get("in_order", 1) == 1
    best = min(validations, key=lambda row: row["loss"])["step"]
    assert manifest("run")["kept"] == {"best": best}
    torch.testing.assert_close(result.model.state_dict(), history[best].state_dict(), rtol=1e-9, atol=0)
    (test,) = metrics("run", "test")
    assert_row(test, {"checkpoint": best, **reference(task, history[best], SPLITS["test"][:])})


@pytest.mark.slow
def test_the_test_split_is_scored_with_the_best_weights():
    longer = onward.train(Toy(peak=7), dir="longer", epochs=3, checkpoint={"keep": 1})
    ended_there = onward.train(Toy(peak=7), dir="ended there", epochs=1)

    assert (longer.step, ended_there.step) == (21, 7)
    assert longer.scores == ended_there.scores
    assert metrics("longer", "test") == [
        {"step": 21, "split": "test", "checkpoint": 7, **longer.scores["test"]}
    ]
    assert torch.equal(longer.model[0].weight, ended_there.model[0].weight)
    assert not longer.model.training
    assert tensors("longer", 21) != tensors("longer", 7)


def test_validation_does_not_change_training():
    onward.train(Toy(), dir="often", epochs=1, eval={"every": 1})
    result = onward.train(Toy(editions={"valid": None, "test": None}), dir="never", epochs=1)

    assert tensors("often") == tensors("never")
    assert result.scores == {}


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.unlink()], ids=["flipped", "lost"])
def test_a_damaged_best_checkpoint_costs_the_test_scores_and_nothing_else(damage):
    weights = checkpoint("run", 7) / "model.safetensors"
    backup = []

    class Unlucky(Toy):
        def metrics(self, outputs):
            if onward.now().step == 14:
                backup.append(weights.read_bytes())
                damage(weights)
            return super().metrics(outputs)

    with failing(r"(?s)best checkpoint \(step 7\) is damaged.*--checkpoint last"):
        onward.train(Unlucky(peak=7), dir="run", epochs=2)
    assert manifest("run")["progress"]["ended"]
    assert not status("run")["finished"]  # while the log lacks its last row
    assert metrics("run", "test") == []

    weights.write_bytes(backup[0])
    onward.train(Unlucky(peak=7), dir="run", epochs=2)
    assert len(metrics("run", "test")) == 1
    assert status("run")["finished"]

    damage(weights)
    before = contents("run")
    with failing("damaged"):
        onward.train(Unlucky(peak=7), dir="run", epochs=2)
    assert contents("run") == before


def test_a_count_without_a_term_is_refused():
    class Misnamed(Masked):
        def counts(self, batch):
            return {"tokens": 5}

    with pytest.raises(OnwardError, match=r"counts 'tokens', but Misnamed\.loss\(\) gives no term"):
        onward.train(Misnamed(), dir="run", steps=1)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_step_with_nothing_to_learn_from_leaves_the_weights(precision):
    class Idle(Plain):
        def objective(self, *batch):
            return torch.zeros(())

    result = onward.train(Idle(), dir="run", steps=2, precision=precision)

    assert torch.equal(result.model.weight, new_model().weight)


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("min", ["loss", "val_loss", "klLoss", "top1_error", "bits_per_dim", "RMSE", "perplexity", "wer"]),
        ("max", ["accuracy", "f1_macro", "terrain_iou", "gloss_accuracy", "rabbits_found", "answer_f1"]),
    ],
)
def test_a_scores_name_tells_which_way_is_better(mode, names):
    assert {name: internals.better_direction(name) for name in names} == dict.fromkeys(names, mode)


def test_a_score_that_is_not_a_number_is_never_the_best():
    class Undefined(Toy):
        def metrics(self, outputs):
            return {"closeness": {7: 2, 14: 1}.get(onward.now().step, math.nan)}

    onward.train(Undefined(), dir="run", epochs=3, eval={"mode": "min"})

    assert manifest("run")["kept"] == {"best": 14}

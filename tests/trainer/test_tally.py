import math
from dataclasses import dataclass

import torch

import onward
from runs import metrics


@dataclass
class Counted(onward.Task):
    """Each example is its own count of the term `a`, and no validation example counts for `b`."""

    valid: tuple[int, ...]

    def model(self):
        return torch.nn.Linear(1, 1)

    def data(self, split):
        return {"train": torch.ones(2), "valid": torch.tensor(self.valid), "test": None}[split]

    def counts(self, batch):
        return {"a": int(batch.sum()), "b": 0}

    def loss(self, model, batch):
        nothing = 0 * model.weight.sum()
        return onward.Loss({"a": nothing + 3 * batch.sum(), "b": nothing})


def test_a_term_that_counts_nothing_has_no_mean_and_a_loss_of_only_such_terms_is_nan():
    def scores(folder, *valid):
        onward.train(Counted(valid), dir=folder, steps=1, batch_size=1, threads=1)
        return metrics(folder, "valid")[-1]

    some = scores("some", 2, 0)

    assert (some["loss"], some["a"]) == (3, 3) and math.isnan(float(some["b"]))
    assert math.isnan(float(scores("none", 0)["loss"]))

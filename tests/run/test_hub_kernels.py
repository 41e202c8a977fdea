"""transformers chooses kernels at each train() and eval(). Here a local layer stands in for the Hub's."""

import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

import onward
from processes import call
from recipes.tiny_gpt import make_tiny_gpt
from runs import metrics

kernels = pytest.importorskip("kernels")
TOKENS = torch.arange(32).reshape(4, 8)


class Doubling(nn.Module):
    def forward(self, hidden_states):
        return 2 * hidden_states


class Repository:
    def load(self):
        return Doubling


def pretrained():
    """As on a GPU, which has other kernels than the CPU that the model was loaded on."""
    from transformers import AutoModelForCausalLM
    from transformers.integrations import hub_kernels

    model = AutoModelForCausalLM.from_pretrained("tiny")
    mapping = {"RMSNorm": {"cpu": {kernels.Mode.INFERENCE: Repository()}}}
    hub_kernels.register_kernel_mapping_transformers = lambda: kernels.register_kernel_mapping(mapping)
    return model.train()


def loss_of(model, tokens=TOKENS):
    return model(tokens, labels=tokens).loss


@dataclass
class Language(onward.Task):
    def model(self):
        return pretrained()

    def data(self, split):
        return TOKENS if split != "test" else None

    def loss(self, model, batch):
        return loss_of(model, batch)


@pytest.mark.slow
def test_eval_swaps_no_kernel_in_an_own_loop_the_trainer_or_a_loaded_model():
    def losses():
        make_tiny_gpt("tiny", "llama")
        plain, tracked = pretrained(), pretrained()
        onward.Run("own", model=tracked).close()
        onward.train(Language(), dir="run", steps=1, batch_size=4, threads=1, optimizer={"lr": 0})
        Path("task.py").write_text("from __main__ import Language")
        sys.modules["__main__"].Language = Language
        loaded = onward.load("run", task={"name": "task.py:Language"})
        return [loss_of(model).item() for model in (plain, tracked.eval(), loaded)], loss_of(
            plain.eval()
        ).item()

    (own, *others), swapped = call(losses).ok().value

    assert swapped != own
    assert [*others, metrics("run", "valid")[-1]["loss"]] == [own] * 3

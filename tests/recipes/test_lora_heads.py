"""LoRA under a classifier's head. test_gpt_chat.py has it for language models."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import onward
from commands import cli
from recipes.tiny_gpt import make_tiny_gpt, write_table
from runs import manifest
from tiny_encoder import make_tiny_encoder

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.slow


def train_and_export(recipe, **task):
    """The run, its adapter and its merged model must predict alike, and a checkpoint hold no base weight."""
    task |= {"train": write_table(), "text": "b", "lora": {"rank": 2}, "valid_size": 0}
    model = onward.train(recipe, task=task, dir="run", steps=4, optimizer={"lr": 0.02}).model
    cli("export", "run", "--out", "adapter")
    cli("export", "run", "--out", "merged", "--merge")
    chances = []
    for source in ("run", "adapter", "merged"):
        cli("predict", source, "rows.csv", "--out", f"{source}.jsonl")
        chances.append([json.loads(line)["p/1"] for line in Path(f"{source}.jsonl").read_text().splitlines()])

    assert chances[1] == chances[0] == pytest.approx(chances[2], abs=1e-5)
    stored = {name for name, entry in manifest("run")["objects"]["model"]["tensors"].items() if entry["file"]}
    assert stored == {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    return model, {name for name in stored if ".lora_" not in name}


def test_classify_trains_an_adapter_and_its_head_which_peft_and_transformers_load():
    trained, head = train_and_export("classify", model=make_tiny_encoder("tiny"))

    load, tokens = transformers.AutoModelForSequenceClassification.from_pretrained, torch.arange(5, 12)[None]
    assert "classifier.weight" in head
    for model in (peft.PeftModel.from_pretrained(load("tiny"), "adapter"), load("merged")):
        torch.testing.assert_close(model(tokens).logits, trained(tokens).logits, atol=1e-5, rtol=1e-4)


def test_gpt_trains_an_adapter_and_its_head():
    _, head = train_and_export(
        "gpt", mode="classification", model=make_tiny_gpt("tiny", "llama"), probabilities=True
    )

    assert head == {"head.weight", "head.bias"}

"""What the tests of the translate recipe share."""

import json
import random
from pathlib import Path

import torch

from commands import recipe

Translate = recipe("translate")
WORDS = ["eins", "zwei", "drei", "vier", "f\u00fcnf", "sechs", "sieben", "acht"]
TINY = {
    "tokens": "words",
    "width": 16,
    "heads": 2,
    "feed_forward": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
}
MODELS = {
    "transformer": {},
    "lstm": {"architecture": "lstm"},
    "hybrid": {"architecture": "hybrid", "attention": "mlp", "norm_first": False},
    "transformer-characters": {"characters": "cnn"},
    "lstm-characters": {"architecture": "lstm", "characters": "lstm"},
}


def write_pairs(name="train", count=40, words=WORDS):
    """The target is the source in capitals."""
    chance = random.Random(name)
    lines = "".join(" ".join(chance.choices(words, k=chance.randint(1, 6))) + "\n" for _ in range(count))
    return write(name, lines, lines.upper())


def write(name, source, target):
    paths = [Path(f"{name}.de"), Path(f"{name}.en")]
    for path, text in zip(paths, (source, target), strict=True):
        path.write_bytes(text.encode())
    return paths


def translate(train=None, **settings):
    return Translate(train or write_pairs(), **TINY | {"dropout": 0.0} | settings)


def arguments(**settings):
    files = {"train": ["train.de", "train.en"], "valid": ["valid.de", "valid.en"]}
    unused = ("heads", "feed_forward") if settings.get("architecture") == "lstm" else ()
    given = (files | {key: value for key, value in TINY.items() if key not in unused} | settings).items()
    return ["translate", *(f"task.{key}={json.dumps(value)}" for key, value in given), "threads=1"]


def lively_model(task, seed=0):
    """In float64, with weights large enough for the source to matter."""
    torch.manual_seed(seed)
    model = task.model().double().eval()
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.4)
    return model


def batch_of(task, rows):
    data = task.data("train")
    return task.collate([data[row] for row in rows])

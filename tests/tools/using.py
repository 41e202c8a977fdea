"""Tasks for the tests that use a trained model. `Words` needs its own file to build the model."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import onward
from trainer.toy import Toy


class Timed(Toy):
    def metrics(self, outputs):
        return {**super().metrics(outputs), "epoch": onward.now().epoch, "threads": torch.get_num_threads()}


@dataclass
class Words(onward.Task):
    """Is a word's length even?"""

    train: Path = Path("words.txt")
    valid: Path = Path("words.txt")
    streams: bool = False

    defaults: ClassVar = {"steps": 4, "batch_size": 4, "threads": 1, "optimizer": {"lr": 0.05}}
    letters = None

    def model(self):
        print("building")
        return nn.ModuleDict({"encoder": nn.Embedding(len(self.letters) + 1, 3), "head": nn.Linear(3, 2)})

    def data(self, split):
        if split == "train":
            self.letters = "".join(sorted(set(self.train.read_text()) - {"\n"}))
        return None if split == "test" else getattr(self, split).read_text().splitlines()

    def lengths(self, dataset):
        return [len(word) for word in dataset]

    def collate(self, words):
        ids = [torch.tensor([self.letters.find(letter) + 1 for letter in word]) for word in words]
        return words, pad_sequence(ids, batch_first=True)

    def loss(self, model, batch):
        words, ids = batch
        labels = torch.tensor([len(word) % 2 for word in words])
        return nn.functional.cross_entropy(model.head(model.encoder(ids).mean(1)), labels)

    def inputs(self, path):
        words = path.read_text().splitlines()
        return Stream(words) if self.streams else words

    def predict(self, model, batch):
        words, ids = batch
        if "!" in words:
            return {"word": words[1:]}
        return {"word": words, "noise": torch.rand(len(words)), "embedding": model.encoder(ids).mean(1)}

    def export(self, folder):
        (folder / "letters.txt").write_text(self.letters)

    def reopen(self, folder):
        self.letters = (folder / "letters.txt").read_text()


class Stream:
    def __init__(self, words):
        self._words = words

    def __iter__(self):
        return iter(self._words)


WORDS = ["abcab"[: 1 + n * 3 % 5] + "d" * (n % 3) for n in range(18)]


def train_words(folder, **settings):
    Path("words.txt").write_text("\n".join(WORDS))
    return onward.train(Words(), dir=folder, **settings)


def assert_same_weights(a, b):
    torch.testing.assert_close(dict(a.state_dict()), dict(b.state_dict()), rtol=0, atol=0)

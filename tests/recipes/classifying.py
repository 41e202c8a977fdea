"""What the tests of the classify recipe share."""

import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from onward import OnwardError

WORDS = ["the", "film", "good", "bad", "very", "not", "is", "it", "was", "this", "a"]


def write_vectors(path, words=WORDS, width=5):
    rows = np.random.default_rng(0).normal(size=(len(words), width)).round(3)
    lines = [" ".join([word, *map(str, row)]) for word, row in zip(words, rows, strict=True)]
    path.write_text("\n".join([f"{len(words)} {width}", *lines, ""]), encoding="utf-8")
    return path


def whole_batch(task):
    return task.collate(list(task.data("train")))


def logits_of(task, model, batch):
    return task.loss(model.eval(), batch).outputs["logits"]


def export(task, model, folder):
    folder.mkdir()
    task.export(folder)
    save_file(model.state_dict(), folder / "model.safetensors")
    return folder


def reopened_model(task, folder):
    """From a copy of the folder that does not last."""
    with tempfile.TemporaryDirectory() as scratch:
        task.reopen(shutil.copytree(folder, Path(scratch) / "copy"))
    model = task.model()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model.eval()


def refusal(message):
    return pytest.raises(OnwardError, match=re.escape(message))

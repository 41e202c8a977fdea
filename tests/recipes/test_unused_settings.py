"""A recipe's setting that has no effect is refused by name, before the run folder is made."""

from pathlib import Path

import numpy as np
import pytest

import onward
from recipes.classifying import refusal
from recipes.tiny_gpt import make_tiny_gpt, write_table, write_text

pytestmark = pytest.mark.slow


def gpt(is_tuned=False):
    if is_tuned:
        model = make_tiny_gpt("tiny")
        return {"train": str(write_table()), "model": model, "mode": "classification", "text": "a"}
    return {"train": str(write_text()), "layers": 1, "width": 8, "vocabulary": 280}


def glow(sides=2):
    np.save("a.npy", np.random.default_rng(0).integers(255, size=(12, *[4] * sides), dtype=np.uint8))
    return {"train": "a.npy", "levels": 1, "depth": 1, "width": 4, "volumes": sides == 3}


def spectrogram():
    for number, samples in enumerate(np.random.default_rng(0).normal(size=(8, 400))):
        Path(f"eeg/{number % 2}").mkdir(parents=True, exist_ok=True)
        np.save(f"eeg/{number % 2}/{number}.npy", samples)
    sizes = {"layers": 1, "width": 8, "heads": 2, "feed_forward": 8}
    return {"train": "eeg", "rate": 100, "window": 2, "segment": 16, "hop": 4, "bins": 6, **sizes}


def ehr():
    codes = np.random.default_rng(0).integers(12, size=(60, 4))
    rows = [f"p{patient},C{code},{visit}\n" for (patient, visit), code in np.ndenumerate(codes)]
    Path("events.csv").write_text("".join(["patient,code,visit\n", *rows]))
    return {"train": "events.csv", "layers": 1, "width": 8, "heads": 2}


@pytest.mark.parametrize(
    ("recipe", "given", "used", "unused"),
    [
        (gpt, [], {}, {"transfer": 1, "labels": "none.txt", "train_size": 3, "passes": 2, "lm_weight": 0}),
        (gpt, [True], {}, {"layers": 2, "width": 7, "vocabulary": 300}),
        (glow, [], {}, {"latent_weight": 2, "side": "b", "label_loss": "l1", "input_labels": "none.txt"}),
        (glow, [3], {}, {"size": 8, "colour": True}),
        (spectrogram, [], {}, {"classes": {"a": ["b"]}, "orders": [2, 3], "at_events": True}),
        (spectrogram, [], {"mode": "finetune"}, {"mask_rate": 0.5}),
        (spectrogram, [], {"transform": "superlet", "max_frequency": 20}, {"segment": 16}),
        (ehr, [], {}, {"label": "dead", "types": "none.types"}),
        (ehr, [], {"outcome": ["C3"]}, {"mask_rate": 0.5}),
    ],
)
def test_each_setting_that_has_no_effect_is_named(recipe, given, used, unused):
    with refusal("has no effect") as caught:
        onward.train(recipe.__name__, task=recipe(*given) | used | unused, dir="run", steps=1, threads=1)

    named = {line.split()[0] for line in str(caught.value).splitlines() if "has no effect" in line}
    assert named == {f"task.{name}" for name in unused}
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("gpt", {"text": "sentence"}, "task.text and task.label would have no effect"),
        ("glow", {"volumes": True, "augment": "shift"}, "task.augment is for images"),
    ],
)
def test_a_setting_that_would_misread_the_data_is_refused_before_any_is_read(recipe, settings, message):
    with refusal(message):
        onward.train(recipe, task={"train": "missing", **settings}, dir="run")

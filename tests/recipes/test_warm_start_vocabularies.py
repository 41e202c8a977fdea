"""Weights with a row for each token or class go only to a model in which the ids mean the same."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import save_file

from commands import cli, recipe
from onward import OnwardError, train
from onward.trainer.warm_start.loading import warm_start
from onward.trainer.warm_start.settings import InitSettings
from recipes.classifying import WORDS, write_vectors
from recipes.tiny_gpt import make_tiny_gpt
from recipes.translating import translate, write
from runs import starts
from tiny_encoder import make_tiny_encoder

Classify = recipe("classify")
Ehr = recipe("ehr")
Glow = recipe("glow")
Gpt = recipe("gpt")
Spectrogram = recipe("spectrogram")


def saved(name, text):
    Path(name).write_text(text)
    return Path(name)


def labelled(is_other=False):
    return saved("a.csv", f"text,label\ngood,{'maybe' if is_other else 'yes'}\nbad,no\n")


def gpt_tokens(is_other):
    text = saved("a.txt", ("low lower " if is_other else "new newer ") * 20)
    return Gpt(text, layers=1, width=8, heads=2, vocabulary=260, context=8, sample_length=1)


def gpt_classes(is_other):
    return Gpt(
        labelled(is_other), valid=Path("a.csv"), mode="classification", pretrained=make_tiny_gpt("gpt")
    )


def encoder_tokens(is_other, **settings):
    file = make_tiny_encoder(Path("bert")) / "tokenizer.json"
    if is_other:
        tokenizer = json.loads(file.read_text())
        ids = tokenizer["model"]["vocab"]
        ids["good"], ids["bad"] = ids["bad"], ids["good"]
        file.write_text(json.dumps(tokenizer))
    return Classify(labelled(), pretrained="bert", **settings)


def lstm_tokens(is_other):
    return encoder_tokens(is_other, lstm={"width": 4})


def encoder_classes(is_other):
    return Classify(labelled(is_other), pretrained=str(make_tiny_encoder("bert")))


def vector_words(is_other):
    return Classify(labelled(), vectors=write_vectors(Path("a.vec"), WORDS[:: -1 if is_other else 1]))


def lstm_classes(is_other):
    return Classify(labelled(is_other), vectors=write_vectors(Path("a.vec")))


def target_words(is_other):
    return translate(
        write("a", "eins zwei\n", "two one\n" if is_other else "one two\n"), shared_vocabulary=False
    )


def ehr_codes(is_other):
    rows = (f"p{n},{code},2020-01-01\n" for n in range(30) for code in ("AC" if is_other else "AB"))
    return Ehr(saved("a.csv", "patient,code,date\n" + "".join(rows)), layers=1, heads=2, width=8)


def glow_classes(is_other):
    images = np.random.default_rng(0).integers(256, size=(4, 4, 4), dtype=np.uint8)
    np.savez("a.npz", images=images, labels=np.arange(4) % 2 + is_other)
    return Glow("a.npz", condition="class", levels=1, depth=1, width=4, valid_size=0)


def spectrogram_classes(is_other):
    for number, name in enumerate(["a", "c" if is_other else "b"]):
        (folder := Path(f"data{is_other}", name)).mkdir(parents=True, exist_ok=True)
        np.save(folder / "0.npy", np.random.default_rng(number).normal(size=512))
    signal = {"rate": 128, "window": 1, "segment": 16, "hop": 8, "bins": 8, "trim": 1}
    sizes = {"layers": 1, "width": 8, "heads": 2, "valid_size": 0, "test_size": 0}
    return Spectrogram(folder.parent, mode="finetune", **signal, **sizes)


@pytest.mark.parametrize(
    ("make", "noun", "tensors"),
    [
        (gpt_tokens, "tokens", "lm_head.*, transformer.wte.*"),
        (gpt_classes, "classes", "head.*"),
        (encoder_tokens, "tokens", "bert.embeddings.word_embeddings.*"),
        (encoder_classes, "classes", "classifier.*"),
        (lstm_tokens, "tokens", "body.encoder.embeddings.word_embeddings.*"),
        (lstm_classes, "classes", "classifier.*"),
        (vector_words, "words", "body.encoder.*"),
        (target_words, "tokens", "members.0.target_words.*, vocabularies"),
        (
            ehr_codes,
            "codes",
            "bert.embeddings.word_embeddings.*, cls.predictions.bias, cls.predictions.decoder.*",
        ),
        (glow_classes, "classes", "classifier.*, of_class.*"),
        (spectrogram_classes, "classes", "classifier.*"),
    ],
)
def test_other_ids_are_refused_until_the_tensors_that_are_named_are_skipped(make, noun, tensors):
    def start(task, source="source", **settings):
        return warm_start(
            task.model(), [InitSettings.model_validate({"from": source} | settings)], task
        ).report

    first = make(False)
    Path("source").mkdir()
    save_file(
        {key: value.clone() for key, value in first.model().state_dict().items()}, "source/model.safetensors"
    )
    first.export(Path("source"))
    assert "fresh" not in start(first)

    other = make(True)
    with pytest.raises(OnwardError, match=f"ids stand for other {noun} there") as refusal:
        start(other, "source/model.safetensors")
    named = re.search(r"init\.skip: (.*)\.$", str(refusal.value))[1].split(", ")
    assert ", ".join(sorted(named)) == tensors
    assert "fresh" in start(other, skip=named)


@pytest.mark.slow
def test_runs_and_partial_exports_are_checked_but_a_run_that_has_begun_goes_on():
    settings = {"threads": 1, "freeze": ["transformer.wte"], "checkpoint": {"leave_out_frozen": True}}
    train(gpt_tokens(False), dir="first", steps=1, threads=1)
    cli("export", "first", "--out", "part", "--only=transformer.*")

    for source in ("first", "part"):
        with pytest.raises(OnwardError, match="To keep its tokenizer"):
            train(gpt_tokens(True), dir="second", steps=1, init=source, **settings)
    assert not Path("second").exists()

    Path("part/assets").rename("hidden")  # as when nothing was checked
    train(gpt_tokens(True), dir="second", steps=1, init="part", schedule={"name": "constant"}, **settings)
    Path("hidden").rename("part/assets")
    train("second", steps=2, accept_changes=True)
    assert starts("second") == [0, 1]

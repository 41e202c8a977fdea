import csv
import dataclasses
import gzip
import json
import math
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional

from commands import recipe
from onward import OnwardError
from onward.recipes.classify.encoder import Encoder
from onward.recipes.classify.losses import class_weights, class_weights_on, example_losses
from onward.recipes.classify.rows import read_rows, read_texts
from onward.recipes.common.cache import cached_arrays
from recipes.classifying import export, logits_of, refusal, reopened_model, whole_batch, write_vectors
from runs import DATA, needs_data
from tiny_encoder import make_tiny_encoder

Classify = recipe("classify")
TEXTS = ["good", "this film was very bad", "it is not a good film", "the film"]
SINGLE = ["joy", "anger", "anger", "calm"]
MULTI = ["joy", "anger,joy", "anger", "anger,calm"]
both_kinds = pytest.mark.parametrize("cells", [SINGLE, MULTI], ids=["single", "multi"])


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return make_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def encoder_copy(encoder, tmp_path):
    return shutil.copytree(encoder, tmp_path / "copy")


@pytest.fixture
def classify(tmp_path, encoder):
    """Makes a task from label cells, and from label names if any are given."""

    def make(
        cells=SINGLE, *, valid=None, names=None, texts=TEXTS, file="train.csv", model=encoder, **settings
    ):
        if valid:
            settings["valid"] = write_table(tmp_path / "valid.csv", texts, valid)
        if names:
            settings["labels"] = tmp_path / "labels.txt"
            settings["labels"].write_text("\n".join(names))
        return Classify(train=write_table(tmp_path / file, texts, cells), pretrained=str(model), **settings)

    return make


@pytest.fixture
def tokenised(monkeypatch):
    """Gains an entry whenever texts are really tokenised."""
    calls, tokenise = [], Encoder._tokenise
    monkeypatch.setattr(
        Encoder, "_tokenise", lambda self, texts: calls.append(texts) or tokenise(self, texts)
    )
    return calls


def write_table(path, texts, cells):
    rows = [{"text": texts[index % len(texts)], "label": cell} for index, cell in enumerate(cells)]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return path
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding="utf-8", newline="") as file:
        if ".jsonl" in path.suffixes:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(
                file, ["text", "label"], delimiter="\t" if ".tsv" in path.suffixes else ","
            )
            writer.writeheader()
            writer.writerows(rows)
    return path


def labels_of(task, split="train"):
    """Each row's label names: one for single-label, a list for multi-label."""
    names, targets = task._classes.names, task.data(split).targets
    return [names[row] if row.ndim == 0 else [names[index] for index in row.nonzero()[0]] for row in targets]


# Settings


def test_the_printed_config_shows_every_setting_and_its_default():
    shown = yaml.safe_load((files("onward.recipes.classify") / "init.yaml").read_text())["task"]
    defaults = {f.metadata.get("setting", f.name): f.default for f in dataclasses.fields(Classify)}
    defaults["valid_size"] = Classify(train=Path("absent.csv")).valid_size
    assert shown == {**defaults, "name": "classify", "train": "train.csv", "valid": "valid.csv"}


def test_making_the_task_reads_nothing():
    task = Classify(train=Path("absent.csv"), pretrained="./absent")
    assert task.pretrained == "./absent"
    assert task.data("test") is None


def test_the_task_can_be_sent_to_a_loader_worker(classify):
    task = classify()
    expected = whole_batch(task)
    torch.testing.assert_close(whole_batch(pickle.loads(pickle.dumps(task))), expected)


# Labels


@pytest.mark.parametrize(
    ("cells", "settings", "names", "ids"),
    [
        (["b", " a ", "C"], {}, ["a", "b", "C"], [1, 0, 2]),
        (["yes", "Yes", "yes", "no"], {}, ["no", "yes"], [1, 1, 1, 0]),
        (["10", "2.0", "2", "-1"], {}, ["-1", "2", "10"], [2, 1, 1, 0]),
        ([1.0, 0, 1], {"file": "train.jsonl"}, ["0", "1"], [1, 0, 1]),
        ([True, False, "TRUE", True], {"file": "train.jsonl"}, ["False", "True"], [1, 0, 1, 1]),
        (["\xe9", "e\u0301", "\xe9", "f"], {}, ["f", "\xe9"], [1, 1, 1, 0]),
        (["a b", "a\xa0b", "a b", "1", "\uff11", "1"], {}, ["1", "a b"], [1, 1, 1, 0, 0, 0]),
        (["NA", "null", "None", '"', "=1"], {}, ['"', "=1", "NA", "None", "null"], [2, 4, 3, 0, 1]),
        (["R|D", "R", "9" * 5000], {}, ["9" * 5000, "R", "R|D"], [2, 1, 0]),
        (["007", "7"], {}, ["7", "007"], [1, 0]),
        (["[none]", "some"], {}, ["[none]", "some"], [0, 1]),
        (["Arts, Culture", "Sport"], {"multi_label": False}, ["Arts, Culture", "Sport"], [0, 1]),
        (["Arts, Culture", "0"], {"names": ["Sport", "Arts, Culture"]}, ["Sport", "Arts, Culture"], [1, 0]),
        (["1", "Z", "2.0"], {"names": ["z", "y", "x"]}, ["z", "y", "x"], [1, 0, 2]),
        (["1", "3"], {"names": ["1", "2", "3"]}, ["1", "2", "3"], [0, 2]),
        (["True", "False"], {"names": ["ham", "spam"]}, ["ham", "spam"], [1, 0]),
        (["us", "US"], {"names": ["US", "us"]}, ["US", "us"], [1, 0]),
    ],
)
def test_single_labels_are_read_as_meant(classify, cells, settings, names, ids):
    task = classify(cells, **settings)
    assert task.data("train").targets.tolist() == ids
    assert task._classes.names == names


@pytest.mark.parametrize(
    ("file", "cells"),
    [
        ("train.csv", ["b, a", "a", ""]),
        ("train.csv", ["['b', 'a']", '["a"]', "[]"]),
        ("train.csv", ["['b' 'a']", "['a']", "[]"]),
        ("train.csv", ["[1 0]", "[0]", "[]"]),
        ("train.jsonl", [["b", "a"], "a", None]),
        ("train.parquet", [[1, 0], [0], []]),
    ],
)
def test_several_labels_are_read_as_meant(classify, file, cells):
    assert labels_of(classify(cells, file=file, names=["a", "b"])) == [["a", "b"], ["a"], []]


def test_the_label_file_and_the_groups_are_in_the_encoding_that_the_setting_names():
    Path("train.csv").write_text("text,label\ngood,1\nbad,0\n")
    Path("labels.txt").write_bytes("calm\r\nf\xe2ch\xe9\r\n".encode("cp1252"))
    Path("groups.json").write_bytes('{\n"\xe9nerv\xe9": [1]}'.encode("cp1252"))
    given = {"train": Path("train.csv"), "vectors": write_vectors(Path("a.vec"))}

    for file in ({"labels": Path("labels.txt")}, {"groups": Path("groups.json")}):
        with pytest.raises(OnwardError, match=r"line 2 is not utf-8 text.*task\.encoding"):
            Classify(**given, **file).data("train")
    task = Classify(**given, labels=Path("labels.txt"), groups=Path("groups.json"), encoding="cp1252")
    assert labels_of(task) == ["\xe9nerv\xe9", "calm"]


def test_validation_data_uses_the_training_datas_classes(classify):
    assert labels_of(classify(MULTI, valid=["JOY", "calm"]), "valid") == [["joy"], ["calm"]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"valid": ["joy", "angr"]},
            "line 3: the label 'angr' is not in the training data. Did you mean anger?",
        ),
        ({"names": ["joy", "anger", "calmm"]}, "labels.txt. Did you mean calmm?"),
        ({"cells": ["1", "2"], "names": ["a", "b"]}, "numbered from 0 to 1"),
        ({"cells": ["0", "1"], "names": ["1", "2"]}, "train.csv, line 2: the label '0' is not in"),
        ({"cells": ["a", "", "b"]}, "train.csv, line 3: the label is empty"),
        ({"cells": ["", ""]}, "has no labels"),
        ({"cells": ["a", "a"]}, "only one label"),
        ({"cells": []}, "train.csv has no rows"),
        ({"valid": ["joy,calm"]}, "valid.csv, line 2: there are 2 labels"),
        ({"cells": ["Arts, Culture", "Sport"]}, "could be several labels or one"),
        ({"cells": ["a", "b", "a; b"]}, "line 4: 'a; b' looks like several labels"),
        ({"cells": ["a", "b" * 100_001]}, "line 3: the label is longer than the limit"),
        ({"cells": ["[1, 0, 1]", "[0, 1, 0]"]}, "one flag per class"),
        ({"cells": ["1", "0.25"]}, "line 3: the label 0.25 looks like a score"),
        ({"cells": range(60)}, "Does task.label name the right column?"),
        ({"cells": [{"a": 1}], "file": "train.jsonl"}, "is not a label"),
        ({"names": ["joy", "", "calm"]}, "labels.txt, line 2 is empty"),
        ({"names": ["joy", "calm", "joy"]}, "line 3: 'joy' is already on line 1"),
        ({"labels": Path("absent.txt")}, "absent.txt cannot be read"),
        ({"texts": ["good", " "]}, "train.csv, line 3: the text is empty"),
        ({"texts": [["good"]], "file": "train.jsonl"}, "should be text"),
        ({"text": "txt"}, "Did you mean text?"),
        ({"text": ["a", "b", "c"]}, "Name one column, or two"),
        ({"text": "label"}, "both name the column"),
        ({"test": Path("absent.csv")}, "absent.csv does not exist"),
        ({"max_length": 129}, "at most 128 tokens"),
        ({"max_length": 2}, "at least 3"),
        ({"model": "./absent"}, "./absent is not a folder"),
    ],
)
def test_bad_input_is_refused_with_its_place_and_cause(classify, settings, message):
    with refusal(message):
        task = classify(**settings)
        for split in ("train", "valid", "test"):
            task.data(split)


@pytest.mark.parametrize(
    ("cells", "shown"),
    [(["1", "A", "b"], ["b", "a", "b"]), (['"1,a"', "", "b"], ["a, b", "(no label)", "b"])],
)
def test_an_example_is_described_by_its_real_line_its_classes_and_its_text(cells, shown, monkeypatch):
    content = 'Title\n\nbefore,text,label\nx,"Two\nlines",{}\n\ny,NA,{}\n,good,{}\n'
    Path("train.csv").write_text(content.format(*cells))
    Path("labels.txt").write_text("a\nb\n")
    files = {
        "train": Path("train.csv"),
        "labels": Path("labels.txt"),
        "vectors": write_vectors(Path("a.vec")),
    }
    reads = Mock(wraps=read_rows)
    monkeypatch.setattr("onward.recipes.classify.read_rows", reads)

    data = Classify(**files, text=["before", "text"]).data("train")

    assert reads.call_count == 1
    assert [data.describe(index) for index in range(3)] == [
        f"train.csv, line 4: {shown[0]}: x | Two\nlines",
        f"train.csv, line 7: {shown[1]}: y | NA",
        f"train.csv, line 8: {shown[2]}:  | good",
    ]
    assert reads.call_count == 2


# Groups


def groups(content):
    Path("groups.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return Path("groups.json")


def test_groups_come_first_and_other_labels_stay_apart(classify):
    task = classify(MULTI, groups=groups({"strong": ["Joy", "anger"]}))
    assert task._classes.names == ["strong", "calm"]
    assert labels_of(task) == [["strong"], ["strong"], ["strong"], ["strong", "calm"]]


def test_groups_take_line_numbers_and_may_leave_one_class_to_a_row(classify):
    joined = groups({"up": [0, "c"], "b": ["b"]})
    task = classify(["0,2", "1", "3"], names=["a", "b", "c", "d"], groups=joined, multi_label=False)
    assert labels_of(task) == ["up", "b", "d"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"up": ["jyo"]}, "groups.json: the label 'jyo' is not in the training data. Did you mean joy?"),
        ({"up": ["joy"], "down": ["joy"]}, "'joy' is in both 'up' and 'down'"),
        ({"calm": ["joy"]}, "has the name of a label that is in no group"),
        ({"all": ["joy", "calm", "anger"]}, "puts every label in one group"),
        ({"joy": "up"}, "needs a name and a list of labels"),
        ('{"up": ["joy"], "up": ["calm"]}', "'up' is there 2 times"),
        ('{\n"up": [joy]}', "groups.json, line 2"),
        (["joy"], "holds no groups"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_groups_file_is_refused(classify, content, message):
    with refusal(message):
        classify(groups=groups(content)).data("train")


# Tokens, fingerprints and the cache


def test_a_batch_is_what_the_tokenizer_makes_of_the_pairs(tmp_path, encoder):
    path = tmp_path / "pairs.csv"
    path.write_text("a,b,label\ngood,bad film,x\nit is not a very good film,this was the film,y\n")
    task = Classify(train=path, pretrained=str(encoder), text=["a", "b"], max_length=9)

    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    pairs = ["good", "it is not a very good film"], ["bad film", "this was the film"]
    expected = tokenizer(*pairs, padding=True, truncation=True, max_length=9, return_tensors="pt")
    torch.testing.assert_close(whole_batch(task), {**expected, "labels": torch.tensor([0, 1])})
    assert task.lengths(task.data("train")) == [6, 9]


def test_a_long_text_is_cut_and_a_number_is_text(classify):
    task = classify(texts=["good " * 500, 42], file="train.jsonl")
    assert logits_of(task, task.model(), whole_batch(task)).isfinite().all()
    assert max(task.lengths(task.data("train"))) == 128


def test_the_fingerprint_follows_the_content_and_not_the_file(classify):
    def fingerprint(*cells, **settings):
        return classify(*cells, **settings).data("train").fingerprint

    same = {fingerprint(file=file) for file in ("a.csv", "b.tsv.gz", "c.jsonl", "d.parquet")}
    changed = {fingerprint(SINGLE[::-1]), fingerprint(texts=TEXTS[::-1]), fingerprint(max_length=4)}
    assert len(same) == 1
    assert len(same | changed) == 4


def test_a_restart_does_not_tokenise_again(classify, tokenised):
    first, second = (classify(valid=["joy"]) for _ in range(2))
    fingerprints = [first.data(split).fingerprint for split in ("train", "valid")]
    assert len(tokenised) == 2

    assert [second.data(split).fingerprint for split in ("valid", "train")] == fingerprints[::-1]
    assert len(tokenised) == 2


def test_a_tokenizer_changed_in_place_is_not_served_old_tokens(classify, encoder_copy):
    before = classify(model=encoder_copy).data("train")
    path = encoder_copy / "tokenizer.json"
    path.write_text(path.read_text().replace('"good"', '"fine"'))
    assert classify(model=encoder_copy).data("train").fingerprint != before.fingerprint


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda entry: entry[:-4], lambda entry: entry[:-1] + b"\x7f"],
    ids=["empty", "cut", "byte"],
)
def test_a_damaged_cache_entry_is_replaced(classify, cache, tokenised, damage):
    expected = classify().data("train").fingerprint
    (entry,) = cache.glob("*/*/packed")
    entry.write_bytes(damage(entry.read_bytes()))

    assert [classify().data("train").fingerprint for _ in range(2)] == [expected] * 2
    assert len(tokenised) == 2


def test_a_cache_that_cannot_be_written_is_done_without(classify, cache):
    cache.write_text("a file where the folder should be")
    assert len(classify().data("train")) == 4


def test_writers_that_race_leave_one_whole_entry(cache):
    values = np.arange(200_000)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: cached_arrays("race", 1, lambda: {"values": values}), range(16)))
    results.append(cached_arrays("race", 1, lambda: pytest.fail("the entry was lost")))

    assert all(np.array_equal(result["values"], values) for result in results)
    assert sorted(path.name for path in cache.glob("*/*/*")) == ["index.json", "packed"]


# Loss and metrics


def test_zero_logits_give_the_loss_of_a_blind_guess():
    logits = torch.zeros(2, 5)
    assert example_losses(logits, torch.tensor([0, 3])).tolist() == pytest.approx([math.log(5)] * 2)
    assert example_losses(logits, torch.eye(2, 5).bool()).tolist() == pytest.approx([math.log(2)] * 2)


def test_sum_weights_are_scikit_learns_balanced_weights():
    ids = np.array([0, 0, 0, 0, 1, 2, 2])
    balanced = compute_class_weight("balanced", classes=np.arange(3), y=ids)
    assert class_weights("sum", torch.tensor([4.0, 1, 2])).tolist() == pytest.approx(balanced)


def test_a_class_with_no_example_keeps_the_loss_finite(classify):
    task = classify(MULTI, names=["anger", "calm", "joy", "unseen"], class_weights="sum")
    assert task.loss(task.model(), whole_batch(task)).terms["loss"].isfinite()


@pytest.mark.parametrize("training", [True, False], ids=["training", "validation"])
@both_kinds
def test_class_weights_count_in_training_only(classify, cells, training):
    task = classify(cells, class_weights="max")
    loss = task.loss(task.model().train(training), whole_batch(task))

    logits, targets = loss.outputs["logits"], loss.outputs["labels"]
    if cells is MULTI:
        weights = 1.5 - torch.tensor([3, 1, 2]) / 3 if training else None
        expected = functional.binary_cross_entropy_with_logits(logits, targets.float(), weight=weights)
    else:
        weights = torch.tensor([0.5, 1, 1])[targets] if training else 1
        expected = (weights * functional.cross_entropy(logits, targets, reduction="none")).mean()
    torch.testing.assert_close(loss.terms["loss"] / 4, expected)


def test_class_weights_go_to_a_device_once_and_still_follow_a_phase():
    device, counts = torch.device("meta"), (3.0, 1.0)
    assert class_weights_on(device, "max", counts) is class_weights_on(device, "max", counts)
    assert class_weights_on(device, "max", counts).device == device
    assert class_weights_on(device, "none", counts) is None


@both_kinds
def test_each_class_is_scored_on_request(classify, cells):
    task = classify(cells, per_class=True)
    outputs = task.loss(task.model(), whole_batch(task)).outputs
    scores, plain = task.metrics(outputs), classify(cells).metrics(outputs)

    assert (scores["support/calm"], len(scores)) == (1, len(plain) + 12)
    assert scores.items() >= plain.items()


def test_the_threshold_decides_multi_label_predictions(classify):
    outputs = {
        "logits": torch.tensor([[0.4, 0.2, 0.9]]).logit(),
        "labels": torch.tensor([[True, False, True]]),
    }
    assert classify(MULTI).metrics(outputs)["f1_micro"] == 1
    assert classify(MULTI, threshold=0.5).metrics(outputs)["f1_micro"] == pytest.approx(2 / 3)


def test_the_largest_logit_decides_single_label_predictions(classify):
    outputs = {"logits": torch.tensor([[-3.0, -1, -2], [3, 1, 2]]), "labels": torch.tensor([1, 2])}
    assert classify().metrics(outputs)["accuracy"] == 0.5


# The model


@both_kinds
def test_one_step_moves_every_tensor(classify, cells):
    task = classify(cells)
    model = task.model()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    task.loss(model, whole_batch(task)).terms["loss"].backward()
    torch.optim.AdamW(model.parameters(), weight_decay=0).step()

    still = [name for name, tensor in model.state_dict().items() if torch.equal(tensor, before[name])]
    assert [name for name in still if not name.endswith("key.bias")] == []  # softmax cancels a key's bias


def test_logits_do_not_depend_on_padding_or_neighbours(classify):
    task = classify()
    model = task.model()
    alone = torch.cat([logits_of(task, model, task.collate([example])) for example in task.data("train")])
    torch.testing.assert_close(logits_of(task, model, whole_batch(task)), alone)
    assert alone.std(dim=0).min() > 1e-4


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "xlm-roberta", "electra"])
def test_the_export_opens_in_transformers_with_the_same_logits_and_gradients(
    classify, encoder_copy, tmp_path, kind
):
    widths = {"hidden_dim": 32} if kind == "distilbert" else {"intermediate_size": 32}
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, **widths}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=128, pad_token_id=0, initializer_range=0.2, **shape
    )
    transformers.AutoModel.from_config(config).to(torch.bfloat16).save_pretrained(encoder_copy)
    task = classify(MULTI, model=encoder_copy, max_length=6)
    model = task.model().eval()
    folder = export(task, model, tmp_path / "export")

    plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt")
    expected = plain(**inputs, labels=whole_batch(task)["labels"].float())
    loss = task.loss(model, whole_batch(task))
    (expected.loss + loss.terms["loss"] / 4).backward()

    torch.testing.assert_close(loss.outputs["logits"], expected.logits)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
    assert model.dtype == torch.float32
    assert plain.config.id2label == {0: "anger", 1: "calm", 2: "joy"}
    assert plain.config.architectures == [type(model).__name__]
    assert model.base_model(**inputs).last_hidden_state.shape[1] == (6 if kind == "electra" else 1)


def test_a_new_multi_label_head_starts_at_the_training_rates(classify):
    rates = classify(MULTI).model().classifier.bias.sigmoid()
    torch.testing.assert_close(rates, (torch.tensor([3, 1, 2]) + 0.5) / 5)


@pytest.mark.parametrize(("cells", "kept"), [(MULTI, True), (["x", "y", "z"], False), (["x", "y"], False)])
def test_a_trained_head_is_kept_only_for_the_same_labels(classify, tmp_path, cells, kept):
    first = classify(MULTI)
    trained = first.model()
    model = classify(cells, model=export(first, trained, tmp_path / "export")).model()

    torch.testing.assert_close(model.bert.state_dict(), trained.bert.state_dict(), rtol=0, atol=0)
    assert torch.equal(model.classifier.weight, trained.classifier.weight) == kept


def test_loading_prints_nothing(classify, capfd, caplog, monkeypatch):
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    classify().model()
    assert capfd.readouterr() == ("", "")
    assert caplog.text == ""


def test_encoder_weights_that_do_not_load_are_refused(classify, encoder_copy):
    path = encoder_copy / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items() if ".1." not in name}, path)
    with refusal("such as bert.encoder.layer.1."):
        classify(model=encoder_copy).model()


@pytest.mark.parametrize(
    ("lost", "message"),
    [("model.*", "cannot load"), ("config.json", "cannot load"), ("tokenizer*", "has no tokenizer files")],
)
def test_an_incomplete_model_folder_is_refused(classify, encoder_copy, lost, message):
    for path in encoder_copy.glob(lost):
        path.unlink()
    with refusal(message):
        classify(model=encoder_copy).model()


def test_a_missing_extra_names_the_install_command(classify, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with refusal("[classify]"):
        classify().data("train")


# Prediction


@pytest.mark.parametrize(
    ("file", "content", "settings"),
    [
        ("in.csv", 'id,text\n1,"good, not bad"\n2,\n3,text\n', {}),
        ("in.jsonl", '{"text": "good, not bad"}\n{"text": null}\n{"text": "text"}\n', {}),
        ("in.txt", "good, not bad\r\n\r\ntext\r\n\r\n", {}),
        ("in.txt", "text\tlabel\ngood, not bad\tnew\n\tnew\ntext\tnew\n", {}),
        ("in.tsv", "good, not bad\t3,4\tx\n\t1\ty\ntext\t2\tz\n", {}),
        ("in.tsv", "1\tgood, not bad\n2\t\n3\ttext\n", {"text": 1}),
    ],
    ids=["csv", "jsonl", "lines", "table in txt", "goemotions", "by number"],
)
def test_texts_to_predict_for_need_no_labels_and_keep_their_rows(file, content, settings):
    Path(file).write_bytes(content.encode())
    layout = {"header": None, "separator": None, "quoted": None, "encoding": "utf-8"}
    rows = read_texts(Path(file), [settings.get("text", "text")], **layout)
    assert not any(rows.faults)
    assert rows.texts == [["good, not bad", "", "text"]]


@pytest.mark.parametrize("name", ["in.tsv", "in.csv"])
def test_a_lone_column_is_read_without_a_header_only_when_told(classify, name):
    task = classify()
    task.data("train")
    Path(name).write_text("good\nthe film\n")
    with refusal("has no column 'text'"):
        task.inputs(Path(name))
    task.header = False
    assert task.lengths(task.inputs(Path(name))) == [3, 4]


@both_kinds
def test_predictions_follow_the_logits(classify, cells):
    task = classify(cells, embeddings=True, threshold=0.45)
    model = task.model()
    logits = logits_of(task, model, whole_batch(task))
    columns = task.predict(model, task.collate(list(task.inputs(task.train))))

    names = ["anger", "calm", "joy"]
    chances = logits.sigmoid() if cells is MULTI else logits.softmax(dim=1)
    several = [[names[index] for index in range(3) if row[index] > 0.45] for row in chances]
    assert list(columns) == ["label", "p/anger", "p/calm", "p/joy", "embedding"]
    assert columns["label"] == (several if cells is MULTI else [names[row.argmax()] for row in chances])
    torch.testing.assert_close(torch.stack([columns[f"p/{name}"] for name in names], dim=1), chances)
    torch.testing.assert_close(model.classifier(columns["embedding"]), logits)


@pytest.mark.parametrize("kind", ["default", "lstm", "vectors"])
def test_an_export_is_all_that_scoring_and_predicting_need(classify, encoder_copy, tmp_path, kind):
    heads = {"lstm": {"lstm": {"width": 4}}, "vectors": {"vectors": write_vectors(tmp_path / "words.vec")}}
    settings = {"names": ["joy", "anger", "calm"], "groups": groups({"strong": [0, 1]}), "max_length": 6}
    task = classify(MULTI, valid=["2", "0,1"], model=encoder_copy, **settings, **heads.get(kind, {}))
    task.embeddings, task.class_weights = True, "max"
    Path("new.txt").write_text("a very unheard-of film it was\n\nbad\n")

    def results(task, model):
        valid = task.loss(model, task.collate(list(task.data("valid"))))
        columns = task.predict(model, task.collate(list(task.inputs(Path("new.txt")))))
        return columns.pop("label"), [valid.terms, valid.outputs, columns]

    model = task.model().eval()
    labels, numbers = results(task, model)
    folder = export(task, model, tmp_path / "export")
    for used in (encoder_copy, tmp_path / "cache"):
        shutil.rmtree(used)
    for used in (task.train, task.labels, task.groups, tmp_path / "words.vec"):
        used.unlink()

    again = dataclasses.replace(task)
    new_labels, new_numbers = results(again, reopened_model(again, folder))
    assert new_labels == labels
    torch.testing.assert_close(new_numbers, numbers, rtol=0, atol=0)


def test_an_export_without_its_classes_is_refused(tmp_path):
    with refusal("classes.json"):
        Classify(train=Path("absent.csv")).reopen(tmp_path)


# Public data sets


@needs_data
def test_ekmans_groups_leave_neutral_apart(tmp_path):
    folder = DATA / "goemotions"
    paths = {"train": "dev.tsv", "labels": "labels.txt", "groups": "ekman_mapping.json"}
    task = Classify(
        **{key: folder / name for key, name in paths.items()}, vectors=write_vectors(tmp_path / "v")
    )
    assert task._classes.names == ["anger", "disgust", "fear", "joy", "sadness", "surprise", "neutral"]
    assert labels_of(task)[:3] == [["neutral"], ["joy", "neutral"], ["sadness"]]


@pytest.mark.slow
@needs_data
def test_goemotions_needs_no_column_settings_and_has_its_published_counts(encoder):
    folder = DATA / "goemotions"
    paths = {"train": "train.tsv.gz", "valid": "dev.tsv", "test": "test.tsv", "labels": "labels.txt"}
    task = Classify(
        **{key: folder / name for key, name in paths.items()}, pretrained=str(encoder), max_length=8
    )

    assert [len(task.data(split)) for split in ("train", "valid", "test")] == [43_410, 5_426, 5_427]
    per_row = task.data("train").targets.sum(axis=1)
    assert (per_row.sum(), (per_row > 1).sum()) == (51_103, 7_102)
    neutral_and_grief = [task._classes.names.index(name) for name in ("neutral", "grief")]
    for kind, expected in {"max": [0.5, 1.4946], "sum": [0.1284, 23.703]}.items():
        assert class_weights(kind, task._counts)[neutral_and_grief].tolist() == pytest.approx(
            expected, abs=5e-4
        )


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize(
    ("file", "text", "columns"),
    [("rte/train.tsv", ["sentence1", "sentence2"], [1, 2]), ("sst2/dev.tsv", "sentence", [0])],
)
def test_glue_files_are_read_row_for_row(encoder, tokenised, file, text, columns):
    task = Classify(train=DATA / file, valid=None, pretrained=str(encoder), text=text)
    rows = [line.split("\t") for line in (DATA / file).read_text("utf-8").rstrip("\n").split("\n")[1:]]

    assert labels_of(task) == [row[-1] for row in rows]
    assert tokenised == [[[row[column] for row in rows] for column in columns]]

import gzip
import os
from pathlib import Path

import pytest

from onward.recipes.translate.vocabulary import END, UNKNOWN, learn_subwords
from processes import call
from recipes.classifying import refusal
from recipes.translating import translate, write, write_pairs
from runs import DATA, needs_data


def texts(task, split="train"):
    source, target = task._languages
    return [(source.text(pair.source), target.text(pair.target)) for pair in task.data(split)]


@pytest.mark.parametrize("tokens", ["words", "subwords"])
@pytest.mark.parametrize("is_shared", [True, False])
def test_text_comes_back_from_its_ids(tokens, is_shared):
    files = write_pairs()
    task = translate(files, tokens=tokens, vocabulary=60, shared_vocabulary=is_shared)

    assert texts(task) == list(zip(*(path.read_text().splitlines() for path in files), strict=True))
    assert task._languages.are_shared == is_shared


def test_subwords_keep_every_sign_and_compose_accents():
    signs = "5 m\u00b2 \u00bd \uff08\u597d\uff09\u2026"

    assert texts(translate(write("signs", "fu\u0308nf\n", signs), tokens="subwords")) == [
        ("f\u00fcnf", signs)
    ]


def test_a_dictionary_of_other_words_and_a_pipe_are_refused():
    Path("dict.txt").write_text("one\ntwo\n")
    os.mkfifo("pipe")

    with refusal("100% of the tokens in train.de are not in its vocabulary"):
        translate(vocabulary_from=Path("dict.txt")).data("train")
    with refusal("pipe is a pipe"):
        translate().inputs(Path("pipe"))


def test_only_a_line_feed_ends_a_line_and_reserved_names_stay_text():
    task = translate(write("odd", "a\u2028b\x0bc\x85d\re\x0cf\n</s> <pad>\n", "one\ntwo"))

    assert texts(task) == [("a b c d e f", "one"), ("</s> <pad>", "two")]
    assert task.data("train")[1].source.min() > UNKNOWN


def test_the_way_the_files_are_saved_makes_no_difference():
    source, target = clean = write_pairs()
    Path("a.gz").write_bytes(gzip.compress(source.read_bytes()))
    Path("b").write_bytes((target.read_text() + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"))

    assert texts(translate([Path("a.gz"), Path("b")])) == texts(translate(clean))


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("a\nb\nc\n", "a\nb\n", "bad.de has 3 lines and bad.en has 2"),
        ("a\nb\nc\n", "a\n \nc\n", "bad.en, line 2 is empty"),
        ("a\nb\nc c c c\n", "a\nb\nc\n", "bad.de, line 3 has 4 tokens, and task.max_length is 3"),
        ("a\n" + "b" * 200_000, "a\nb\n", "bad.de, line 2 is longer than the limit"),
        ("", "", "bad.de holds no text"),
    ],
    ids=["unequal", "empty", "long", "endless", "nothing"],
)
def test_bad_files_are_refused(source, target, message):
    with refusal(message):
        translate(write("bad", source, target), max_length=3).data("train")


def test_skipped_pairs_are_counted_and_take_their_weights_with_them():
    Path("weights").write_text("1\n2\n3\n0,5\n\n")
    files = write("bad", "a\n\nc c c c\nd\n", "A\nB\nC\nD\n")
    task = translate(files, max_length=3, invalid="skip", weights=Path("weights"))

    assert [pair.weight for pair in task.data("train")] == [1, 0.5]
    assert texts(task) == [("a", "A"), ("d", "D")]
    assert task.summary().splitlines() == [
        "train: bad.de to bad.en, 2 pairs",
        "  tokens: 2 to 2",
        "  vocabularies: 10 and 10",
        "  weights: weights",
        "  example: bad.de, line 1: a -> A",
        "  passed over: 2 pairs (1 empty, 1 too long), the first on line 2",
    ]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ("1\n", "has only 1 weights for 2 pairs"),
        ("1\n1\n1\n", "has too many weights for 2 pairs"),
        ("weight\n\n1\n", "has only 1 weights for 2 pairs"),
        ("1\nheavy\n", "weights, line 2 is 'heavy'"),
        ("1\n-1\n", "weights, line 2 is '-1'"),
        ("nan\n1\n", "weights, line 1 is 'nan'"),
        ("1,500\n1\n", "decimals or thousands"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    Path("weights").write_text(weights)

    with refusal(message):
        translate(write("two", "a\nb\n", "a\nb\n"), weights=Path("weights")).data("train")


@pytest.mark.parametrize(
    "saved",
    ["Weights, 2024\r\n\r\nweight\r\n1\r\n0.5\r\n", '"1"\n""\n"0,5"\n', "1,\n \n0.5,\n,\n", "1;\n0,5;\n"],
)
def test_weights_may_come_from_a_spreadsheet(saved):
    Path("weights.csv").write_text(saved)
    task = translate(write("two", "a\nb\n", "a\nb\n"), weights=Path("weights.csv"))

    assert [pair.weight for pair in task.data("train")] == [1, 0.5]


def test_a_pair_is_described_by_its_line_in_the_file():
    data = translate(write("gaps", "a\n\nNA =b\n", "A\nB\nnull\n"), invalid="skip").data("train")

    assert [data.describe(0), data.describe(1)] == [
        "gaps.de, line 1: a -> A",
        "gaps.de, line 3: NA =b -> null",
    ]


def test_a_file_is_hashed_once_and_an_endless_line_not_at_all(monkeypatch):
    hashed = []
    monkeypatch.setattr(
        "onward.recipes.translate.files.digest_of", lambda path: hashed.append(path) or path.name
    )

    translate(files := write_pairs()).data("train")
    with refusal("long.de, line 2 is longer than the limit"):
        translate(write("long", "a\n" + "b" * 200_000, "a\nb\n")).data("train")

    assert hashed == files


def test_a_huge_vocabulary_is_refused_unread():
    with open("huge.json", "wb") as file:
        file.truncate(2**27 + 1)

    with refusal("huge.json is larger than the limit of 134,217,728 bytes"):
        translate(vocabulary_from=Path("huge.json")).data("train")


def test_a_given_dictionary_reads_text_that_is_already_in_subwords():
    Path("dict.txt").write_text("Haus@@ 9\nboot 5\nhouse@@ 4\nboat 2\n")
    files = write("split", "Haus@@ boot neu\n", "house@@ boat\n")
    task = translate(files, valid=files, vocabulary_from=Path("dict.txt"))

    assert task.collate([task.data("valid")[0]]).source.ids.tolist() == [[3, 4, UNKNOWN, END]]
    assert (texts(task), task.data("valid")[0].reference) == ([("Hausboot <unk>", "houseboat")], "houseboat")


@pytest.mark.slow
def test_given_subwords_are_used_and_learnt_ones_are_the_same_in_every_process():
    lines = write_pairs()[0].read_text().splitlines()
    (model,) = {call(learn_subwords, lines, 30).ok().value for _ in range(2)}
    Path("own.model").write_bytes(model)
    Path("bad.model").write_bytes(b"not a model")

    assert texts(translate(write("new", "drei\n", "vier\n"), vocabulary_from=Path("own.model"))) == [
        ("drei", "vier")
    ]
    with refusal("bad.model cannot be read"):
        translate(vocabulary_from=Path("bad.model")).data("train")


@pytest.mark.slow
@needs_data
def test_multi30k_is_read_line_for_line():
    task = translate([DATA / f"multi30k/train.{side}.gz" for side in ("de", "en")], vocabulary=50_000)

    pairs = task.data("train")

    assert len(pairs) == 29_000
    assert task._languages.target.text(pairs[28_999].target).startswith(
        "A man in shorts and a Hawaiian shirt"
    )

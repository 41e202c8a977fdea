import gzip
import tracemalloc
from pathlib import Path

import pytest

from commands import recipe
from onward.recipes.classify import words as words_module
from onward.recipes.classify.words import WordVectors, read_vectors, split_words
from recipes.classifying import refusal, write_vectors

Classify = recipe("classify")
PLAIN = "the 1 2\nfilm -0.5 3e2\n"


def read(content, wanted=(), first=10):
    Path("words.vec").write_bytes(content.encode() if isinstance(content, str) else content)
    words, vectors = read_vectors(Path("words.vec"), wanted, first)
    return dict(zip(words, vectors.tolist(), strict=True))


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        "2 2\n" + PLAIN.replace("\n", " \n"),
        gzip.compress(f"2 2\n{PLAIN}".encode(), mtime=0),
        "\ufeff2 2\r\n" + PLAIN.replace("\n", "\r\n"),
        "\n" + PLAIN.replace(" ", "\t") + "\n\n",
        PLAIN + ". . . 7 7\nthe 9 9",
    ],
    ids=["glove", "fasttext", "gzip", "windows", "tabs", "spaced and repeated words"],
)
def test_the_usual_layouts_give_the_same_vectors(content):
    assert read(content) == {"the": [1, 2], "film": [-0.5, 300]}


def test_only_ascii_spaces_end_a_word():
    assert list(read("a\u00a0b 1 2\n\u2028 3 4\n42 5 6\n")) == ["a\u00a0b", "\u2028", "42"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1 holds no vector"),
        ("the,1,2\n", "line 1 holds no vector"),
        (PLAIN + "good 1\n", "words.vec, line 3 has 1 numbers"),
        (PLAIN + "good 1 2 3\n", "line 3 has 3 numbers"),
        (PLAIN + "good 0,5 2\n", "line 3: '0,5' is not a number"),
        (PLAIN + "good nan 2\n", "line 3 has a number that is not finite"),
        (PLAIN + "good 1e99 2\n", "line 3 has a number that is not finite"),
        ("3 2\n" + PLAIN, "announces 3 words, but the file has 2"),
        ((PLAIN + "café 1 2\n").encode("cp1252"), "line 3 is not UTF-8"),
        (PLAIN.encode("utf-16"), "line 1 is not a line of text"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:-6], "incomplete gzip"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(content, message):
    with refusal(message):
        read(content)


def test_only_the_first_and_the_wanted_words_take_memory():
    Path("big.vec").write_text("".join(f"w{number}{' 0.5' * 100}\n" for number in range(2000)))
    tracemalloc.start()
    words, _ = read_vectors(Path("big.vec"), {"w1900", "absent"}, first=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert words == ["w0", "w1", "w1900"]
    assert peak < 2000 * 100 * 4 / 2


def test_a_file_is_parsed_again_only_when_it_or_the_words_change(monkeypatch):
    calls, parse = [], words_module._parse
    monkeypatch.setattr(words_module, "_parse", lambda *given: calls.append(1) or parse(*given))

    assert read(PLAIN, first=1) == read(PLAIN, first=1) == {"the": [1, 2]}
    assert len(calls) == 1
    assert read(PLAIN.replace("1", "4"), first=1) == {"the": [4, 2]}
    assert "film" in read(PLAIN, {"film"}, first=1)


def test_the_data_is_known_by_the_vectors_values_and_not_by_their_file():
    def fingerprint(path):
        return Classify(train=Path("train.csv"), vectors=path).data("train").fingerprint

    Path("train.csv").write_text("text,label\ngood,x\nbad,y\n")
    Path("moved.gz").write_bytes(gzip.compress(write_vectors(Path("a.vec")).read_bytes()))
    assert fingerprint(Path("a.vec")) == fingerprint(Path("moved.gz"))
    assert fingerprint(Path("a.vec")) != fingerprint(write_vectors(Path("b.vec"), width=4))


def test_words_are_split_at_spaces_and_marks():
    assert split_words("It's  cafe\u0301!😀 हिन्दी") == ["It", "'", "s", "café", "!", "😀", "हिन्दी"]


def test_a_word_is_looked_up_as_written_then_in_lower_case_and_a_pair_shares_the_room():
    words = WordVectors.read(write_vectors(Path("a.vec"), ["us", "US", "film"]), ["us"], max_length=5)
    assert words.tokens([["US Us FILM other"]])["input_ids"].tolist() == [2, 1, 3, 0]
    pairs = words.tokens([["us " * 9, "us " * 9, "us"], ["film " * 9, "film", "film " * 9]])["input_ids"]
    assert pairs.reshape(3, 5).tolist() == [[1, 1, 0, 3, 3], [1, 1, 1, 0, 3], [1, 0, 3, 3, 3]]

import gzip
import json
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import xxhash

from commands import recipe
from drilling import assert_passes_the_drill, on_one_process_and_from_two_to_one
from onward import train
from onward.recipes.common import cache, files
from onward.recipes.gpt import corpus
from onward.recipes.gpt.backbone import Backbone, learn_tokenizer
from onward.recipes.gpt.generation import generate
from onward.trainer.config.train_config import config_from_command
from processes import call, onward
from recipes.classifying import refusal
from recipes.tiny_gpt import make_tiny_gpt, write_table, write_text
from runs import metrics

Gpt = recipe("gpt")
SIZES = {"layers": 1, "width": 16, "heads": 2, "vocabulary": 280, "context": 16}
ARGUMENTS = ["gpt", "task.train=text.txt", "task.sample_length=20", "batch_size=8", "threads=1"]
FROM_SCRATCH = [*ARGUMENTS, *(f"task.{key}={value}" for key, value in SIZES.items())]


def gpt(train=None, **settings):
    return Gpt(train or write_text(), **SIZES | settings)


def text_of(task, split):
    windows = [tokens.tolist() for tokens, _ in task.data(split)]
    targets = [token for window in windows for token in window[1:]]
    assert all(a[-1] == b[0] for a, b in zip(windows, windows[1:], strict=False))  # noqa: RUF007
    return task._mode._backbone.encoder.decode(targets, skip_special_tokens=False)


def test_each_character_is_predicted_once_and_the_last_tenth_validates(monkeypatch):
    monkeypatch.setattr(corpus, "_PIECE", 50)
    monkeypatch.setattr(files, "_BLOCK", 64)
    text = write_text().read_text() + "na\u00efve \U0001f600" + "x" * 120
    Path("text.txt").write_text(text)
    task, cut = gpt(Path("text.txt")), len(text) - round(len(text) / 10)

    assert (text_of(task, "train"), text_of(task, "valid")) == (text[:cut], text[cut:])
    assert sum(characters for _, characters in task.data("valid")) == pytest.approx(len(text) - cut)


def test_cutting_the_text_into_pieces_changes_no_token(monkeypatch):
    monkeypatch.setattr(corpus, "_PIECE", 50)
    task = gpt(valid_size=0, context=10_000)

    ((tokens, _),) = task.data("train")

    assert tokens[1:].tolist() == task._mode._backbone.encode([Path("text.txt").read_text()])[0]


def test_files_are_parted_by_the_end_of_text_token():
    Path("a.txt").write_text("one"), Path("b.txt").write_text("two")

    assert text_of(gpt([Path("a.txt"), Path("b.txt")], valid_size=0), "train") == "one<|endoftext|>two"


def test_a_window_is_described_by_its_place_and_its_text():
    Path("a.txt").write_text("abcdefghij")

    data = gpt(Path("a.txt"), valid_size=0, vocabulary=257, context=6).data("train")

    assert [data.describe(0), data.describe(1)] == [
        "tokens 0 to 6: <|endoftext|>abcdef",
        "tokens 6 to 10: fghij",
    ]


def test_the_way_a_text_is_saved_makes_no_difference(monkeypatch):
    monkeypatch.setattr(files, "_BLOCK", 7)
    text = write_text().read_text()
    Path("windows.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    Path("mac.txt").write_bytes(text.replace("\n", "\r").encode())
    Path("packed.gz").write_bytes(gzip.compress(text.encode()))
    Path("wide.txt").write_bytes(text.encode("utf-16"))
    tasks = [
        gpt(),
        gpt(Path("windows.txt")),
        gpt(Path("mac.txt")),
        gpt(Path("packed.gz")),
        gpt(Path("wide.txt"), encoding="utf-16"),
    ]

    assert len({task.data("train").fingerprint for task in tasks}) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"fine\n" * 20_000 + b"caf\xe9\n", "bad.txt, line 20001 is not utf-8 text"),
        ("a\nb".encode("utf-16-le"), "bad.txt, line 1 holds a zero byte"),
        (b"", "leaves no text to train on"),
    ],
    ids=["latin", "wide", "empty"],
)
def test_a_file_that_is_not_text_is_refused(content, message):
    Path("bad.txt").write_bytes(content)

    with refusal(message):
        gpt(Path("bad.txt")).data("train")


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        (b"a\r\rNA\r", ["a", "", "NA"]),
        (b"a\r\n\r\nNA\r\n \r\n\r\n", ["a", "", "NA"]),
        (b"\xef\xbb\xbfa\n\xef\xbb\xbfb\rc", ["a", "b\rc"]),
        (b"\n\n", ["", ""]),
    ],
    ids=["cr", "empty lines at the end", "joined files and a stray cr", "no prompt"],
)
def test_each_line_is_a_prompt(content, prompts):
    Path("in.txt").write_bytes(content)

    assert gpt().inputs(Path("in.txt")) == prompts


def test_a_file_is_known_by_the_hash_of_its_unpacked_bytes():
    content = write_text().read_bytes()
    Path("packed.gz").write_bytes(gzip.compress(content))

    digests = {files.digest_of(Path(name)) for name in ("text.txt", "packed.gz")}

    assert digests == {xxhash.xxh3_128_hexdigest(content)}


def test_the_same_text_gives_the_same_tokenizer_in_every_process():
    lines = write_text().read_text().splitlines()

    assert len({call(learn_tokenizer, lines, 290).ok().value for _ in range(3)}) == 1


def test_tokens_are_computed_once_and_again_only_after_damage_or_an_edit(monkeypatch):
    calls, encode = [], Backbone.encode
    monkeypatch.setattr(Backbone, "encode", lambda *given: calls.append(1) or encode(*given))
    path = write_text()
    first = gpt(path).data("train").fingerprint
    assert (gpt(path).data("train").fingerprint, len(calls)) == (first, 1)

    (tokens,) = Path("cache").rglob("tokens")
    tokens.write_bytes(b"\1" + tokens.read_bytes()[1:])
    assert (gpt(path).data("train").fingerprint, len(calls)) == (first, 2)

    path.write_text(path.read_text().replace("good", "bad", 1))
    assert gpt(path).data("train").fingerprint != first


def test_mapped_arrays_are_never_whole_in_memory():
    def pieces():
        return ({"numbers": np.full(2**16, number, np.int32)} for number in range(256))

    tracemalloc.start()
    numbers = cache.mapped_arrays("test", 0, pieces).arrays["numbers"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert (numbers.nbytes, numbers[-1]) == (2**26, 255)
    assert peak < 2**22


def test_a_cache_that_cannot_be_written_names_the_cure(monkeypatch):
    monkeypatch.setenv("ONWARD_CACHE", str(write_text() / "under-a-file"))

    with refusal("Set ONWARD_CACHE"):
        gpt().data("train")


@pytest.mark.parametrize("kind", ["gpt1", "gpt2"])
def test_greedy_text_equals_transformers_and_goes_on_past_the_context(kind):
    backbone = Backbone.pretrained(make_tiny_gpt(Path("tiny").absolute(), kind), None)
    model = backbone.build().eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    (prompt,) = backbone.encode(["the film"])
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=10, do_sample=False, use_cache=False)[0]

    short, long = (
        generate(model, backbone, prompt, [0], Gpt("-", sample_length=n, temperature=0, context=32))
        for n in (10, 40)
    )

    assert "the film" + short == backbone.encoder.decode(expected.tolist())
    assert len(long) > len(short) > 0


def test_defaults_follow_the_mode():
    given = [[], ["task.mode=classification", "task.model=any"]]

    jobs = [config_from_command("gpt", ["task.train=x", *settings]) for settings in given]

    assert [(job.settings.eval.best, job.settings.optimizer.lr) for job in jobs] == [
        ("loss", 1e-3),
        ("accuracy", 6.25e-5),
    ]


@pytest.mark.slow
def test_a_model_from_scratch_learns_is_scored_as_by_transformers_and_can_be_fine_tuned():
    write_text(), write_table()
    Path("valid.txt").write_text(valid := "the film was good.\n")
    onward("train", *FROM_SCRATCH, "task.valid=valid.txt", "epochs=3", "optimizer.lr=1e-2").ok()
    onward("export", "runs/gpt", "--out", "out", "--checkpoint", "last").ok()
    Path("prompts.txt").write_text("the film\n=1+1\n")
    onward("predict", "out", "prompts.txt", "--out", "more.jsonl").ok()

    first, *_, last = metrics("runs/gpt", "valid")
    tokens = torch.tensor(
        [transformers.AutoTokenizer.from_pretrained("out")(f"<|endoftext|>{valid}").input_ids]
    )
    loss = transformers.AutoModelForCausalLM.from_pretrained("out")(tokens, labels=tokens).loss.item()
    assert last["loss"] < 0.7 * first["loss"]
    assert [last["loss"], last["perplexity"], last["nats_per_character"]] == pytest.approx(
        [loss, math.exp(loss), loss * (tokens.numel() - 1) / len(valid)], rel=1e-5
    )
    rows = [json.loads(line) for line in Path("more.jsonl").read_text().splitlines()]
    assert [row["prompt"] for row in rows if row["continuation"]] == ["the film", "=1+1"]
    tuning = {"task.mode": "classification", "task.train": "rows.csv", "task.text": "a", "steps": 1}
    assert "Export it first" in call(train, "gpt", dir="a", **tuning, **{"task.model": "runs/gpt"}).refused()
    call(lambda: train("gpt", dir="b", **tuning, **{"task.model": "out"}).step).ok()


@pytest.mark.slow
@on_one_process_and_from_two_to_one
@pytest.mark.parametrize("is_pretrained", [False, True], ids=["scratch", "pretrained"])
def test_it_passes_the_drill(is_pretrained, processes):
    write_text(lines=60)
    arguments = [*ARGUMENTS, f"task.model={make_tiny_gpt('tiny')}"] if is_pretrained else FROM_SCRATCH

    samples = assert_passes_the_drill(processes, *arguments, "steps=10", "samples.every=3")

    assert len(samples) > 3

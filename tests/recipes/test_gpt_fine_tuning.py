import csv
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sklearn.model_selection import train_test_split
from torch.nn.functional import cross_entropy

from commands import recipe
from drilling import assert_passes_the_drill, in_each_mode
from onward.data.plan import Batching, Plan, Position
from onward.recipes.gpt.backbone import Backbone, Markers
from onward.recipes.gpt.rows import read_rows, split_rows
from onward.recipes.gpt.sequences import Example, Layout, pad_batch
from onward.trainer.config.train_config import config_from_command
from processes import onward
from recipes.classifying import refusal
from recipes.tiny_gpt import TABLE_SETTINGS, make_tiny_gpt, write_table
from runs import DATA, EXAMPLES, manifest, metrics, needs_data

Gpt = recipe("gpt")
KINDS = ["gpt1", "gpt2", "llama", "cohere", "gemma2"]
S, D, E = MARKERS = Markers(-1, -2, -3)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return {kind: make_tiny_gpt(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


@pytest.fixture
def gpt(tiny):
    def make(mode="choice", kind="gpt2", **settings):
        given = {"train": write_table(), "pretrained": tiny[kind], "dropout": 0.0, **TABLE_SETTINGS[mode]}
        return Gpt(mode=mode, **given | settings)

    return make


def arguments(tiny, mode):
    columns = [f"task.{key}={json.dumps(value)}" for key, value in TABLE_SETTINGS[mode].items()]
    return ["gpt", f"task.mode={mode}", f"task.model={tiny['gpt2']}", f"task.train={write_table()}", *columns]


def first(task, count=6):
    return [task.data("train")[i] for i in range(count)]


def logits_of(model, examples):
    batch = pad_batch(examples)
    return model.eval()(batch["tokens"], batch["lengths"])[0]


@pytest.mark.parametrize(
    ("mode", "delimiter", "parts", "expected"),
    [
        ("classification", False, [[1, 2]], [[S, 1, 2, E]]),
        ("classification", True, [[1, 2]], [[S, 1, 2, D, E]]),
        ("entailment", False, [[1], [2]], [[S, 1, D, 2, E]]),
        ("similarity", False, [[1], [2]], [[S, 1, D, 2, E], [S, 2, D, 1, E]]),
        ("choice", False, [[1], [2], [3], [4]], [[S, 1, D, 2, E], [S, 1, D, 3, E], [S, 1, D, 4, E]]),
        ("classification", False, [range(20)], [[S, 0, 1, 2, 3, 4, 5, E]]),
        ("classification", True, [range(20)], [[S, 0, 1, 2, 3, 4, D, E]]),
        ("entailment", False, [range(20), range(5, 20)], [[S, 0, 1, D, 5, 6, E]]),
    ],
)
def test_inputs_are_laid_out_as_in_the_paper_and_keep_their_markers(mode, delimiter, parts, expected):
    assert Layout(mode, MARKERS, 8, delimiter).sequences([list(part) for part in parts]) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_the_head_and_the_auxiliary_loss_equal_a_plain_loop_over_transformers_model(gpt, tiny, kind):
    task = gpt("entailment", kind)
    model, examples = task.model().double(), first(task)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tiny[kind]).double()
    known = reference.get_input_embeddings().weight.detach().clone()
    reference.resize_token_embeddings(len(known) + 3, mean_resizing=False)
    assert reference.load_state_dict(model.state_dict(), strict=False).missing_keys == []
    assert torch.equal(reference.get_input_embeddings().weight[:-3], known)

    loss = task.loss(model, task.collate(examples))

    expected = {"task": 0, "lm": 0}
    for _, (tokens,), target in examples:
        output = reference(tokens[None], output_hidden_states=True)
        expected["lm"] += 0.5 * cross_entropy(output.logits[0, :-1], tokens[1:])
        expected["task"] += cross_entropy(model.head(output.hidden_states[-1][0, -1]), torch.tensor(target))
    torch.testing.assert_close(dict(loss.terms), expected, check_dtype=False, rtol=1e-6, atol=0)


def test_every_choice_counts_in_the_auxiliary_loss_and_a_zero_head_scores_ln_c(gpt):
    task = gpt()
    model, batch = task.model(), task.collate(first(task))
    torch.nn.init.zeros_(model.head.weight)

    assert task.counts(batch) == {"lm": 12}
    assert task.loss(model, batch).terms["task"].item() == pytest.approx(6 * math.log(2))


def test_an_example_is_described_by_its_real_line_whichever_rows_are_held_out(gpt):
    rows = "".join(f'"story\n{n}",good,bad,{1 + n % 2}\n\n' for n in range(10))
    Path("spaced.csv").write_text(f"Title\na,b,c,label\n{rows}")

    data = gpt(train=Path("spaced.csv"), valid_size=4).data("train")

    kept = [example.row for example in data]
    assert len(kept) == 6 and kept != list(range(6))
    assert [data.describe(index) for index in range(6)] == [
        f"spaced.csv, line {3 + 3 * n}: {1 + n % 2}: story\n{n} | good | bad" for n in kept
    ]


def test_a_weight_of_zero_leaves_the_task_loss_alone(gpt):
    task = gpt(lm_weight=0)
    batch = task.collate(first(task))

    assert (list(task.loss(task.model(), batch).terms), task.counts(batch)) == (["task"], {})


def test_reordered_choices_reorder_the_logits_and_padding_changes_nothing(gpt):
    task = gpt()
    model, examples = task.model().double(), first(task)
    swapped = [example._replace(sequences=example.sequences[::-1]) for example in examples]

    logits = logits_of(model, examples)

    assert (logits[:, 0] != logits[:, 1]).all()
    torch.testing.assert_close(logits_of(model, swapped), logits.flip(1))
    torch.testing.assert_close(torch.cat([logits_of(model, [example]) for example in examples]), logits)


def test_one_dropout_mask_serves_all_choices(gpt):
    model = gpt().model()
    model.dropout.p = 0.5
    batch = pad_batch([Example(0, [torch.arange(5)] * 2, 0)] * 2)

    logits = model(batch["tokens"], batch["lengths"])[0]

    assert torch.equal(logits[:, 0], logits[:, 1])
    assert logits[0, 0] != logits[1, 0]


def test_similarity_does_not_depend_on_the_order_and_entailment_does(gpt):
    def differs(mode):
        task, other = gpt(mode), gpt(mode, text=["b", "a"])
        model = task.model()
        return not torch.allclose(logits_of(model, first(task)), logits_of(model, first(other)), atol=1e-7)

    assert (differs("similarity"), differs("entailment")) == (False, True)


@pytest.mark.parametrize("kind", ["gpt1", "gpt2", "llama"])
@pytest.mark.parametrize("blocks", [-1, 0, 2, 3])
def test_only_the_lowest_blocks_are_transferred(tiny, kind, blocks):
    source = transformers.AutoModelForCausalLM.from_pretrained(tiny[kind]).state_dict()
    torch.manual_seed(1)

    built = Backbone.pretrained(tiny[kind], None).build(blocks).state_dict()

    for name, weight in built.items():
        if weight.ndim == 2:
            block = next((int(part) for part in name.split(".") if part.isdigit()), -1)
            assert torch.equal(weight, source[name]) == (block < blocks), name


def test_gpt1_reads_words_as_it_learnt_them():
    encoder = Backbone(transformers.OpenAIGPTConfig(), transformers.OpenAIGPTTokenizer(), None).encoder

    words = encoder.pre_tokenizer.pre_tokenize_str(
        encoder.normalizer.normalize_str("tom\u2019s didn't\u2026")
    )

    assert [word for word, _ in words] == ["tom", "'s", "did", "n't", "..."]


@pytest.mark.parametrize("labels", [("0", "1"), ("1", "2"), ("A", "B")])
def test_the_right_choice_may_be_counted_from_0_or_1_or_lettered(gpt, labels):
    Path("own.csv").write_text(f"a,b,c,label\nx,y,z,{labels[1]}\nx,y,z,{labels[0]}\n")

    assert [e.target for e in gpt(train=Path("own.csv"), valid_size=0).data("train")] == [1, 0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("x,cat,dog,dog\nx,dog,cat,cat\n", "own.csv has the labels cat, dog, and there are 2 choices"),
        ("x,y,z,0\nx,y,z,1\nx,y,z,2\n", "has the labels 0, 1, 2, and there are 2 choices"),
        ("x,y,z,1\nx,y,z,3\n", "has the labels 1, 3, and there are 2 choices"),
        ("x,y,z,1\nx,,z,2\n", "own.csv, line 3: a choice is empty"),
    ],
)
def test_bad_choices_are_refused(gpt, rows, message):
    Path("own.csv").write_text(f"a,b,c,label\n{rows}")

    with refusal(message):
        gpt(train=Path("own.csv"), valid_size=0).data("train")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "entailment", "text": "a"}, "needs two columns"),
        ({"choices": ["b"]}, "needs two columns or more"),
        ({"mode": "classification", "choices": ["b", "c"]}, "task.choices would have no effect"),
        ({"pretrained": None}, "Name one with task.model"),
        ({"context": 64}, "reads at most 32 tokens"),
        ({"transfer": 4}, "the model has 3 blocks"),
        ({"train_size": 39}, "too few to validate on 4 and train on 39"),
    ],
)
def test_settings_that_do_not_fit_are_refused(gpt, settings, message):
    with refusal(message):
        task = gpt(**settings)
        task.data("train"), task.model()


@needs_data
def test_story_cloze_has_the_published_split_and_138_steps(monkeypatch):
    monkeypatch.setenv("ONWARD_DATA", str(DATA))
    job = config_from_command(str(EXAMPLES / "gpt-story-cloze.yaml"), [])

    rows = read_rows(job.task.train, job.task, is_labelled=True)
    splits = split_rows(len(rows.texts[0]), job.task)

    train, valid = train_test_split(np.arange(1871), test_size=374, random_state=3535999445)
    assert (splits["train"].tolist(), splits["valid"].tolist()) == (sorted(train), sorted(valid))
    assert rows.texts[0][0].startswith("Rick grew up in a troubled household. He never found")
    batching = Batching(job.settings.batch_size, epoch_size=job.settings.epoch_size, lengths=splits["train"])
    assert len(list(Plan(splits["train"], batching, 0).steps(Position(), job.settings.epochs))) == 138


@pytest.mark.slow
def test_the_submission_gives_the_test_accuracy_of_the_best_weights(tiny):
    settings = ["steps=30", "batch_size=8", "optimizer.lr=1e-2", "eval.every=3", "task.valid_size=10"]
    own = shutil.copytree(tiny["gpt2"], "own")
    test = write_table("test.csv", 30)
    onward("train", *arguments(tiny, "choice"), *settings, f"task.test={test}", "task.model=own").ok()
    onward("export", "runs/gpt", "--out", "out").ok()
    shutil.rmtree(own), Path("rows.csv").unlink()

    onward("predict", "out", test, "--out", "submission.tsv", "task.with_inputs=false").ok()
    onward("predict", "out", test, "--out", "noisy.jsonl", "task.passes=5").ok()

    header, *lines = csv.reader(Path("submission.tsv").read_text().splitlines(), delimiter="\t")
    assert (header, [int(index) for index, _ in lines]) == (["index", "prediction"], list(range(30)))
    (scores,) = metrics("runs/gpt", "test")
    assert scores["accuracy"] == sum(int(guess) == int(row) % 2 for row, guess in lines) / 30 > 0.8
    best = max(metrics("runs/gpt", "valid"), key=lambda row: row["accuracy"])
    assert scores["checkpoint"] == best["step"] == manifest("runs/gpt")["kept"]["best"]
    noisy = json.loads(Path("noisy.jsonl").read_text().splitlines()[0])
    assert noisy["std/0"] > 0 and noisy["p/0"] + noisy["p/1"] == pytest.approx(1)
    _, report = transformers.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not report["missing_keys"]
    again = Backbone.pretrained("out", None)
    assert again.markers == Backbone.pretrained(tiny["gpt2"], None).markers
    assert again.markers.classify == again.config.vocab_size - 1


def test_an_edited_config_or_renamed_classes_are_other_data(gpt, tiny):
    own = Path(shutil.copytree(tiny["gpt2"], "own"))
    found = [
        gpt("classification", pretrained=name).data("train").fingerprint for name in (tiny["gpt2"], "own")
    ]
    Path("renamed.csv").write_text(
        write_table().read_text().replace(",1\n", ",cat\n").replace(",2\n", ",dog\n")
    )
    found.append(gpt("classification", train=Path("renamed.csv")).data("train").fingerprint)
    (own / "config.json").write_text((own / "config.json").read_text().replace('"n_head": 2', '"n_head": 4'))
    found.append(gpt("classification", pretrained="own").data("train").fingerprint)

    assert [each == found[0] for each in found] == [True, True, False, False]


@pytest.mark.slow
@in_each_mode(TABLE_SETTINGS)
def test_each_mode_passes_the_drill(tiny, mode, processes):
    assert_passes_the_drill(processes, *arguments(tiny, mode), "epochs=2", "batch_size=8")

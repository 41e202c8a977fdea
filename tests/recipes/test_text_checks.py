"""What the text recipes say that they read, and which data and settings they find fault with."""

import json
import random
from pathlib import Path

import pytest
import torch

from commands import recipe
from onward import train
from onward.trainer.blocks import spare_recurrent_layers
from recipes.classifying import refusal, whole_batch, write_vectors
from recipes.tiny_gpt import make_tiny_gpt, write_table, write_text
from recipes.translating import WORDS, batch_of, translate, write, write_pairs
from runs import starts
from tiny_encoder import make_tiny_encoder

Classify = recipe("classify")
Gpt = recipe("gpt")
Translate = recipe("translate")
SIZES = {"layers": 1, "width": 16, "heads": 2, "vocabulary": 280, "context": 16}
TEXTS = [f"the film was {'good' if n % 2 else 'bad'}, not {n}" for n in range(20)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {"encoder": str(make_tiny_encoder(folder / "encoder")), "gpt": make_tiny_gpt(folder / "gpt")}


def saved(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return Path(name)


def table(row, name="train.tsv"):
    return saved(name, (row.format(text=text, n=n, label=n % 2, kind=n % 3) for n, text in enumerate(TEXTS)))


def classify(train, **settings):
    source = {} if "pretrained" in settings else {"vectors": write_vectors(Path("words.vec"))}
    return Classify(train=train, **source, **settings)


def faults_of(task, inputs=None):
    for split in ("train", "valid", "test"):
        task.data(split)
    if inputs:
        task.inputs(inputs)
    return " ".join(task.data_faults())


@pytest.mark.parametrize(
    ("row", "settings", "fault"),
    [
        ("{text}\t{label}", {}, None),
        ("{text}\t{label}\tid{n}\t", {}, None),
        ("a\t{label}\t\t{text}", {"text": 3, "label": 1}, None),
        ("a\t{label}\t\t{text}", {"check_data": False}, None),
        (
            "good{kind} a\t{label}\t\t{text}",
            {},
            "which column is which. Its columns are 0 ('good0 a'), 1 ('0')",
        ),
        ("{text}\t{kind}\t{label}", {}, "Give their numbers as task.text=N and task.label=N"),
        ("a.{n}\t{label}\tgood{n}", {}, "which column is which"),
        ("{n}\t{text}\t{label}", {"text": [0, 1], "label": 2}, "holds only numbers, such as 0"),
        (
            "{text}\t{text}\t{label}",
            {"text": [0, 1], "label": 2},
            "task.text[0] and task.text[1] are the same",
        ),
        ("good\t{text}\t{label}", {"text": 0, "label": 2}, "has the same text, 'good'"),
    ],
)
def test_a_column_that_is_ambiguous_or_holds_no_texts_is_a_fault(row, settings, fault):
    found = faults_of(classify(table(row), **settings))
    assert fault in found if fault else not found


def test_a_fault_refuses_a_new_run_and_not_one_that_has_begun(capsys):
    file, settings = table("good{kind} a\t{label}\t{text}"), {"dir": "run", "steps": 1, "threads": 1}
    with refusal("which column is which"):
        train(classify(file, lstm={"width": 4}), **settings)
    assert not Path("run").exists()

    train(classify(file, lstm={"width": 4}, check_data=False), **settings)
    assert "train: train.tsv, 20 rows" in capsys.readouterr().err
    train(classify(file, lstm={"width": 4}), **settings | {"steps": 2}, accept_changes=True)
    assert "Warning: " in capsys.readouterr().err and starts("run") == [0, 1]


def test_texts_to_predict_for_are_checked_too():
    task = classify(table("{text}\t{label}"))
    assert "task.text=N." in faults_of(task, table("a b\t{label}\t{text}", "new.tsv"))
    assert "looks like JSON" in faults_of(task, table('{{"text": "{text}"}}', "new.txt"))
    assert not faults_of(task, table("{text}", "new.txt"))


def test_a_header_or_a_full_stop_makes_no_class_and_one_class_is_too_few():
    headed, plain = saved("headed.txt", ["Label", "no", "yes"]), saved("plain.txt", ["no", "yes"])
    assert "begins with 'Label'" in faults_of(classify(table("{text}\t{label}"), labels=headed))
    assert "has the class 'yes'" in faults_of(classify(table("{text}\t1"), labels=plain))
    assert "'Yes.' and 'Yes'" in faults_of(
        classify(saved("a.csv", ["text,label", "a,yes", "it,no", "good,Yes."]))
    )


@pytest.mark.parametrize("source", ["vectors", "encoder"])
def test_words_that_are_all_unknown_cannot_be_scored_but_a_few_can_be_predicted_for(source, models):
    settings = {"pretrained": models[source]} if source == "encoder" else {}
    train, foreign = table("{text}\t{label}"), "\u0444\u0438\u043b\u044c\u043c"
    valid = saved("valid.tsv", [f"{foreign} {foreign}\t0", f"{foreign}\t1"])

    assert "lacks 3 of the 3 words in valid.tsv" in faults_of(classify(train, valid=valid, **settings))
    assert not faults_of(classify(train, **settings), saved("few.txt", [foreign]))
    assert "words in many.txt" in faults_of(
        classify(train, **settings), saved("many.txt", [f"{foreign}!"] * 100)
    )


def test_classify_counts_what_it_read_and_what_it_passed_over():
    header = "id,before,Text,label"
    rows = [
        "Reviews",
        header,
        "1,it,good xyzzy,yes",
        "",
        header,
        "2,,this is a very bad film,no",
        "3,a,bad,no",
    ]
    task = classify(saved("a.csv", rows), text=["before", "text"], max_length=6)
    task.data("train")
    task.inputs(saved("b.jsonl", ['{"before": "", "text": "a", "id": 1}', ""]))

    assert task.summary().splitlines() == [
        "train: a.csv, 3 rows",
        "  columns: task.text[0]='before', task.text[1]='Text', task.label='label'",
        "  classes: 2 (no 2, yes 1)",
        "  tokens: 10 (1 unknown)",
        "  example: a.csv, line 3: yes: it | good xyzzy",
        "  passed over: the column 'id'; 1 row above the header; 1 row with the header again; "
        "1 row with nothing; 1 text cut at 6 tokens, or just that long",
        "valid: none, since a.csv has too few rows to spare. "
        "Give task.valid, or a number of rows as task.valid_size.",
        "input: b.jsonl, 1 row",
        "  columns: task.text[0]='before', task.text[1]='text'",
        "  tokens: 1",
        "  example:  | a",
        "  passed over: 1 line with nothing",
    ]


@pytest.mark.parametrize(
    ("name", "lines", "kind"),
    [
        ("a.txt", [json.dumps({"text": text}) for text in TEXTS], "JSON"),
        ("a.txt", json.dumps([{"text": text} for text in TEXTS], indent=1).split("\n"), "JSON"),
        ("a.txt", [json.dumps(TEXTS)], "JSON"),
        ("a.jsonl", map(json.dumps, TEXTS), "JSON"),
        ("a.txt", ["text,label", *(f'"{text}",1' for text in TEXTS)], "a table of 2 columns"),
        ("a.txt", [f"1\t{text}\tx" for text in TEXTS], "a table of 3 columns"),
        ("a.CSV", [f'"{text}"' for text in TEXTS], "a table"),
        ("a.txt", ["version https://git-lfs.github.com/spec/v1", "size 12345678"], "a Git LFS pointer"),
        ("a.txt", TEXTS, None),
        ("a.txt", [f"\t{text}\t" for text in TEXTS], None),
        ("a.txt", ["[Enter the KING]", '"Go," he said', "{in prose}", *TEXTS], None),
    ],
)
def test_a_structured_file_is_not_taken_for_prose(name, lines, kind):
    found = faults_of(Gpt([write_text(), saved(name, lines)], **SIZES))
    assert f"{name} looks like {kind}" in found if kind else not found


def test_gpt_counts_what_it_read(models):
    language = Gpt(saved("a.txt", ["x y z w v"] * 10), **SIZES | {"vocabulary": 257, "context": 8})
    rows = [
        "a,b,label",
        "the,the,0",
        f"the,{'the ' * 20},1",
        "the,the,1",
        f"{'the ' * 20},the,0",
        "the,the,1",
    ]
    settings = {"mode": "similarity", "pretrained": models["gpt"], "text": ["a", "b"], "context": 12}
    tuned = Gpt(saved("a.csv", rows), valid=Path("a.csv"), train_size=1, **settings)
    faults_of(language), faults_of(tuned)

    assert language.summary().splitlines()[:4] == [
        "train: a.txt, the first 90 of 100 characters",
        "  tokens: 91, in 12 windows of 8",
        "  example: tokens 0 to 8: <|endoftext|>x y z w ",
        "valid: a.txt, the last 10 of 100 characters",
    ]
    assert (
        "train: a.csv, 1 of 5 rows" in tuned.summary() and "4 rows beyond task.train_size" in tuned.summary()
    )
    assert tuned.summary().splitlines()[-6:] == [
        "valid: a.csv, 5 rows",
        "  columns: task.text[0]='a', task.text[1]='b', task.label='label'",
        "  classes: 2 (0 2, 1 3)",
        "  tokens: 62",
        "  example: a.csv, line 2: 0: the | the",
        "  passed over: 2 rows with a text cut at 4 tokens, or just that long",
    ]


def test_gpt_finds_one_column_given_as_two_choices(models):
    task = Gpt(write_table(), mode="choice", pretrained=models["gpt"], text="a", choices=["b", 1])
    assert "task.choices[0] and task.choices[1] are the same" in faults_of(task)


def test_files_that_are_out_of_step_are_found_although_their_lengths_agree():
    chance = random.Random(0)
    pairs = [
        (
            " ".join(chance.choices(WORDS, k=n)),
            " ".join(chance.choices(WORDS, k=n + chance.randint(0, 2))).upper(),
        )
        for n in chance.choices(range(2, 12), k=400)
    ]
    source, target = map(list, zip(*pairs, strict=True))

    def fault(source, target):
        return faults_of(translate(write("a", "\n".join(source), "\n".join(target))))

    assert not fault(source, target)
    assert not fault(*zip(*sorted(pairs, key=lambda pair: len(pair[0] + pair[1])), strict=True))
    assert "in lines 201 to 300" in fault(source, [*target[:200], *target[201:], "EINS"])
    assert "in lines 1 to 100" in fault(source, sorted(target))


def test_translate_finds_files_that_are_swapped_repeated_structured_or_unknown():
    train, valid = write_pairs(), write_pairs("valid")
    both = write("both", "eins\tEINS\n" * 10, '<?xml version="1.0"?>\n' + "EINS\n" * 9)
    foreign = write("foreign", "un deux\n", "EINS ZWEI\n")

    assert not faults_of(translate(train, valid=valid), valid[0])
    assert "task.test seems to have its languages the other way" in faults_of(
        translate(train, test=valid[::-1])
    )
    assert "both the source and the target" in faults_of(translate([train[0]] * 2))
    assert "both.de looks like a table of 2 columns" in faults_of(translate(both))
    assert "both.en looks like XML" in faults_of(translate(both))
    assert "both.de looks like a table" in faults_of(translate(train), both[0])
    assert "lacks 2 of the 2 words in foreign.de" in faults_of(translate(train, valid=foreign))
    assert not faults_of(translate(train, valid=foreign, characters="cnn"))
    assert "Every weight" in faults_of(translate(train, weights=saved("weights", ["0"] * 40)))


def test_the_fields_that_have_no_effect(models):
    def unused(task, *names):
        return [name for name in names if name in task.unused_fields()]

    single, several = table("{text}\t{label}"), table("{text}\t{label},2", "several.tsv")
    assert classify(single).unused_fields().keys() == {"pretrained", "threshold"}
    assert not classify(several, pretrained=models["encoder"], multi_label=True).unused_fields()

    names = "separator", "prompts", "valid_size", "delimiter"
    assert unused(Gpt(single), *names) == ["separator", "delimiter"]
    tuned = Gpt(single, valid=single, mode="classification", pretrained=models["gpt"])
    assert unused(tuned, *names) == ["prompts", "valid_size"]

    names = (
        "heads",
        "attention",
        "alternatives",
        "adversary.temperature",
        "adversary.cosine",
        "adversary.where",
    )
    assert unused(translate(architecture="lstm"), *names) == ["heads", "alternatives"]
    adversary = {"temperature": 1, "neighbours": 2, "cosine": True}
    assert unused(translate(adversary=adversary), *names) == ["attention", "adversary.temperature"]
    names, given = ("tokens", "vocabulary", "shared_vocabulary"), {"vocabulary_from": saved("words", WORDS)}
    assert unused(Translate(write_pairs(), tokens="words", vocabulary=11, **given), *names) == []
    assert unused(Translate(write_pairs(), vocabulary=10, shared_vocabulary=False, **given), *names) == [
        *names
    ]


def test_lstms_leave_bf16_autocast_where_cudnn_would_turn_it_into_fp16(monkeypatch):
    """The CPU stands in for the GPU."""
    classifier = classify(saved("a.tsv", ["good\t0", "very bad\t1"]), lstm={"layers": 2, "width": 4})
    translator = translate(write("a", "a\nb cd\n", "A\nB\n"), architecture="lstm", characters="lstm")
    seen, lstm = [], torch._VF.lstm

    def watched(data, *others):
        seen.append((data.dtype, torch.is_autocast_enabled("cpu")))
        return lstm(data, *others)

    def calls(prepare):
        seen.clear()
        for task, batch in (
            (classifier, whole_batch(classifier)),
            (translator, batch_of(translator, [0, 1])),
        ):
            prepare(model := task.model())
            with torch.autocast("cpu", torch.bfloat16):
                sum(task.loss(model, batch).terms.values()).backward()
        return seen

    monkeypatch.setattr(torch._VF, "lstm", watched, raising=False)
    assert [is_cast for _, is_cast in calls(id)] == [True] * 5  # as on a CPU
    assert calls(spare_recurrent_layers) == [(torch.float32, False)] * 5


def test_an_lstm_runs_under_bf16_on_any_processor_when_its_texts_have_one_length():
    task = classify(table("{text}\t{label}"), lstm={"width": 4})
    with torch.autocast("cpu", torch.bfloat16):
        assert task.loss(task.model(), whole_batch(task)).terms["loss"].isfinite()


def test_sampling_makes_no_float64_on_the_models_device():
    class OnMps(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            result = super().__torch_function__(function, types, arguments, keywords)
            if function is torch.Tensor.cpu:
                return torch.tensor(result.tolist(), dtype=result.dtype)
            assert result is not torch.float64 and getattr(result, "dtype", None) is not torch.float64
            return result

    task = Gpt(write_text(), sample_length=3, temperature=0, **SIZES)
    expected = task.predict(model := task.model().eval(), {"prompts": ["the"]})
    model.lm_head.register_forward_hook(lambda *given: given[2].as_subclass(OnMps))

    assert task.predict(model, {"prompts": ["the"]}) == expected

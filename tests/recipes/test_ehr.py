"""Masks, the model, and whole runs."""

import inspect
import json
import math
import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from sklearn.metrics import roc_auc_score

import onward
from commands import cli, evaluate, recipe
from drilling import assert_passes_the_drill, on_one_process_and_from_two_to_one
from onward import OnwardError, seeds
from onward.recipes.ehr.blueprint import FIRST_CODE, MASK, PAD, UNKNOWN, Blueprint
from onward.recipes.ehr.examples import masked
from onward.recipes.ehr.objectives import pretraining_loss
from onward.script_seeds import leaving_no_trace
from onward.toolkit import read_asset
from onward.trainer.config.train_config import config_from_command
from processes import call, die
from runs import assert_same_run, metrics, starts

Ehr = recipe("ehr")
TINY = {"layers": 1, "heads": 2, "width": 16, "feed_forward": 16}
QUICK = {"batch_size": 32, "threads": 1, "optimizer": {"lr": 1e-2}}
SHORT = ["steps=6", "batch_size=40", "eval.every=3"]


def write_events(folder, patients=120):
    """DXa always comes with DXb, and so on. Only patients with the first two pairs go on to DXill."""
    draw, rows = random.Random(0), ["patient,code,date,discharge"]
    for number in range(patients):
        pair = draw.choice(["ab", "cd", "ef", "gh"])
        rows += [f"person{number},DX{code},1987-01-01,1987-01-{20 if pair < 'c' else 2:02}" for code in pair]
        rows.append(f"person{number},DX{'ill' if pair < 'e' else 'well'},1987-05-01,1987-05-01")
    (folder / "events.csv").write_text("\n".join(rows))
    return folder / "events.csv"


def write_pickles(labelled, protocol=2):
    Path("a.types").write_bytes(pickle.dumps({"empty_pad": 0, "DXa": 1, "DXb": 2, "DXg": 3}, protocol))
    answers = [[n % 2] if labelled else [[n % 12], [0]] for n in range(120)]
    records = [[n, *answer, [1 + n % 2, 3], [1, 1]] for n, answer in enumerate(answers)]
    Path("a.bencs.train").write_bytes(pickle.dumps(records, protocol))
    return Path("a.bencs.train").absolute()


@pytest.fixture
def events(tmp_path):
    return write_events(tmp_path)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ehr")
    task = Ehr(write_events(folder), **TINY | {"width": 32}, dropout=0, held_out=(0.2, 0.25))
    with leaving_no_trace():
        onward.train(task, dir=folder / "run", epochs=50, eval={"every": 1000}, device="cpu", **QUICK)
    return folder / "run"


def test_15_percent_are_chosen_and_split_80_10_10():
    codes, generator = torch.arange(FIRST_CODE, FIRST_CODE + 50), torch.Generator().manual_seed(0)
    draws = [masked(codes, 0.15, 1000, generator) for _ in range(3000)]
    shown, targets = (torch.stack([draw[name] for draw in draws]) for name in ("codes", "targets"))
    chosen = targets != PAD

    assert chosen.float().mean().item() == pytest.approx(0.15, abs=0.002)
    assert chosen.float().mean(0).tolist() == pytest.approx([0.15] * 50, abs=0.03)  # the last code too
    assert (torch.where(chosen, targets, shown) == codes).all()
    fates = [(shown == MASK)[chosen], (shown == codes)[chosen]]
    assert [fate.float().mean().item() for fate in fates] == pytest.approx([0.8, 0.1], abs=0.01)
    assert not ((shown == PAD) | (shown == UNKNOWN)).any()
    assert masked(torch.tensor([UNKNOWN, 7]), 0.01, 9, generator)["targets"].tolist() == [PAD, 7]


@pytest.mark.parametrize(("every", "periods"), [(0, [0] * 5), (1, [0, 1, 2, 3, 4]), (2, [0, 0, 2, 2, 4])])
def test_training_masks_change_with_the_period_and_validation_masks_never(events, every, periods):
    task = Ehr(events, redraw_masks=every)

    def masks(split, epoch):
        seeds.set_now(seeds.Moment(epoch * 7, epoch))
        return [example["targets"].tolist() for example in task.data(split)]

    for split, expected in (("train", periods), ("valid", [0] * 5)):
        by_epoch = [masks(split, epoch) for epoch in range(5)]
        assert [by_epoch.index(each) for each in by_epoch] == expected


@pytest.mark.slow
def test_a_run_killed_in_the_third_mask_period_gets_the_same_masks(tmp_path):
    events = write_events(tmp_path, 60)

    def train(folder, workers, kill_at=None):
        class Watched(Ehr):
            def loss(self, model, batch):
                if model.training:
                    if onward.now().step == kill_at:
                        die()
                    seen = [batch[name].tolist() for name in ("period", "codes", "targets")]
                    Path(f"{folder}-{onward.now().step}.json").write_text(json.dumps(seen))
                return super().loss(model, batch)

        task, often = Watched(events, redraw_masks=2, **TINY), {"every": 1}
        onward.train(task, dir=folder, epochs=7, workers=workers, checkpoint=often, log=often, **QUICK)

    def seen(folder):
        return {int(path.stem[2:]): json.loads(path.read_text()) for path in Path().glob(f"{folder}-*.json")}

    call(train, "a", 0).ok()
    third = sorted(step for step, (periods, *_) in seen("a").items() if set(periods) == {3})
    call(train, "b", 0, kill_at=third[-1]).killed()
    call(train, "b", 1).ok()

    assert third[0] < starts("b")[1] <= third[-1]
    assert seen("a") == seen("b")
    assert_same_run("a", "b")
    assert all(row["lr"] > 0 for row in metrics("b", "train") if row["mask_period"] == 4)


def test_the_loss_is_that_of_transformers_and_padding_changes_nothing(events):
    onward.seed(0)
    task = Ehr(events, **TINY)
    model, batch = task.model().eval(), task.collate(list(task.data("train")))
    padded = batch | {
        name: torch.nn.functional.pad(batch[name], (0, 5)) for name in ("codes", "visits", "targets")
    }

    def mean_loss(batch):
        terms = task.loss(model, batch).terms
        return (
            terms["masked_loss"] / task.counts(batch)["masked_loss"]
            + terms["stay_loss"] / len(batch["codes"])
        ).item()

    assert mean_loss(batch) == pytest.approx(math.log(model.config.vocab_size) + math.log(2), abs=0.05)
    for parameter in model.parameters():  # so that every input makes a difference
        torch.nn.init.normal_(parameter, std=0.5)
    labels = batch["targets"].masked_fill(batch["targets"] == PAD, -100)
    theirs = model(
        batch["codes"], token_type_ids=batch["visits"], labels=labels, next_sentence_label=batch["long_stay"]
    )
    assert [mean_loss(batch), mean_loss(padded)] == pytest.approx([theirs.loss.item()] * 2, rel=1e-5)
    chosen = labels >= 0
    scores = task.metrics(task.loss(model, padded).outputs)
    right = theirs.prediction_logits.argmax(2) == labels
    assert scores["masked_accuracy"] == pytest.approx(right[chosen].float().mean().item())
    commonest = torch.tensor(task.data("train").ids).mode().values
    assert scores["masked_baseline"] == pytest.approx((labels[chosen] == commonest).float().mean().item())
    assert pretraining_loss(model, batch | {"targets": batch["targets"] * 0}).terms["masked_loss"] == 0


def test_the_papers_encoder_has_its_parameter_count(events):
    sizes = vars(Ehr(events)._blueprint) | {"vocabulary": [""] * 82_603}
    with torch.device("meta"):
        model = Blueprint(**sizes).model(0.1)
    assert sum(parameter.numel() for parameter in model.bert.parameters()) == 17_230_464


def test_a_long_history_keeps_its_newest_codes():
    Path("long.csv").write_text("patient,code,visit\n" + "".join(f"p,c{n},{n}\n" for n in range(1500)))
    task = Ehr(Path("long.csv"), held_out=(0, 0), max_length=3)
    (example,) = task.inputs(Path("long.csv"))
    assert [task._blueprint.vocabulary[code] for code in example["codes"]] == ["c1497", "c1498", "c1499"]
    assert example["visits"].tolist() == [997, 998, 999]


@pytest.mark.slow
def test_a_code_that_always_comes_with_another_is_learnt_and_so_is_the_stay(pretrained):
    (scores,) = metrics(pretrained, "test")
    assert scores["hidden_accuracy"] > 0.95 > 0.4 > scores["hidden_baseline"]
    assert scores["stay_accuracy"] > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_from_a_pretrained_export_to_predictions(pretrained, events, precision, capfd):
    cli("export", pretrained, "--out", "base")
    task = Ehr(events, pretrained="base", outcome=["DXill"])
    settings = QUICK | {"dir": "tuned", "precision": precision, "eval": {"best": "loss"}}
    first = onward.train(task, steps=0, **settings).model.bert.state_dict()
    base, report = transformers.AutoModelForPreTraining.from_pretrained("base", output_loading_info=True)
    assert not any(report.values())
    assert all(torch.equal(first[key], weight) for key, weight in base.bert.state_dict().items())
    earlier = Ehr(events, held_out=(0.2, 0.25)).data("test").histories.patients
    assert task.data("test").histories.patients == earlier

    Path("base/model.safetensors").unlink()  # a restart needs only the vocabulary and the sizes
    result = onward.train(Ehr(events, pretrained="base", outcome=["DXill"]), steps=12, **settings)
    batch = task.collate(list(task.data("test")))
    cli("export", "tuned", "--out", "out")
    shutil.rmtree("base")
    events.unlink()
    Path("new.csv").write_text("patient,code,visit\nz,DXa,1\nz,DXb,1\ny,DXg,1\ny,DXh,1\nx,new,1\n")
    cli("predict", "out", "new.csv", "--out", "new.jsonl")

    logs = "".join([*capfd.readouterr(), *(path.read_text() for path in Path("tuned").glob("*.json*"))])
    assert "with the outcome" in logs
    assert not any(secret in logs for secret in ("person", "DXa", "1987-"))
    model = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    logits = model(batch["codes"], token_type_ids=batch["visits"]).logits.detach()
    assert result.scores["test"]["roc_auc"] == roc_auc_score(batch["label"], logits) == 1
    rows = [json.loads(line) for line in Path("new.jsonl").read_text().splitlines()]
    assert [row["patient"] for row in rows] == ["z", "y", "x"]
    assert rows[0]["probability"] > 0.5 > rows[1]["probability"]
    alone = model.bert(torch.tensor([[UNKNOWN]]), token_type_ids=torch.tensor([[1]])).last_hidden_state
    assert rows[2]["embedding"] == pytest.approx(
        alone[0, 0].tolist(), abs=1e-5 if precision == "fp32" else 0.1
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"width": 8}, "task.pretrained has 32"),
        ({"max_length": 600}, "above the 512"),
        ({"code": "discharge"}, "knows none of the codes"),
        ({"outcome": [250.00]}, "Put codes in quotes"),
        ({"pretrained": "nowhere"}, "has no ehr.json"),
        ({"pretrained": None, "width": 10}, "no multiple of task.heads"),
        ({"outcome": ["DXill", "DXwell"]}, "Every training patient has the label 1"),
    ],
)
def test_settings_that_do_not_fit_are_refused(pretrained, events, settings, words):
    with pytest.raises(OnwardError, match=words):
        Ehr(events, **{"pretrained": str(pretrained)} | settings).model()


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_pickles_get_the_defaults_of_their_mode(protocol):
    def defaults():
        settings = config_from_command("ehr", ["task.train=a.bencs.train"]).settings
        return settings.batch_size, settings.optimizer.lr

    write_pickles(True, protocol)
    assert defaults() == (100, 1e-5)
    path = write_pickles(False, protocol)
    assert defaults() == (32, 5e-5)
    with pytest.raises(OnwardError, match=r"task\.order has no effect"):
        onward.train(Ehr(path, order="seq_num"), dir="run")
    path.write_bytes(b"\x80")
    assert defaults() == (32, 5e-5)
    path.unlink()  # as when a trained model is used
    assert defaults() == (32, 5e-5)


@pytest.mark.parametrize(
    ("change", "words"), [({"heads": 4}, "data"), ({"heads": 5}, "damaged"), (None, "data")]
)
def test_a_resume_notices_another_pretrained_model(pretrained, events, change, words):
    def train(source):
        sizes = {} if change else TINY | {"width": 32}
        onward.train(Ehr(events, pretrained=source, held_out=(0.2, 0.25), **sizes), dir="a", steps=1, **QUICK)

    train(str(pretrained))
    if change:
        Path("other").mkdir()
        sizes = json.loads(read_asset(pretrained, "ehr.json")) | change
        Path("other/ehr.json").write_text(json.dumps(sizes))
    with pytest.raises(OnwardError, match=words):
        train("other" if change else None)


def test_scores_that_pretraining_flatters_or_that_cannot_be_had_are_announced(pretrained, events, capfd):
    def said(**settings):
        task = Ehr(events, pretrained=str(pretrained), **settings)
        task.data("valid"), task.initialize(task.model(), None)
        return capfd.readouterr().err + task.summary()

    assert "Warning" not in said(outcome=["DXill"])
    assert "may have trained on" in said(outcome=["DXill"], held_out=(0.3, 0.4))
    Path("few.csv").write_text("patient,code,visit\nz,DXa,1\nz,DXb,2\n")
    assert "no roc_auc" in said(outcome=["DXill"], valid=Path("few.csv"))
    by_files = Ehr(events, valid=Path("few.csv"))
    assert by_files._blueprint.may_have_seen(by_files.data("train").histories) == 120


def test_another_cohort_is_scored_without_the_training_data(pretrained, events):
    task = Ehr(events, pretrained=str(pretrained), outcome=["DXill"])
    onward.train(task, dir="tuned", steps=12, freeze=["bert.embeddings.*"], ema=0.5, **QUICK)
    onward.train(Ehr(events, pretrained="tuned"), dir="pre-trained again", steps=1, **QUICK)
    events.rename("other.csv")
    assert evaluate("tuned", "--split=test", "--checkpoint=last", "task.test=other.csv")["roc_auc"] > 0.9


@pytest.mark.slow
@on_one_process_and_from_two_to_one
@pytest.mark.parametrize("mode", ["pre-training", "fine-tuning"])
def test_the_drill(pretrained, events, mode, processes):
    settings = {
        "pre-training": ["task.redraw_masks=2", *(f"task.{name}={size}" for name, size in TINY.items())],
        "fine-tuning": [f"task.pretrained={pretrained}", "task.outcome=DXill"],
    }
    assert_passes_the_drill(processes, "ehr", f"task.train={events}", *settings[mode], *SHORT)


@pytest.mark.slow
def test_the_drill_from_labelled_pickles(pretrained):
    files = [f"task.train={write_pickles(labelled=True)}", f"task.pretrained={pretrained}"]
    assert_passes_the_drill((1,), "ehr", *files, *SHORT)


def test_the_printed_config_trains_on_a_table_without_stays():
    rows = "".join(f"{n // 2},c{n % 5},1\n" for n in range(120))
    Path("events.csv").write_text("patient,code,visit\n" + rows)
    onward.train(Path(inspect.getfile(Ehr)).with_name("init.yaml"), task=TINY, steps=2, threads=1)
    (scores,) = metrics("runs/ehr", "test")
    assert "masked_accuracy" in scores
    assert "stay_accuracy" not in scores


def test_codes_that_the_model_does_not_know_are_refused_and_never_score_a_loss_of_0(pretrained, events):
    Path("other.csv").write_text(events.read_text().replace("DX", "ICD").replace("discharge", "unused"))
    other = "--split=test", "task.test=other.csv", "task.held_out=null"

    for use in (
        lambda: evaluate(pretrained, *other),
        lambda: cli("predict", pretrained, "other.csv", "--out", "out.csv"),
    ):
        with pytest.raises(OnwardError, match=r"360 of the 360 codes .* other\.csv are unknown to the model"):
            use()
    assert not Path("out.csv").exists()
    assert evaluate(pretrained, *other, "task.check_data=false")["loss"] == "NaN"

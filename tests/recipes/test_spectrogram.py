import json
import shutil
from pathlib import Path

import edfio
import numpy as np
import pytest
import torch

from commands import recipe
from drilling import assert_passes_the_drill, in_each_mode
from processes import onward
from recipes.classifying import refusal
from runs import DATA, manifest, metrics, needs_data, tensors

Spectrogram = recipe("spectrogram")
SIGNAL = {"window": 1, "segment": 16, "hop": 8, "bins": 8, "trim": 1}
MODEL = {"layers": 1, "width": 16, "heads": 2, "feed_forward": 16}
NOISE = np.random.default_rng(0).integers(-999, 999, (3, 512)).astype(float)


def spectrogram(train, **settings):
    return Spectrogram(
        Path(train), **SIGNAL | MODEL | {"rate": 128, "valid_size": 0, "test_size": 0} | settings
    )


def arguments(**settings):
    given = {"train": "data", "rate": 128, "window": 1, "valid_size": 0.25, "test_size": 0.25} | settings
    return [
        "spectrogram",
        *(f"task.{key}={json.dumps(value)}" for key, value in given.items()),
        "threads=1",
        "batch_size=16",
    ]


def traces_of(task):
    return {trace.channel: trace.samples for trace in task.data("train").windows.recordings.traces}


def write_edf(path, rows=NOISE, names=("LT1", "LT2", "LT3"), rates=(128,) * 3, unit="uV", events=()):
    scale = 1000 if unit == "mV" else 1
    signals = [
        edfio.EdfSignal(row[: 4 * rate] / scale, rate, label=name, physical_dimension=unit)
        for row, name, rate in zip(rows, names, rates, strict=True)
    ]
    edfio.Edf(signals, annotations=[edfio.EdfAnnotation(at, None, text) for at, text in events]).write(path)


def write_classes(classes=("burst", "quiet"), files=8):
    """Each second of the nth class has a burst at 8n Hz in its middle, except those of the last."""
    chance, seconds = np.random.default_rng(0), np.arange(128 * 6) / 128
    for number, name in enumerate(classes, start=1):
        Path("data", name).mkdir(parents=True)
        burst = (
            np.sin(2 * np.pi * 16 * number * seconds)
            * (abs(seconds % 1 - 0.5) < 0.15)
            * (number < len(classes))
        )
        for file in range(files):
            np.save(f"data/{name}/{file}.npy", chance.normal(size=len(seconds)) + 4 * burst)


def test_every_format_gives_the_same_samples():
    write_edf("a.EDF"), write_edf("milli.edf", unit="mV")
    np.save("rows.npy", NOISE), np.save("columns.npy", NOISE.T.astype(np.int16))
    Path("plain.txt").write_text("".join(f"{value:g}\n" for value in NOISE[0]))
    Path("saved.CSV").write_bytes(
        ("\ufeffPatient 1\r\n\r\nEEG\r\n" + "".join(f'"{v}"\r\n\r\n' for v in NOISE[0])).encode()
    )
    shutil.make_archive("packed", "zip", ".", "a.EDF")

    for name in ("a.EDF", "milli.edf", "packed.zip", "rows.npy", "columns.npy", "plain.txt", "saved.CSV"):
        found = list(traces_of(spectrogram(name)).values())
        np.testing.assert_allclose(found, NOISE[: len(found)], atol=0.02, err_msg=name)
        assert len(found) == (1 if name.lower().endswith(("txt", "csv")) else 3)


def test_references_take_the_mean_of_all_or_of_the_two_neighbours():
    write_edf("a.edf", names=["LT3", "LT2..", "LT1"])

    average, local = (traces_of(spectrogram("a.edf", reference=kind)) for kind in ("average", "neighbours"))

    np.testing.assert_allclose(list(average.values()), NOISE - NOISE.mean(0), atol=0.05)
    np.testing.assert_allclose(local.pop("LT2"), NOISE[1] - (NOISE[0] + NOISE[2]) / 2, atol=0.05)
    assert not local


def test_an_edf_tells_its_rate_and_other_rates_are_resampled_or_left_out():
    slow = np.sin(2 * np.pi * 3 * np.arange(512) / 64)
    write_edf("a.edf", [NOISE[0], NOISE[1], slow], rates=[128, 128, 64])

    with refusal("has 128 Hz and LT3 of a.edf has 64 Hz. Set task.rate"):
        spectrogram("a.edf", rate=None).data("train")
    assert spectrogram("a.edf", rate=None, channels=["lt[12]"]).data("train").windows.length == 128
    np.testing.assert_allclose(
        traces_of(spectrogram("a.edf"))["LT3"][50:-50],
        np.sin(2 * np.pi * 3 * np.arange(50, 462) / 128),
        atol=0.01,
    )


def test_windows_are_centred_on_annotations_or_on_a_tables_events():
    events = [(0.1, "early"), (1.0, "rest"), (2.5, "Move"), (3.0, "move")]
    write_edf("s1.edf", events=events)
    Path("events.csv").write_text(
        "Recording;Seconds;Label\ntypo;1;rest\n" + "".join(f"S1;{at};{text}\n" for at, text in events)
    )

    for source in ({"annotations": True}, {"events": Path("events.csv")}):
        data = (task := spectrogram("s1.edf", mode="finetune", channels=["LT1"], **source)).data("train")

        assert [example["class"] for example in data] == [1, 0, 0]
        np.testing.assert_allclose(data.windows.samples(1), NOISE[0, 256:384], atol=0.02)
        for at_events, windows in ((False, 12), (True, 9)):
            assert len(spectrogram("s1.edf", at_events=at_events, **source).inputs(Path("s1.edf"))) == windows
    assert task.summary().splitlines() == [
        "train: 3 windows of 1 s at 128 Hz, from 1 recording of 4 s in all",
        "  files: s1.edf",
        "  channels: 1 (LT1)",
        "  classes: 2 (move 2, rest 1)",
        f"  example: {Path.cwd().name}/s1.edf, channel LT1, 0.500 to 1.500 s: rest",
        "  passed over: 2 channels that task.channels leaves out; 1 window reaching beyond an end of the "
        "recording; 1 row of events.csv for recordings in no split (typo)",
    ]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("1\n2\nNaN\n", {}, "bad.txt, line 3 is 'NaN'"),
        ("1,5\n2,5\n", {}, "bad.txt, line 1 is '1,5'"),
        ("1\noops\n", {}, "bad.txt, line 2 is 'oops'"),
        ('1\n""\n4\n', {}, "bad.txt, line 2 is ''"),
        ("EEG\nNA\n4\n", {}, "bad.txt, line 2 is 'NA'"),
        ('EEG\n""\n4\n', {}, "bad.txt, line 2 is ''"),
        ("1\n" + "7" * 1001, {}, "bad.txt, line 2 is longer than the limit of 1,000"),
        ("1\n" * 9000 + "\u00b5\n", {"encoding": "ascii"}, "bad.txt, line 9001 is not ascii text"),
        ("Read me\n", {}, "holds no numbers"),
        ("1\n" * 10, {}, "shorter than task.window"),
        ("1\n" * 200, {"rate": None}, "does not tell its sampling rate"),
        ("1\n" * 200, {"valid_size": 1}, "too few to split"),
        ("1\n" * 200, {"bins": 10}, "allows up to 9 for task.bins"),
        ("1\n" * 200, {"trim": 8}, "has 17 frames"),
        ("1\n" * 200, {"mode": "finetune"}, "needs two labels or more"),
        ("1\n" * 200, {"line_frequency": 70}, "beyond what 128 Hz can hold"),
    ],
    ids=range(16),
)
def test_bad_input_is_refused(content, settings, message):
    Path("bad.txt").write_text(content, encoding="utf-8")

    with refusal(message):
        spectrogram("bad.txt", **settings).data("train")


@pytest.mark.parametrize("kept", [0, 100, 700, -100])
def test_a_cut_edf_is_refused(kept):
    write_edf("whole.edf")
    Path("cut.edf").write_bytes(Path("whole.edf").read_bytes()[:kept])

    with refusal("cut.edf is not a whole EDF file"):
        spectrogram("cut.edf").data("train")


@pytest.mark.parametrize(("cut", "seconds"), [(0, 4), (100, 3)])
def test_an_edf_that_was_never_closed_gives_its_whole_records(cut, seconds):
    write_edf("whole.edf")
    whole = Path("whole.edf").read_bytes()
    Path("open.edf").write_bytes(whole[:236] + b"-1      " + whole[244 : len(whole) - cut])
    shutil.make_archive("open", "zip", ".", "open.edf")

    for name in ("open.edf", "open.zip"):
        found = list(traces_of(task := spectrogram(name)).values())
        np.testing.assert_allclose(found, NOISE[:, : 128 * seconds], atol=0.02)
        assert not task.data_faults()
        assert ("1 record left incomplete" in task.summary()) == bool(cut)


def test_a_text_recording_may_come_from_a_spreadsheet():
    rows = '1.5;\r\n"\u22122,25";\r\n' * 64
    Path("saved.csv").write_text(f"Ward 3, bed 2;\r\n;\r\nEEG;\r\n{rows};\r\n", encoding="utf-16")

    assert traces_of(spectrogram("saved.csv", encoding="utf-16"))["0"].tolist() == [1.5, -2.25] * 64


def test_events_may_have_decimal_commas_and_lie_among_the_recordings():
    Path("data").mkdir(), np.save("data/s1.npy", NOISE[0])

    def described(*times):
        Path("data/events.csv").write_text(
            "recording;seconds;label\n" + "".join(f"s1;{t};NA\n" for t in times)
        )
        data = spectrogram("data", events=Path("data/events.csv").absolute()).data("train")
        return [data.describe(index) for index in range(len(data))]

    assert described("1,5", "2,125") == [
        "data/s1.npy, channel 0, 1.000 to 2.000 s: NA",
        "data/s1.npy, channel 0, 1.625 to 2.625 s: NA",
    ]
    for times in (["2", "2,125"], ["1,5", "1.200"]):
        with refusal(f"events.csv, line 3 has {times[1]!r} for the seconds"):
            described(*times)


def test_a_window_is_described_by_its_recording_channel_and_time():
    write_classes(["a", "b"], files=2)
    tuning = spectrogram("data", mode="finetune", valid_size=1).data("train")
    for person in ("p1", "p2"):
        Path(person, "eeg").mkdir(parents=True), write_edf(f"{person}/eeg/s.edf")
    both = Spectrogram([Path("p1/eeg"), Path("p2/eeg")], **SIGNAL, valid_size=0, test_size=0).data("train")

    assert tuning.describe(8) == "data/b/0.npy, channel 0, 2.000 to 3.000 s: b"
    assert both.describe(17) == "p2/eeg/s.edf, channel LT2, 1.000 to 2.000 s"


@pytest.mark.slow
@needs_data
def test_the_real_files_are_read_and_split_as_their_baselines_are():
    bonn = spectrogram(DATA / "eeg/bonn.zip", rate=173.61, valid_size=0.1, test_size=0.2, mode="finetune")
    run = spectrogram(
        DATA / "eeg/edf/S001R04.edf", rate=None, mode="finetune", annotations=True, channels=["C3.."]
    )

    splits = {split: bonn.data(split).windows.recordings for split in ("train", "valid", "test")}

    numbers = {split: {int(entry.name.stem[1:]) for entry in own.entries} for split, own in splits.items()}
    assert numbers == {"train": {*range(1, 71)}, "valid": {*range(71, 81)}, "test": {*range(81, 101)}}
    assert [len(trace.samples) for trace in splits["test"].traces] == [4097] * 100
    assert np.bincount([example["class"] for example in run.data("train")]).tolist() == [
        14,
        8,
        7,
    ]  # one is at 0 s


@pytest.mark.parametrize(("target", "expected"), [([0.5, 2], 1.25 + 2 * 2), ([0.5, -0.3], 0.4)])
def test_the_loss_is_l1_on_the_targets_with_a_second_term_for_the_large_ones(target, expected):
    task, model = spectrogram("unread"), torch.nn.Identity()
    batch = {
        "input": torch.tensor([[[0, 0, 9.0]]]),
        "target": torch.tensor([[[*target, 5]]]),
        "is_target": torch.tensor([[[True, True, False]]]),
    }

    terms, counts = task.loss(model, batch).terms, task.counts(batch)

    assert sum(terms[name] / max(1, counts[name]) for name in terms).item() == pytest.approx(expected)


def test_a_small_folder_only_trains_and_leaves_the_others_split_alone():
    write_classes(["a", "b", "c"], files=4)
    for number in (2, 3):
        Path(f"data/a/{number}.npy").unlink()
    task = spectrogram("data", mode="finetune", valid_size=0.25, test_size=0.25)

    assert [task.data(split).windows.present_labels for split in ("train", "test")] == [[*"abc"], [*"bc"]]


def test_other_means_in_the_pre_trained_model_are_other_data():
    write_classes()
    found = []
    for folder in ("burst", "quiet"):
        spectrogram(f"data/{folder}", zscore="training").export(Path())
        found.append(spectrogram("data", mode="finetune", pretrained=Path.cwd()).data("train").fingerprint)

    assert found[0] != found[1]


@pytest.mark.slow
def test_pre_training_then_fine_tuning_finds_a_planted_burst():
    write_classes()
    pretraining = [
        *arguments(**SIGNAL, **MODEL, mask_rate=0.2, zscore="training"),
        "optimizer.lr=0.05",
        "steps=120",
        "eval.every=120",
    ]
    onward("train", *pretraining, "dir=first").ok()
    tuning = [*arguments(mode="finetune", pretrained="first", pool=4), "optimizer.lr=0.02", "eval.every=10"]
    onward("train", *tuning, "steps=30", "dir=tuned").ok()
    onward("train", *tuning, "steps=2", "freeze=backbone", "dir=frozen").ok()
    leaky = onward(
        "train", *tuning, "steps=0", "task.test=data/burst/0.npy", "task.test_size=0.1", "dir=leaky"
    ).ok()
    other_size = onward("train", *tuning, "task.width=32", "dir=wide").refused()
    shutil.copy("data/burst/7.npy", "new.npy"), shutil.rmtree("data")
    onward("predict", "first", "new.npy", "--out", "embeddings.npy").ok()
    shutil.rmtree("first")
    onward("predict", "tuned", "new.npy", "--out", "labels.jsonl", "task.embeddings=true").ok()

    before, after = metrics("tuned", "valid")[0], metrics("tuned", "test")[0]
    assert after["roc_auc"] > 0.99 and after["recording_accuracy"] == 1 and after["loss"] < before["loss"] / 2
    assert after["checkpoint"] == manifest("tuned")["kept"]["best"]
    first, last = tensors("frozen", 0), tensors("frozen", 2)
    assert {
        name for owner, name in first if owner == "model" and first[owner, name] != last[owner, name]
    } == {"classifier.weight", "classifier.bias"}
    assert "trains on 1 of the test recordings" in leaky.err
    assert "task.width is 32, and the trained model has 16" in other_size
    rows = [json.loads(line) for line in Path("labels.jsonl").read_text().splitlines()]
    assert [(row["label"], row["start"], len(row["embedding"])) for row in rows] == [
        ("burst", s, 16) for s in range(6)
    ]
    assert np.load("embeddings.npy").shape == (6, 16)


def test_a_pre_trained_backbone_learns_at_a_tenth_of_the_rate():
    groups = [
        spectrogram("x", mode="finetune", pretrained=path).defaults()["optimizer"]["groups"]
        for path in (Path("a"), None)
    ]

    assert groups == [[{"match": "backbone", "lr_scale": 0.1}], []]


DRILLED = {
    "stft": {"line_frequency": 50, "mask_rate": 0.2},
    "superlet": {
        "transform": "superlet",
        "segment": None,
        "max_frequency": 50,
        "orders": [3, 5],
        "hop": 4,
        "mask_rate": 0.2,
    },
    "finetune": {"mode": "finetune", "zscore": "training"},
}


@pytest.mark.slow
@in_each_mode(DRILLED)
def test_each_mode_passes_the_drill_with_equal_pictures(mode, processes):
    write_classes(["a", "b", "c"], files=4)
    settings = [*arguments(**SIGNAL | MODEL | DRILLED[mode]), "steps=8", "eval.every=3", "samples.every=3"]

    assert len(assert_passes_the_drill(processes, *settings)) == (0 if mode == "finetune" else 4)

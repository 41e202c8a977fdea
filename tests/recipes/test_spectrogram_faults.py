"""Recordings that can be read, and that nobody should train on."""

import shutil
from pathlib import Path

import edfio
import numpy as np
import pytest
import torch

import onward
from commands import evaluate, recipe
from recipes.classifying import refusal
from runs import tensors

Spectrogram = recipe("spectrogram")
SIZES = {"window": 1, "segment": 16, "hop": 8, "bins": 8, "trim": 1, "width": 8, "heads": 2, "layers": 1}
EEG = np.random.default_rng(0).normal(0, 20, (4, 1280)).round()
STEPS = np.arange(1280) // 128 % 2 * 5.0


def spectrogram(train, **settings):
    return Spectrogram(Path(train), **SIZES | {"rate": 128, "valid_size": 0, "test_size": 0} | settings)


def faults(train, **settings):
    (task := spectrogram(train, **settings)).data("train")
    return " ".join(task.data_faults())


def write_edf(name="other", samples=EEG[3], unit="uV", **options):
    channels = [*((f"C{n}", EEG[n], "uV") for n in range(3)), (name, samples, unit)]
    signals = [
        edfio.EdfSignal(row, 128, label=label, physical_dimension=unit, physical_range=(-32768, 32767))
        for label, row, unit in channels
    ]
    edfio.Edf(signals, **options).write("a.edf")
    return Path("a.edf").read_bytes()


def without_record(whole):
    start = int(whole[184:192])
    size = (len(whole) - start) // 10
    return whole[:236] + b"-1      " + whole[244 : start + 4 * size] + whole[start + 5 * size :]


DAMAGE = {
    "text mode": lambda whole: whole.replace(b"\n", b"\r\n")[: len(whole)],
    "gained": lambda whole: (whole[:6000] + b"x" + whole[6000:])[: len(whole)],
    "lost": lambda whole: whole[:6000] + whole[6002:] + bytes(2),
    "lost while open": lambda whole: whole[:236] + b"-1      " + whole[244:6000] + whole[6001:],
    "record": without_record,
    "bdf": lambda whole: b"\xffBIOSEMI" + whole[8:],
}


@pytest.mark.parametrize(
    ("damage", "annotations", "words"),
    [
        ("text mode", None, "has a CR before every LF"),
        ("text mode", [], "has a CR before every LF"),
        ("gained", None, "has lost or gained a byte"),
        ("gained", [], "has no time stamp where record 5 should"),
        ("lost", [], "has no time stamp where record 5 should"),
        ("lost while open", None, "has lost or gained a byte"),
        ("record", [], "jumps in time from 3 s to 5 s at record 5"),
        ("bdf", None, "is a BDF file"),
    ],
)
def test_an_edf_whose_bytes_have_moved_is_a_fault(damage, annotations, words):
    Path("bad.edf").write_bytes(DAMAGE[damage](write_edf(annotations=annotations)))
    shutil.make_archive("packed", "zip", ".", "bad.edf")

    assert faults("a.edf") == ""
    assert f"packed.zip/bad.edf {words}" in faults("packed.zip")
    assert faults("bad.edf").startswith(f"bad.edf {words}")  # from the cache


def test_an_edf_with_blank_or_rounded_time_stamps_is_whole():
    whole = write_edf(annotations=[], data_record_duration=0.5)
    Path("blank.edf").write_bytes(whole.replace(b"+3.5\x14\x14", bytes(6)))
    Path("rounded.edf").write_bytes(whole.replace(b".5\x14\x14", b"\x14\x14\0\0"))

    assert len({whole, Path("blank.edf").read_bytes(), Path("rounded.edf").read_bytes()}) == 3
    assert faults("blank.edf") == faults("rounded.edf") == ""


@pytest.mark.parametrize(
    ("channel", "reference", "words"),
    [
        (("Status",), None, "'Status', which is named as a marker"),
        (("STI 014",), "average", "'STI 014', which is named as a marker"),
        (("DC1", STEPS), None, "'DC1', which steps between a few levels"),
        (("t", np.arange(1280.0)), None, "'t', which only rises"),
        (("EKG1",), "average", "'EKG1', which is named as another kind of sensor"),
        (("T", EEG[3], "degC"), "average", "'T', which is in degC and not in volts"),
        (("AUX", EEG[0], "mV"), "average", "times as large as the median channel"),
        (("EKG1", EEG[3], "mV"), None, None),
        (("Cz", EEG[3] * 0), "average", None),
        (("STI1", EEG[3] * 10), "average", None),
    ],
)
def test_a_channel_with_no_neural_signal_is_a_fault_unless_it_is_left_out_or_named(channel, reference, words):
    write_edf(*channel)
    name, found = channel[0], faults("a.edf", reference=reference)

    assert words in found and f"task.channels=['-{name}']" in found if words else not found
    assert faults("a.edf", reference=reference, channels=["C?", name]) == ""


def test_a_channel_that_is_left_out_is_not_in_the_average():
    write_edf("Status", STEPS)
    task = spectrogram("a.edf", reference="average", channels=["-status"])

    traces = task.data("train").windows.recordings.traces

    np.testing.assert_allclose([trace.samples for trace in traces], EEG[:3] - EEG[:3].mean(0), atol=1e-4)
    assert not task.data_faults()


def test_labels_events_and_channels_that_cannot_be_meant_are_faults():
    for name in ("split/train/a", "split/test/b", "loose/x/a", "loose/y/b", "loose/c"):
        Path(name).parent.mkdir(parents=True, exist_ok=True), np.save(name, EEG)
    np.save("flat.npy", EEG * 0)
    Path("events.csv").write_text("recording,seconds,label\nc,2,x\nc,1500,x\nc,4000,y\n")

    assert "would be test, train, which name splits" in faults("split", mode="finetune")
    assert "loose/c.npy lies beside the classes' subfolders" in faults("loose", mode="finetune")
    assert faults("split") == faults("loose", mode="finetune", classes={"x": ["x"], "y": ["y"]}) == ""
    assert "2 of 3 events lie after their recording's end" in faults("loose", events=Path("events.csv"))
    assert "task.channels lists '7', which no training recording has" in faults("loose", channels=["1", "7"])
    assert "flat.npy has no channel whose samples vary" in faults("flat.npy")


def test_a_fault_refuses_a_new_run_and_one_under_way_goes_on_unchanged(capfd):
    write_edf("Status", STEPS)

    def train(folder, steps, **settings):
        task = spectrogram("a.edf", reference="average", feed_forward=8, **settings)
        onward.train(
            task,
            dir=folder,
            seed=0,
            steps=steps,
            batch_size=2,
            threads=1,
            schedule={"name": "constant", "warmup": 0},
        )

    with refusal("a.edf has the channel 'Status'"):
        train("refused", 2)
    assert not Path("refused").exists()
    train("whole", 2, check_data=False), train("halves", 1, check_data=False)
    assert "Warning" not in capfd.readouterr().err
    train("halves", 2)

    assert "Warning: " in (said := capfd.readouterr().err) and "train: 40 windows" in said
    assert tensors("halves", 2) == tensors("whole", 2)
    assert evaluate("halves", "--split=train")["loss"] > 0


def test_inputs_reach_the_device_without_float64_and_are_placed_in_seconds():
    write_edf()
    task = spectrogram("a.edf", stride=0.25, feed_forward=8)
    batch = task.collate([task.inputs(Path("a.edf"))[index] for index in range(3)])

    assert {batch["spectrogram"].dtype, batch["place"]["start"].dtype} == {torch.float32, torch.int64}
    assert task.predict(task.model(), batch)["start"].tolist() == [0, 0.25, 0.5]


def test_settings_that_others_override_are_unused():
    tuning = {"mode": "finetune", "events": Path("events.csv")}

    def unused(**settings):
        return spectrogram("x", **settings).unused_fields().keys() - {"orders", "max_frequency", "train_seed"}

    assert unused(**tuning) == {"mask_rate", "content_weight", "annotations"}
    assert unused(**tuning, test=Path("y"), at_events=True) - unused(**tuning) == {"test_size", "stride"}
    of_tables = {"header", "separator", "quoted", "sheet"}
    assert unused() == {"classes", "per_class", "embeddings", "at_events", *of_tables}

"""MATLAB files, sizes that follow the rate, and recordings that are split by time."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.io

import onward
from commands import evaluate
from recipes.classifying import refusal
from recipes.test_spectrogram import MODEL, NOISE, Spectrogram, spectrogram, traces_of, write_edf

LONG = np.random.default_rng(0).normal(size=128 * 40)
SPLITS = ("train", "valid", "test")


@pytest.mark.parametrize(
    ("variables", "options", "names"),
    [
        ({"x": NOISE[0, :, None]}, {"format": "4"}, ["x"]),
        (
            {"val": NOISE.T.astype(np.int16), "who": "me"},
            {"do_compression": True},
            ["val.0", "val.1", "val.2"],
        ),
        ({"EEG": {"data": NOISE[:2], "marks": [3, 9]}}, {}, ["EEG.data.0", "EEG.data.1"]),
        ({"c": np.array([NOISE[0], NOISE[1], "text"], object)}, {}, ["c.0", "c.1"]),
    ],
)
def test_a_matlab_files_longest_arrays_are_its_channels(variables, options, names):
    scipy.io.savemat("a.mat", variables, **options)

    found = traces_of(spectrogram("a.mat"))

    assert list(found) == names
    np.testing.assert_array_equal(list(found.values()), NOISE[: len(names)])


def test_a_matlab_file_may_tell_its_rate_and_its_clock_is_no_signal():
    scipy.io.savemat("a.mat", {"EEG": {"data": NOISE[0], "srate": 256, "times": np.arange(512), "age": 40}})

    assert (task := spectrogram("a.mat", rate=None)).data("train").windows.rate == 256
    assert "task.channels=['-EEG.times']" in task.data_faults()[0]
    assert "1 variable too short to be a signal" in task.summary()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"note": "text", "fs": 128}, "a.mat holds no array of numbers"),
        ({"x": np.ones((4, 200, 3))}, "a.mat holds x (4 x 200 x 3)"),
        ({"x": NOISE[0] * 1j}, "a.mat holds x (512, complex)"),
        ({"x": NOISE[0], "y": NOISE[0, :300]}, "a.mat holds x (512), y (300)"),
        ({"x": NOISE[0], "fs": 128, "srate": 256}, "a.mat has fs = 128, srate = 256 for its sampling rate"),
    ],
)
def test_a_matlab_file_with_no_plain_recording_is_refused(variables, message):
    scipy.io.savemat("a.mat", variables)

    with refusal(message):
        spectrogram("a.mat").data("train")


def test_a_matlab_file_that_cannot_be_read_is_refused():
    scipy.io.savemat("a.mat", {"x": NOISE})
    whole = Path("a.mat").read_bytes()

    for content in (b"", whole[:100], whole[:140], whole[:-9], b"1.5\n" * 99):
        Path("a.mat").write_bytes(content)
        with refusal("a.mat is not a whole MATLAB file"):
            spectrogram("a.mat").data("train")
    Path("a.mat").write_bytes(whole[:124] + b"\0\2IM" + bytes(400))
    with refusal("a.mat is in MATLAB's format 7.3, which is not read. Save it again with the option '-v7'"):
        spectrogram("a.mat").data("train")


def test_prose_beside_matlab_files_is_passed_over_and_so_are_they_beside_other_recordings():
    Path("data").mkdir(), Path("data/About.txt").write_text("Notes on 2 recordings.\n")
    scipy.io.savemat("data/a.mat", {"x": NOISE[0]})
    shutil.make_archive("packed", "zip", "data")
    Path("data/About.txt").unlink(), np.savetxt("data/a.txt", NOISE[0])

    for path, channel, other in (("packed.zip", "x", "About.txt"), ("data", "0", "a.mat")):
        assert list(traces_of(task := spectrogram(path))) == [channel]
        assert f"1 file beside recordings of another format ({other})" in task.summary()


@pytest.mark.parametrize(
    ("rate", "seconds", "settings", "shape"),
    [
        (2048, 5, {}, (186, 40)),  # the paper's
        (2000, 5, {}, (186, 40)),
        (100, 5, {}, (31, 40)),
        (100, 5, {"transform": "superlet"}, (40, 40)),
        (100, 5, {"bins": 60, "hop": 50}, (7, 60)),
        (100, 1, {}, (31, 9)),
        (2000, 0.25, {}, (23, 40)),
        (256, 5, {"segment": None}, (7, 40)),  # as the release stored it
    ],
)
def test_the_transform_follows_the_rate_and_the_length(rate, seconds, settings, shape):
    Path("data").mkdir()
    for number in range(3):
        np.save(f"data/{number}.npy", np.random.default_rng(number).normal(size=round(rate * seconds)))
    task = Spectrogram(Path("data"), rate=rate, **settings)

    assert [task.data(split)[0]["target"].shape for split in SPLITS] == [shape] * 3


@pytest.mark.parametrize("settings", [{}, {"line_frequency": 50, "zscore": "training"}])
def test_one_recording_is_split_by_time_and_no_sample_reaches_another_split(settings, capfd):
    def read(samples):
        np.save("a.npy", samples)
        task = spectrogram("a.npy", stride=0.5, valid_size=0.2, test_size=0.1, **settings)
        return {split: task.data(split) for split in SPLITS}

    def same(a, b):
        return all(x["target"].equal(y["target"]) for x, y in zip(a, b, strict=True))

    data = read(LONG)
    changed = read(np.concatenate([LONG[: 128 * 28], -9 * LONG[128 * 28 : 128 * 36], LONG[128 * 36 :]]))

    starts = {split: [each.windows.place(i)[2] for i in (0, -1)] for split, each in data.items()}
    assert starts == {"train": [0, 27], "valid": [28, 35], "test": [36, 39]}
    assert [same(data[split], changed[split]) for split in SPLITS] == [True, False, True]
    assert "flatters" not in "".join(capfd.readouterr())


def test_events_go_to_the_part_that_holds_their_whole_window():
    write_edf("a.edf", events=[(0.5, "a"), (1.0, "b"), (1.9, "a"), (2.5, "b"), (3.5, "a")])
    task = spectrogram("a.edf", annotations=True, channels=["LT1"], valid_size=0.25, test_size=0.25)

    train, valid, test = (task.data(split).windows for split in SPLITS)

    assert (len(train), len(valid), len(test)) == (2, 1, 1)
    np.testing.assert_allclose([valid.samples(0), test.samples(0)], NOISE[0, 256:].reshape(2, -1), atol=0.02)
    assert task.summary().count("1 window reaching beyond an end") == 1 and not task.data_faults()
    with refusal("a.edf is split by time, and the part from 90% to 100% gives no window"):
        spectrogram("a.edf", test_size=0.1).data("test")


def test_a_run_on_one_short_recording_keeps_its_window_and_knows_which_part_it_saw(capfd):
    np.save("a.npy", LONG[:2000])
    task = {"train": "a.npy", "rate": 100, **MODEL}

    result = onward.train("spectrogram", task=task, dir="run", steps=2, batch_size=4, threads=1)

    said = "".join(capfd.readouterr())
    assert "so each has 2 s" in said and "flatters" not in said
    assert json.loads(Path("run/assets/spectrogram.json").read_text())["window"] == 2
    assert evaluate("run", "--split", "test")["loss"] == result.scores["test"]["loss"]
    Spectrogram(Path("a.npy"), rate=100, pretrained=Path("run"), test_size=0.5).data("test")
    assert "trains on 1 of the test recordings" in "".join(capfd.readouterr())

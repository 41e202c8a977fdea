import gzip
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from commands import recipe
from drilling import assert_passes_the_drill, in_each_mode
from onward import Run
from onward.recipes.glow.layers import ActNorm
from processes import call, command, onward, together
from recipes.classifying import refusal
from runs import DATA, manifest, metrics, needs_data, starts, tensors

Glow = recipe("glow")
TINY = {"levels": 2, "depth": 1, "width": 4, "temperatures": [0, 0.7]}
PIXELS = np.random.default_rng(0).integers(256, size=(20, 8, 8), dtype=np.uint8)
PAIR = {"train": ["a.npz", "b.npy"]}
MODES = {
    "single": {"train": "a.npz", "augment": "affine", "mixing": "shuffle", "bits": 5},
    "classes": {"train": "a.npz", "condition": "class", "mixing": "lu", "logit": 1e-3},
    "paired": PAIR | {"mode": "paired", "latent_loss": "l1"},
    "conditional": {
        "train": ["v.npy", "v.npy", "ages.txt"],
        "mode": "conditional",
        "volumes": True,
        "condition": "number",
    },
}


@pytest.fixture(autouse=True)
def files(alone):
    np.savez("a.npz", images=PIXELS, labels=np.arange(20) % 2)
    np.save("b.npy", 255 - PIXELS)
    np.save("v.npy", PIXELS.reshape(20, 4, 4, 4) / 255)
    Path("ages.txt").write_text("".join(f"{60 + age}\n" for age in range(20)))


def glow(train, **settings):
    return Glow(train, **TINY | {"valid_size": 0} | settings)


def arguments(settings):
    given = (f"task.{key}={json.dumps(value)}" for key, value in (TINY | settings).items())
    return ["glow", *given, "batch_size=6", "threads=1", "schedule.warmup=12examples"]


def pixels_of(task, split="train"):
    return torch.stack([example["images"][0] for example in task.data(split)]).numpy()


def save_pictures(folder, images, name="{}.png"):
    for number, pixels in enumerate(images):
        (path := Path(folder, name.format(number))).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def test_every_format_gives_the_same_pixels():
    save_pictures("folder", PIXELS, "img{}.PNG")
    Path("folder/._img0.png").write_bytes(b"left by macOS"), Path("folder/notes.txt").touch()
    save_pictures("deep", PIXELS.astype(np.uint16) * 257)
    save_pictures("floats", (PIXELS / 255).astype(np.float32), "{}.tif")
    shutil.make_archive("packed", "zip", "folder")
    header = bytes([0, 0, 8, 3]) + np.array(PIXELS.shape, ">u4").tobytes()
    Path("idx3-ubyte.gz").write_bytes(gzip.compress(header + PIXELS.tobytes()))
    np.save("last.npy", PIXELS[..., None] / 255), np.save("first.npy", PIXELS[:, None].astype(np.float32))
    np.savez("keras.npz", x_train=PIXELS, y_train=np.zeros(20), x_test=PIXELS[:3], y_test=np.zeros(3))

    for name in (
        "a.npz",
        "folder",
        "deep",
        "floats",
        "packed.zip",
        "idx3-ubyte.gz",
        "last.npy",
        "first.npy",
        "keras.npz",
    ):
        assert np.array_equal(pixels_of(glow(Path(name))), PIXELS[:, None]), name
    assert len(glow(Path("keras.npz"), test=Path("keras.npz")).data("test")) == 3


def test_a_folder_of_classes_is_scaled_coloured_and_split_evenly():
    save_pictures("pets/cat", PIXELS[:4])
    save_pictures("pets/dog", np.full((4, 20, 12, 3), (250, 0, 0), np.uint8))
    task = glow(Path("pets"), size=8, condition="class", valid_size=2)

    assert [int(example["label"]) for example in task.data("valid")] == [0, 1]
    assert np.array_equal(pixels_of(task)[0], np.stack([PIXELS[0]] * 3))
    assert pixels_of(task)[-1, :, 0, 0].tolist() == [250, 0, 0]
    with refusal("dog/0.png is 12 by 20, and cat/0.png is 8 by 8. Set task.size"):
        glow(Path("pets")).data("train")


@pytest.mark.parametrize(
    ("array", "settings", "message"),
    [
        (PIXELS / 128 - 1, {}, "holds float64 values from -1"),
        (PIXELS * np.nan, {}, "values from nan"),
        (PIXELS[:, :6], {}, "sides of [6, 8], and 2 levels need multiples of 4"),
        (PIXELS.reshape(20, 4, 4, 4), {}, "set task.volumes=true"),
        (PIXELS[0], {}, "should hold one array of images"),
        (np.array([{"a": 1}]), {}, "holds Python objects"),
        (PIXELS, {"condition": "class"}, "has no labels"),
        (PIXELS, {"valid_size": 20}, "too few to validate on 20"),
        (PIXELS, {"mode": "paired"}, "task.train should be [A,B]"),
    ],
)
def test_bad_input_is_refused(array, settings, message):
    np.save("bad.npy", array)

    with refusal(message):
        glow(Path("bad.npy"), **settings).data("train")


def test_a_label_file_may_come_from_a_spreadsheet_but_holds_nothing_else():
    Path("saved.csv").write_text('"0"\r\n1.0,\r\n\r\n' * 10)
    Path("wide.csv").write_text("0.png,0\n" * 20)

    assert glow([Path("b.npy"), Path("saved.csv")], condition="class")._mode._facts.classes == ["0", "1"]
    with refusal("wide.csv, line 1 is '0.png,0'"):
        glow([Path("b.npy"), Path("wide.csv")], condition="class").data("train")


def classes_in(saved):
    np.save("four.npy", PIXELS[:4])
    Path("labels.CSV").write_bytes(saved.encode())
    task = glow([Path("four.npy"), Path("labels.CSV")], condition="class")
    return [task._mode._facts.classes[example["label"]] for example in task.data("train")]


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ('NA\nnull\n"\n=1+1\n', ["NA", "null", '"', "=1+1"]),
        ('Pets, 2024\n""\nlabel\na\nb\n,\na\nb\n', [*"abab"]),
        ('"a, b"\n"5"" disk"\ncafe\u0301\ncaf\u00e9\n', ["a, b", '5" disk', "caf\u00e9", "caf\u00e9"]),
    ],
    ids=["texts", "headings", "spellings"],
)
def test_classes_stay_text_below_any_header(saved, expected):
    assert classes_in(saved) == expected


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("a\nb\na\nb\na\n", "labels.CSV has 5 labels for 4 images"),
        ("7\n0\n1\n0\n1\n", "labels.CSV has 5 labels for 4 images"),
        ("label\na\n\nb\na\n", "labels.CSV, line 1 is 'label', which may be a header"),
        ("a\n" * 25, "has more labels than the 4 images"),
        ("a" * 1001, "line 1 is longer than the limit of 1,000"),
    ],
    ids=range(5),
)
def test_labels_that_may_be_out_of_step_are_refused(saved, message):
    with refusal(message):
        classes_in(saved)


def test_labels_in_another_encoding_need_its_name_and_twin_classes_get_a_warning(capsys):
    Path("western.txt").write_bytes("\u00c9\n\u00e9\n".encode("cp1252") * 10)
    files = [Path("b.npy"), Path("western.txt")]

    with refusal("western.txt, line 1 is not utf-8 text"):
        glow(files, condition="class").data("train")
    assert glow(files, condition="class", encoding="cp1252")._mode._facts.classes == ["\u00c9", "\u00e9"]
    assert "taken as two classes" in capsys.readouterr().err


def test_numbers_may_have_a_header_and_a_bad_one_is_named_by_its_line():
    def mean_of(last):
        Path("ages.txt").write_text("age\n" + '"60,5"\n' * 19 + last, encoding="utf-8")
        return glow(**MODES["conditional"])._mode._facts.mean

    assert mean_of("\u22129.5") == 57
    for last in ("NA", "60,5", '"1,200"'):
        with refusal(f"ages.txt, line 21 is {last!r}"):
            mean_of(last)


def test_orders_may_come_from_a_spreadsheet():
    def orders(saved):
        Path("orders.csv").write_text(saved)
        found = glow(Path("a.npz"), condition="class", action="sample").inputs(Path("orders.csv"))
        return [(float(order["temperature"]), int(order["label"])) for order in found]

    assert orders('temperature,class\n0.5,1\n0,5;1\n,\n"0.5","1.0",\n0,5\t1\n') == [(0.5, 1)] * 4
    for saved in ("0,1\n", "NA 1\n0.5 1\n", "warm 1\n0.5 1\n"):
        with refusal("orders.csv, line 1 is"):
            orders(saved)
    with refusal("orders.csv, line 2: the class '2'"):
        orders("0.5 1\n0.5 2\n")
    with refusal("asks for no sample"):
        orders("temperature,class\n")


@pytest.mark.parametrize("form", ["{}\\0.PNG", "./{}/0.png"])
def test_an_archive_names_its_classes_whatever_packed_it(form):
    save_pictures("loose", PIXELS[:2])
    with zipfile.ZipFile("pets.ZIP", "w") as archive:
        for number, name in enumerate(["cat", "dog"]):
            archive.writestr(form.format(name), Path(f"loose/{number}.png").read_bytes())
        for litter in ("__MACOSX/cat/._0.png", "cat/.DS_Store", "cat/Thumbs.db"):
            archive.writestr(litter, "no picture")
    task = glow(Path("pets.ZIP"), condition="class")

    assert np.array_equal(pixels_of(task), PIXELS[:2, None])
    assert task._mode._facts.classes == ["cat", "dog"]


def test_sizes_beyond_the_limits_are_refused_by_what_a_file_announces():
    def write_idx(name, shape):
        Path(name).write_bytes(
            gzip.compress(bytes([0, 0, 8, 3]) + np.array(shape, ">u4").tobytes() + bytes(999))
        )

    write_idx("huge.gz", [2**20, 128, 128]), write_idx("longer.gz", [2, 4, 4])
    for name, member, size in (("huge.npz", "a.npy", 2**32 + 1), ("huge.zip", "a.png", 2**30 + 1)):
        with zipfile.ZipFile(name, "w") as archive:
            archive.writestr(member, "")
            archive.getinfo(member).file_size = size
    with open("huge.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "u1", "fortran_order": False, "shape": (10**30,)}
        )
    Path("huge.pgm").write_bytes(b"P5 100000 100000 255 ")

    for name, message in {
        "huge.gz": "announces 17,179,869,184 bytes, and the limit is 4,294,967,296",
        "longer.gz": "does not hold the array of shape [2, 4, 4]",
        "huge.npz": "announces 4,294,967,297 bytes",
        "huge.zip": "the limit in an archive is 1,073,741,824",
        "huge.npy": "its header is damaged",
        "huge.pgm": "more pixels than the limit of 178,956,970",
    }.items():
        with refusal(message):
            glow(Path(name)).data("train")


def test_an_image_is_described_by_its_file_or_its_index():
    save_pictures("pets/cat", PIXELS[:4])
    folder = glow(Path("pets").absolute(), valid_size=2, augment="shift").data("train")
    pair = glow([Path("a.npz"), Path("b.npy")], mode="paired", valid_size=2)

    assert [folder.describe(0), folder.describe(1)] == ["pets/cat/0.png", "pets/cat/2.png"]
    assert glow(Path("pets/cat/3.png")).data("train").describe(0) == "3.png"
    assert pair.data("valid").describe(1) == "a.npz, index 19 and b.npy, index 19"


def test_pairs_that_do_not_line_up_and_damaged_pictures_are_refused():
    save_pictures("a", PIXELS[:3]), save_pictures("b", PIXELS[:3])
    Path("b/1.png").rename("b/3.png")

    with refusal("a/1.png would be paired with b/2.png"):
        glow([Path("a"), Path("b")], mode="paired").data("train")
    with refusal("Pairs need as many images"):
        glow([Path("a"), Path("b.npy")], mode="paired").data("train")
    Path("a/2.png").write_bytes(Path("a/2.png").read_bytes()[:60])
    with refusal("a/2.png is damaged"):
        glow(Path("a")).data("train")


@needs_data
def test_mnist_finds_its_labels_and_validates_on_its_last_digits():
    task = glow(DATA / "mnist/t10k-images-idx3-ubyte.gz", condition="class", valid_size=2000)

    assert [int(task.data("train")[row]["label"]) for row in range(5)] == [7, 2, 1, 0, 4]
    assert (len(task.data("train")), int(task.data("valid")[1999]["label"])) == (8000, 6)


@pytest.mark.parametrize("latent_loss", ["top", "all", "l1", "l2"])
def test_only_the_latent_loss_ties_a_pair_and_equal_flows_have_none(monkeypatch, latent_loss):
    monkeypatch.setattr(torch, "rand_like", torch.zeros_like)

    def gradient_of_a(second, weight):
        torch.manual_seed(0)
        task = glow(
            [Path("a.npz"), Path(second)], mode="paired", latent_loss=latent_loss, latent_weight=weight
        )
        model = task.model()
        model["b"].load_state_dict(model["a"].state_dict())
        loss = task.loss(model, task.collate(list(task.data("train"))))
        sum(loss.terms.values()).backward()
        return model["a"].flow.levels[0][0].norm.bias.grad, loss.log["latent_error"]

    (same, error), (untied, logged), (tied, _) = (
        gradient_of_a(*given) for given in (("a.npz", 0), ("b.npy", 0), ("b.npy", 1))
    )

    assert torch.equal(same, untied) and not torch.equal(untied, tied)
    assert error < 1e-6 < 0.01 < logged


@pytest.mark.slow
def test_actnorm_is_set_alike_on_any_number_of_processes_and_never_on_resume():
    start = ["train", *arguments(MODES["classes"]), "slices=2", "checkpoint.keep=5"]
    onward(*start, "steps=1", "dir=one").ok()
    together(2, command, *start, "steps=1", "dir=two").ok()

    def resume_without_measuring():
        ActNorm.measure = None
        command(*start, "steps=2", "dir=one")

    call(resume_without_measuring).ok()

    assert tensors("one", 0) == tensors("two", 0)
    assert any(tensors("one", 0)["model", "flow.levels.1.0.norm.bias"]["data"])
    assert starts("one") == [0, 1]


@pytest.mark.slow
def test_recomputing_activations_changes_no_byte():
    for choice in ("true", "false"):
        onward(
            "train",
            *arguments(MODES["paired"]),
            "steps=3",
            f"activation_checkpointing={choice}",
            f"dir=r{choice}",
        ).ok()

    assert tensors("rtrue") == tensors("rfalse")
    assert set(manifest("rtrue")["kept"]) == {"best", "best-train_loss", "best-a", "best-b"}
    assert {"a/lr", "b/grad_norm", "bits_a", "bits_b", "latent_error"} <= set(metrics("rtrue", "train")[0])


@pytest.mark.slow
def test_a_trained_run_encodes_decodes_and_samples():
    onward("train", *arguments(MODES["classes"]), "epochs=10", "dir=run").ok()
    Path("a.npz").rename("new.npz")
    Path("orders.txt").write_text("0 1\n0 1\n0.7 1\n0 0\n")

    cached = set(Path("cache").rglob("*"))
    assert "input: 20 images in new.npz" in onward("predict", "run", "new.npz", "--out", "z.npy").ok().err
    assert set(Path("cache").rglob("*")) == cached
    onward("predict", "run", "z.npy", "--out", "back.npy", "task.action=decode").ok()
    onward("predict", "run", "orders.txt", "--out", "drawn.png", "task.action=sample").ok()

    assert np.load("z.npy").shape == (20, 64)
    assert np.array_equal(np.load("back.npy"), PIXELS[:, None])
    cold, again, warm, other = (
        np.asarray(Image.open("drawn.png")).reshape(2, 8, 2, 8).swapaxes(1, 2).reshape(4, -1)
    )
    assert np.array_equal(cold, again) and not np.array_equal(cold, warm) and not np.array_equal(cold, other)
    assert sorted(path.name for path in Path("run/samples").glob("*0.7*")) == [
        f"temperature-0.7-{step:08d}.png" for step in (0, 3, 30)
    ]
    assert {"bits_per_dim", "class_bits", "class_error", "image", "label"} <= set(metrics("run", "valid")[0])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["paired", "conditional"])
def test_a_trained_run_translates(mode):
    smooth = np.linspace(20, 235, 200)[:, None, None] + np.random.default_rng(0).normal(size=(200, 4, 4)) * 4
    np.save("a.npy", smooth.round()), np.save("b.npy", 255 - smooth.round())
    tie = {"latent_weight": 10} if mode == "paired" else {}
    settings = arguments({"train": ["a.npy", "b.npy"], "mode": mode, "levels": 1, "valid_size": 0} | tie)
    fast = [
        "steps=250",
        "batch_size=32",
        "optimizer.lr=0.05",
        "ema=0.8",
        "activation_checkpointing=false",
        "eval.every=250",
    ]
    onward("train", *settings, *fast, "dir=run").ok()

    onward("predict", "run", "a.npy", "--out", "made.npy").ok()

    assert np.abs(np.load("made.npy")[:, 0] - (255 - smooth)).mean() < 20  # the mean image is 54 off


@pytest.mark.slow
@in_each_mode(MODES)
def test_each_mode_passes_the_drill_with_equal_sample_images(mode, processes):
    samples = assert_passes_the_drill(processes, *arguments(MODES[mode]), "steps=7", "samples.every=2")

    assert len(samples) >= 8 and all(name.endswith(".png") for name in samples)


def test_the_summary_counts_images_classes_and_what_is_passed_over():
    save_pictures("pets/cat", PIXELS[:4]), save_pictures("pets/dog", PIXELS[4:5])
    Image.fromarray(PIXELS[5]).save(
        "pets/dog/1.tif", save_all=True, append_images=[Image.fromarray(PIXELS[6])]
    )
    Path("pets/dog/2.heic").touch()
    with Run("pets/run", model=torch.nn.Linear(1, 1)) as run:
        list(run.batches([0], 1, epochs=1))
    save_pictures("pets/run/samples", PIXELS[:1])
    task = glow(Path("pets"), condition="class", valid_size=1, test=Path("keras.npz"))
    np.savez("keras.npz", x_train=PIXELS, x_test=PIXELS[:2], y_test=["dog", "dog"])
    for split in ("train", "valid", "test"):
        task.data(split)

    assert task.summary().splitlines() == [
        "train: 5 of 6 images in pets (8 by 8, grey)",
        "  example: pets/cat/0.png: cat",
        "  levels: 2",
        "  classes: 2 (cat 4, dog 1)",
        "  passed over: 1 file with another suffix (1 .heic); 1 run folder (run); 1 file with further "
        "frames, from the second on",
        "valid: 1 of 6 images in pets (8 by 8, grey)",
        "  example: pets/dog/1.tif: dog",
        "  classes: 2 (cat 0, dog 1)",
        "test: 2 images in keras.npz (8 by 8, grey)",
        "  example: keras.npz, index 0: dog",
        "  classes: 2 (cat 0, dog 2)",
        "  passed over: 1 other array in keras.npz (x_train)",
    ]
    assert not task.data_faults()


@pytest.mark.parametrize(
    ("arrays", "settings", "words"),
    [
        ([PIXELS // 128], {}, "only the whole numbers 0 and 1"),
        ([PIXELS // 16], {"bits": 4}, "is the same at task.bits=4"),
        ([PIXELS[:8, :, :3]], {"size": 8}, "read as 8 grey images of 3 by 8"),
        ([np.tile(PIXELS, (5, 1, 1)).T], {"size": 8}, "Put the images on the first axis"),
        ([PIXELS, np.arange(20)], {"condition": "class"}, "is a class of its own"),
        ([PIXELS, ["train", "val"] * 10], {"condition": "class"}, "which name splits"),
        ([PIXELS > 127, ["train", "car"] * 10], {"condition": "class", "bits": 1}, None),
    ],
)
def test_images_and_labels_that_cannot_be_meant_are_a_fault(arrays, settings, words):
    np.savez("odd.npz", *arrays)
    (task := glow(Path("odd.npz"), **settings)).data("train")

    assert [words in fault for fault in task.data_faults()] == [True] * bool(words)


def test_latents_that_are_not_finite_are_refused():
    np.save("z.npy", [[0.0] * 64, [np.nan] * 64])

    with refusal("z.npy, index 1 holds a number that is not finite"):
        glow(Path("a.npz"), action="decode").inputs(Path("z.npy"))


def test_settings_that_others_override_are_unused():
    def newly_unused(train, **settings):
        plain = glow(Path("x"), condition="class").unused_fields()
        return glow(train, **settings).unused_fields().keys() - plain.keys()

    assert newly_unused(Path("x"), condition="class", valid=Path("y"), action="sample") == {
        "valid_size",
        "input_labels",
    }
    assert newly_unused([Path("x")] * 2, mode="conditional") == {
        "learn_top",
        "encoding",
        "label_weight",
        "input_labels",
    }

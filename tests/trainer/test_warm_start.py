"""Weights from every kind of source, and what is refused."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

import buckets
import onward
from commands import cli
from onward import OnwardError
from onward.trainer.warm_start.loading import warm_start
from onward.trainer.warm_start.settings import InitSettings
from trainer.toy import Toy, flip_a_bit


def net(classes=3, body="encoder"):
    encoder = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6))
    encoder(torch.randn(5, 4))
    return nn.ModuleDict({body: encoder, "head": nn.Linear(6, classes)})


def tied():
    model = nn.ModuleDict({"embedding": nn.Embedding(5, 4), "output": nn.Linear(4, 5, bias=False)})
    model.output.weight = model.embedding.weight
    return model


def saved(model, name="a.pt"):
    torch.save(model.state_dict(), name)
    return model


def start(model, *sources):
    return warm_start(model, [InitSettings.model_validate(source) for source in sources])


def refusal(model, *sources):
    with pytest.raises(OnwardError) as caught:
        start(model, *sources)
    return str(caught.value)


def same(a, b):
    pairs = zip(a.state_dict().values(), b.state_dict().values(), strict=True)
    return all(torch.equal(ours, theirs) for ours, theirs in pairs)


def in_shards(weights, name, save):
    homes = {key: f"{index % 2}-{name}" for index, key in enumerate(weights)}
    for home in set(homes.values()):
        save({key: weights[key] for key in homes if homes[key] == home}, f"a/{home}")
    Path(f"a/{name}.index.json").write_text(json.dumps({"weight_map": homes}))


FORMATS = {
    "safetensors": ("a.safetensors", lambda w: save_file(w, "a.safetensors")),
    "bare": ("a.pt", lambda w: torch.save(w, "a.pt")),
    "old": ("a.pth", lambda w: torch.save(w, "a.pth", _use_new_zipfile_serialization=False)),
    "under a key": ("a.ckpt", lambda w: torch.save({"epoch": 1, "state_dict": w}, "a.ckpt")),
    "ddp, compiled": ("a.pt", lambda w: torch.save({f"module._orig_mod.{k}": w[k] for k in w}, "a.pt")),
    "inner wrapper": ("a.pt", lambda w: torch.save({k.replace(".", ".module.", 1): w[k] for k in w}, "a.pt")),
    "folder": ("a", lambda w: save_file(w, "a/model.safetensors")),
    "bin folder": ("a", lambda w: torch.save(w, "a/pytorch_model.bin")),
    "shards": ("a", lambda w: in_shards(w, "model.safetensors", save_file)),
    "bin shards": ("a", lambda w: in_shards(w, "pytorch_model.bin", torch.save)),
}


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_fills_the_model(kind):
    (path, write), source, model = FORMATS[kind], net(), net()
    os.mkdir("a")
    write(source.state_dict())

    result = start(model, path)

    assert same(model, source)
    assert result.step == 0
    assert result.report.splitlines()[1:] == ["  loaded      9  encoder.*, head.*"]


@pytest.mark.slow
def test_runs_and_files_are_read_from_a_bucket(monkeypatch):
    place = buckets.new_place(monkeypatch)
    source = saved(onward.train(Toy(editions={"test": None}), dir=f"{place}/run", steps=2).model)
    save_model(source, "a.safetensors")
    for name in ("a.pt", "a.safetensors"):
        buckets.client().put_object(**buckets.at(f"{place}/{name}"), Body=Path(name).read_bytes())

    for name in ("run", "a.pt", "a.safetensors"):
        start(model := Toy().model(), f"{place}/{name}")
        assert same(model, source)
    assert "missing" in refusal(model, f"{place}/b.pt")


def test_a_file_of_several_models_fills_a_module_dict():
    source, model = net(), net()
    torch.save({name: part.state_dict() for name, part in source.items()} | {"epoch": 3}, "a.pt")
    start(model, "a.pt")
    assert same(model, source)


@pytest.mark.parametrize("wrapper", ["", "module."])
def test_a_part_that_is_really_called_module_keeps_its_name(wrapper):
    source, model = (nn.ModuleDict({"module": nn.Linear(2, 2)}) for _ in range(2))
    torch.save(source.state_dict(prefix=wrapper), "a.pt")
    start(model, "a.pt")
    assert same(model, source)


def test_the_report_tells_loaded_skipped_unused_and_fresh():
    source, model = net(), net(classes=7)
    source["pooler"] = nn.Linear(2, 2)
    saved(source)
    head = model.head.weight.clone()

    report = start(model, {"from": "a.pt", "skip": "head"}).report

    assert same(model.encoder, source.encoder)
    assert torch.equal(model.head.weight, head)
    assert report.splitlines() == [
        f"Starting from {Path('a.pt').absolute()}.",
        "  loaded      7  encoder.*",
        "  skipped     2  head.*",
        "  unused      2  pooler.*",
        "  fresh       2  head.*",
    ]


def test_the_report_of_a_large_model_is_short():
    model = saved(nn.Sequential(*(nn.Linear(1, 1) for _ in range(200))))
    report = start(model, {"from": "a.pt", "only": "*.bias"}).report
    assert "and 194 more" in report
    assert len(report) < 600


@pytest.mark.parametrize(
    "rename", [{"encoder.*": "right.*"}, {"encoder": "right"}, {"enc[a-z]de?.*.*": "right.*.*"}]
)
def test_a_list_of_sources_fills_different_parts(rename):
    left, right = saved(net().encoder, "left.pt"), saved(net(), "right.pt").encoder
    model = nn.ModuleDict({"left": net().encoder, "right": net().encoder})

    start(
        model,
        {"from": "left.pt", "rename": {"*": "left.*"}},
        {"from": "right.pt", "only": "encoder.*", "rename": rename},
    )

    assert same(model.left, left)
    assert same(model.right, right)


def test_a_rename_that_would_fill_more_is_suggested():
    saved(net())
    cure = 'rename: {"encoder.*": "backbone.*"}'
    assert cure in start(net(body="backbone"), "a.pt").report
    assert cure in refusal(net(body="backbone"), {"from": "a.pt", "skip": "head"})
    assert cure in refusal(net(body="backbone"), {"from": "a.pt", "rename": {"encoder": "backbon"}})
    assert 'rename: {"*": "model.*"}' in refusal(nn.ModuleDict({"model": net()}), "a.pt")


@pytest.mark.parametrize("write", [saved, lambda model, name: save_model(model, name)], ids=["both", "one"])
def test_tied_weights_stay_one_tensor(write):
    source, model, name = tied(), tied(), "a.pt" if write is saved else "a.safetensors"
    write(source, name)
    assert "fresh" not in start(model, name).report
    assert same(model, source)
    assert model.output.weight is model.embedding.weight


def test_a_tied_weight_takes_two_values_only_if_they_are_equal():
    weight = torch.randn(5, 4)
    save_file({"embedding.weight": weight, "output.weight": weight.clone()}, "a.safetensors")
    save_file({"embedding.weight": weight, "output.weight": weight + 1}, "b.safetensors")
    start(tied(), "a.safetensors")
    assert "one tied tensor" in refusal(tied(), "b.safetensors")
    halves = [{"from": "b.safetensors", "only": part} for part in ("embedding", "output")]
    assert "two sources" in refusal(tied(), *halves)


@pytest.mark.parametrize(
    ("sources", "words"),
    [
        ([{"from": "a.pt", "skip": "haed.*"}], ["init.skip", "Did you mean head.*"]),
        ([{"from": "a.pt", "only": "decoder"}], ["init.only", "matches no tensor"]),
        ([{"from": "a.pt", "rename": {"body": "encoder"}}], ["init.rename", "matches no tensor"]),
        ([{"from": "a.pt", "skip": "*"}], ["fills no tensor"]),
        ([{"from": "a.pt", "rename": {"encoder.1.bias": "encoder.0.bias"}}], ["two sources"]),
        (["wide.pt"], ["head.weight: [7, 6] there, [3, 6] in the model", "init.skip: head.*"]),
        (["a.pt", {"from": "a.pt", "only": "head"}], ["two sources", "head.bias"]),
        (["b.pt"], ["b.pt, which is missing"]),
        (["."], ["no run", "wide.pt"]),
        (["notes.txt"], ["ends in .safetensors"]),
        (["list.pt"], ["holds no weights"]),
        ([{"from": "a.pt", "checkpoint": "best"}], ["init.checkpoint"]),
        ([{"from": "a.pt", "state": True}], ["no optimizer's state"]),
    ],
)
def test_a_mistake_is_refused_with_its_cure(sources, words):
    saved(net())
    saved(net(classes=7), "wide.pt")
    torch.save([1], "list.pt")
    Path("notes.txt").touch()
    message = refusal(net(), *sources)
    assert [word for word in words if word not in message] == [], message


@pytest.mark.parametrize("kind", ["safetensors", "bare", "old"])
@pytest.mark.parametrize("length", [0, 20, -9])
def test_a_file_cut_short_is_refused(kind, length):
    path, write = FORMATS[kind]
    write(net().state_dict())
    Path(path).write_bytes(Path(path).read_bytes()[:length])
    assert f"{path} is damaged" in refusal(net(), path)


def test_a_flipped_bit_in_a_torch_file_is_found():
    weight, data = saved(net()).head.weight, bytearray(Path("a.pt").read_bytes())
    data[data.index(weight.detach().numpy().tobytes())] ^= 1
    Path("a.pt").write_bytes(data)
    assert "a.pt is damaged" in refusal(net(), "a.pt")


def test_a_lost_shard_is_named():
    os.mkdir("a")
    in_shards(net().state_dict(), "model.safetensors", save_file)
    os.remove("a/1-model.safetensors")
    assert "1-model.safetensors, which is missing" in refusal(net(), "a")


@pytest.mark.parametrize("as_zip", [True, False])
def test_code_in_a_pickle_is_not_run(as_zip, monkeypatch):
    class Marker:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"model": net().state_dict(), "args": Marker()}, "a.pt", _use_new_zipfile_serialization=as_zip)

    message = refusal(net(), "a.pt")

    assert not os.path.exists("ran")
    assert "mkdir" in message
    assert "If you trust the file" in message


def test_a_refusal_makes_no_run_folder():
    onward.train(Toy(), dir="a", steps=1)
    with pytest.raises(OnwardError, match="does not fit"):
        onward.train(Toy(width=9), dir="b", init="a")
    for path in Path("a").glob("checkpoints/*/model.safetensors"):
        flip_a_bit(path)
    with pytest.raises(OnwardError, match=r"(?s)checksum.*init\.checkpoint"):
        onward.train(Toy(), dir="b", init="a")
    assert not os.path.exists("b")


@pytest.mark.parametrize(
    ("override", "words"),
    [("init.skip=head", "init.from is missing"), ("init={from: a, rename: {a.*: b}}", r"as many \*")],
)
def test_bad_settings_are_explained(override, words):
    with pytest.raises(OnwardError, match=words):
        cli("train", "digits", override)

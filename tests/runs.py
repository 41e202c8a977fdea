"""Reads run folders as an outsider would: with json and the safetensors library."""

import json
from pathlib import Path

import pytest
import xxhash

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
FOUND = "run.found"
"""Holds what a test itself collects in the loop, so it differs between twins."""
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are not in ../shared/data")


def checkpoint(folder, step):
    return Path(folder) / "checkpoints" / f"step-{step:08d}"


def saved(folder):
    return sorted(int(path.parent.name[5:]) for path in Path(folder).glob("checkpoints/*/manifest.json"))


def manifest(folder, step=None):
    step = saved(folder)[-1] if step is None else step
    return json.loads((checkpoint(folder, step) / "manifest.json").read_text())


def signed(fields):
    """A manifest with a right checksum, as checkpoint/FORMAT.md describes it."""
    text = (
        fields
        if isinstance(fields, str)
        else json.dumps({k: v for k, v in fields.items() if k != "checksum"})
    )
    body = text.encode()[:-1]
    return body + b',"checksum":"%s"}\n' % xxhash.xxh3_128_hexdigest(body).encode()


def tensors(folder, step=None):
    """The type, shape and bytes of each stored tensor, by object and name."""
    from safetensors import deserialize

    fields = manifest(folder, step)
    directory = checkpoint(folder, fields["progress"]["step"])
    files = {file: dict(deserialize((directory / file).read_bytes())) for file in fields["files"]}
    found = {}
    for owner, stored in fields["objects"].items():
        for name, entry in stored["tensors"].items() if owner != FOUND else ():
            if parts := [files[part["file"]][name] for part in entry.get("pieces", [entry]) if part["file"]]:
                data = b"".join(part["data"] for part in parts)
                found[owner, name] = {"dtype": parts[0]["dtype"], "shape": entry["shape"], "data": data}
    return found


def metrics(folder, split=None):
    rows = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if split in (None, row["split"])]


def to_line(row):
    """A line for a log, in which a number that is not finite is a text, as docs/storage.md describes."""
    return json.dumps(json.loads(json.dumps(row), parse_constant=str)).encode() + b"\n"


def events(folder, kind=None):
    rows = map(json.loads, (Path(folder) / "events.jsonl").read_text().splitlines())
    return [row for row in rows if kind in (None, row["event"])]


def starts(folder):
    """The step at which each start went on. Starting over would also give an equal run."""
    return [row["step"] for row in events(folder, "start")]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_same_run(a, b):
    assert (Path(a) / "metrics.jsonl").read_bytes() == (Path(b) / "metrics.jsonl").read_bytes()
    first, second = manifest(a), manifest(b)
    assert first["progress"] == second["progress"]
    assert first["kept"] == second["kept"]
    for name in (first["objects"] | second["objects"]).keys() - {FOUND}:
        assert first["objects"][name]["digest"] == second["objects"][name]["digest"], name
        ours, theirs = (fields["objects"][name].get("own", {}) for fields in (first, second))
        assert {r: own["digest"] for r, own in ours.items()} == {
            r: own["digest"] for r, own in theirs.items()
        }
    for step in {first["progress"]["step"], *first["kept"].values()}:
        ours, theirs = tensors(a, step), tensors(b, step)
        assert [key for key in ours | theirs if ours.get(key) != theirs.get(key)] == []

"""A manifest is input like any other. These have a right checksum, as a hostile one would."""

import copy
import json
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onward
import toy
from commands import cli
from onward import OnwardError
from onward.checkpoint.manifest import MAX_MANIFEST_BYTES, Manifest, checksum
from runs import checkpoint, manifest, signed

MANIFEST = checkpoint("run", 2) / "manifest.json"


def keep_things(run, _objects):
    run.state.update(pair=(1, 2.5), seen={1, 2}, weights=toy.rows(2), array=toy.rows(2).numpy())
    run.keep("best")


@pytest.fixture
def fields():
    toy.train("run", steps=2, keep=1, log_every=5, in_step=keep_things)
    return manifest("run")


def places(node, path=()):
    yield path
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, child in children:
        yield from places(child, (*path, key))


def replaced(fields, path, value):
    fields = node = copy.deepcopy(fields)
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = value
    return fields


def resume():
    objects = toy.parts()
    with onward.Run("run", threads=1, save_every="1h", log_every=1, **objects) as run:
        for batch in run.batches(toy.rows(), 4, steps=4):
            toy.learn(run, objects, batch)
            break


WEIGHT = ("objects", "model", "tensors", "0.weight")
STATE = ("objects", "run.state")


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ((*WEIGHT, "file"), "../../../outside.safetensors"),
        ((*WEIGHT, "file"), "/etc/outside.safetensors"),
        (("files", "../outside.safetensors"), {"size": 0, "header_size": 0, "header_checksum": ""}),
        (("objects", "../outside"), {"kind": "value", "digest": checksum(b"0"), "state": 0, "tensors": {}}),
        ((*WEIGHT, "shape"), [2**40, 2**40]),
        ((*WEIGHT, "shape"), [-4, -3]),
        ((*WEIGHT, "offset"), 2**62),
        ((*WEIGHT, "dtype"), "load"),
        (("files", "model.safetensors", "header_size"), 2**50),
        ((*STATE, "tensors", "huge"), {"dtype": "float32", "shape": [2**40], "checksum": ""}),
        ((*STATE, "state"), json.loads("[" * 400 + "]" * 400)),
        (("progress", "step"), 1),
        (("progress", "grouped_by"), [0, 0]),
        (("log", "window"), {"loss": ["x", "y"]}),
        (("identity", "threads"), 2**40),
        (("identity", "slices"), "many"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_hostile_manifest_is_refused_in_little_memory(fields, path, value):
    MANIFEST.write_bytes(signed(replaced(fields, path, value)))

    tracemalloc.start()
    try:
        with pytest.raises(OnwardError, match=r"step-00000002"):
            resume()
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()
    cli("check", "run", exits=1)


def test_nesting_past_the_stack_is_refused():
    with pytest.raises(OnwardError, match="not valid JSON"):
        Manifest.from_bytes(signed('{"format":' + "[" * 10**6 + "]" * 10**6 + "}"), "here")


def test_a_huge_manifest_is_refused_unread(fields):
    with open(MANIFEST, "r+b") as file:
        file.truncate(MAX_MANIFEST_BYTES + 1)

    with pytest.raises(OnwardError, match="too large"):
        resume()


SCALARS = st.sampled_from(
    [None, True, 0, -1, 1, 2**31, 2**63, 10**30, 0.5, float("nan"), "", "..", "$tensor"]
)
KEYS = st.sampled_from(["name", "$tensor", "$tuple", "$array", "$sparse", "$dict", "$deque", "$dtype", "$x"])
VALUES = st.recursive(
    SCALARS, lambda v: st.lists(v, max_size=3) | st.dictionaries(KEYS, v, max_size=2), max_leaves=5
)


@pytest.mark.slow
def test_no_manifest_causes_anything_but_a_refusal(fields):
    readers = [
        lambda: cli("status", "run"),
        lambda: cli("check", "run", exits=None),
        lambda: cli("diff", "run", "run", exits=None),
        lambda: cli("export", "run", "--out", "out"),
        resume,
    ]
    # Most of a manifest is tensors, which would leave its other fields few draws.
    all_places = list(places(fields))[1:]
    outer = [path for path in all_places if path[0] not in ("objects", "files")]

    @settings(max_examples=150)
    @given(st.sampled_from(outer) | st.sampled_from(all_places), VALUES)
    def fuzz(path, value):
        MANIFEST.write_bytes(signed(replaced(fields, path, value)))
        for read in readers:
            with suppress(OnwardError):
                read()

    fuzz()


@pytest.mark.slow
def test_no_change_of_bytes_goes_unnoticed(fields):
    data = MANIFEST.read_bytes()

    @settings(max_examples=500)
    @given(st.integers(0, len(data)), st.integers(0, 8), st.binary(max_size=8))
    def fuzz(start, length, inserted):
        changed = data[:start] + inserted + data[start + length :]
        if changed != data:
            with pytest.raises(OnwardError):
                Manifest.from_bytes(changed, "here")

    fuzz()

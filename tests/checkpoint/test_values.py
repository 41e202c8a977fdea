"""What goes into a checkpoint comes back with its type and its bytes."""

import enum
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor, nn

import onward
from onward import OnwardError
from onward.checkpoint.codec.values import Decoder
from onward.checkpoint.tensor_files import describe
from runs import saved

GRID = torch.arange(120.0).reshape(2, 3, 4, 5)
COMPLEX = torch.tensor([1 + 2j, -3j])
TYPES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float8_e4m3fn float8_e5m2 float16 bfloat16"

VALUES = {
    "plain": [None, True, 0, 1, 1.0, -0.0, 5e-324, 0.1, "", "é\n\udc80", b"\0\xff", 1 - 2j, Path("a/b")],
    "not finite": [float("inf"), float("-inf"), float("nan"), complex("nan-infj")],
    "128 bits": [2**128 - 1, -(2**127)],
    "tuples": ((), (0.9, 0.999), [(1, [2])]),
    "keys": {1: "a", "1": "b", (1, 2): "c", None: "d", 0.5: "e", np.int64(7): "f"},
    "keys like tags": [{"$tuple": [1]}, {"a": 1, "$tensor": {"name": "x"}}],
    "mappings": [Counter({30: 2, 80: 0}), OrderedDict(b=1, a=2), defaultdict(list, a=[1]), {}],
    "collections": [{1, "a", (2, 3)}, frozenset([4]), deque([1, 2], maxlen=3), deque()],
    "torch's own": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1")],
    "numpy scalars": [np.float32(0.1), np.float64("inf"), np.float16("nan"), np.uint64(2**64 - 1), np.True_],
    "rare numpy scalars": [np.complex64(1j), np.datetime64("2020-01-02"), np.str_("a"), np.bytes_(b"")],
    "arrays": [np.arange(6.0).reshape(2, 3), np.array(3), np.empty((0, 2)), np.array(["a", "bc"])],
    "rare arrays": [np.arange(3, dtype=">i4"), np.frombuffer(b"abcd", "u1"), np.arange(3).astype("m8[s]")],
    "transposed arrays": [GRID.numpy().T, GRID.numpy().transpose(1, 0, 3, 2)],
    "types": [torch.arange(3).to(getattr(torch, name)) for name in TYPES.split()],
    "complex": [COMPLEX, COMPLEX.conj(), COMPLEX.cdouble(), COMPLEX.cdouble().conj(), COMPLEX.conj().imag],
    "scalar and empty": [torch.tensor(1.5), torch.tensor(True), torch.empty(0), torch.empty(2, 0, 3)],
    "layouts": [GRID.to(memory_format=torch.channels_last), GRID.permute(3, 1, 0, 2), GRID[0, 0].T],
    "views": [GRID, GRID[0], GRID[1], GRID[..., ::2], GRID[0, 0, 0].expand(3, 5), GRID.view(-1)],
    "sparse": [torch.eye(3).to_sparse(), torch.eye(2).to_sparse() + torch.eye(2).to_sparse()],
    "leaves": [
        nn.Parameter(torch.ones(2)),
        nn.Parameter(torch.ones(2), False),
        torch.ones(2).requires_grad_(),
    ],
    "names that clash": {"a.b": GRID + 1, "a": {"b": GRID + 2}, "\udc80": GRID + 3, "?": GRID + 4},
}


def exact(value):
    """Equal for two values only if all their types and bytes are."""
    if isinstance(value, Tensor) and value.is_sparse:
        return value.shape, value.is_coalesced(), exact(value._indices()), exact(value._values())
    if isinstance(value, Tensor):
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().reshape(-1))
        strides = value.clone().stride() if value.numel() and 0 not in value.stride() else None
        layout = strides or torch.empty(value.shape).stride()
        return (
            type(value),
            value.dtype,
            value.shape,
            value.requires_grad,
            layout,
            flat.untyped_storage().tolist(),
        )
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.size and value.strides, value.tobytes()
    if isinstance(value, dict):
        return type(value), getattr(value, "default_factory", None), exact(list(value.items()))
    if isinstance(value, list | tuple | deque):
        return type(value), getattr(value, "maxlen", None), [exact(item) for item in value]
    return type(value), sorted(map(repr, value)) if isinstance(value, set | frozenset) else repr(value)


def save(state=(), folder="run", **tracked):
    with onward.Run(folder, **tracked) as run:
        run.state.update(state)
        list(run.batches(steps=0))


def load(folder="run", **tracked):
    with onward.Run(folder, **tracked) as run:
        return run.state


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@pytest.mark.parametrize("name", VALUES)
def test_a_value_comes_back_as_it_was(name):
    save({"value": VALUES[name]}, holder=Holder(VALUES[name]))
    holder = Holder()

    assert exact(load(holder=holder)["value"]) == exact(VALUES[name])
    assert exact(holder.value) == exact(VALUES[name])


ATOMS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("$a.", max_size=3)
TREES = st.recursive(
    ATOMS | st.integers(0, 3).map(torch.arange) | st.integers(0, 3).map(np.arange),
    lambda items: st.lists(items) | st.lists(items).map(tuple) | st.dictionaries(ATOMS, items),
    max_leaves=12,
)


@pytest.mark.slow
@settings(max_examples=40)
@given(stored=TREES, meanwhile=TREES)
def test_a_restore_undoes_whatever_the_state_holds_by_then(tmp_path_factory, stored, meanwhile):
    folder = tmp_path_factory.mktemp("run")
    save({"value": stored}, folder)

    with onward.Run(folder) as run:
        run.state.update(value=meanwhile, other=meanwhile)
        list(run.batches(steps=0))
        assert exact(run.state) == exact({"value": stored})


def test_references_into_the_state_stay_good():
    def values(number):
        return [
            [number],
            {"a": number},
            {number},
            deque([number]),
            np.full(2, number),
            torch.full([2], number),
        ]

    save(enumerate(values(1)))
    with onward.Run("run") as run:
        held = values(0)
        run.state.update(enumerate(held))
        list(run.batches(steps=0))

    assert exact(held) == exact(values(1))
    assert all(run.state[index] is value for index, value in enumerate(held))


def test_one_tensor_under_two_names_is_still_one():
    save({"a": GRID, "b": [GRID], "c": GRID.clone()})
    state = load()

    assert state["a"] is state["b"][0]
    assert state["a"].data_ptr() != state["c"].data_ptr()


def test_what_is_one_object_now_gets_its_two_values_back():
    save({"a": torch.ones(2), "b": torch.zeros(2), "c": [1], "d": [2]})
    with onward.Run("run") as run:
        run.state.update(b=run.state["a"], d=run.state["c"])
        list(run.batches(steps=0))

    assert exact(run.state) == exact({"a": torch.ones(2), "b": torch.zeros(2), "c": [1], "d": [2]})


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize("trains", [False, True])
def test_a_tracked_tensor_is_filled_in_place(dtype, trains):
    stored = torch.ones(3, dtype=dtype, requires_grad=trains)
    live = torch.zeros(3, dtype=dtype, requires_grad=not trains)
    address = live.data_ptr()
    save(tensor=stored)
    load(tensor=live)

    assert exact(live) == exact(stored)
    assert live.data_ptr() == address


def numpy_generator(kind):
    return lambda seed: np.random.Generator(kind(seed)), lambda g: g.integers(2**32, dtype="u4")


GENERATORS = {
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda g: torch.randn(1, generator=g).item()),
    "random": (random.Random, lambda g: g.gauss()),
    "RandomState": (np.random.RandomState, lambda g: g.randn()),
    "BitGenerator": (np.random.PCG64, lambda g: g.random_raw()),
    **{kind.__name__: numpy_generator(kind) for kind in np.random.BitGenerator.__subclasses__()},
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_goes_on_where_it_stood(name):
    build, draw = GENERATORS[name]
    used, fresh = build(1), build(2)
    draw(used)  # which leaves half of a pair in most generators' caches
    save(generator=used)
    load(generator=fresh)

    assert [draw(fresh) for _ in range(5)] == [draw(used) for _ in range(5)]


def circle():
    items = []
    items.append(items)
    return items


UNSTORABLE = {
    "function": lambda: print,
    "object": object,
    "namedtuple": lambda: namedtuple("Pair", "a b")(1, 2),
    "enum": lambda: enum.IntEnum("Stage", "FIRST").FIRST,
    "factory": lambda: defaultdict(lambda: 1),
    "object array": lambda: np.array([None]),
    "record array": lambda: np.zeros(1, [("a", "f4")]),
    "masked array": lambda: np.ma.array([1]),
    "tensor key": lambda: {torch.ones(1): 1},
    "meta tensor": lambda: torch.empty(1, device="meta"),
    "rare type": lambda: torch.empty(1, dtype=torch.float8_e5m2fnuz),
    "circle": circle,
}


@pytest.mark.parametrize("name", UNSTORABLE)
def test_a_value_that_cannot_be_stored_is_named_before_the_first_step(name):
    with onward.Run("run") as run, pytest.raises(OnwardError, match=r"run\.state\['meters'\]\[1\]"):
        run.state["meters"] = [0, UNSTORABLE[name]()]
        next(run.batches(steps=1))

    assert saved("run") == []


def test_a_refusal_names_the_tracked_object():
    with pytest.raises(OnwardError, match=r"holder\['value'\] is of type object"):
        save(holder=Holder(object()))


@pytest.mark.parametrize("value", [3, {}, Holder, random.SystemRandom()], ids=lambda v: type(v).__name__)
def test_what_cannot_be_tracked_is_refused_by_name(value):
    with pytest.raises(OnwardError, match=r"`thing`.*cannot be tracked"):
        onward.Run("run", thing=value)

    assert not Path("run").exists()


def test_a_new_tensor_from_an_accelerator_goes_to_the_models_device():
    entries = {name: describe(torch.ones(2)) for name in "abc"}
    on_gpu, on_cpu, moment = (
        {"$tensor": {"name": n, **({"device": "cuda"} if n != "b" else {})}} for n in "abc"
    )
    decoder = Decoder(entries, lambda *_: None, device=torch.device("meta"))

    assert [tensor.device.type for tensor in decoder.decode([on_gpu, on_cpu])] == ["meta", "cpu"]
    assert decoder.decode_for(torch.ones(2), moment).is_cpu

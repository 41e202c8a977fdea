"""Streams resume exactly: from their own state with no re-reading, or else by reading past."""

import json
import os
import random
import signal
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

import internals
import onward
import toy
from onward import OnwardError
from onward.data.streams import Cursor
from processes import call, die, together
from runs import assert_same_run, events, metrics, saved, starts


class Plain(IterableDataset):
    reads = 0

    def __init__(self, size=12):
        self.size, self.at, self.order = size, 0, list(range(size))

    def read(self, number):
        Plain.reads += 1
        return number

    def rest(self):
        while self.at < self.size:
            self.at += 1
            yield self.read(self.order[self.at - 1])

    def __iter__(self):
        return map(self.read, self.order)


class Noisy(Plain):
    """Has no state, and draws from every global generator, both at once and as it goes."""

    def __iter__(self):
        return (
            self.read(number) + random.random() + np.random.rand() + torch.rand(()).item() + onward.now().step
            for number in torch.randperm(self.size).tolist()
        )


class ResetsAtEnd(Plain):
    fields = ("at",)

    def __iter__(self):
        yield from self.rest()
        self.at = 0

    def state_dict(self):
        return {name: getattr(self, name) for name in self.fields}

    def load_state_dict(self, state):
        vars(self).update(state)


class ResetsUnlessLoaded(ResetsAtEnd):
    is_loaded = False

    def __iter__(self):
        self.at, self.is_loaded = self.at if self.is_loaded else 0, False
        yield from self.rest()

    def load_state_dict(self, state):
        super().load_state_dict(state | {"is_loaded": True})


class OwnIterator(ResetsAtEnd):
    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        for number in self.rest():
            return number
        self.at = 0
        raise StopIteration


class StateOnIterator(Plain):
    def __iter__(self):
        return OwnIterator(self.size)


class StateOnBoth(ResetsAtEnd):
    fields, passes = ("passes",), 0

    def __iter__(self):
        self.passes += 1
        rows = OwnIterator(self.size)
        rows.read = lambda number: self.read(number + 100 * self.passes)
        return rows


class ShuffledByEpoch(ResetsAtEnd):
    fields, epoch = ("at", "epoch"), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.order = random.Random(self.epoch).sample(range(self.size), self.size)
        return super().__iter__()


class Buffered(ResetsAtEnd):
    """A shuffle buffer, with a generator that carries over epochs. Its state is its live containers."""

    def __init__(self, size=12, room=5):
        super().__init__(size)
        self.room, self.live, self.generator = room, {"at": torch.tensor(0), "buffer": []}, random.Random(1)

    def __iter__(self):
        at, buffer = self.live["at"], self.live["buffer"]
        while buffer or at < self.size:
            while at < self.size and len(buffer) < self.room:
                buffer.append(int(at))
                at += 1
            yield self.read(buffer.pop(self.generator.randrange(len(buffer))))
        at.zero_()

    def state_dict(self):
        return {"live": self.live, "generator": self.generator.getstate()}

    def load_state_dict(self, state):
        self.live = state["live"]
        self.generator.setstate(state["generator"])


STATEFUL = [
    ResetsAtEnd,
    ResetsUnlessLoaded,
    OwnIterator,
    StateOnIterator,
    StateOnBoth,
    ShuffledByEpoch,
    Buffered,
]


def train(folder, make, kill_at=None, *, size=4, epochs=3, steps=None, nested=False, **options):
    """Dies in the step that follows `kill_at` finished ones. Returns how many examples were read."""
    break_at, stops_at_once = options.pop("break_at", None), options.pop("stops_at_once", False)
    loading = {key: options.pop(key) for key in ("drop_last", "collate", "workers") if key in options}
    stream, objects, Plain.reads = make(), toy.parts(), 0
    with onward.Run(folder, **{"save_every": 1, "threads": 1} | options, **objects) as run:
        run.ignore("reads")

        def learn(**length):
            for ids in run.batches(stream, size, **loading, **length):
                if run.step == kill_at:
                    internals.settle(run)
                    die()
                toy.learn(run, objects, ids.float().sin()[:, None].expand(-1, 3))
                run.log("seen", ids=ids.tolist(), epoch=run.epoch)
                if run.batch_index + 1 == break_at:
                    break

        if not nested:
            learn(epochs=epochs, steps=steps)
        for epoch in run.epochs(epochs) if nested else ():
            if stops_at_once:
                os.kill(os.getpid(), signal.SIGTERM)
            learn()
            run.log("valid", epoch=epoch, noise=torch.rand(()))
    return Plain.reads


def seen(folder, epoch=None):
    return [n for row in metrics(folder, "seen") if epoch in (None, row["epoch"]) for n in row["ids"]]


def survives(make, kills, resumes_at=None, **options):
    """The outcome of the last start of a run that is killed, and then equals an undisturbed one."""
    train("whole", make, **options)
    for step in kills:
        call(train, "run", make, step, **options).killed()
    outcome = call(train, "run", make, **options).ok()
    assert starts("run") == [0, *(resumes_at or kills)]
    assert_same_run("run", "whole")
    return outcome


@pytest.mark.slow
@pytest.mark.parametrize(("size", "nested"), [(12, False), (10, True)], ids=["full flat", "short nested"])
@pytest.mark.parametrize("kind", STATEFUL)
def test_a_stream_with_state_is_not_read_again(kind, size, nested):
    # With three steps an epoch: before, at and after its end.
    outcome = survives(partial(kind, size), [2, 3, 4], nested=nested)

    assert outcome.value == 2 * size - 4
    assert "again" not in outcome.err
    undisturbed = kind(size)
    for epoch in range(3):
        getattr(undisturbed, "set_epoch", int)(epoch)
        rows = iter(undisturbed)
        assert seen("run", epoch) == list(iter(partial(next, rows, None), None))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "nested"), [(ResetsUnlessLoaded, False), (Buffered, True), (Noisy, False)])
def test_saving_and_logging_once_an_epoch_that_ends_with_a_full_batch(kind, nested):
    survives(kind, [4, 6], [3, 6], save_every="1epoch", log_every="1epoch", nested=nested)

    assert [row["step"] for row in metrics("run", "train")] == [3, 6, 9]
    assert saved("run") == [3, 6, 9]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "nested"), [(12, True), (10, False)])
def test_any_other_stream_is_read_past_with_a_notice(size, nested):
    outcome = survives(partial(Noisy, size), [2, 3, 5], nested=nested)

    assert "Noisy has no state_dict(), so 8 examples are read again" in outcome.err
    assert outcome.value == 2 * size
    assert len(set(seen("run"))) == 3 * size


@pytest.mark.slow
def test_a_shuffle_buffer_survives_five_kills():
    make = partial(Buffered, 1000, 100)
    survives(make, [4, 11, 20, 32, 38], [3, 9, 18, 30, 36], size=25, epochs=1, save_every=3)

    assert seen("run") == list(make())
    assert sorted(seen("run")) == list(range(1000)) != seen("run")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ResetsUnlessLoaded, Noisy])
def test_drop_last(kind):
    survives(partial(kind, 10), [1, 2, 3], drop_last=True, nested=kind is Noisy)

    assert [len(seen("run", epoch)) for epoch in range(3)] == [8, 8, 8]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "break_at"),
    [(ResetsAtEnd, 3), (ResetsUnlessLoaded, 2), (ResetsUnlessLoaded, 3), (StateOnIterator, 2), (Noisy, 2)],
)
def test_a_break_ends_the_epoch(kind, break_at):
    survives(kind, [break_at, break_at + 1], nested=True, break_at=break_at)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ResetsUnlessLoaded, StateOnIterator, Noisy])
def test_a_stop_at_the_first_boundary_keeps_the_place(kind):
    train("whole", kind, nested=True)
    call(train, "run", kind, 4, nested=True).killed()
    stopped = call(train, "run", kind, nested=True, stops_at_once=True)
    call(train, "run", kind, nested=True).ok()

    assert stopped.status == 128 + signal.SIGTERM
    assert "read again" not in stopped.err
    assert starts("run") == [0, 4, 4]
    assert_same_run("run", "whole")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The stream")
@pytest.mark.parametrize("kind", [*STATEFUL, Noisy])
def test_a_finished_run_is_made_longer(kind):
    train("whole", kind, epochs=4)
    for length in ({"steps": 2}, {"steps": 3}, {"epochs": 2}, {"epochs": 2}, {"epochs": 4}):
        train("run", kind, **length)
    train("whole nested", kind, nested=True)
    for epochs in (1, 3):
        train("nested", kind, nested=True, epochs=epochs)

    assert starts("run") == [0, 2, 3, 6, 6]
    assert_same_run("run", "whole")
    assert_same_run("nested", "whole nested")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The stream")
@pytest.mark.parametrize("kind", [Buffered, Noisy])
def test_a_new_batch_size_is_refused_and_once_accepted_survives_kills(kind):
    make, new = partial(kind, 30), {"size": 3, "epochs": 2, "accept_changes": True}
    for folder in ("whole", "run"):
        train(folder, make, steps=2)
    with pytest.raises(OnwardError, match=r"batch_size +4 +3"):
        train("run", make, size=3)
    train("whole", make, **new)
    for step in (2, 5):
        call(train, "run", make, step, **new).killed()
    call(train, "run", make, size=3, epochs=2).ok()

    assert starts("run") == [0, 2, 2, 5]
    assert_same_run("run", "whole")
    assert len(set(seen("run", 0))) == 30


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The stream")
@pytest.mark.parametrize("kind", [ResetsAtEnd, Plain])
def test_an_accepted_new_stream_is_read_from_its_start(kind):
    for folder in ("whole", "run"):
        train(folder, partial(Buffered, 30), steps=4)
    train("whole", kind, epochs=1, accept_changes=True)
    for step in (4, 5):
        call(train, "run", kind, step, epochs=1, accept_changes=True).killed()
    train("run", kind, epochs=1)

    assert starts("run") == [0, 4, 4, 5]
    assert_same_run("run", "whole")
    assert seen("run")[16:] == list(range(12))


def test_a_stream_that_has_gained_a_state_dict_is_read_past_once():
    make = type("Plain", (ResetsAtEnd,), {})
    train("run", Plain, steps=1)
    with pytest.warns(UserWarning, match="when it was saved, so 4 examples"):
        train("run", make, steps=2)

    assert train("run", make, epochs=1) == 4
    assert seen("run") == list(range(12))


def test_a_stream_that_ends_a_pass_twice_is_reported():
    class Counting(ResetsUnlessLoaded):
        fields, passes = ("at", "passes"), 0

        def __iter__(self):
            yield from super().__iter__()
            self.passes += 1

    train("run", Counting, epochs=1)
    with pytest.warns(UserWarning, match="may differ from an undisturbed one"):
        train("run", Counting, epochs=2)


def test_a_pass_that_has_ended_stays_ended():
    cursor = Cursor(OwnIterator(3))

    assert [cursor.read(0, offset, 2) for offset in (0, 2, 4, 6)] == [[0, 1], [2], [], []]


def test_seeding_inside_a_step_does_not_reach_the_stream():
    def rows(folder, reseed):
        with onward.Run(folder, seed=3) as run:
            return [(batch.tolist(), reseed()) for batch in run.batches(Noisy(), 4, epochs=1)]

    assert rows("a", lambda: None) == rows("b", lambda: onward.seed(9))


@dataclass
class Streamed(onward.Task):
    kill_at: ClassVar = None
    defaults: ClassVar = {
        "batch_size": 6,
        "slices": 3,
        "threads": 1,
        "checkpoint": {"every": 1},
        "log": {"every": "1epoch"},
    }

    def model(self):
        return nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.2), nn.Linear(4, 1))

    def data(self, split):
        return {"train": Buffered(18), "valid": Buffered(7), "test": OwnIterator(5)}[split]

    def loss(self, model, batch):
        if model.training and onward.now().step == self.kill_at:
            internals.settle(self.runs[0])
            die()
        loss = (model(batch.float().sin()[:, None]) - 1).square().sum()
        return onward.Loss({"loss": loss}, {}, {"ids": batch})

    def metrics(self, outputs):
        return {"count": len(outputs["ids"])}


def train_task(folder, kill_at=None, **settings):
    Streamed.runs, Streamed.kill_at = internals.note_runs() if kill_at is not None else [], kill_at
    return onward.train(Streamed(), dir=folder, **settings).scores


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "validated"), [({"epochs": 3}, [0, 3, 6, 9]), ({"steps": 7}, [0, 3, 6, 7])]
)
def test_the_trainer_takes_streams_for_every_split(length, validated):
    scores = call(train_task, "whole", **length).ok().value
    for step in (2, 3, 4):
        call(train_task, "run", step, **length).killed()

    assert call(train_task, "run", **length).ok().value == scores
    assert starts("run") == [0, 2, 3, 4]
    assert_same_run("run", "whole")
    assert [row["step"] for row in metrics("run", "valid")] == validated
    assert [row["step"] for row in metrics("run", "train")] == validated[1:]
    assert (scores["valid"]["count"], scores["test"]["count"]) == (7, 5)


@pytest.mark.slow
def test_the_trainer_is_the_same_on_any_number_of_processes_and_across_a_change():
    call(train_task, "on1", epochs=2).ok()
    for count in (2, 3):
        together(count, train_task, f"on{count}", epochs=2).ok()
        assert_same_run(f"on{count}", "on1")
    together(3, train_task, "run", 2, epochs=2).killed()
    call(train_task, "run", 3, epochs=2).killed()
    together(2, train_task, "run", epochs=2).ok()

    assert [(row["step"], row["processes"]) for row in events("run", "start")] == [(0, 3), (2, 1), (3, 2)]
    assert_same_run("run", "on1")


class Counted:
    at = 0

    def __iter__(self):
        return iter(lambda: setattr(self, "at", self.at + 1) or self.at, None)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@dataclass
class Failing(onward.Task):
    fails_at: ClassVar = None
    defaults: ClassVar = {"batch_size": 4, "threads": 1}

    def model(self):
        return nn.Linear(1, 1)

    def data(self, split):
        return Counted() if split == "train" else None

    def loss(self, model, batch):
        if onward.now().step == self.fails_at:
            raise RuntimeError("out of memory")
        return model(batch.float().sin()[:, None]).square().sum()


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "resumes_at"), [(0, 0), (1, 5)])
def test_a_step_that_fails_does_not_lose_its_batch(workers, resumes_at):
    def start(folder, fails_at=None):
        Failing.fails_at = fails_at
        onward.train(Failing(), dir=folder, steps=9, workers=workers, checkpoint={"every": 99})

    call(start, "whole").ok()
    assert "out of memory" in call(start, "run", 5).err
    call(start, "run").ok()

    assert_same_run("run", "whole")
    assert starts("run") == [0, resumes_at]


@pytest.mark.slow
def test_reading_past_is_the_same_on_another_number_of_processes():
    def sliced(folder, kill_at=None):
        objects = toy.parts()
        with onward.Run(folder, save_every=1, **objects) as run:
            for step in run.steps(Noisy(13), 6, slices=3, epochs=2):  # the last batch has one example
                if run.step == kill_at:
                    internals.settle(run)
                    die()
                for ids in step:
                    objects["model"](ids.float()[:, None].expand(-1, 3)).mean().backward()
                    run.log("seen", ids=ids.tolist())
                objects["optimizer"].step()
                objects["optimizer"].zero_grad()

    call(sliced, "whole").ok()
    together(2, sliced, "run", 4).killed()

    assert together(3, sliced, "run").ok().err.count("6 examples are read again") == 1
    assert starts("run") == [0, 4]
    assert_same_run("run", "whole")


def one_shot():
    return (number for number in range(12))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (partial(Plain, 0), {}, "Plain is empty"),
        (partial(ResetsAtEnd, 0), {"nested": True}, "ResetsAtEnd is empty"),
        (one_shot, {}, "does not start again for pass 2"),
        (one_shot, {"nested": True, "break_at": 1}, "does not start again for pass 2"),
        (partial(iter, range(5)), {}, "does not start again for pass 2"),
        (partial(Plain, 3), {"drop_last": True}, "drop_last leaves nothing of a stream of 3"),
        (Plain, {"size": None}, "Give batch_size"),
        (Plain, {"size": 0}, "batch_size must be a whole number"),
        (Plain, {"drop_last": "no"}, "drop_last must be True or False"),
        (Plain, {"collate": 3}, "collate must be a function"),
    ],
)
def test_bad_streams_and_arguments_are_refused(make, options, message):
    with pytest.raises(OnwardError, match=message):
        train("run", make, **options)


def test_a_generator_serves_for_one_epoch():
    survives(one_shot, [1, 2], epochs=1)


def test_a_stream_that_has_become_shorter_is_refused():
    train("run", Plain, steps=2)
    with pytest.warns(UserWarning), pytest.raises(OnwardError, match="ends before example 8"):
        train("run", partial(Plain, 7))


def test_lengths_do_not_apply():
    with onward.Run("run") as run:
        with pytest.raises(OnwardError, match="Pack or group inside the stream"):
            run.batches(Plain(), max_tokens=9, epochs=1)
        with pytest.raises(OnwardError, match="workers must be a whole number"):
            run.batches(Plain(), 4, workers=-1, epochs=1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The stream")
@pytest.mark.parametrize("kind", [*STATEFUL, Noisy])
def test_a_worker_reads_ahead_and_changes_nothing(kind):
    make = partial(kind, 10)
    for name, options in {
        "flat": {},
        "nested": {"nested": True},
        "left": {"nested": True, "break_at": 2},
    }.items():
        train(f"{name} alone", make, save_every=99, **options)
        assert call(train, name, make, save_every=99, workers=1, **options).ok().value == 0
        assert_same_run(name, f"{name} alone")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "nested"), [(Buffered, True), (StateOnBoth, False), (Noisy, False)])
def test_a_checkpoint_holds_nothing_that_was_read_ahead(kind, nested):
    train("whole", kind, nested=nested)
    for step, workers in [(2, 1), (3, 0), (4, 2), (7, 1)]:
        call(train, "run", kind, step, nested=nested, workers=workers).killed()
    call(train, "run", kind, nested=nested, workers=1).ok()

    assert starts("run") == [0, 2, 3, 4, 7]
    assert_same_run("run", "whole")


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    for name, value in {"HF_HUB_OFFLINE": 1, "HF_DATASETS_OFFLINE": 1, "HF_HOME": tmp_path / "hf"}.items():
        monkeypatch.setenv(name, str(value))
    for shard in range(3):
        Path(f"{shard}.jsonl").write_text("".join(json.dumps({"id": 6 * shard + n}) + "\n" for n in range(6)))
    return pytest.importorskip("datasets")


def hugging_face(source, change):
    import datasets

    def table(first):
        return datasets.Dataset.from_dict({"id": range(first, first + 18)}).to_iterable_dataset(3)

    files = {"data_files": "*.jsonl", "cache_dir": "cache", "streaming": True, "split": "train"}
    rows = table(0) if source == "table" else datasets.load_dataset("json", **files)
    return {
        "plain": lambda: rows,
        "mapped": lambda: rows.map(lambda row: {"id": row["id"] + random.random()}),
        "mapped in batches": lambda: rows.map(lambda r: {"id": r["id"][::-1]}, batched=True, batch_size=5),
        "shuffled": lambda: rows.shuffle(seed=1, buffer_size=6).map(lambda row: row),
        "taken": lambda: rows.shuffle(seed=1, buffer_size=6).take(15),
        "interleaved": lambda: datasets.interleave_datasets([rows, table(100)], [0.6, 0.4], seed=0),
    }[change]()


def ids_of(rows):
    return torch.tensor([row["id"] for row in rows])


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", ["plain", "mapped", "mapped in batches", "shuffled", "taken", "interleaved"]
)
@pytest.mark.parametrize("source", ["table", "json"])
def test_hugging_face_streams_resume_at_any_step(datasets, recwarn, source, change):
    make, options = partial(hugging_face, source, change), {"collate": ids_of, "size": 6, "save_every": 99}
    train("whole", make, steps=8, **options)
    for steps in (1, 2, 3, 4, 6, 8):
        train("run", make, steps=steps, **options)

    assert starts("run") == [0, 1, 2, 3, 4, 6]
    assert_same_run("run", "whole")
    assert any("read again" in str(w.message) for w in recwarn) == (change == "taken")
    if change not in ("mapped", "shuffled"):
        stream = make()
        stream.set_epoch(1)
        assert seen("run", 1) == ids_of(stream).tolist()[: len(seen("run", 1))] != []


@pytest.mark.slow
@pytest.mark.parametrize(("source", "change"), [("json", "interleaved"), ("table", "taken")])
def test_hugging_face_streams_survive_kills(datasets, source, change):
    outcome = survives(partial(hugging_face, source, change), [2, 7], collate=ids_of, nested=True)

    assert ("does not save its shuffle buffer" in outcome.err) == (change == "taken")


@pytest.mark.parametrize("change", ["plain", "mapped", "interleaved"])
def test_the_state_of_a_hugging_face_stream_does_not_show_a_resume(datasets, change):
    whole, resumed = (Cursor(hugging_face("json", change)) for _ in range(2))
    whole.read(0, 0, 2)
    resumed.resume(whole.state())
    for offset in range(2, 18, 2):
        assert resumed.read(0, offset, 2) == whole.read(0, offset, 2)
        assert resumed.state() == whole.state()


def test_a_hugging_face_stream_that_is_split_by_node_is_refused(datasets):
    from datasets.distributed import split_dataset_by_node

    with pytest.raises(OnwardError, match="Give every process the whole stream"):
        train("run", lambda: split_dataset_by_node(hugging_face("table", "plain"), 0, 2))

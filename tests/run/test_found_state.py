"""The rules of found state: what is stored, what is a setting, and what a checkpoint may name."""

import itertools
import os
import signal
import time
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import internals
import onward
import toy
from commands import cli, status
from onward.checkpoint.manifest import TensorEntry, state_digest
from processes import die, rank, together
from runs import FOUND, checkpoint, manifest, signed


def stop(run, after):
    if run.step + 1 == after:
        os.kill(os.getpid(), signal.SIGINT)


class Meter:
    def __init__(self):
        self.total = 0.0


def explore(folder, stop_after=None, epsilon=1.0, interval=2, ignored=(), **options):
    objects, args = toy.parts(), Namespace(interval=interval, seen=0, token="unused")
    teacher, meter, printed = nn.Linear(3, 1), None, []
    with onward.Run(folder, **objects, **options) as run:
        run.ignore("printed", *ignored)
        tick = time.perf_counter()
        for rows in run.batches(toy.rows(), 4, steps=6):
            logits = teacher(rows).detach()
            toy.learn(run, objects, rows * epsilon + logits)
            epsilon, args.seen, meter = epsilon * 0.5, args.seen + 4, meter or Meter()
            meter.total += time.perf_counter() > tick
            tick = time.perf_counter()
            printed += [run.step] * (run.step % args.interval == 0)
            stop(run, stop_after)
    return epsilon, args.seen, meter.total, printed


@pytest.fixture
def stopped():
    with pytest.raises(SystemExit):
        explore("run", stop_after=3)


def test_only_what_changes_and_is_read_later_is_stored_and_it_is_named_once(capsys):
    with pytest.raises(SystemExit):
        explore("run", stop_after=3, save_every=1)

    assert sorted(status("run")["found"]) == ["args.seen", "epsilon", "meter"]
    assert capsys.readouterr().err.count("also saving what the loop changes") == 1
    assert "epsilon (8 bytes)" in cli("status", "run")


def test_an_edited_setting_takes_effect_beside_state_in_the_same_object(stopped):
    assert explore("run", interval=5) == (0.5**6, 24, 6, [5])


def test_an_edited_first_value_is_a_changed_setting(stopped):
    with pytest.raises(onward.OnwardError, match=r"epsilon +1 +0.25"):
        explore("run", epsilon=0.25)

    assert explore("run", epsilon=0.25, accept_changes=True)[:2] == (0.25 * 0.5**3, 24)


def test_a_first_value_that_follows_from_restored_state_is_no_edit():
    def train(steps):
        objects = toy.parts()
        with onward.Run("run", **objects) as run:
            best = objects["model"][0].weight.sum().item()
            for rows in run.batches(toy.rows(), 4, steps=steps):
                toy.learn(run, objects, rows)
                best += 1
        return best

    assert train(2) + 1 == train(3)


def test_what_is_ignored_is_not_put_back(stopped):
    assert explore("run", ignored=["seen"])[:2] == (0.5**6, 12)


def test_a_secret_in_found_state_is_not_stored(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", secret := "hf_" + "a1B2" * 9)
    headers = []
    with onward.Run("run", **toy.parts()) as run:
        for _ in run.batches(steps=2):
            headers.append(f"Bearer {os.environ['HF_TOKEN']}")

    assert "headers" in status("run")["found"]
    assert not any(secret.encode() in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("wrap", "rest"),
    [
        (lambda batches, _: enumerate(batches, 1), [4, 5, 6]),
        (lambda batches, run: enumerate(batches, start=run.step), [3, 4, 5]),
        (lambda batches, _: enumerate(itertools.islice(batches, 5)), [3, 4]),
        (lambda batches, _: (pair[::-1] for pair in zip(batches, range(10, 20), strict=False)), [13, 14, 15]),
    ],
    ids=["enumerate", "set right by hand", "islice", "zip"],
)
def test_a_counter_around_the_batches_goes_on_from_where_it_was(wrap, rest):
    def train(stop_after=None):
        with onward.Run("run", **toy.parts()) as run:
            for number, _ in wrap(run.batches(steps=6), run):
                stop(run, stop_after)
                yield number

    with pytest.raises(SystemExit):
        list(train(stop_after=3))

    assert list(train()) == rest


class Trap:
    """Whichever of its methods runs leaves a file."""

    def __new__(cls, *_):
        Path("ran").touch()
        return super().__new__(cls)

    def __setstate__(self, _):
        Path("ran").touch()

    def __setattr__(self, *_):
        Path("ran").touch()


class Finalized:
    def __del__(self):
        Path("ran").touch()


@pytest.mark.parametrize(
    ("node", "is_built"),
    [
        ({"$object": ["subprocess:Popen", [["args", ["touch", "ran"]]], None]}, False),
        ({"$object": ["os:system", [], None]}, False),
        ({"$object": ["tempfile:_TemporaryFileCloser", [], None]}, False),
        ({"$object": ["unimported:Thing", [], None]}, False),
        ({"$object": [f"{__name__}:Finalized", [], None]}, False),
        ({"$object": [f"{__name__}:Meter", [["__class__", None]], None]}, False),
        ({"$at": [f"module {__name__}", "os", "system"]}, False),
        ({"$enum": ["os:system", "touch ran"]}, False),
        ({"$generator": ["os.system", "touch ran"]}, False),
        ({"$object": [f"{__name__}:Trap", [["total", 0.0]], None]}, True),
    ],
)
def test_a_checkpoint_that_names_code_runs_none(node, is_built, monkeypatch, capsys):
    def train(steps):
        meter = None
        with onward.Run("run", **toy.parts()) as run:
            for _ in run.batches(steps=steps):
                meter = Meter() if run.step == 0 else meter
        return meter

    train(3)
    Path("unimported.py").write_text("open('ran', 'w')\nclass Thing: pass")
    monkeypatch.syspath_prepend(Path.cwd())
    fields = manifest("run")
    found = fields["objects"][FOUND]
    next(piece for piece in found["state"]["pieces"] if piece["name"] == "meter")["value"] = node
    found["digest"] = state_digest(found["state"], {n: TensorEntry(**t) for n, t in found["tensors"].items()})
    (checkpoint("run", 3) / "manifest.json").write_bytes(signed(fields))

    assert type(train(4)) is (Trap if is_built else type(None))
    assert ("`meter` was not put back" in capsys.readouterr().err) != is_built
    assert not Path("ran").exists()


@pytest.mark.slow
def test_each_process_gets_its_own_back_and_the_difference_is_named():
    def train(kill_at=None):
        objects, total = toy.parts(), 0.0
        with onward.Run("run", save_every=2, **objects) as run:
            for step in run.steps(toy.rows(), 4, slices=2, steps=6):
                if run.step == kill_at:
                    internals.settle(run)
                    die()
                for rows in step:
                    loss = objects["model"](rows).square().mean()
                    loss.backward()
                    total += rank() + 1
                objects["optimizer"].step()
                objects["optimizer"].zero_grad()
                print(loss.item())
        return total

    first = together(2, train, 3).killed()
    assert "`total` differs between the processes" in first.err
    assert list(status("run")["found"]) == ["total"]

    assert [outcome.value for outcome in together(2, train).ok()] == [6, 12]
    assert not manifest("run")["needs_same_processes"]


def resumed_and_twin(train, *arguments):
    with pytest.raises(SystemExit):
        train("run", 8, *arguments)
    return train("run", None, *arguments), train("twin", None, *arguments)


@pytest.mark.parametrize(
    "build",
    [
        lambda optimizer: torch.optim.swa_utils.SWALR(optimizer, 0.001, anneal_epochs=3),
        lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch),
    ],
)
def test_a_scheduler_that_holds_a_function_may_be_made_in_the_loop(build):
    def train(folder, stop_after):
        optimizer, scheduler, rates = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1), None, []
        with onward.Run(folder, optimizer=optimizer) as run:
            for epoch in run.epochs(5):
                scheduler = build(optimizer) if epoch == 1 else scheduler
                for _ in run.batches(torch.zeros(3), 1):
                    optimizer.step()
                    stop(run, stop_after)
                rates.append(scheduler and (scheduler.step(), scheduler.get_last_lr()))
        return rates

    resumed, twin = resumed_and_twin(train)

    assert resumed == twin


RENAMED = """
def {function}(run, carried):
    {total} = 0
    for number in run.batches(torch.arange(3), 1):
        {total} += int(number) + 1
        stop(run, after)
    return carried + [{total}]

{history}, {count} = [], 0
with onward.Run("run") as run:
    for _ in run.epochs(4):
        {history} = {function}(run, {history})
        {count} += 1
result = {history}, {count}
"""


def run_renamed(after, **names):
    names = {"function": "epoch", "total": "total", "history": "history", "count": "count"} | names
    namespace = {"__name__": "script", "torch": torch, "onward": onward, "stop": stop, "after": after}
    exec(RENAMED.format(**names), namespace)
    return namespace["result"]


@pytest.mark.parametrize("name", ["function", "total", "history", "count"])
def test_state_follows_a_new_name(name, capsys):
    with pytest.raises(SystemExit):
        run_renamed(8)

    assert run_renamed(None, **{name: "other"}) == ([6, 6, 6, 6], 4)
    assert name == "function" or f"`{name}` is gone and `other` is new" in capsys.readouterr().err


@pytest.mark.parametrize(
    "choose",
    [
        lambda rows, scores: (TensorDataset(rows[scores.topk(6).indices]), {"batch_size": 2}),
        lambda rows, scores: (DataLoader(Subset(TensorDataset(rows), scores.argsort()[:6].tolist()), 2), {}),
        lambda rows, scores: (TensorDataset(rows[:6]), {"batch_size": 2, "weights": scores[:6].abs()}),
    ],
)
def test_an_epoch_keeps_the_data_that_its_top_chose_with_the_model(choose):
    def train(folder, stop_after):
        torch.manual_seed(0)
        model, rows = nn.Linear(3, 1), torch.randn(40, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.9)
        with onward.Run(folder, model=model, optimizer=optimizer) as run:
            for _ in run.epochs(4):
                data, options = choose(rows, model(rows).detach().flatten())
                for (batch,) in run.batches(data, **options):
                    optimizer.zero_grad()
                    model(batch).sin().mean().backward()
                    optimizer.step()
                    stop(run, stop_after)
        return model.weight.tolist()

    resumed, twin = resumed_and_twin(train)

    assert resumed == twin


@pytest.mark.filterwarnings("ignore:The stream")
def test_what_the_loop_sets_on_a_stream_comes_back_and_what_reading_counts_is_counted_again():
    class Numbers:
        def __init__(self):
            self.scale, self.shift, self.given = 1, 0, 0

        def set_shift(self, shift):
            self.shift = shift

        def __iter__(self):
            for _ in range(20):
                self.given += 1
                yield self.given * self.scale + self.shift

    def train(folder, stop_after):
        stream, seen = Numbers(), []
        with onward.Run(folder) as run:
            for number in run.batches(stream, 1, epochs=1):
                seen.append(int(number))
                if run.step == 3:
                    stream.scale = 10
                    stream.set_shift(1000)
                stop(run, stop_after)
        return seen

    resumed, twin = resumed_and_twin(train)

    assert resumed == twin

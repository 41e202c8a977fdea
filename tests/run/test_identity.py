"""What may and may not change between two starts of an own loop."""

import shutil

import pytest
import torch

import internals
import onward
import toy
from commands import status
from processes import call
from runs import assert_same_run, contents, events, manifest, metrics, starts


@pytest.fixture
def killed():
    call(toy.train, "run", kill_at=8).killed()


def stored():
    return {path: data for path, data in contents("run").items() if not path.name.startswith(".")}


class Named(list):
    def __init__(self, fingerprint):
        super().__init__(toy.rows())
        self.fingerprint = fingerprint


@pytest.mark.parametrize(
    ("change", "row"),
    [
        ({"seed": 1}, r"seed +0 +1"),
        ({"batch_size": 5}, r"batch_size +4 +5"),
        ({"threads": 2}, r"threads +1 +2"),
        ({"data": toy.rows(21)}, r"data +20 examples +21 examples"),
        ({"data": Named("other")}, r"data +20 examples +other"),
        ({"extra": torch.zeros(1)}, r"tracked extra +null +Tensor"),
    ],
    ids=str,
)
def test_a_change_is_refused_with_a_table_and_nothing_is_written(killed, change, row):
    before = stored()

    with pytest.raises(
        onward.OnwardError, match=rf"(?s)from step 6.*was +now\n  {row}\n.*accept_changes=True"
    ):
        toy.train("run", **change)

    assert stored() == before


def test_an_accepted_batch_size_goes_on_from_the_same_place_and_is_recorded():
    def train(folder, batch_size, steps, **options):
        with onward.Run(folder, seed=0, **options) as run:
            for batch in run.batches(range(20), batch_size, epochs=1, steps=steps):
                run.log(ids=batch.tolist())

    train("whole", 4, None)
    train("run", 4, 2)
    train("run", 5, 3, accept_changes=True)
    train("run", 5, None)

    whole, changed = ([row["ids"] for row in metrics(folder)] for folder in ("whole", "run"))
    assert list(map(len, changed)) == [4, 4, 5, 5, 2]
    assert [index for ids in changed for index in ids] == [index for ids in whole for index in ids]
    (change,) = events("run", "change")
    assert (change["step"], change["changes"]) == (2, {"batch_size": {"was": 4, "now": 5}})


@pytest.mark.slow
def test_a_moved_folder_just_works(killed):
    shutil.move("run", "elsewhere")
    toy.train("whole")
    toy.train("elsewhere")

    assert starts("elsewhere") == [0, 6]
    assert_same_run("elsewhere", "whole")


@pytest.mark.slow
def test_the_first_thread_count_is_applied_again():
    def train(steps, threads):
        torch.set_num_threads(threads)
        with onward.Run("run") as run:
            return [torch.get_num_threads() for _ in run.batches(steps=steps)]

    assert call(train, 1, 3).ok().value == [3]
    assert call(train, 2, 1).ok().value == [3]


@pytest.mark.slow
@pytest.mark.parametrize("what", ["processor", "torch"])
def test_another_processor_or_library_is_reported_as_the_end_of_exactness(killed, monkeypatch, capsys, what):
    was = manifest("run")["environment"][what]
    if what == "torch":
        monkeypatch.setattr(torch, "__version__", "other")
    else:
        internals.pretend_processor(monkeypatch, "other")

    toy.train("run")
    toy.train("run", steps=13)

    reason = f"{what} changed from {was} to other"
    assert capsys.readouterr().err.count(f"no longer bit-exact: {reason}") == 1
    assert status("run")["inexact"] == [f"at step 6, {reason}"]


def test_an_accepted_rate_reaches_a_scheduler_of_the_users_own_make():
    class WarmUp:
        def __init__(self, optimizer):
            self.optimizer, self.peak, self.ticks = optimizer, optimizer.param_groups[0]["lr"], 0

        def step(self):
            self.ticks += 1
            self.optimizer.param_groups[0]["lr"] = self.peak * min(1, self.ticks / 3)

        def state_dict(self):
            return {"peak": self.peak, "ticks": self.ticks}

        def load_state_dict(self, state):
            vars(self).update(state)

    def train(rate, steps, **options):
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], rate)
        with onward.Run("run", optimizer=optimizer, warm=(warm := WarmUp(optimizer)), **options) as run:
            for _ in run.batches(steps=steps):
                warm.step()
        return optimizer.param_groups[0]["lr"], warm.ticks

    train(0.01, 5)

    assert train(0.001, 15, accept_changes=True) == (0.001, 15)
    assert train(0.001, 20) == (0.001, 20)

"""`run.epochs` around the user's own DataLoader."""

import os
import signal

import pytest
import torch
from torch.utils.data import DataLoader

import internals
import onward
import toy
from commands import status
from processes import call, die, together
from runs import assert_same_run, manifest, metrics, saved, starts


class Noisy:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return toy.rows()[index] + torch.randn(3)


def train(folder, loading=dict, epochs=4, at_step_8=None, wrap=False, **options):
    objects = toy.parts()
    if wrap:
        torch.distributed.init_process_group("gloo")
        objects["model"] = torch.nn.parallel.DistributedDataParallel(objects["model"])
    loader = DataLoader(Noisy(), 4, shuffle=True, **loading())
    with onward.Run(folder, **objects, **options) as run:
        for _ in run.epochs(epochs):
            for batch in loader:
                toy.learn(run, objects, batch)
                if at_step_8 and run.step == 8:
                    internals.settle(run)
                    at_step_8()


LOADING = {
    "plain": dict,
    "persistent workers": lambda: {"num_workers": 1, "persistent_workers": True},
    "a generator": lambda: {"generator": torch.Generator().manual_seed(1)},
}


@pytest.mark.slow
@pytest.mark.parametrize("loading", LOADING.values(), ids=LOADING)
def test_it_resumes_exactly_from_the_last_epochs_end(loading):
    call(train, "whole", loading).ok()
    call(train, "run", loading, at_step_8=die).killed()
    call(train, "run", loading, epochs=3).ok()
    call(train, "run", loading).ok()

    assert starts("run") == [0, 6, 9]
    assert_same_run("whole", "run")


def test_steps_are_the_optimizers():
    train("run", save_every=5, keep=9)

    assert [row["step"] for row in metrics("run")] == list(range(1, 13))
    assert saved("run") == [3, 6, 12]  # the first epoch's end, each end past a multiple of 5, and the last
    assert status("run").items() >= {"state": "finished", "step": 12, "epoch": 4}.items()


def test_a_signal_stops_it_at_the_epochs_end():
    stopped = call(train, "run", at_step_8=lambda: os.kill(os.getpid(), signal.SIGTERM), save_every="1h")

    assert stopped.status == 128 + signal.SIGTERM
    assert saved("run")[-1] == 9


@pytest.mark.slow
def test_with_distributed_data_parallel():
    together(2, train, "whole", wrap=True).ok()
    together(2, train, "run", wrap=True, at_step_8=die).killed()
    together(2, train, "run", wrap=True).ok()

    assert starts("run") == [0, 6]
    assert manifest("run")["needs_same_processes"]
    assert_same_run("whole", "run")


def test_with_no_optimizer_an_epoch_is_a_step():
    centre = torch.zeros(())
    with onward.Run("run", centre=centre) as run:
        for _ in run.epochs(3):
            centre += 1

    assert saved("run") == [1, 2, 3]


def test_optimizer_steps_before_onwards_own_batches_are_not_the_runs():
    objects = toy.parts()
    with onward.Run("run", **objects) as run:
        for _ in run.epochs(2):
            toy.learn(run, objects, toy.rows())
            for batch in run.batches(toy.rows(8), 4):
                toy.learn(run, objects, batch)

    assert [row["step"] for row in metrics("run")] == [0, 1, 2, 2, 3, 4]


@pytest.mark.slow
def test_one_generator_may_serve_loaders_that_are_built_in_the_loop_in_several_runs():
    def orders(root, kill_at=None, number=1):
        onward.seed(0)
        generator = torch.Generator().manual_seed(number)
        for fold in range(2):
            with onward.Run(f"{root}/{fold}") as run:
                for epoch in run.epochs(3):
                    run.log(order=next(iter(DataLoader(range(20), 20, True, generator=generator))).tolist())
                    if (fold, epoch) == kill_at:
                        internals.settle(run)
                        die()
        return [tuple(row["order"]) for fold in range(2) for row in metrics(f"{root}/{fold}")]

    for place in ((0, 2), (1, 0)):
        call(orders, "run", place).killed()

    assert orders("run") == (whole := orders("whole"))
    assert len({*whole, *orders("other", number=2)}) == 12

"""Seeds in a script with several runs, or with seeding of its own."""

import random

import numpy as np
import pytest
import torch

import internals
import onward
import toy
from processes import call, die
from runs import manifest, starts
from trainer.toy import Toy


def seed_of(folder):
    return manifest(folder)["identity"]["seed"]


def short_run(folder, steps=1, before_the_loop=lambda: None, **options):
    with onward.Run(folder, **options) as run:
        before_the_loop()
        return [torch.rand(()).item() for _ in run.batches(steps=steps)]


def ensemble(root, kill_in=None, **options):
    onward.seed(0)
    members = []
    for member in range(3):
        drawn = random.random(), np.random.rand(), torch.rand(()).item()
        model = torch.nn.Linear(3, 1)
        objects = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
        with onward.Run(f"{root}/{member}", save_every=2, **objects, **options) as run:
            for batch in run.batches(toy.rows(), 4, steps=4):
                toy.learn(run, objects, batch)
                if (member, run.step) == kill_in:
                    internals.settle(run)
                    die()
        members.append((*drawn, model.bias.item()))
    return members


@pytest.mark.parametrize("options", [{}, {"seed": 7}], ids=["no seed", "one seed for all"])
def test_the_members_of_an_ensemble_differ_and_come_again_after_a_kill(options):
    whole = ensemble("whole", **options)
    call(ensemble, "killed", kill_in=(1, 3), **options).killed()

    assert ensemble("killed", **options) == whole
    assert starts("killed/1") == [0, 2]
    assert all(len(set(values)) == 3 for values in zip(*whole, strict=True))


@pytest.mark.slow
def test_so_do_the_runs_of_onward_train():
    class Unseeded(Toy):
        def defaults(self):
            return {key: value for key, value in Toy.defaults.items() if key != "seed"}

    def search():
        onward.seed(0)
        return [
            (random.random(), onward.train(Unseeded(), dir=f"run-{n}", steps=1).model[0].bias.tolist()[0])
            for n in range(3)
        ]

    first = search()

    assert all(len(set(values)) == 3 for values in zip(*first, strict=True))
    assert search() == first
    assert seed_of("run-0") == 0


def seed_all(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


@pytest.mark.parametrize("seed", [torch.manual_seed, np.random.seed, random.seed, seed_all])
@pytest.mark.parametrize("is_late", [False, True], ids=["before Run", "before the loop"])
def test_the_scripts_own_seed_counts_however_it_was_set(seed, is_late):
    def draws(folder, number):
        onward.seed(0)
        if not is_late:
            seed(number)
        return short_run(folder, before_the_loop=lambda: is_late and seed(number))

    assert draws("a", 1) == draws("b", 1) != draws("c", 2)
    assert (seed_of("c") == 2) == (seed not in (np.random.seed, random.seed))


def test_a_script_that_never_seeds_gets_seed_0():
    call(short_run, "run").ok()

    assert seed_of("run") == 0


def test_a_stored_run_keeps_its_seed_and_says_so(capsys):
    torch.manual_seed(1)
    whole = short_run("whole", 4)
    torch.manual_seed(1)
    first_half = short_run("run", 2)
    torch.manual_seed(2)

    assert first_half + short_run("run", 4) == whole
    assert "now seeds with 2, and the run began under 1" in capsys.readouterr().err

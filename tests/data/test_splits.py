"""A script that set no seed before a random split keeps its run."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, random_split

import internals
import onward
from onward import script_seeds, unseeded
from onward.data.splits import remake_splits
from processes import call, die
from runs import manifest, metrics, starts


def as_a_new_interpreter():
    """Test processes are forks of one, and would all draw the same."""
    torch.default_generator.seed()
    np.random.set_bit_generator(np.random.MT19937())
    random.seed()
    unseeded.random_state = random.getstate()
    assert script_seeds._torch_seed is None


def by_torch():
    torch.nn.Linear(300, 1000)  # so that the split is not the first thing drawn
    return random_split(range(100), [0.8, 0.1, 0.1])


def by_others():
    from sklearn.model_selection import train_test_split

    rows = torch.randperm(100)[np.random.permutation(100)].tolist()
    random.shuffle(rows)
    return train_test_split(rows, test_size=0.2)


def script(split, kill_at=None, repeats=False):
    as_a_new_interpreter()
    if repeats:
        onward.repeat_draws("run")
    train, *held_out = split()
    with onward.Run("run", save_every=3) as run:
        run.state.setdefault("held out", [list(part) for part in held_out])
        for batch in run.batches(train, 10, epochs=1):
            run.log(rows=batch.tolist())
            if run.step == kill_at:
                internals.settle(run)
                die()
        assert run.state["held out"] == [list(part) for part in held_out]
        return [row for part in held_out for row in part]


def assert_each_row_is_used_once(held_out):
    assert sorted([row for line in metrics("run") for row in line["rows"]] + held_out) == list(range(100))
    assert starts("run") == [0, 3]


def test_random_split_is_made_again_by_itself_with_each_part_in_its_place():
    call(script, by_torch, kill_at=4).killed()
    outcome = call(script, by_torch).ok()

    assert_each_row_is_used_once(outcome.value)
    assert "3 Subsets got the indices of the first start back" in outcome.err


def test_any_other_split_is_refused_with_the_line_that_makes_it_again():
    call(script, by_others, kill_at=4).killed()

    assert "put onward.repeat_draws('run') at its top" in call(script, by_others).refused()
    assert_each_row_is_used_once(call(script, by_others, repeats=True).ok().value)


def test_that_line_may_be_there_from_the_first_start():
    call(script, by_others, kill_at=4, repeats=True).killed()

    assert_each_row_is_used_once(call(script, by_others, repeats=True).ok().value)


def test_an_edited_split_is_not_undone():
    def seeded(number):
        return lambda: random_split(range(100), [80, 20], torch.Generator().manual_seed(number))

    call(script, seeded(1), kill_at=4).killed()

    assert "data contents" in call(script, seeded(2)).refused()
    assert_each_row_is_used_once(call(script, seeded(1)).ok().value)


@pytest.mark.parametrize("size", [40, 1000, 100_000])
def test_nested_splits_are_made_again_and_other_subsets_are_left(size):
    def splits(seed):
        torch.manual_seed(seed)
        torch.rand(2**18 - 5)  # the permutation then begins at the end of a block of the search
        rest, test, single = random_split(range(size), [size - 6, 5, 1])
        order = torch.randperm(size)
        by_hand = [Subset(range(size), order[:20]), Subset(list(range(size)), order[20:].numpy())]
        chosen = [Subset(range(size), [rest.indices[0]]), Subset(range(size), list(range(20))[::-1])]
        return [*random_split(rest, [0.5, 0.5]), test, single, *by_hand], chosen

    def rows(subsets):
        return [[subset[place] for place in range(len(subset))] for subset in subsets]

    first = rows(splits(2**60 + 1)[0])
    drawn, chosen = splits(2**61 + 2)
    as_chosen = rows(chosen)

    assert remake_splits(2**61 + 2, 2**60 + 1) == 7
    assert (rows(drawn), rows(chosen)) == (first, as_chosen)


def test_nothing_is_kept_of_a_script_that_seeds():
    call(script, lambda: (onward.seed(1), by_others())[1]).ok()

    assert {key for key, value in manifest("run")["seed_origin"].items() if value} == {"script", "given"}


def test_what_was_taken_from_a_split_before_the_run_is_refused_until_it_is_drawn_again():
    def train(kill_at=None, repeats=False):
        as_a_new_interpreter()
        if repeats:
            onward.repeat_draws("run")
        training, validation = random_split(torch.arange(100), [0.8, 0.2])
        held_out, run = validation[:], onward.Run("run", save_every=3)
        for batch in run.batches(training, 10, epochs=1):
            assert not set(batch.tolist()) & set(held_out.tolist())
            if run.step == kill_at:
                internals.settle(run)
                die()

    call(train, 4).killed()
    refusal = call(train).refused()

    assert "contents of held_out" in refusal
    assert "repeat_draws" in refusal
    call(train, repeats=True).ok()


def test_another_split_in_a_loader_of_the_users_own_is_refused():
    class Rows:
        def __init__(self, rows):
            self.rows = rows

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return self.rows[index] + random.random()

    def train(kill_at=None, repeats=False):
        as_a_new_interpreter()
        if repeats:
            onward.repeat_draws("run")
        loader, run = torch.utils.data.DataLoader(Rows(np.random.randn(100)), 50), onward.Run("run")
        for epoch in run.epochs(3):
            if epoch == kill_at:
                internals.wait_for_save(run)
                die()
            list(loader)

    call(train, 1).killed()

    assert "contents of loader" in call(train).refused()
    call(train, repeats=True).ok()
    assert starts("run") == [0, 1]

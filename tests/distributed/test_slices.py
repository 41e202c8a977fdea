import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

import onward
from onward.distributed.ordered_sum import OrderedSum, Subtree, spans_by_process, sum_rows
from runs import metrics


def tree_sum(values):
    """The definition: the left part is the largest power of two that leaves something on the right."""
    if len(values) == 1:
        return values[0]
    left = 1 << (len(values) - 1).bit_length() - 1
    return tree_sum(values[:left]) + tree_sum(values[left:])


@given(st.integers(1, 40))
def test_the_sum_follows_the_tree_and_holds_few_copies(slices):
    values = list(torch.randn(slices, 50, generator=torch.Generator().manual_seed(slices)).mul(9).exp())
    total = OrderedSum()
    for index, value in enumerate(values):
        total.add(Subtree(index, 1, {"used": value.clone()}))
        assert len(total.subtrees) <= slices.bit_length()

    assert total.total()["used"].equal(tree_sum(values))
    for processes in range(1, slices + 1):
        spans = [span for spans in spans_by_process(slices, processes) for span in spans]
        rows = torch.stack([tree_sum(values[first : first + size]) for first, size in spans])
        assert sum_rows(rows, spans).equal(tree_sum(values))


@pytest.mark.parametrize("slices", [1, 3, 4, 11])
@pytest.mark.parametrize("by_tokens", [False, True])
def test_the_sliced_gradient_and_loss_are_those_of_one_big_batch(slices, by_tokens):
    onward.seed(0)
    inputs = torch.randn(10, 6, 3, dtype=torch.float64)
    mask = torch.rand(10, 6) < 0.5 if by_tokens else torch.ones(10, 6, dtype=torch.bool)
    mask[0] = not by_tokens  # with many slices, one has no token at all
    model = nn.Linear(3, 2).double()
    whole = copy.deepcopy(model)
    expected = whole(inputs)[mask].square().mean()
    expected.backward()

    count = (lambda batch: batch[1].sum()) if by_tokens else None
    with onward.Run("run", model=model) as run:
        for step in run.steps(TensorDataset(inputs, mask), 10, slices=slices, count=count, steps=1):
            for part, keep in step:
                loss = model(part)[keep].square().mean()
                loss.backward()
                run.log(loss=loss)

    torch.testing.assert_close(model.weight.grad, whole.weight.grad, rtol=1e-13, atol=1e-15)
    assert metrics("run")[0]["loss"] == pytest.approx(expected.item(), rel=1e-13)


def test_batch_norm_keeps_the_statistics_of_slice_0():
    model, alone = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    data = torch.randn(12, 2)
    alone(data[:4])

    with onward.Run("run", model=model) as run:
        for step in run.steps(data, 12, slices=3, shuffle=False, steps=1):
            for part in step:
                assert model.num_batches_tracked == 0
                model(part).sum().backward()

    assert model.running_var.equal(alone.running_var)


def test_each_pass_has_its_own_seeds_and_adds_to_the_gradient():
    weight, draws = nn.Parameter(torch.zeros(())), []
    with onward.Run("run", weight=weight) as run:
        for step in run.steps(slices=2, steps=1):
            for _ in range(2):
                for _ in step:
                    draws.append(torch.rand(()))
                    (weight * draws[-1]).backward()

    assert len({draw.item() for draw in draws}) == 4
    assert weight.grad.equal((draws[0] / 2 + draws[1] / 2) + (draws[2] / 2 + draws[3] / 2))


@pytest.mark.parametrize("slices", [1, 2])
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda run, objects: run.state.update(n=run.state.get("n", 0) + 1), "run.state was changed"),
        (lambda run, objects: torch.rand(1, generator=objects["noise"]), "`noise` was changed"),
        (lambda run, objects: objects["optimizer"].step(), "An optimizer was changed"),
        (lambda run, objects: "break", "left early"),
    ],
)
def test_what_would_depend_on_the_processes_is_an_error(slices, mistake, message):
    model = nn.Linear(1, 1)
    objects = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "noise": torch.Generator()}
    with onward.Run("run", **objects) as run, pytest.raises(onward.OnwardError, match=message):
        for step in run.steps(slices=slices, steps=2):
            for _ in step:
                if isinstance(mistake(run, objects), str):
                    break


def test_a_buffer_that_changes_in_a_slice_gets_a_warning():
    model = nn.Module()
    model.register_buffer("seen", torch.zeros(()))

    with onward.Run("run", model=model) as run, pytest.warns(UserWarning, match=r"Module\.seen changes"):
        for step in run.steps(slices=2, steps=1):
            for _ in step:
                model.seen += 1

    assert model.seen == 1


def test_a_value_that_all_slices_log_alike_is_not_rounded():
    with onward.Run("run") as run:
        for step in run.steps(slices=3, steps=1):
            for _ in step:
                run.log(rate=0.1)

    assert metrics("run")[0]["rate"] == 0.1


@pytest.mark.parametrize(
    ("name", "message"), [("running", "buffer Module.running"), ("weight", "A weight changes")]
)
def test_a_change_in_a_later_slice_gets_a_warning_too(name, message):
    model = nn.Module()
    model.running, model.weight = nn.Buffer(torch.zeros(())), nn.Parameter(torch.zeros(()))

    with onward.Run("run", model=model) as run, pytest.warns(UserWarning, match=message):
        for step in run.steps(slices=2, steps=1):
            for number, _ in enumerate(step):
                if number:
                    getattr(model, name).detach().add_(1)

"""What the trainer does for speed alone must change no byte."""

import os
import platform
import resource

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import Subset, TensorDataset, default_collate

import internals
from drilling import assert_passes_the_drill
from onward import Run, now, train
from onward.data.loading import Loader, Request
from onward.seeds import Moment
from processes import call, together
from runs import assert_same_run, tensors

NOISY = """
import torch

class Noisy(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad += torch.randn_like(parameter)
        super().step()
"""


@pytest.mark.slow
def test_an_optimizer_that_draws_noise_is_exact_on_any_number_of_processes(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)

    assert_passes_the_drill((2, 1), "digits", "steps=6", "optimizer.name=noisy:Noisy")


@pytest.mark.slow
def test_a_hook_that_draws_noise_is_exact_on_any_number_of_processes():
    def add_noise(optimizer, *_):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.data += torch.randn_like(parameter) / 100

    def hooked(folder):
        register_optimizer_step_post_hook(add_noise)
        train("digits", dir=folder, steps=3, slices=2, threads=1)

    call(hooked, "one").ok()
    together(2, hooked, "two").ok()

    assert_same_run("one", "two")


def test_a_count_sees_its_own_step_and_the_same_noise_after_a_resume():
    def counted(folder, steps):
        seen, model = [], torch.nn.Linear(1, 1)
        count = lambda _: seen.append((now().step, torch.rand(()).item())) or 1  # noqa: E731
        with Run(folder, seed=0, model=model) as run:
            for step in run.steps(torch.zeros(8, 1), 2, slices=2, count=count, steps=steps):
                list(step)
        return seen

    whole = counted("whole", 3)

    assert [step for step, _ in whole] == [0, 0, 1, 1, 2, 2]
    assert counted("parts", 2) == whole[:4]
    assert counted("parts", 3) == whole


ARRAY = np.arange(24.0).reshape(6, 2, 2)


@pytest.mark.parametrize(
    "data",
    [
        ARRAY,
        ARRAY.T.T[:, 0, 0].astype(np.int16),
        np.asfortranarray(ARRAY),
        torch.tensor(ARRAY).mT,
        Subset(TensorDataset(torch.tensor(ARRAY), torch.arange(6)), np.array([5, 4, 3, 2], np.int16)),
    ],
    ids=["array", "numbers", "columns", "tensor", "subset"],
)
def test_a_batch_fetched_at_once_equals_one_stacked_row_by_row(data):
    (slices,) = Loader(data, None, 0, 0).load([Request("load", 0, Moment(0, 0), {0: [3, 0, 3]})])

    expected = default_collate([data[row] for row in (3, 0, 3)])
    torch.testing.assert_close(slices[0], expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_reused_and_given_back_at_the_end():
    def faults_of_a_large_tensor():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(2**24)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    def inside_and_after():
        for name in [name for name in os.environ if name.startswith(("MALLOC_", "GLIBC_"))]:
            del os.environ[name]
        with internals.keeping_freed_memory():
            inside = min(faults_of_a_large_tensor() for _ in range(20))
        return inside, faults_of_a_large_tensor()

    inside, after = call(inside_and_after).ok().value

    assert inside < 10 < after


def test_an_automatic_precision_is_chosen_at_the_first_start_and_then_kept(monkeypatch):
    train("digits", seed=0, dir="whole", steps=4, threads=1, precision="bf16")
    for steps, fastest in ((2, "bf16"), (4, "fp32")):
        internals.pretend_fastest_precision(monkeypatch, fastest)
        train("digits", seed=0, dir="run", steps=steps, threads=1, precision="auto")

    assert tensors("run") == tensors("whole")

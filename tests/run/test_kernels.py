"""What a CPU can show of deterministic kernels, and wrapped optimizers. tests/test_gpu.py has the rest."""

import warnings

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import internals
import onward
import toy
from processes import call, die
from runs import assert_same_run, events, manifest, starts


def test_an_operation_with_no_deterministic_kernel_runs_and_marks_the_run(capsys):
    def scatter(*_):
        torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))

    warnings.simplefilter("ignore")
    toy.train("run", 2, in_step=scatter, threads=2)
    toy.train("run", 4, in_step=scatter, threads=2)
    toy.train("unguarded", 2, in_step=scatter, threads=2, deterministic=False)

    assert manifest("run")["inexact"] == ["at step 1, put_ has no deterministic kernel"]
    assert capsys.readouterr().err.count("not bit-exact") == len(events("run", "inexact")) == 1
    assert manifest("unguarded")["inexact"] == []
    assert not torch.are_deterministic_algorithms_enabled()


def test_attention_can_be_held_to_strict_mode(monkeypatch):
    def gradient():
        query = torch.arange(64.0).view(1, 2, 4, 8).sin().requires_grad_()
        scaled_dot_product_attention(query, query, query).square().sum().backward()
        return query.grad

    plain, modes = gradient(), []
    monkeypatch.setattr(torch, "set_deterministic_debug_mode", modes.append)
    with internals.always_strict(("_scaled_dot_product_flash_attention_for_cpu_backward",), "CPU"):
        assert torch.equal(gradient(), plain)
    gradient()

    assert modes == ["error", 0]


def accelerated(folder, kill_at=None, lr=0.01):
    from accelerate import Accelerator

    objects = toy.parts()
    objects["optimizer"].param_groups[0]["lr"] = lr
    objects["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(objects["optimizer"], 0.9)
    objects = dict(zip(objects, Accelerator(cpu=True).prepare(*objects.values()), strict=True))
    with onward.Run(folder, save_every=2, **objects) as run:
        for batch in run.batches(toy.rows(), 4, steps=6):
            toy.learn(run, objects, batch)
            objects["scheduler"].step()
            if run.step == kill_at:
                internals.settle(run)
                die()


@pytest.mark.slow
def test_what_accelerate_has_prepared_resumes_exactly():
    accelerated("whole")
    call(accelerated, "run", kill_at=3).killed()
    with pytest.raises(onward.OnwardError, match=r"scheduler\.base_lrs"):
        accelerated("run", lr=0.1)
    accelerated("run")

    assert starts("run") == [0, 2]
    assert_same_run("whole", "run")

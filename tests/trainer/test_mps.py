"""What a CPU can show of Apple's GPUs, which have no float64 and which torch's foreach helpers refuse."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from onward.toolkit import to_device
from onward.trainer.devices import choose_device
from processes import call
from runs import metrics, tensors
from trainer.toy import train, trained

MPS = torch.device("mps")


class WithoutFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, function, _types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        assert torch.float64 not in [getattr(leaf, "dtype", None) for leaf in tree_leaves(result)], function
        return result


@pytest.mark.slow
def test_the_trainer_needs_neither_foreach_nor_float64():
    def restricted(folder, **settings):
        torch.utils._foreach_utils._device_has_foreach_support = lambda _: False
        torch.nn.utils.clip_grad._device_has_foreach_support = lambda _: False
        with WithoutFloat64():
            train(folder, **settings)

    settings = {"epochs": 1, "slices": 2, "ema": 0.9, "optimizer": {"clip": 0.01}}
    trained("cpu", **settings).ok()
    call(restricted, "restricted", **settings).ok()

    assert metrics("cpu", "train")[0]["grad_norm"] > 0.01
    assert tensors("restricted") == tensors("cpu")


def test_a_batch_goes_there_in_single_precision():
    class Arrived(TorchFunctionMode):
        def __torch_function__(self, function, _types, arguments=(), options=None):
            is_sent = function is torch.Tensor.to and arguments[1] is MPS
            return arguments[0].dtype if is_sent else function(*arguments, **options or {})

    batch = torch.utils.data.default_collate([{"weight": 0.5, "label": 3}])
    with Arrived():
        assert to_device(batch, MPS) == {"weight": torch.float32, "label": torch.int64}


def test_auto_takes_it_for_one_process_and_the_cpu_for_several(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: MPS)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)

    assert [choose_device("auto", True, processes).type for processes in (1, 2)] == ["mps", "cpu"]

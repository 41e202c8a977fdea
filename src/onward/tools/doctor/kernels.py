"""Checks that layers give the same bytes each time under a run's settings, and times what those cost."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import median
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from onward.checkpoint.tensor_files import describe
from onward.run.run import Run
from onward.tools.doctor.findings import Finding, Findings, Machine
from onward.trainer.devices import autocast

_ROUNDS, _PASSES = 3, 2
_ENOUGH_SECONDS, _LARGEST_BATCH = 0.01, 64
_CURE = (
    "A run that uses this layer in this precision will not resume bit for bit here. Train in a precision "
    "that passed, or try another release of torch with its cuDNN. If the bytes differ on one GPU only, "
    "have that GPU tested."
)


class _Attention(nn.Module):
    """Is long enough for a fused kernel to split the keys, which is when its order of adding can vary."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(128, 3 * 128)

    def forward(self, inputs: Tensor) -> Tensor:
        query, key, value = self.project(inputs).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        return nn.functional.scaled_dot_product_attention(query, key, value, dropout_p=0.1, is_causal=True)


class _Lstm(nn.Module):
    """Has two layers with dropout between them, which cuDNN draws by itself."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(128, 128, 2, batch_first=True, dropout=0.1)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.lstm(inputs)[0]
        return outputs


def _convolutions() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, stride=2)
    )


# Each layer, with the shape of one example.
_LAYERS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "attention": (_Attention, (1024, 128)),
    "convolutions": (_convolutions, (32, 64, 64)),
    "LSTM": (_Lstm, (64, 128)),
}


@dataclass
class _Trial:
    """Equal passes through one layer, under one choice of kernels."""

    times: list[float] = field(default_factory=list)
    """The shortest pass of each round."""
    checksums: set[tuple[str, ...]] = field(default_factory=set)
    is_finite: bool = True


class _Case:
    """Is one layer in one precision, with a trial of torch's fastest kernels and a trial of a run's."""

    def __init__(self, device: torch.device, layer: str, precision: str) -> None:
        self._device, self._layer, self._precision = device, layer, precision
        self._batch_size = 1
        self._error = ""
        while True:  # until a pass is long enough to be timed
            self.fastest, self.deterministic = _Trial(), _Trial()
            self.extend(self.fastest)
            if (
                self._error
                or min(self.fastest.times) >= _ENOUGH_SECONDS
                or self._batch_size >= _LARGEST_BATCH
            ):
                break
            self._batch_size *= 4

    def extend(self, trial: _Trial) -> None:
        try:
            if not self._error:
                self._make_passes(trial)
        except RuntimeError as error:
            self._error = f"{type(error).__name__}: {error}".partition("\n")[0]

    def finding(self) -> Finding:
        check, trial = f"kernels: {self._layer}, {self._precision}", self.deterministic
        if self._error:
            cure = (
                f"{self._error}\nTrain in a precision that passed, or install a torch built for this device."
            )
            return Finding(check, "FAILED", "torch cannot compute it", cure)
        if not trial.is_finite:
            return Finding(
                check, "FAILED", "the results are not finite", "Have the device and its driver tested."
            )
        if len(trial.checksums) > 1:
            detail = f"{_ROUNDS * _PASSES} equal passes gave {len(trial.checksums)} different results"
            return Finding(check, "FAILED", detail, _CURE)
        # The range over the rounds shows when the machine was too busy for the figure to mean much.
        ratios = sorted(a / b for a, b in zip(trial.times, self.fastest.times, strict=True))
        cost = (
            f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) times as long as the fastest kernels"
        )
        others = ", which do not repeat" * (len(self.fastest.checksums) > 1)
        return Finding(check, "ok", f"repeats; {min(trial.times) * 1e3:.1f} ms, {cost}{others}")

    def _make_passes(self, trial: _Trial) -> None:
        build, shape = _LAYERS[self._layer]
        torch.manual_seed(0)
        module = build().to(self._device)
        inputs = torch.randn(self._batch_size, *shape).to(self._device).requires_grad_()
        times = []
        for _ in range(_PASSES):
            torch.manual_seed(1)
            began = time.perf_counter()
            with autocast(self._device, self._precision):
                outputs = module(inputs)
            # Scaled as a loss scaler would, or fp16's gradients would be mostly zeros.
            loss = 1024 * outputs.float().square().mean()
            gradients = torch.autograd.grad(loss, [inputs, *module.parameters()])
            loss.item()  # waits for all that the device has been given
            times.append(time.perf_counter() - began)
            results = [each.detach().cpu() for each in (outputs, *gradients)]
            trial.checksums.add(tuple(describe(each).checksum for each in results))
            trial.is_finite &= all(bool(each.isfinite().all()) for each in results)
        trial.times.append(min(times))


def check_kernels(machine: Machine) -> Findings:
    """Each process checks its own device, in turn outside and inside a `Run`, which chooses the kernels."""
    cases = [_Case(machine.device, layer, precision) for layer in _LAYERS for precision in machine.precisions]
    with ExitStack() as held:  # a run with no loop stores nothing, so the hosts need not share its folder
        folder = machine.group.on_rank_zero("the kernels", lambda: held.enter_context(TemporaryDirectory()))
        for turn in range(_ROUNDS):
            for case in cases if turn else ():  # choosing the batch size was the first round
                case.extend(case.fastest)
            with Run(folder, seed=0):
                for case in cases:
                    case.extend(case.deterministic)
    for case in cases:
        yield machine.on_all(case.finding())

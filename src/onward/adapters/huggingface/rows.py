"""Copies what the Trainer logs into the run's log."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

import onward
from onward.adapters.huggingface.state import repeatable


class Rows(onward.Callback):
    """Holds rows until their step ends. Logged inside it, they would be averaged over the processes."""

    def __init__(self) -> None:
        self.waiting: list[tuple[str, dict[str, Any]]] = []

    def add(self, logs: Mapping[str, Any]) -> None:
        is_score = any(name.startswith("eval_") for name in logs)
        split = "valid" if is_score else "summary" if "train_loss" in logs else "train"
        values = {
            name.removeprefix("eval_"): value.tolist()
            if isinstance(value, np.ndarray | torch.Tensor)
            else value
            for name, value in repeatable(logs).items()
        }
        self.waiting.append((split, {name: values[name] for name in values if name not in ("step", "split")}))

    def write(self, run: onward.Run) -> None:
        rows, self.waiting = self.waiting, []
        for split, values in rows:
            run.log(split, **values)

    def on_step_end(self, run: onward.Run) -> None:
        self.write(run)

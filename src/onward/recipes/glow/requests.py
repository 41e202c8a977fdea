"""What `onward predict` reads when it is not given images: latents to decode, or orders for samples."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onward.errors import OnwardError
from onward.recipes.arrays import read_arrays
from onward.recipes.glow.data import Facts
from onward.recipes.tables.files import place
from onward.recipes.text_files import read_text_lines


class Latents:
    def __init__(self, path: Path, size: int) -> None:
        arrays = list(read_arrays(path).values())
        if len(arrays) != 1 or arrays[0].shape[1:] != (size,) or arrays[0].dtype.kind not in "iuf":
            raise OnwardError(
                f"{path} should hold one array of [images, {size}] numbers, as task.action=encode writes."
            )
        self._rows = arrays[0]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"latent": torch.from_numpy(self._rows[index].astype(np.float32))}


def read_orders(path: Path, facts: Facts) -> list[dict[str, Any]]:
    """Each line is a temperature, and then a class if the model has classes."""
    orders, wanted = [], "a temperature, such as 0.7" + ", and a class" * bool(facts.classes)
    for number, line in enumerate(read_text_lines(path, "utf-8", 1000), start=1):
        if not (cells := line.strip().split(maxsplit=1)):
            continue
        try:
            temperature = float(cells[0])
        except ValueError:
            temperature = math.nan
        if not 0 <= temperature < math.inf or len(cells) != 1 + bool(facts.classes):
            raise OnwardError(
                f"{place(path, number)} is {line[:40]!r}. Each line asks for a sample by {wanted}."
            )
        label = {"label": facts.encoded(cells[1:], path)[0]} if facts.classes else {}
        orders.append({"temperature": torch.tensor(temperature), **label})
    return orders

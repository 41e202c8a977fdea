"""What `onward predict` reads when it is not given images: latents to decode, or orders for samples."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onward import OnwardError
from onward.recipes.common.arrays import read_arrays
from onward.recipes.common.files import place, read_text_lines
from onward.recipes.common.one_column import cell_in, is_heading, number_in, trimmed
from onward.recipes.glow.data import Facts
from onward.recipes.glow.labels import LONGEST_LINE, as_class

# The comma of 0,7 is always a decimal one, or a forgotten class would be read as class 7.
_ORDER = re.compile(r'"?((?>\d+,\d+|[^\s,;"]+))"?(?:[\s,;]+(.+))?')


class Latents:
    """A data set of the latents in an array file, for `task.action=decode`."""

    def __init__(self, path: Path, size: int) -> None:
        arrays = list(read_arrays(path).values())
        if len(arrays) != 1 or arrays[0].shape[1:] != (size,) or arrays[0].dtype.kind not in "iuf":
            raise OnwardError(
                f"{path} should hold one array of [images, {size}] numbers, as task.action=encode writes."
            )
        self._rows = arrays[0]
        self.carried = {"index": range(len(self._rows))}
        if (
            bad := next((n for n, row in enumerate(self._rows) if not np.isfinite(row).all()), None)
        ) is not None:
            raise OnwardError(
                f"{path}, index {bad} holds a number that is not finite. Mend or remove that row."
            )

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"latent": torch.from_numpy(self._rows[index].astype(np.float32))}


class Orders(list[dict[str, Any]]):
    """A data set of the samples to draw, for `task.action=sample`."""

    def __init__(self) -> None:
        self.carried: dict[str, list[Any]] = {"temperature": []}


def read_orders(path: Path, encoding: str, facts: Facts) -> tuple[Orders, int]:
    """Each line is a temperature, and then a class if the model has classes. Headings are counted."""
    headings = 0
    orders = Orders()
    wanted = "a temperature, such as 0.7" + ", a space and a class" * bool(facts.classes)
    for number, line in enumerate(read_text_lines(path, encoding, LONGEST_LINE), start=1):
        if cell_in(line) == "" or (not orders and _is_title(line, facts)):
            headings += cell_in(line) != ""
            continue
        order = _ORDER.fullmatch(trimmed(line))
        if not (
            order and (temperature := number_in(order[1])) >= 0 and bool(order[2]) == bool(facts.classes)
        ):
            raise OnwardError(
                f"{place(path, number)} is {line[:40]!r}. Each line asks for a sample by {wanted}."
            )
        orders.append({"temperature": torch.tensor(temperature)})
        orders.carried["temperature"].append(temperature)
        if facts.classes:
            name = order[2] if order[2] in facts.classes else as_class(cell_in(order[2]) or order[2])
            orders[-1]["label"] = facts.encoded([name], place(path, number))[0]
            orders.carried.setdefault("class", []).append(name)
    if not orders:
        raise OnwardError(f"{path} asks for no sample. Begin each line with {wanted}.")
    return orders, headings


def _is_title(line: str, facts: Facts) -> bool:
    """Or a header, and not an order whose temperature is missing or mistyped."""
    words = re.split(r"[\s,;]+", trimmed(line).replace('"', ""))
    return is_heading(words[0]) and words[-1] not in facts.classes

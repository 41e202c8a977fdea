"""Reads the log's numbers as curves, thinned as they come so that no spike is lost and memory stays flat."""

import math
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import from_json

from onward.metrics.jsonl import is_number, spelt_out

MOST_CURVES = 300
_SPANS = 1000  # of a curve's steps, about one to a pixel
_LINES_AT_ONCE = 50_000
_NO_MEASURES = {"step", "split", "checkpoint", "epoch", "examples", "tokens"}


class Curve:
    """Holds one metric's steps and values, and thins them once they are many."""

    def __init__(self) -> None:
        self.steps, self.values = np.empty(0), np.empty(0)
        self.is_thinned = False

    def extend(self, steps: list[int], values: list[Any]) -> None:
        self.steps = np.append(self.steps, np.array(steps, float))
        self.values = np.append(self.values, np.array(values, float))
        if len(self.steps) > 4 * _SPANS:
            self._thin()

    def as_json(self) -> dict[str, list[Any]]:
        """Return the points for the page.

        What is not finite goes as text, which JavaScript's Number() reads.
        """
        values = [spelt_out(float(f"{value:.7g}")) for value in self.values.tolist()]
        return {"steps": self.steps.astype(np.int64).tolist(), "values": values}

    def _thin(self) -> None:
        """Keep both ends, and in each span the lowest point, the highest, and one that is not finite."""
        # A power of two, so that later and wider spans hold the earlier ones whole.
        width = 2 ** math.ceil(math.log2(max(1, np.ptp(self.steps) / _SPANS)))
        groups = 2 * (self.steps // width) + ~np.isfinite(self.values)
        order = np.lexsort((self.values, groups))
        firsts = np.flatnonzero(np.diff(groups[order], prepend=-math.inf))
        kept = np.unique(np.concatenate([order[firsts], order[firsts - 1], [0, len(order) - 1]]))
        self.steps, self.values, self.is_thinned = self.steps[kept], self.values[kept], True


def read_curves(path: Path) -> dict[tuple[str, str], Curve]:
    """Read the curves by name and split, up to `MOST_CURVES` of them."""
    curves: dict[tuple[str, str], Curve] = {}
    if not path.is_file():
        return curves
    with open(path, "rb") as log:
        while lines := list(islice(log, _LINES_AT_ONCE)):
            for key, (steps, values) in _columns(lines).items():
                if key in curves or len(curves) < MOST_CURVES:
                    curves.setdefault(key, Curve()).extend(steps, values)
    return curves


def _columns(lines: list[bytes]) -> dict[tuple[str, str], tuple[list[int], list[Any]]]:
    columns: dict[tuple[str, str], tuple[list[int], list[Any]]] = {}
    for line in lines:
        try:
            row = from_json(line)  # three times as quick as json.loads
            step, split = row["step"], str(row["split"])
        except (ValueError, LookupError, TypeError):  # torn by a kill
            continue
        for name, value in row.items() if type(step) is int and 0 <= step < 2**53 else ():
            if name not in _NO_MEASURES and (type(value) is float or is_number(value)):
                if (column := columns.get((name, split))) is None:
                    column = columns[name, split] = [], []
                column[0].append(step)
                column[1].append(value)
    return columns

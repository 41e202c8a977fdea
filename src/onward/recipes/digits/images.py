"""The 1,797 images of 8 by 8 pixels, split and augmented."""

import re
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.functional import pad

from onward import OnwardError
from onward.recipes.common.files import read_lines

SIDE = 8
_FULL_INK = 16
_VALID_EVERY = 9
_NUMBERED_COLUMNS = list(range(SIDE**2))  # the header that pandas gives an array
_NUMBER = r"[0-9]+(\.[0-9]*)?([eE][+-]?[0-9]+)?"


class Images:
    """One split of the digits. Training images are shifted at random and get noise."""

    def __init__(self, split: str, noise: float) -> None:
        rows = _bundled_rows()
        self._numbers = np.flatnonzero((np.arange(len(rows)) % _VALID_EVERY == 0) == (split == "valid"))
        rows = rows[self._numbers]
        self.fingerprint = xxhash.xxh3_64_hexdigest(rows.tobytes())
        self._images = torch.from_numpy(rows[:, :-1]).reshape(-1, 1, SIDE, SIDE) / _FULL_INK
        self._padded = pad(self._images, (1, 1, 1, 1))
        self.labels = rows[:, -1].tolist()
        self._noise = noise
        self._augments = split == "train"

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        if not self._augments:
            return self._images[index], self.labels[index]
        top, left = np.random.randint(3, size=2)
        shifted = self._padded[index, :, top : top + SIDE, left : left + SIDE]
        return shifted + self._noise * torch.randn(shifted.shape), self.labels[index]

    def describe(self, index: int) -> str:
        return f"image {self._numbers[index]} of scikit-learn's digits: {self.labels[index]}"


def read_images(path: Path, headings: list[int] | None = None) -> Tensor:
    """A CSV file with one image in each row. The lines of any title and header are added to `headings`."""
    rows: list[list[float | None]] = []
    for number, line in enumerate(read_lines(path, encoding=None), start=1):
        cells = [cell.strip('" ') for cell in re.split(r"[,;\t]", line.rstrip(',;\t" \n'))]
        pixels = list(map(_number, cells))
        # A title or a header has no number in it. A row with one bad cell must not pass for one.
        if not any(cells) or (not rows and (set(pixels) == {None} or pixels == _NUMBERED_COLUMNS)):
            if any(cells) and headings is not None:
                headings.append(number)
            continue
        bad = [cell for cell, pixel in zip(cells, pixels, strict=True) if pixel is None or pixel > _FULL_INK]
        if bad or len(cells) != SIDE**2:
            found = f"the cell {bad[0][:40]!r}" if bad else f"{len(cells)} cells"
            raise OnwardError(
                f"{path}, line {number}: give {SIDE**2} numbers from 0 to {_FULL_INK}, not {found}."
            )
        rows.append(pixels)
    images = torch.tensor(rows).reshape(len(rows), 1, SIDE, SIDE)
    if rows and 0 < images.max() <= 1:  # every digit has far more ink
        raise OnwardError(
            f"{path} has no number above 1, and full ink is {_FULL_INK}. Multiply the pixels by {_FULL_INK}."
        )
    return images / _FULL_INK


@lru_cache(maxsize=256)  # a file has few distinct cells
def _number(cell: str) -> float | None:
    return float(cell) if re.fullmatch(_NUMBER, cell) else None


def _bundled_rows() -> np.ndarray:
    """Read from the package's file, because importing scikit-learn would add a second to every start."""
    package = find_spec("sklearn")
    assert package and package.origin
    path = Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
    return np.loadtxt(path, delimiter=",", dtype=np.uint8)

"""The 1,797 images of 8 by 8 pixels, split and augmented."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.functional import pad

from onward.errors import OnwardError

SIDE = 8
_FULL_INK = 16
_VALID_EVERY = 9


class Images:
    def __init__(self, split: str, noise: float) -> None:
        rows = _bundled_rows()
        rows = rows[(np.arange(len(rows)) % _VALID_EVERY == 0) == (split == "valid")]
        self.fingerprint = xxhash.xxh3_64_hexdigest(rows.tobytes())
        self._images = torch.from_numpy(rows[:, :-1]).reshape(-1, 1, SIDE, SIDE) / _FULL_INK
        self._padded = pad(self._images, (1, 1, 1, 1))
        self._labels = rows[:, -1].tolist()
        self._noise = noise
        self._augments = split == "train"

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        if not self._augments:
            return self._images[index], self._labels[index]
        top, left = np.random.randint(3, size=2)
        shifted = self._padded[index, :, top : top + SIDE, left : left + SIDE]
        return shifted + self._noise * torch.randn(shifted.shape), self._labels[index]


def read_images(path: Path) -> Tensor:
    """A CSV file with one image in each row, and perhaps a header."""
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise OnwardError(f"Cannot read {path}: {error.strerror}.") from None
    rows = []
    for number, line in enumerate(lines, start=1):
        if not line.strip() or (number == 1 and line.lstrip('"')[:1].isalpha()):
            continue
        try:
            pixels = [float(cell) for cell in line.split(",")]
        except ValueError:
            pixels = []
        if len(pixels) != SIDE**2 or not all(0 <= pixel <= _FULL_INK for pixel in pixels):
            raise OnwardError(
                f"{path}, line {number}: give {SIDE**2} numbers from 0 to {_FULL_INK}, separated by commas."
            )
        rows.append(pixels)
    return torch.tensor(rows).reshape(len(rows), 1, SIDE, SIDE) / _FULL_INK


def _bundled_rows() -> np.ndarray:
    """Read from the package's file, because importing scikit-learn would add a second to every start."""
    package = find_spec("sklearn")
    assert package and package.origin
    path = Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
    return np.loadtxt(path, delimiter=",", dtype=np.uint8)

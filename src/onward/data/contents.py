"""Digests the contents of data whose kind is known, from a sample that takes a few milliseconds.

Whole numbers and text are hashed. Floats are projected onto a few directions instead, so that two digests can
be compared with a tolerance. All that may differ for the same data is left out: the folders of files, and the
insides of any other object. What is sampled is part of the run folder's format: tests pin it.
"""

import math
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from onward import seeds
from onward.data.mixtures import IndexedMixture, StreamMixture

_WORK = 2048  # counted in values, so that the sample does not depend on a clock
_ARRAY_WORK, _ARROW_WORK, _NUMBERS_A_UNIT = 16, 4, 64
_RUN = 512  # neighbours that are read together, since a mapped file is read by pages
_MOST_PARTS, _MOST_ITEMS, _MOST_FIELDS, _MOST_DEPTH, _MOST_LETTERS = 64, 32, 16, 8, 1024
_DIRECTIONS = 4
_NEGLIGIBLE = 1e-4  # smaller numbers may be nothing but rounding
_FILE_NAME = re.compile(r"[^/\\]*\.\w{1,8}$")

Field = tuple[int | str, ...]


def digest_of(dataset: Any) -> str | None:
    """Return None for data that has a `fingerprint` of its own, or of which nothing can be told."""
    digest = _Digest()
    digest.add_dataset(dataset, _WORK, 0, is_whole=True)
    return digest.text() if digest.has_contents else None


class _Digest:
    """Adds up what is sampled: a hash, and the floats of each field, such as a column."""

    def __init__(self) -> None:
        self.has_contents = False
        self._hash = xxhash.xxh3_64()
        self._floats: dict[Field, list[Any]] = defaultdict(list)
        self._coarse: set[Field] = set()
        self._work = 0

    def text(self) -> str:
        total = np.zeros(_DIRECTIONS + 1)
        for number, (field, parts) in enumerate(self._floats.items()):
            arrays = [part for part in parts if type(part) is np.ndarray]
            values = np.concatenate([[part for part in parts if type(part) is float], *arrays])
            # bfloat16 rounds eight times as coarsely as float16.
            total += _projected(values, number) / (8 if field in self._coarse else 1)
        return " ".join([self._hash.hexdigest(), *(f"{each:.3f}" for each in total if self._floats)])

    def add_dataset(self, dataset: Any, work: int, depth: int, is_whole: bool = False) -> None:
        kind = type(dataset)
        if depth > _MOST_DEPTH:
            return
        if kind in (ConcatDataset, IndexedMixture, StreamMixture):
            parts = [dataset.datasets[place] for place in _spread(len(dataset.datasets), _MOST_PARTS)]
            for part in parts:
                self.add_dataset(part, work // len(parts), depth + 1)
        elif (known_by := getattr(dataset, "fingerprint", None)) is not None:
            if not is_whole and isinstance(known_by, str):  # a method might read all the data
                self._add_exact(known_by)
        elif kind is Subset:
            self._add_indices(dataset.indices, work // 2)
            self.add_dataset(dataset.dataset, work, depth + 1)
        elif kind is TensorDataset:
            for place, tensor in enumerate(dataset.tensors):
                self._add_array(tensor, (place,), work // len(dataset.tensors))
        elif kind is range:
            self._add_exact(repr(dataset))
        elif kind in (list, tuple) or (kind is np.ndarray and dataset.dtype.kind in "OU"):
            self._add_rows(len(dataset), lambda place: self._add(dataset[place], (), 0), work)
        elif kind in (np.ndarray, np.memmap, Tensor):
            self._add_array(dataset, (), work)
        elif _is_a(dataset, "datasets", "Dataset"):
            self._add_table(dataset.data.table, dataset._indices and dataset._indices.column(0), work)
        elif _is_a(dataset, "pyarrow", "Table"):
            self._add_table(dataset, None, work)

    def _add_rows(self, size: int, add_row: Callable[[int], None], work: int) -> None:
        until = self._work + work
        for place in _scattered(size):
            add_row(place)
            if self._work >= until:
                return

    def _add_indices(self, indices: Any, work: int) -> None:
        if type(indices) in (list, tuple, range, np.ndarray, Tensor):
            sample = indices[:: -(-len(indices) // max(work, 1)) or 1]
            self._add_exact(repr(list(map(int, sample.tolist() if hasattr(sample, "tolist") else sample))))

    def _add(self, value: Any, field: Field, depth: int) -> None:
        self._work += 1
        kind = type(value)
        if kind in (int, bool):
            self._add_exact(hex(value))
        elif kind is float:
            self._add_floats(value, field)
        elif kind is str or isinstance(value, os.PathLike):
            self._add_exact(_without_folders(value))
        elif kind is bytes:
            self._add_exact(value[:_MOST_LETTERS].hex())
        elif isinstance(value, np.generic):
            self._add(value.item() if value.dtype.kind in "biufU" else None, field, depth)
        elif depth > _MOST_DEPTH:
            return
        elif kind is np.ndarray and value.dtype.kind in "OU":
            self._add_items(value.flat, value.size, field, depth)
        elif kind in (np.ndarray, np.memmap, Tensor):
            self._add_array(value, field, _RUN // _NUMBERS_A_UNIT)
        elif kind is list or isinstance(value, tuple):
            self._add_items(value, len(value), field, depth)
        elif kind is dict and len(value) <= 4 * _MOST_ITEMS:
            for key in sorted(key for key in value if type(key) is str):
                self._add(value[key], (*field, key), depth + 1)
        elif kind.__module__.startswith("pyarrow"):
            self._add_cell(value, field, depth)

    def _add_items(self, items: Any, size: int, field: Field, depth: int) -> None:
        """A short sequence is a record, whose places may hold numbers of unlike sizes."""
        self._hash.update(b"[%d" % size)
        for place in _spread(size, max(4, _MOST_ITEMS >> max(0, 2 * depth - 2))):
            self._add(items[place], (*field, place) if size <= 4 else field, depth + 1)

    def _add_table(self, table: Any, rows: Any, work: int) -> None:
        """Read the stored cells, so that no transform runs and no file is decoded."""
        columns = {name: table.column(name) for name in sorted(set(table.column_names))[:_MOST_PARTS]}

        def add_row(place: int) -> None:
            row = place if rows is None else rows[place].as_py()
            self._work += 1
            for name, column in columns.items():
                self._add_cell(column[row], (name,), 0)

        self._add_rows(len(table if rows is None else rows), add_row, work)

    def _add_cell(self, cell: Any, field: Field, depth: int) -> None:
        self._work += _ARROW_WORK
        arrow = sys.modules["pyarrow"]
        if not (isinstance(cell, arrow.Scalar) and cell.is_valid):
            return
        if isinstance(cell, arrow.ExtensionScalar):
            self._add_cell(cell.value, field, depth)
        elif isinstance(cell, arrow.ListScalar):
            self._add_items(cell.values, len(cell.values), field, depth + 1)
        elif isinstance(cell, arrow.StructScalar):
            for key in sorted(cell)[:_MOST_ITEMS]:
                self._add(cell[key], (*field, key), depth + 1)
        elif isinstance(cell, arrow.BinaryScalar) and not isinstance(cell, arrow.StringScalar):
            self._add(cell.as_buffer()[:_MOST_LETTERS].to_pybytes(), field, depth)
        elif not arrow.types.is_temporal(cell.type):
            self._add(cell.as_py(), field, depth + 1)

    def _add_array(self, array: Any, field: Field, work: int) -> None:
        self._work += _ARRAY_WORK
        if (sample := _sample(array, work * _NUMBERS_A_UNIT)) is None:
            return
        self._work += len(sample) // _NUMBERS_A_UNIT + 3 * _ARRAY_WORK * (
            len(sample) < math.prod(array.shape)
        )
        self._add_exact(str(tuple(array.shape)))
        if sample.dtype.kind == "f":
            field = self._add_floats(sample, field)
            if array.dtype is torch.bfloat16:
                self._coarse.add(field)
        else:
            self._hash.update(sample.astype("<i8").tobytes())

    def _add_floats(self, values: Any, field: Field) -> Field:
        self.has_contents = True
        if field not in self._floats and len(self._floats) >= _MOST_FIELDS:
            field = ("the rest",)
        self._floats[field].append(values)
        return field

    def _add_exact(self, text: str) -> None:
        self.has_contents = True
        self._hash.update(text.encode(errors="replace") + b"\0")


def _sample(array: Any, most: int) -> NDArray[Any] | None:
    """Return its numbers, or runs of them, in an order that does not depend on its layout."""
    is_tensor = type(array) is Tensor
    if not (_is_plain_tensor(array) if is_tensor else _is_plain_array(array)):
        return None
    if (size := math.prod(array.shape)) > most:
        run = max(1, min(_RUN, most // 4))
        starts = np.array(_spread(size - run + 1, max(1, most // run)))
        places = (starts[:, None] + np.arange(run)).ravel()
        where = np.unravel_index(places, array.shape)
        array = array[tuple(map(torch.from_numpy, where)) if is_tensor else where]
    if is_tensor:  # a copy, since .numpy() would forbid the user's tensor ever to be resized
        dtype = torch.float64 if array.is_floating_point() else torch.int64
        array = array.detach().cpu().to(dtype, copy=True).numpy()
    return np.array(array).ravel()


def _is_plain_tensor(tensor: Tensor) -> bool:
    is_odd = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_complex()
    return tensor.layout is torch.strided and not is_odd


def _is_plain_array(array: Any) -> bool:
    """A mapped file that can be written to may be ahead of the checkpoint."""
    if not isinstance(array, np.ndarray):
        return False
    return array.dtype.kind in "biuf" and getattr(array, "mode", None) not in ("r+", "w+")


def _projected(values: NDArray[Any], field: int) -> NDArray[np.float64]:
    """Return the values' projections in units of their length, and the logarithm of that."""
    values = np.where(np.abs(values) < 1e100, values, 0).astype(np.float64)  # which NaN is not
    length = math.sqrt(float(np.square(values).sum()) + max(1, len(values)) * _NEGLIGIBLE**2)
    signs = _signs()[:, field:]
    folded = np.zeros(min(len(values), 2**15))
    for start in range(0, len(values), 2**15):
        folded[: len(values) - start] += values[start : start + 2**15] * signs[0, start >> 15]
    # Not a matrix product, which would start the threads of NumPy's BLAS.
    return np.append(np.einsum("ij,j->i", signs[:, : len(folded)], folded) / length, math.log(length))


@cache
def _signs() -> NDArray[np.float64]:
    count = 2**15 + _MOST_FIELDS + 8
    bits = np.unpackbits(np.frombuffer(seeds.entropy(("contents",), _DIRECTIONS * count // 8), np.uint8))
    return bits.reshape(_DIRECTIONS, count) * 2.0 - 1


def _without_folders(value: Any) -> str:
    """A path counts by the name of its file alone, since data gets moved, and URLs are signed anew."""
    text = value if type(value) is str else "/" + str(os.fspath(value))
    if len(text) > 4 * _MOST_LETTERS or "/" not in text:
        return text[:_MOST_LETTERS]
    name = text.partition("?")[0].rpartition("/")[2]
    if _FILE_NAME.match(name):
        return name
    is_prose = " " in text and not text.startswith(("/", "~", "."))
    return text[:_MOST_LETTERS] if is_prose else ""


def _spread(size: int, most: int) -> list[int]:
    """Return up to `most` places from the first to the last, at even distances."""
    if size <= most:
        return list(range(size))
    return [number * (size - 1) // max(1, most - 1) for number in range(most)]


def _scattered(size: int) -> Iterator[int]:
    """Yield every place once, in an order of which any beginning is spread over the whole."""
    stride = max(1, size * 618 // 1000 + size * 34 // 10**6)  # the golden ratio
    while math.gcd(stride, size) > 1:
        stride += 1
    return (number * stride % size for number in range(size))


def _is_a(value: Any, module: str, name: str) -> bool:
    """The user may have a module of that name too, and no library is imported for this."""
    kind = type(value)
    is_named = kind.__name__ == name and kind.__module__.partition(".")[0] == module
    return is_named and hasattr(kind, "column_names")

"""Images or volumes from a folder or an array file, as bytes in the cache."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from onward.errors import OnwardError
from onward.recipes.arrays import of_split, read_arrays
from onward.recipes.cache import Arrays
from onward.recipes.folders import entries_in, folder_labels, is_folder
from onward.recipes.glow.labels import labels_among, read_labels
from onward.recipes.glow.pictures import SUFFIXES, decoded, fitted, scale_to_bytes
from onward.recipes.glow.settings import GlowSettings
from onward.recipes.mapped import mapped_arrays
from onward.recipes.text_files import digest_of


class Images(NamedTuple):
    path: Path
    pixels: NDArray[np.uint8]
    """[images, channels, height, width], and for volumes the depth before the height."""
    fingerprint: str
    labels: list[str] | None
    names: list[str] | None
    """Of the files in a folder."""

    def place(self, row: int) -> str:
        if not self.names:
            return f"{self.path.name}, index {row}"
        return f"{self.path.name}/{self.names[row]}" if is_folder(self.path) else self.path.name


def read_images(path: Path, split: str, settings: GlowSettings, colour: bool | None) -> Images:
    """`split` chooses among the arrays of an .npz. `colour` None goes by the images."""
    entries = entries_in(path, SUFFIXES) if is_folder(path) or path.suffix.lower() in SUFFIXES else None
    if entries and settings.volumes:
        raise OnwardError(f"{path} holds pictures, and task.volumes is true. Give a .npy or .npz file.")
    array, labels = (None, folder_labels(entries)) if entries else _array_and_labels(path, split, settings)

    def convert() -> Iterator[Arrays]:
        if entries:
            images = decoded(entries, settings.size, colour)
        else:
            assert array is not None
            images = _converted(path, array, settings, colour)
        for number, pixels in enumerate(images):
            yield {"pixels": pixels} | ({} if number else {"shape": np.array(pixels.shape)})

    content = [entry.digest() for entry in entries] if entries else [digest_of(path), split]
    arrays, fingerprint = mapped_arrays("glow-1", [content, settings.size, colour, settings.volumes], convert)
    names = [str(entry.name) for entry in entries] if entries else None
    return Images(path, arrays["pixels"].reshape(-1, *arrays["shape"]), fingerprint, labels, names)


def _array_and_labels(
    path: Path, split: str, settings: GlowSettings
) -> tuple[NDArray[Any], list[str] | None]:
    arrays = of_split(everything := read_arrays(path), split)
    if len(found := [array for array in arrays.values() if array.ndim > 2 and array.size]) != 1:
        shapes = ", ".join(f"{name} {list(array.shape)}".strip() for name, array in everything.items())
        raise OnwardError(
            f"{path} should hold one array of images, such as [images, height, width], or one with "
            f"{split!r} in its name. It holds: {shapes or 'nothing'}."
        )
    beside = path.with_name(
        path.name.replace("images-idx3", "labels-idx1").replace("images.idx3", "labels.idx1")
    )
    if settings.condition and beside != path and beside.exists():  # as MNIST names them
        return found[0], read_labels(beside, split, len(found[0]), settings)
    return found[0], labels_among(arrays)


def _converted(
    path: Path, array: NDArray[Any], settings: GlowSettings, colour: bool | None
) -> Iterator[NDArray[np.uint8]]:
    sides = 3 if settings.volumes else 2
    if array.ndim == 1 + sides:
        array = array[:, None]
    elif array.ndim == 2 + sides and array.shape[-1] in (1, 3):
        array = np.moveaxis(array, -1, 1)
    if array.ndim != 2 + sides or array.shape[1] not in (1, 3):
        raise OnwardError(
            f"{path} has shape {list(array.shape)}. Give {sides} sides for each example, with or without "
            f"1 or 3 channels{'' if settings.volumes else ', or set task.volumes=true for 3'}."
        )
    scale = scale_to_bytes(path, array)
    for values in array:
        pixels = np.rint(values * scale).astype(np.uint8)
        is_colour = len(pixels) == 3
        if not settings.volumes and (settings.size or colour not in (None, is_colour)):
            picture = Image.fromarray(pixels.transpose(1, 2, 0) if is_colour else pixels[0])
            pixels = fitted(picture, settings.size, is_colour if colour is None else colour)
        yield pixels

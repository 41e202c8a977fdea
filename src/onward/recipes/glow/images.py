"""Images or volumes from a folder or an array file, as bytes in the cache."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from onward.errors import OnwardError
from onward.recipes.arrays import read_arrays
from onward.recipes.cache import Arrays
from onward.recipes.folders import Entry, entries_in, folder_labels, is_folder
from onward.recipes.glow.settings import GlowSettings
from onward.recipes.mapped import mapped_arrays
from onward.recipes.tables.files import place, read_lines
from onward.recipes.text_files import digest_of

_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_FORMATS = (
    "PNG",
    "JPEG",
    "BMP",
    "GIF",
    "WEBP",
    "TIFF",
    "PPM",
)  # and not EPS, for which Pillow runs a program
_GREY_MODES = ("1", "L", "LA")
_SPLIT_WORDS = {
    split: rf"(?<![a-z])({words})(?![a-z])"
    for split, words in {
        "train": "train|training",
        "valid": "val|valid|validation|dev",
        "test": "test",
    }.items()
}


class Images(NamedTuple):
    path: Path
    pixels: NDArray[np.uint8]
    """[images, channels, height, width], and for volumes the depth before the height."""
    fingerprint: str
    labels: list[str] | None
    names: list[str] | None
    """Of the files in a folder."""


def read_images(path: Path, split: str, settings: GlowSettings, colour: bool | None) -> Images:
    """`split` chooses among the arrays of an .npz. `colour` None goes by the images."""
    entries = entries_in(path, _PICTURES) if is_folder(path) or path.suffix.lower() in _PICTURES else None
    if entries and settings.volumes:
        raise OnwardError(f"{path} holds pictures, and task.volumes is true. Give a .npy or .npz file.")
    array, labels = (None, folder_labels(entries)) if entries else _array_and_labels(path, split, settings)

    def convert() -> Iterator[Arrays]:
        if entries:
            images = _decoded(entries, settings.size, colour)
        else:
            assert array is not None
            images = _converted(path, array, settings, colour)
        for number, pixels in enumerate(images):
            yield {"pixels": pixels} | ({} if number else {"shape": np.array(pixels.shape)})

    content = [entry.digest() for entry in entries] if entries else [digest_of(path), split]
    arrays, fingerprint = mapped_arrays("glow-1", [content, settings.size, colour, settings.volumes], convert)
    names = [str(entry.name) for entry in entries] if entries else None
    return Images(path, arrays["pixels"].reshape(-1, *arrays["shape"]), fingerprint, labels, names)


def read_labels(path: Path, split: str) -> list[str]:
    """From an array file, or from text with one on each line."""
    if path.suffix.lower() in (".txt", ".csv", ".tsv"):
        lines = enumerate(read_lines(path, "utf-8"), start=1)
        return [_label(line, place(path, number)) for number, line in lines if line.strip()]
    if (labels := _labels_among(_of_split(read_arrays(path), split))) is None:
        raise OnwardError(f"{path} does not hold one list of labels. Give an array with one for each image.")
    return labels


def _array_and_labels(
    path: Path, split: str, settings: GlowSettings
) -> tuple[NDArray[Any], list[str] | None]:
    arrays = _of_split(everything := read_arrays(path), split)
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
        return found[0], read_labels(beside, split)
    return found[0], _labels_among(arrays)


def _of_split(arrays: Mapping[str, NDArray[Any]], split: str) -> Mapping[str, NDArray[Any]]:
    """Arrays with names such as x_train and x_test belong to one split each."""
    if not any(
        re.search("|".join(_SPLIT_WORDS.values()), name, re.I) for name in arrays if arrays[name].ndim > 2
    ):
        return arrays
    own = {name: array for name, array in arrays.items() if re.search(_SPLIT_WORDS[split], name, re.I)}
    return own if own or sum(array.ndim > 2 for array in arrays.values()) > 1 else arrays


def _labels_among(arrays: Mapping[str, NDArray[Any]]) -> list[str] | None:
    lists = [array.ravel() for array in arrays.values() if array.ndim and array.shape[1:] in ((), (1,))]
    if len(lists) != 1:
        return None
    values = lists[0].tolist()
    return [str(v.decode(errors="replace") if isinstance(v, bytes) else v).removesuffix(".0") for v in values]


def _label(line: str, where: str) -> str:
    label = line.strip().rstrip(",;").strip('"')
    if re.fullmatch(r"|nan?|n/a|null|#.*|.*[,;\t].*", label, re.IGNORECASE):
        raise OnwardError(f"{where} is {line.strip()[:40]!r}. Give one label on each line, and nothing else.")
    return re.sub(r"^([0-9]+)\.0*$", r"\1", label)


def _decoded(entries: list[Entry], size: int | None, colour: bool | None) -> Iterator[NDArray[np.uint8]]:
    if colour is None:
        colour = any(_picture(entry).mode not in _GREY_MODES for entry in entries)
    first = None
    for entry in entries:
        pixels = _fitted(_picture(entry), size, colour)
        if pixels.shape != (first := first or pixels.shape):
            raise OnwardError(
                f"{entry} is {pixels.shape[2]} by {pixels.shape[1]}, and {entries[0].name} is {first[2]} by "
                f"{first[1]}. Set task.size to scale and crop all to one square."
            )
        yield pixels


def _picture(entry: Entry) -> Image.Image:
    with entry.open() as file:
        try:
            picture = ImageOps.exif_transpose(Image.open(file, formats=_FORMATS))
            picture.load()
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            raise OnwardError(
                f"{entry} is damaged, far too large, or no picture. Replace it or remove it."
            ) from None
    if picture.mode.startswith("I;16"):  # which convert() would clip
        return Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.mode in ("I", "F"):
        values = np.asarray(picture)
        return Image.fromarray(np.rint(values * _scale_to_bytes(Path(str(entry)), values)).astype(np.uint8))
    return picture


def _fitted(picture: Image.Image, size: int | None, colour: bool) -> NDArray[np.uint8]:
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("RGB" if colour else "L")
    pixels = np.asarray(ImageOps.fit(picture, (size, size)) if size else picture)
    return pixels.transpose(2, 0, 1) if colour else pixels[None]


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
    scale = _scale_to_bytes(path, array)
    for values in array:
        pixels = np.rint(values * scale).astype(np.uint8)
        is_colour = len(pixels) == 3
        if not settings.volumes and (settings.size or colour not in (None, is_colour)):
            picture = Image.fromarray(pixels.transpose(1, 2, 0) if is_colour else pixels[0])
            pixels = _fitted(picture, settings.size, is_colour if colour is None else colour)
        yield pixels


def _scale_to_bytes(path: Path, array: NDArray[Any]) -> float:
    low, high = (float(array.min()), float(array.max())) if array.dtype.kind in "biuf" else (np.nan, np.nan)
    if low >= 0 and high <= 1 and array.dtype.kind in "bf":
        return 255.0
    if low >= 0 and high <= 255 and (array.dtype.kind != "f" or all((row % 1 == 0).all() for row in array)):
        return 1.0
    raise OnwardError(
        f"{path} holds {array.dtype} values from {low:g} to {high:g}. Give whole numbers from 0 to 255, or "
        "scale them to lie between 0 and 1."
    )

"""Images or volumes from a folder or an array file, as bytes in the cache."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from onward import OnwardError
from onward.recipes.common.arrays import of_split, read_arrays
from onward.recipes.common.cache import NOTES, Arrays, mapped_arrays
from onward.recipes.common.files import digest_of
from onward.recipes.common.folders import Entry, folder_labels, is_folder, list_files
from onward.recipes.common.summaries import first_few, if_any
from onward.recipes.glow.labels import is_list, labels_among, read_labels
from onward.recipes.glow.settings import GlowSettings

_LONGEST_STRIP = 8  # an image's width over its height

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
# Pillow goes by a file's content, and for some other formats, such as EPS, it runs a program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_GREY_MODES = ("1", "L", "LA", "I", "F")


class Images(NamedTuple):
    """The decoded images or volumes of one file or folder."""

    path: Path
    pixels: NDArray[np.uint8]
    """[images, channels, height, width], and for volumes the depth before the height."""
    fingerprint: str
    labels: list[str] | None
    names: list[str] | None
    """Of the files in a folder."""
    passed_over: list[str]
    faults: list[str]

    def place(self, row: int) -> str:
        if not self.names:
            return f"{self.path.name}, index {row}"
        return f"{self.path.name}/{self.names[row]}" if is_folder(self.path) else self.path.name


def read_images(path: Path, split: str, settings: GlowSettings, colour: bool | None) -> Images:
    """`split` chooses among the arrays of an .npz. `colour` None goes by the images."""
    are_pictures = is_folder(path) or path.suffix.lower() in SUFFIXES
    entries, passed_over = list_files([path], SUFFIXES) if are_pictures else ([], [])
    if entries and settings.volumes:
        raise OnwardError(f"{path} holds pictures, and task.volumes is true. Give a .npy or .npz file.")
    array, labels = None, folder_labels(entries)
    if not entries:
        array, labels, passed_over = _array_and_labels(path, split, settings)

    def convert() -> Iterator[Arrays]:
        if entries:
            images = decoded(entries, settings.size, colour)
        else:
            assert array is not None
            images = ((pixels, False) for pixels in _converted(path, array, settings, colour))
        for number, (pixels, has_more_frames) in enumerate(images):
            shape = {} if number else {"shape": np.array(pixels.shape)}
            yield {"pixels": pixels, NOTES: np.array(has_more_frames)} | shape

    content = [entry.digest() for entry in entries] if entries else [digest_of(path), split]
    key = [content, settings.size, colour, settings.volumes, NOTES]
    arrays, fingerprint = mapped_arrays("glow-1", key, convert)
    names = [str(entry.name) for entry in entries] if entries else None
    pixels = arrays["pixels"].reshape(-1, *arrays["shape"])
    passed_over += if_any(int(arrays[NOTES].sum()), "file", "with further frames, from the second on")
    faults = _too_dark(path, pixels) + ([] if array is None else _wrong_axes(path, array.shape))
    return Images(path, pixels, fingerprint, labels, names, passed_over, faults)


def _too_dark(path: Path, pixels: NDArray[np.uint8]) -> list[str]:
    if any(image.max() > 1 for image in pixels) or not pixels.any():
        return []
    return [
        f"{path} holds only the whole numbers 0 and 1, and white is 255, so every image would be black. "
        "Multiply them by 255."
    ]


def _wrong_axes(path: Path, shape: tuple[int, ...]) -> list[str]:
    """Scaled to task.size, any three axes would pass for images."""
    if len(shape) != 3 or not (shape[2] == 3 or shape[0] == shape[1] < shape[2] / _LONGEST_STRIP):
        return []
    return [
        f"{path} has shape {list(shape)}, which is read as {shape[0]:,} grey images of {shape[2]:,} by "
        f"{shape[1]:,}. Put the images on the first axis. If they are, add a last axis of 1 for the channel."
    ]


def _array_and_labels(
    path: Path, split: str, settings: GlowSettings
) -> tuple[NDArray[Any], list[str] | None, list[str]]:
    """With words on an .npz's other arrays."""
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
        return found[0], read_labels(beside, split, len(found[0]), settings), []
    labels = labels_among(arrays) if settings.condition else None
    used = [name for name, array in arrays.items() if array is found[0] or (labels and is_list(array))]
    others = [name for name in everything if name not in used]
    return found[0], labels, if_any(len(others), "other array", f"in {path.name} ({first_few(others)})")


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


def decoded(
    entries: list[Entry], size: int | None, colour: bool | None
) -> Iterator[tuple[NDArray[np.uint8], bool]]:
    """Each file's first frame, and whether it has more."""
    if colour is None:
        colour = not all(map(_is_grey, entries))
    first = None
    for entry in entries:
        with _opened(entry) as picture:
            pixels = fitted(_in_bytes(entry, ImageOps.exif_transpose(picture)), size, colour)
            has_more = _has_more_frames(picture)
        if pixels.shape != (first := first or pixels.shape):
            raise OnwardError(
                f"{entry} is {pixels.shape[2]} by {pixels.shape[1]}, and {entries[0].name} is {first[2]} by "
                f"{first[1]}. Set task.size to scale and crop all to one square."
            )
        yield pixels, has_more


def fitted(picture: Image.Image, size: int | None, colour: bool) -> NDArray[np.uint8]:
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("RGB" if colour else "L")
    pixels = np.asarray(ImageOps.fit(picture, (size, size)) if size else picture)
    return pixels.transpose(2, 0, 1) if colour else pixels[None]


def scale_to_bytes(file: object, array: NDArray[Any]) -> float:
    low, high = (float(array.min()), float(array.max())) if array.dtype.kind in "biuf" else (np.nan, np.nan)
    if low >= 0 and high <= 1 and array.dtype.kind in "bf":
        return 255.0
    if low >= 0 and high <= 255 and (array.dtype.kind != "f" or all((row % 1 == 0).all() for row in array)):
        return 1.0
    raise OnwardError(
        f"{file} holds {array.dtype} values from {low:g} to {high:g}. Give whole numbers from 0 to 255, or "
        "scale them to lie between 0 and 1."
    )


@contextmanager
def _opened(entry: Entry) -> Iterator[Image.Image]:
    """Only the header is read until the pixels are used."""
    with entry.open() as file:
        try:
            yield Image.open(file, formats=_FORMATS)
        except Image.DecompressionBombError:
            raise OnwardError(
                f"{entry} has more pixels than the limit of {2 * (Image.MAX_IMAGE_PIXELS or 0):,}. "
                "Scale it down or remove it."
            ) from None
        except (OSError, ValueError, SyntaxError):
            raise OnwardError(f"{entry} is damaged or no picture. Replace it or remove it.") from None


def _has_more_frames(picture: Image.Image) -> bool:
    """A camera's JPEG may carry a preview, which is no frame."""
    with suppress(OSError, ValueError, IndexError, EOFError, struct.error):  # the first frame is whole
        return picture.format != "MPO" and getattr(picture, "is_animated", False)
    return False


def _is_grey(entry: Entry) -> bool:
    with _opened(entry) as picture:
        return picture.mode.partition(";")[0] in _GREY_MODES


def _in_bytes(entry: Entry, picture: Image.Image) -> Image.Image:
    """`convert` would clip deeper pixels."""
    if picture.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.mode in ("I", "F"):
        values = np.asarray(picture)
        return Image.fromarray(np.rint(values * scale_to_bytes(entry, values)).astype(np.uint8))
    return picture

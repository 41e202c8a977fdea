"""Decodes picture files, and fits pictures to one size and one number of channels."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from onward import OnwardError
from onward.recipes.common.folders import Entry

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
# Pillow goes by a file's content, and for some other formats, such as EPS, it runs a program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_GREY_MODES = ("1", "L", "LA", "I", "F")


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

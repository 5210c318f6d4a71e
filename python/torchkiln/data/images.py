"""Pictures from files, Pillow images and arrays, as each library's loader gives them."""

import os
from pathlib import Path
from typing import Any, Literal

from torchkiln import _arrays
from torchkiln._extras import need
from torchkiln.errors import FileError, InputError

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".jfif", ".ppm", ".pgm")
_FORMATS = ["JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF", "PPM"]
_CHANNELS = (1, 3, 4)

# "torchvision", which timm's matches, only converts to RGB. "transformers" first turns the picture upright by its EXIF
# tag. "kiln", for what `kiln train` has trained, also scales 16-bit grey and makes white what was transparent.
Loader = Literal["torchvision", "transformers", "kiln"]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _in_rgb(image: Any, loader: Loader) -> Any:
    pillow = need("PIL.Image", "Reading an image")
    if loader != "torchvision":
        image = need("PIL.ImageOps", "Reading an image").exif_transpose(image)
    if loader == "kiln" and image.mode.startswith("I"):  # a plain conversion would clip it
        image = image.convert("I").point(lambda level: level * (1 / 257)).convert("L")
    if loader == "kiln" and image.has_transparency_data:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _from_pixels(pixels: _arrays.Array) -> Any:
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS and len(pixels) in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.dtype != "uint8" or pixels.ndim != 3 or pixels.shape[2] not in _CHANNELS:
        raise InputError(
            f"A picture's array must be uint8[height, width, channels], but is {pixels.dtype}{list(pixels.shape)}. "
            "Give several pictures as a list, and floats that are prepared already to the program itself."
        )
    return need("PIL.Image", "Reading an image").fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def open_image(source: Any, loader: Loader = "kiln") -> Any:
    """An RGB image, from a path, a Pillow image or an array of bytes."""
    pillow = need("PIL.Image", "Reading an image")
    try:
        if isinstance(source, str | os.PathLike):
            with pillow.open(source, formats=_FORMATS) as stored:
                return _in_rgb(stored, loader)
        if not isinstance(source, pillow.Image):
            if not hasattr(source, "shape"):
                raise InputError(f"A picture is a path, a Pillow image or an array, and no {type(source).__name__}.")
            source = _from_pixels(_arrays.view_of(source, "The picture"))
        return _in_rgb(source, loader)
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        raise FileError(f"Cannot read the image '{source}': {getattr(error, 'strerror', None) or error}") from None

"""Reads image files."""

from pathlib import Path
from typing import Any

from torchkiln._extras import need
from torchkiln.errors import FileError

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".jfif", ".ppm", ".pgm")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def open_image(path: Path) -> Any:
    """An upright RGB image. What was transparent becomes white."""
    pillow = need("PIL.Image", "Reading an image")
    try:
        with pillow.open(path, formats=["JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF", "PPM"]) as stored:
            image = need("PIL.ImageOps", "Reading an image").exif_transpose(stored)
        if image.mode.startswith("I"):  # 16-bit grey, which a plain conversion would clip
            image = image.convert("I").point(lambda level: level * (1 / 257)).convert("L")
        if image.has_transparency_data:
            image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        raise FileError(f"Cannot read the image '{path}': {error}") from None

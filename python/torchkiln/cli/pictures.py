"""How a trained model wants its images. Checkpoints keep it, so that a device needs no PyTorch to prepare them."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln._arrays import Array
from torchkiln._extras import need
from torchkiln.errors import FileError, InputError

_FORMAT_KEY, _CLASSES_KEY = "image format", "classes"


@dataclasses.dataclass(frozen=True)
class ImageFormat:
    """The middle of an image at this size, with levels from 0 to 1, less the mean and over the deviation."""

    shape: Sequence[int]
    mean: Sequence[float] = (0.0,)
    deviation: Sequence[float] = (1.0,)

    def fit(self, image: Any) -> Array:
        """From a Pillow image to bytes, as [height, width, channels]."""
        channels, height, width = self.shape
        image = image.convert("L" if channels == 1 else "RGB")
        if image.size != (width, height):
            image = need("PIL.ImageOps", "Resizing an image").fit(image, (width, height))
        return np.asarray(image).reshape(height, width, channels)

    def normalize(self, batch: Array) -> Array:
        """From a batch of fitted images to the model's input."""
        mean, deviation = (np.array(values, np.float32).reshape(-1, 1, 1) for values in (self.mean, self.deviation))
        return np.ascontiguousarray((batch.transpose(0, 3, 1, 2) / np.float32(255) - mean) / deviation)

    def __call__(self, image: Any) -> Array:
        prepared: Array = self.normalize(self.fit(image)[None])[0]
        return prepared


def takes_images(shape: Sequence[Any]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3) and all(isinstance(size, int) for size in shape)


def format_of(shape: Sequence[int], preprocess: Callable[[Any], Any] | None = None) -> ImageFormat:
    """Whatever library prepares a model's images, what it makes of black and white shows its mean and deviation."""
    if not takes_images(shape):
        raise InputError(f"The data are images, but the model takes samples of {list(shape)}. Give float arrays.")
    if preprocess is None:
        return ImageFormat(shape)
    blank = need("PIL.Image", "Reading an image").new
    black, white = (np.asarray(preprocess(blank("RGB", (256, 256), level)))[:, 0, 0] for level in ("black", "white"))
    return ImageFormat(shape, (-black / (white - black)).tolist(), (1 / (white - black)).tolist())


def as_metadata(image_format: ImageFormat | None, classes: Sequence[str] | None) -> dict[str, str]:
    values = {_FORMAT_KEY: image_format and dataclasses.asdict(image_format), _CLASSES_KEY: classes}
    return {key: json.dumps(value, ensure_ascii=False) for key, value in values.items() if value}


def from_metadata(metadata: Mapping[str, str]) -> tuple[ImageFormat | None, list[str] | None]:
    try:
        described, classes = (json.loads(metadata.get(key, "null")) for key in (_FORMAT_KEY, _CLASSES_KEY))
        return described and ImageFormat(**described), classes and list(map(str, classes))
    except (ValueError, TypeError) as error:
        raise FileError(f"The file's description of its images and classes is damaged: {error}") from None

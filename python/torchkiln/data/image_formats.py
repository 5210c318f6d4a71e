"""How a model wants its images. Files keep it, so that a device needs no PyTorch to prepare them."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln import _metadata
from torchkiln._arrays import Array
from torchkiln._extras import need
from torchkiln.data import images, resampling
from torchkiln.errors import InputError, UnsupportedError

FILTERS = ("bicubic", "bilinear", "lanczos", "box", "hamming", "nearest")
KEY = "image format"
_MOST_SIDE = 8192
# Of a resized image, before it is cropped.
_MOST_PIXELS = 2**27


@dataclasses.dataclass(frozen=True)
class ImageFormat:
    """The middle of a resized image, with levels from 0 to 1, less the mean and over the deviation."""

    shape: Sequence[int]
    mean: Sequence[float] = (0.0,)
    deviation: Sequence[float] = (1.0,)
    # For each of the model's channels, the image's.
    channels: Sequence[int] | None = None
    # The height and width to resize to before cropping. By default, the middle is as large as the image allows.
    resize: Sequence[int] | None = None
    # Whether the image is squashed to that size, or keeps its proportions and covers it.
    squash: bool = False
    resample: str = "bicubic"
    # Where the margin is odd, the crop starts at half of it, rounded to even or else down.
    round_to_even: bool = False
    # False if the model's processor does something that the fields above cannot say.
    is_known: bool = True
    unknown_steps: str = ""
    # Nothing is cropped, so `shape` is only that of a square image. `longest` bounds the resized image's longer side.
    keeps_whole: bool = False
    longest: int | None = None
    # Otherwise the resampling rounds as Pillow's does.
    rounds_as_pytorch: bool = False
    loader: images.Loader = "kiln"

    @property
    def crops(self) -> bool:
        """Whether even an image of the model's size changes in `fit`."""
        return self.resize is not None and tuple(self.resize) != tuple(self.shape[1:])

    def _require_known(self) -> None:
        if not self.is_known:
            raise UnsupportedError(
                f"The model's processor{self.unknown_steps and f' ({self.unknown_steps})'} does more to an image than "
                "resize, crop, reorder and normalise it, so Kiln cannot repeat it here. Run the processor yourself, "
                "and give float arrays."
            )

    def at_size(self, height: int, width: int) -> "ImageFormat":
        """For an input of another size, of which the same share is cropped."""
        if self.keeps_whole:
            return self
        resize = self.resize and (self.resize[0] * height // self.shape[1], self.resize[1] * width // self.shape[2])
        return dataclasses.replace(self, shape=(self.shape[0], height, width), resize=resize)

    def _resized_size(self, image: Any, height: int, width: int) -> tuple[int, int]:
        short, long = sorted(image.size)
        if self.squash:
            return height, width
        if self.longest and long / short * height > self.longest:
            side = self.longest * short / long
            sides = (short, long) if round(side) == short else (round(side), int(side * long / short))
            return sides if image.height <= image.width else sides[::-1]
        if height * image.width >= width * image.height:
            return height, height * image.width // image.height
        return width * image.height // image.width, width

    def _resized(self, image: Any, resize: Sequence[int]) -> Any:
        pillow = need("PIL.Image", "Resizing an image")
        height, width = self._resized_size(image, *resize)
        if not 0 < height * width <= _MOST_PIXELS:
            raise InputError(f"An image of {image.width} by {image.height} is too long and thin for this model.")
        if self.rounds_as_pytorch:
            return pillow.fromarray(resampling.resized(np.asarray(image), height, width, self.resample))
        return image.resize((width, height), pillow.Resampling[self.resample.upper()])

    def _cropped(self, image: Any) -> Any:
        margins = (image.height - self.shape[1], image.width - self.shape[2])
        top, left = (round(margin / 2) if self.round_to_even else margin // 2 for margin in margins)
        return image.crop((left, top, left + self.shape[2], top + self.shape[1]))

    def fit(self, image: Any) -> Array:
        """From a Pillow image to bytes, as [height, width, channels]."""
        self._require_known()
        channels, height, width = self.shape
        if not image.width or not image.height:
            raise InputError("The image has no pixels.")
        image = image.convert("L" if channels == 1 else "RGB")
        if self.resize is not None:
            image = self._resized(image, self.resize)
            image = image if self.keeps_whole else self._cropped(image)
        elif not self.keeps_whole and image.size != (width, height):
            image = need("PIL.ImageOps", "Resizing an image").fit(image, (width, height))
        return np.asarray(image).reshape(image.height, image.width, channels)

    def normalize(self, batch: Array) -> Array:
        """From a batch of fitted images to the model's input."""
        self._require_known()
        batch = batch if self.channels is None else batch[..., list(self.channels)]
        mean, deviation = (np.array(values, np.float32).reshape(-1, 1, 1) for values in (self.mean, self.deviation))
        return np.ascontiguousarray((batch.transpose(0, 3, 1, 2) / np.float32(255) - mean) / deviation)

    def __call__(self, image: Any) -> Array:
        prepared: Array = self.normalize(self.fit(image)[None])[0]
        return prepared


def takes_images(shape: Sequence[Any]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3) and all(isinstance(size, int) for size in shape)


def as_metadata(form: ImageFormat | None) -> dict[str, str]:
    return {KEY: json.dumps(dataclasses.asdict(form), ensure_ascii=False)} if form else {}


def from_metadata(metadata: Mapping[str, str]) -> ImageFormat | None:
    form: ImageFormat | None = _metadata.read(metadata, KEY, ImageFormat)
    if form is None:
        return None
    require = functools.partial(_metadata.require, key=KEY)
    require(takes_images(form.shape), reason="'shape' must be 1 or 3 channels, a height and a width")
    require(form.resize is None or len(form.resize) == 2, reason="'resize' must be a height and a width")
    sides = (*form.shape, *(form.resize or ()), 1 if form.longest is None else form.longest)
    require(all(0 < side <= _MOST_SIDE for side in sides), reason=f"a side is outside 1 to {_MOST_SIDE}")
    count, filters = form.shape[0], resampling.FILTERS if form.rounds_as_pytorch else FILTERS
    require({len(form.mean), len(form.deviation)} <= {1, count}, reason="'mean' and 'deviation' must fit the channels")
    are_moderate = max(map(abs, (*form.mean, *form.deviation))) < 1e9 and min(map(abs, form.deviation)) > 1e-9
    require(are_moderate, reason="'mean' or 'deviation' is out of range")
    order = range(count) if form.channels is None else form.channels
    require(len(order) == count and set(order) <= set(range(count)), reason="'channels' must name each one's source")
    require(form.resample in filters, reason=f"'resample' must be one of {', '.join(filters)}")
    return form

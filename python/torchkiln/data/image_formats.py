"""How a trained model wants its images. Checkpoints keep it, so that a device needs no PyTorch to prepare them."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln._arrays import Array
from torchkiln._extras import need
from torchkiln.errors import FileError, InputError, UnsupportedError

_FORMAT_KEY, _CLASSES_KEY = "image format", "classes"
# In levels of 255. Libraries round their resampling differently.
_TOLERANCE = 2.5
_RAMP = 256
_FILTERS = ("bicubic", "bilinear", "lanczos", "box", "hamming", "nearest")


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

    @property
    def crops(self) -> bool:
        """Whether even an image of the model's size changes in `fit`."""
        return self.resize is not None and tuple(self.resize) != tuple(self.shape[1:])

    def _require_known(self) -> None:
        if not self.is_known:
            raise UnsupportedError(
                "The model's processor does more to an image than resize, crop, reorder and normalise it, so Kiln "
                "cannot repeat it here. Run the processor yourself, and give float arrays."
            )

    def _resized_and_cropped(self, image: Any, resize: Sequence[int]) -> Any:
        height, width = resize
        if not self.squash and height * image.width >= width * image.height:
            width = height * image.width // image.height
        elif not self.squash:
            height = width * image.height // image.width
        image = image.resize((width, height), need("PIL.Image", "Resizing an image").Resampling[self.resample.upper()])
        margins = (height - self.shape[1], width - self.shape[2])
        top, left = (round(margin / 2) if self.round_to_even else margin // 2 for margin in margins)
        return image.crop((left, top, left + self.shape[2], top + self.shape[1]))

    def fit(self, image: Any) -> Array:
        """From a Pillow image to bytes, as [height, width, channels]."""
        self._require_known()
        channels, height, width = self.shape
        image = image.convert("L" if channels == 1 else "RGB")
        if self.resize is not None:
            image = self._resized_and_cropped(image, self.resize)
        elif image.size != (width, height):
            image = need("PIL.ImageOps", "Resizing an image").fit(image, (width, height))
        return np.asarray(image).reshape(height, width, channels)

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


def _image_of(levels: Array, channels: int) -> Any:
    image = need("PIL.Image", "Reading an image").fromarray(np.ascontiguousarray(levels, np.uint8))
    return image.convert("L" if channels == 1 else "RGB")


def _guesses(preprocess: Callable[[Any], Any], channels: int) -> Iterator[ImageFormat]:
    """Plain colours show the levels and the order of channels, and a ramp shows how much is cropped."""

    def prepared(levels: Any) -> Array:
        return np.asarray(preprocess(_image_of(np.broadcast_to(levels, (_RAMP, _RAMP, 3)), channels)), np.float64)

    black = prepared(0)
    if black.ndim != 3 or len(black) != channels:
        return
    middle = (slice(None), black.shape[1] // 2, black.shape[2] // 2)
    span = (prepared(255) - black)[middle]
    if not span.all():
        return
    order = np.rint((prepared([0, 100, 200]) - black)[middle] / span * 2.55).clip(0, 2).astype(int).tolist()
    resize = []
    for ramp, across in ((np.arange(_RAMP)[:, None, None], 1), (np.arange(_RAMP)[:, None], 0)):
        line = ((prepared(ramp) - black)[0] / span[0] * 255).mean(across)
        slope = np.polyfit(np.arange(len(line)), line, 1)[0]
        resize.append(round(_RAMP / max(slope, _RAMP / len(line) / 4)))
    levels = ((-black[middle] / span).tolist(), (1 / span).tolist(), order if channels == 3 else None)
    for error, resample, squash, to_even in itertools.product((0, -1, 1), _FILTERS, (False, True), (False, True)):
        yield ImageFormat(black.shape, *levels, [size + error for size in resize], squash, resample, to_even)


def _measured(preprocess: Callable[[Any], Any], channels: int) -> ImageFormat | None:
    """The format that does to noise what `preprocess` does, whatever library that is from."""
    generator = np.random.default_rng(0)
    sizes = ((301, 410), (397, 290), (150, 211), (173, 131), (90, 127), (200, 200))
    images = [_image_of(generator.integers(64, 192, (*size, 3)), channels) for size in sizes]
    wanted = [np.asarray(preprocess(image)) for image in images]

    def repeats(guess: ImageFormat, image: Any, theirs: Array) -> bool:
        bound = _TOLERANCE / 255 / np.abs(guess.deviation).reshape(-1, 1, 1)
        return theirs.shape == tuple(guess.shape) and bool((np.abs(guess(image) - theirs) <= bound).all())

    guesses = _guesses(preprocess, channels)
    return next((guess for guess in guesses if all(map(functools.partial(repeats, guess), images, wanted))), None)


def format_of(shape: Sequence[int], preprocess: Callable[[Any], Any] | None = None) -> ImageFormat:
    """At another size than the processor's own, the same share of an image is cropped."""
    if not takes_images(shape):
        raise InputError(f"The data are images, but the model takes samples of {list(shape)}. Give float arrays.")
    if preprocess is None:
        return ImageFormat(shape)
    try:
        own = _measured(preprocess, shape[0])
    except (UnsupportedError, ValueError, RuntimeError):  # a processor that refuses plain images of these sizes
        own = None
    if own is None or own.resize is None:
        return ImageFormat(shape, is_known=False)
    resize = [size * ours // theirs for size, ours, theirs in zip(own.resize, shape[1:], own.shape[1:], strict=True)]
    return dataclasses.replace(own, shape=shape, resize=resize)


def as_metadata(image_format: ImageFormat | None, classes: Sequence[str] | None) -> dict[str, str]:
    values = {_FORMAT_KEY: image_format and dataclasses.asdict(image_format), _CLASSES_KEY: classes}
    return {key: json.dumps(value, ensure_ascii=False) for key, value in values.items() if value}


def from_metadata(metadata: Mapping[str, str]) -> tuple[ImageFormat | None, list[str] | None]:
    try:
        described, classes = (json.loads(metadata.get(key, "null")) for key in (_FORMAT_KEY, _CLASSES_KEY))
        return described and ImageFormat(**described), classes and list(map(str, classes))
    except (ValueError, TypeError) as error:
        raise FileError(f"The file's description of its images and classes is damaged: {error}") from None

"""Finds the `ImageFormat` that does what a library's processor does, by trying both on made-up pictures."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from torchkiln._arrays import Array
from torchkiln._extras import need
from torchkiln.data import resampling
from torchkiln.data.image_formats import FILTERS, ImageFormat, takes_images
from torchkiln.errors import InputError, UnsupportedError

Processor = Callable[[Any], Any]

# In levels of 255. Libraries round their resampling differently.
_TOLERANCE = 2.5
_EXACT = 0.01
_RAMP = 256
# Small and large, upright and wide, since a processor may treat each in its own way.
_SIZES = ((173, 131), (150, 211), (397, 290), (90, 127), (200, 200), (45, 301), (1030, 1400))
_USUAL_STEPS = ("Resize", "CenterCrop", "ToTensor", "MaybeToTensor", "Normalize")


class _Probe:
    def __init__(self, processor: Processor, channels: int) -> None:
        self._processor, self._channels = processor, channels
        self._noise = functools.cache(self._noise_and_result)

    def _image_of(self, levels: Array) -> Any:
        image = need("PIL.Image", "Reading an image").fromarray(np.ascontiguousarray(levels, np.uint8))
        return image.convert("L" if self._channels == 1 else "RGB")

    def _prepared(self, levels: Any, size: tuple[int, int] = (_RAMP, _RAMP)) -> Array:
        return np.asarray(self._processor(self._image_of(np.broadcast_to(levels, (*size, 3)))), np.float64)

    def _noise_and_result(self, size: tuple[int, int]) -> tuple[Any, Array]:
        image = self._image_of(np.random.default_rng(0).integers(64, 192, (*size, 3), np.uint8))
        return image, np.asarray(self._processor(image))

    def _error(self, guess: ImageFormat, size: tuple[int, int]) -> float:
        image, theirs = self._noise(size)
        if (ours := guess(image)).shape != theirs.shape:
            return np.inf
        return float(np.max(np.abs(ours - theirs).max(axis=(1, 2)) * np.abs(guess.deviation)) * 255)

    def _repeats(self, guess: ImageFormat) -> bool:
        sizes = list(_SIZES)
        if guess.resize:  # a margin of 3, modulo 4, shows which way the crop's start is rounded
            sizes.insert(1, (guess.resize[0], guess.resize[1] + (guess.shape[2] + 3 - guess.resize[1]) % 4))
        return all(self._error(guess, size) <= _TOLERANCE for size in sizes)

    def _geometries(self, black: Array, span: float) -> Iterator[dict[str, Any]]:
        """A wide picture shows whether the result's size varies, and a ramp how much is cropped."""
        if (wide := self._prepared(0, (_RAMP // 8, _RAMP))).shape != black.shape:
            longest = wide.shape[2] if wide.shape[2] < 8 * black.shape[2] else None
            yield {"keeps_whole": True}
            yield {"keeps_whole": True, "resize": black.shape[1:], "longest": longest}
            return
        resize = []
        for ramp, across in ((np.arange(_RAMP)[:, None, None], 1), (np.arange(_RAMP)[:, None], 0)):
            line = ((self._prepared(ramp) - black)[0] / span * 255).mean(across)
            slope = np.polyfit(np.arange(len(line)), line, 1)[0]
            resize.append(round(_RAMP / max(slope, _RAMP / len(line) / 4)))
        for error, squash, to_even in itertools.product((0, -1, 1), (False, True), (False, True)):
            yield {"resize": [size + error for size in resize], "squash": squash, "round_to_even": to_even}

    def _guesses(self) -> Iterator[ImageFormat]:
        """Plain colours show the levels and the order of channels."""
        black = self._prepared(0)
        if black.ndim != 3 or len(black) != self._channels:
            return
        middle = (slice(None), black.shape[1] // 2, black.shape[2] // 2)
        span = (self._prepared(255) - black)[middle]
        if not span.all():
            return
        order = np.rint((self._prepared([0, 100, 200]) - black)[middle] / span * 2.55).clip(0, 2).astype(int).tolist()
        levels = ((-black[middle] / span).tolist(), (1 / span).tolist(), order if self._channels == 3 else None)
        for geometry, resample in itertools.product(self._geometries(black, span[0]), FILTERS):
            yield ImageFormat(black.shape, *levels, resample=resample, **geometry)

    def measured(self) -> ImageFormat | None:
        found = next(filter(self._repeats, self._guesses()), None)
        if found and found.resample in resampling.FILTERS and self._error(found, _SIZES[0]) > _EXACT:
            as_pytorch = dataclasses.replace(found, rounds_as_pytorch=True)
            return as_pytorch if self._error(as_pytorch, _SIZES[0]) <= _EXACT else found
        return found


def _steps_of(processor: Any) -> str:
    names = [type(step).__name__ for step in getattr(processor, "transforms", ())]
    return ", ".join(name for name in names if name not in _USUAL_STEPS) or " ".join(str(processor).split())


def measure(shape: Sequence[int], processor: Processor) -> ImageFormat:
    """At the processor's own size. One that cannot be repeated gives a format that refuses pictures by its name."""
    try:
        own = _Probe(processor, shape[0]).measured()
    except (UnsupportedError, ValueError, RuntimeError):  # a processor that refuses plain pictures of these sizes
        own = None
    return own or ImageFormat(shape, is_known=False, unknown_steps=_steps_of(processor))


def format_to_train(shape: Sequence[int], processor: Processor | None = None) -> ImageFormat:
    """Every picture comes out in this shape."""
    if not takes_images(shape):
        raise InputError(f"The data are images, but the model takes samples of {list(shape)}. Give float arrays.")
    if processor is None:
        return ImageFormat(shape)
    if (own := measure(shape, processor)).keeps_whole:
        return ImageFormat(shape, is_known=False, unknown_steps=f"{_steps_of(processor)}, whose results vary in size")
    return own.at_size(*shape[1:])

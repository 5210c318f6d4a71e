"""Sound from files and arrays."""

import os
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from torchkiln._arrays import Array, view_of
from torchkiln._extras import need
from torchkiln.errors import FileError, InputError

_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")
_MOST_HOURS = 6
_MOST_CHANNELS = 8
_LEAST_RATE = 1000


def is_sound(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def _resampled(samples: Array, own_rate: int, rate: int) -> Array:
    if own_rate < _LEAST_RATE:
        raise InputError(f"The sound's rate is {own_rate}, but must be at least {_LEAST_RATE} samples a second.")
    if own_rate != rate and samples.size:
        samples = need("soxr", "Resampling sound").resample(samples, own_rate, rate)
    return samples


def read(path: Path, rate: int) -> Array:
    """One channel of float32, at `rate` samples a second."""
    soundfile = need("soundfile", "Reading sound")
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            if file.frames > _MOST_HOURS * 3600 * file.samplerate:
                raise FileError(f"'{path}' is longer than the limit of {_MOST_HOURS} hours.")
            samples: Array = file.read(dtype="float32", always_2d=True).mean(axis=1)
            own_rate = file.samplerate
    except (OSError, soundfile.SoundFileError) as error:
        reason = getattr(error, "strerror", None) or getattr(error, "error_string", error)
        raise FileError(f"Cannot read '{path}' as sound: {reason}") from None
    samples = _resampled(samples, own_rate, rate)
    if not samples.size or not np.isfinite(samples).all():
        raise FileError(f"'{path}' has no sound, or samples that are not finite.")
    return samples


def has_rate(value: Any) -> bool:
    """Whether it is samples with their rate, as soundfile, librosa and `datasets` give them."""
    if isinstance(value, Mapping):
        return "sampling_rate" in value
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Integral)


def _one_channel(given: Any) -> Array:
    samples = view_of(given, "The sound")
    if samples.dtype in (np.int16, np.int32):
        samples = samples / -float(np.iinfo(samples.dtype).min)
    if samples.dtype.kind != "f" or not (
        samples.ndim == 1 or (samples.ndim == 2 and min(samples.shape) <= _MOST_CHANNELS)
    ):
        raise InputError(
            f"A sound's array must be floats, int16 or int32, in up to {_MOST_CHANNELS} channels, but is "
            f"{samples.dtype}{list(samples.shape)}. Give several sounds as a list."
        )
    if not samples.size or not np.isfinite(samples).all():
        raise InputError("The sound is empty, or has samples that are not finite.")
    return (samples.mean(axis=int(np.argmin(samples.shape))) if samples.ndim == 2 else samples).astype(np.float32)


def samples_of(source: Any, own_rate: Any, rate: int) -> Array:
    """As `read`, also of an array. `own_rate` is for one that comes without its rate."""
    if isinstance(source, str | os.PathLike):
        return read(Path(source), rate)
    if has_rate(source):
        is_tuple = isinstance(source, tuple)
        source, own_rate = source if is_tuple else (source.get("array", source.get("raw")), source["sampling_rate"])
    samples = _one_channel(source)
    if not isinstance(own_rate, Integral):
        raise InputError(f"An array of sound needs its rate as a whole number, as in sampling_rate={rate}.")
    if not (samples := _resampled(samples, int(own_rate), rate)).size:
        raise InputError("The sound is too short to resample.")
    return samples

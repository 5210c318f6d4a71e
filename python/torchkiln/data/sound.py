"""Sound files."""

from pathlib import Path

import numpy as np

from torchkiln._arrays import Array
from torchkiln._extras import need
from torchkiln.errors import FileError

_SUFFIXES = (".wav", ".flac")
_MOST_HOURS = 6


def is_sound(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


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
    if own_rate != rate and samples.size:
        samples = need("soxr", "Resampling sound").resample(samples, own_rate, rate)
    if not samples.size or not np.isfinite(samples).all():
        raise FileError(f"'{path}' has no sound, or samples that are not finite.")
    return samples

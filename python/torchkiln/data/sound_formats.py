"""How a speech model's input is made from samples, in a form that a program can keep."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln import _metadata
from torchkiln._arrays import Array

_KEY = "sound format"
_FRAMES_AT_ONCE = 4096
# The least and the most of each size. Together they keep a window's spectrogram within some hundred megabytes.
_RANGES = {"rate": (1000, 384_000), "least_samples": (0, 2**22)}
_SPECTROGRAM_RANGES = {"fft_size": (2, 4096), "hop": (32, 4096), "least_samples": (4096, 2**22)}
_MOST_MEL_BINS = 512
# Below the loudest, in powers of ten.
_DYNAMIC_RANGE = 8


@dataclasses.dataclass(frozen=True)
class SoundFormat:
    """The samples themselves or, with `filters`, their log-mel spectrogram as Whisper scales it."""

    rate: int
    normalizes: bool = False
    # Shorter sound is padded with silence.
    least_samples: int = 0
    fft_size: int = 0
    hop: int = 0
    # For each mel bin, its first frequency and the weights from there on.
    filters: Sequence[tuple[int, Sequence[float]]] = ()
    # For a CTC model, the text of each class.
    labels: Sequence[str] = ()

    def _filter_bank(self) -> Array:
        bank = np.zeros((len(self.filters), self.fft_size // 2 + 1), np.float32)
        for row, (first, weights) in zip(bank, self.filters, strict=True):
            row[first : first + len(weights)] = weights
        return bank

    def _log_mel(self, samples: Array) -> Array:
        centred = np.pad(samples, self.fft_size // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(centred, self.fft_size)[:: self.hop][:-1]
        window, bank = np.hanning(self.fft_size + 1)[:-1], self._filter_bank()
        blocks = (frames[first : first + _FRAMES_AT_ONCE] for first in range(0, len(frames), _FRAMES_AT_ONCE))
        power = np.hstack([bank @ (np.abs(np.fft.rfft(block * window)) ** 2).astype(np.float32).T for block in blocks])
        level = np.log10(np.maximum(power, 1e-10))
        scaled: Array = (np.maximum(level, level.max() - _DYNAMIC_RANGE) + 4) / 4
        return scaled

    def batch(self, sounds: Sequence[Array]) -> tuple[Array, Array]:
        """The model's input with time last, and a mask over time."""
        length = max(self.least_samples, *map(len, sounds))
        if self.normalizes:
            sounds = [(samples - samples.mean()) / np.sqrt(samples.var() + 1e-7) for samples in sounds]
        rows = [np.pad(samples, (0, length - len(samples))) for samples in sounds]
        batch = np.stack([self._log_mel(row) if self.filters else row for row in rows]).astype(np.float32)
        times = np.arange(batch.shape[-1]) * (self.hop if self.filters else 1)
        return batch, (times < np.array([[len(samples)] for samples in sounds])).astype(np.int64)

    def transcript(self, logits: Array) -> str:
        """Greedy CTC decoding of one row's [frames, classes]."""
        best = logits.argmax(axis=-1)
        return " ".join("".join(self.labels[label] for label in best[np.diff(best, prepend=-1) != 0]).split())


def _span(weights: Array) -> tuple[int, list[float]]:
    return int((weights != 0).argmax()), np.trim_zeros(weights).tolist()


def of_extractor(extractor: Any) -> SoundFormat | None:
    """None if the `transformers` feature extractor does something else."""
    form = SoundFormat(extractor.sampling_rate, bool(getattr(extractor, "do_normalize", False)))
    if all(hasattr(extractor, name) for name in ("mel_filters", "n_fft", "hop_length", "n_samples")):
        filters = list(map(_span, np.asarray(extractor.mel_filters).T))
        form = SoundFormat(form.rate, False, extractor.n_samples, extractor.n_fft, extractor.hop_length, filters)
    noise = np.random.default_rng(0).standard_normal(min(form.rate, form.least_samples or form.rate), np.float32) / 10
    expected = extractor([noise], sampling_rate=form.rate, return_tensors="np")[extractor.model_input_names[0]]
    try:
        ours, _ = form.batch([noise])
    except ValueError:  # its filters are for another size of transform
        return None
    return form if ours.shape == expected.shape and np.allclose(ours, expected, atol=1e-3) else None


def as_metadata(form: SoundFormat | None) -> dict[str, str]:
    return {_KEY: json.dumps(dataclasses.asdict(form))} if form else {}


def from_metadata(metadata: Mapping[str, str]) -> SoundFormat | None:
    form: SoundFormat | None = _metadata.read(metadata, _KEY, SoundFormat)
    if form is None:
        return None
    for name, (least, most) in (_RANGES | (_SPECTROGRAM_RANGES if form.filters else {})).items():
        _metadata.require(least <= getattr(form, name) <= most, _KEY, f"'{name}' is outside {least} to {most}")
    _metadata.require(len(form.filters) <= _MOST_MEL_BINS, _KEY, f"it has over {_MOST_MEL_BINS} mel bins")
    for first, weights in form.filters:
        fits = 0 <= first <= form.fft_size // 2 + 1 - len(weights) and all(0 <= weight < 1e9 for weight in weights)
        _metadata.require(fits, _KEY, "a filter's frequencies or weights are out of range")
    return form

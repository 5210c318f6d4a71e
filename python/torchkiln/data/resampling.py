"""Resizes a picture of bytes as PyTorch does, whose weights are rounded more than Pillow's."""

from collections.abc import Callable

import numpy as np

from torchkiln._arrays import Array

_MOST_FRACTION_BITS = 22


def _cubic(x: Array) -> Array:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)


# Each filter's radius, and its weight at a distance within that.
FILTERS: dict[str, tuple[int, Callable[[Array], Array]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _cubic),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


def _with_rows(pixels: Array, count: int, resample: str) -> Array:
    if count == len(pixels):
        return pixels
    (radius, weight_at), scale = FILTERS[resample], len(pixels) / count
    stretch, centres = max(scale, 1), scale * (np.arange(count) + 0.5)
    starts = (centres - radius * stretch + 0.5).astype(int).clip(0)
    ends = (centres + radius * stretch + 0.5).astype(int).clip(max=len(pixels))
    taps = starts[:, None] + np.arange((ends - starts).max())
    distances = np.abs((taps - centres[:, None] + 0.5) / stretch)
    weights = np.where((taps < ends[:, None]) & (distances < radius), weight_at(distances), 0)
    weights /= weights.sum(axis=1, keepdims=True)
    # As many fraction bits as keep the largest weight within int16.
    bits = max(bits for bits in range(_MOST_FRACTION_BITS + 1) if 0.5 + weights.max() * 2**bits < 2**15)
    weights = np.trunc(weights * 2**bits + np.copysign(0.5, weights)) / 2**bits
    rows = np.ascontiguousarray(pixels).reshape(len(pixels), -1)
    result = np.empty((count, rows.shape[1]), np.uint8)
    for place, row, start, end in zip(result, weights, starts, ends, strict=True):
        place[:] = (np.einsum("i,ij->j", row[: end - start], rows[start:end]) + 0.5).clip(0, 255)
    return result.reshape(count, *pixels.shape[1:])


def resized(pixels: Array, height: int, width: int, resample: str) -> Array:
    """Of [height, width, channels], with antialiasing. The width comes first, and is rounded to bytes."""
    return _with_rows(_with_rows(pixels.swapaxes(0, 1), width, resample).swapaxes(0, 1), height, resample)

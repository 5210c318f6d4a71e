"""Labelled samples from an image folder or a .npz file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from torchkiln._arrays import Array
from torchkiln._extras import need
from torchkiln._stages import log
from torchkiln.data import folders, images, tensor_files
from torchkiln.data.image_formats import ImageFormat
from torchkiln.errors import FileError, InputError
from torchkiln.training.progress import Progress, silent

# More decoded images than this are read again in every epoch.
_MAX_KEPT_BYTES = 2 << 30
_SAMPLE_NAMES = ("x", "X", "images", "inputs", "data")
_LABEL_NAMES = ("y", "Y", "labels", "targets", "target")


@dataclass
class Data:
    """`samples` are the model's inputs as they stand, bytes as [count, height, width, channels], or image files."""

    samples: Array | list[Path]
    labels: Array
    classes: list[str] | None = None

    @property
    def holds_images(self) -> bool:
        return isinstance(self.samples, list) or (self.samples.dtype == np.uint8 and self.samples.ndim == 4)

    @property
    def sample_shape(self) -> tuple[int, ...] | None:
        """As a model would take it. Image files have no one size."""
        if isinstance(self.samples, list):
            return None
        shape = self.samples.shape
        return (min(shape[3], 3), *shape[1:3]) if self.holds_images else shape[1:]

    def subset(self, indices: Array) -> "Data":
        samples = [self.samples[i] for i in indices] if isinstance(self.samples, list) else self.samples[indices]
        return replace(self, samples=samples, labels=self.labels[indices])

    def numbered_as(self, classes: Sequence[str]) -> "Data":
        """With each folder's label taken from its place in `classes`."""
        if self.classes is None:
            return self
        if unknown := [name for name in self.classes if name not in classes]:
            known = ", ".join(classes[:10]) + ", ..." * (len(classes) > 10)
            raise InputError(f"The folder '{unknown[0]}' is not one of the model's classes: {known}.")
        return Data(self.samples, np.array([classes.index(name) for name in self.classes])[self.labels], list(classes))

    def reader(
        self, image_format: ImageFormat | None, dtype: str, progress: Progress = silent
    ) -> Callable[[Array], Array]:
        """From indices to a batch. Every image is read now, so that a bad one stops the run before it starts."""
        samples = self.samples
        if image_format is None or not self.holds_images:
            values = np.asarray(samples)
            if np.dtype(dtype).kind in "iub" and not np.array_equal(values.astype(dtype), values):
                raise InputError(f"The model takes {dtype}, but the samples hold other numbers.")
            return lambda indices: values[indices].astype(dtype, copy=False)
        channels, height, width = image_format.shape
        if not isinstance(samples, list) and samples.shape[1:] == (height, width, channels) and not image_format.crops:
            return lambda indices: image_format.normalize(samples[indices]).astype(dtype, copy=False)

        def fitted(index: int) -> Array:
            if isinstance(samples, list):
                return image_format.fit(images.open_image(samples[index], image_format.loader))
            pixels = samples[index]
            pillow = need("PIL.Image", "Resizing an image")
            return image_format.fit(pillow.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))

        kept: list[Array] = []
        with progress("Reading images", len(samples)) as advance:
            for index in range(len(samples)):
                image = fitted(index)
                if image.nbytes * index < _MAX_KEPT_BYTES:
                    kept.append(image)
                advance(1, "")
        return lambda indices: image_format.normalize(
            np.stack([kept[i] if i < len(kept) else fitted(i) for i in indices])
        ).astype(dtype, copy=False)


def _read_folder(folder: Path) -> Data:
    found: dict[str, list[Path]] = {}
    strays: list[Path] = []
    for path in folders.files_in(folder):
        top, *rest = path.relative_to(folder).parts
        (found.setdefault(top, []) if rest and images.is_image(path) else strays).append(path)
    if not found:
        raise FileError(f"'{folder}' has no images in class folders, as in {folder / 'cats' / 'tom.jpg'}.")
    if strays:
        log.warning("Leaving out %d files that are not images in a class folder, such as '%s'.", len(strays), strays[0])
    labels = np.repeat(np.arange(len(found)), [len(paths) for paths in found.values()])
    return Data([path for paths in found.values() for path in paths], labels, list(found))


def _as_data(path: Path, samples: Array, labels: Array) -> Data:
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    is_whole = labels.dtype.kind in "iub" or (labels.dtype.kind == "f" and bool((labels % 1 == 0).all()))
    if labels.ndim != 1 or not is_whole or samples.ndim < 2 or len(samples) != len(labels) or not len(labels):
        raise InputError(
            f"'{path}' must have one whole-number label for each sample, "
            f"but has samples of {list(samples.shape)} and {labels.dtype} labels of {list(labels.shape)}."
        )
    if samples.dtype.kind not in "iubf":
        raise InputError(f"The samples in '{path}' are {samples.dtype}, but must be numbers.")
    if samples.dtype.kind == "f" and not np.isfinite(samples).all():
        raise InputError(f"Sample {np.argwhere(~np.isfinite(samples))[0][0]} of '{path}' has a NaN or an infinity.")
    if samples.dtype == np.uint8 and samples.ndim in (3, 4):
        samples = samples[..., None] if samples.ndim == 3 else samples
        if samples.shape[3] not in (1, 3, 4):
            if samples.shape[1] not in (1, 3, 4):
                raise InputError(
                    f"The images in '{path}' are {list(samples.shape)}, with no axis of 1, 3 or 4 channels."
                )
            samples = samples.transpose(0, 2, 3, 1)
    return Data(samples, labels.astype(np.int64))


def _read_arrays(path: Path) -> tuple[Data, Data | None]:
    arrays = tensor_files.read_tensors(path)
    arrays = arrays if isinstance(arrays, dict) else {}

    def part(*forms: str) -> Data | None:
        for form in forms:
            x, y = (
                [form.format(n) for n in names if form.format(n) in arrays] for names in (_SAMPLE_NAMES, _LABEL_NAMES)
            )
            if x and y:
                return _as_data(path, arrays[x[0]], arrays[y[0]])
        return None

    if training := part("{}", "{}_train", "train_{}"):
        return training, part("{}_val", "val_{}", "{}_test", "test_{}")
    if len(arrays) != 2:
        raise InputError(f"'{path}' must hold samples 'x' and labels 'y', but has: {', '.join(arrays) or 'no names'}.")
    return _as_data(path, *sorted(arrays.values(), key=lambda array: -array.size)), None


def read_data(path: Path) -> tuple[Data, Data | None]:
    """The samples, and those that the same place sets aside for validation."""
    if not path.exists():
        raise FileError(f"Cannot open '{path}': there is no such file or folder.")
    if not path.is_dir():
        return _read_arrays(path)
    try:
        held = [path / name for name in ("val", "valid", "validation", "test") if (path / name).is_dir()]
        is_split = (path / "train").is_dir() and not any(map(images.is_image, (path / "train").iterdir()))
        if is_split:
            return _read_folder(path / "train"), _read_folder(held[0]) if held else None
        return _read_folder(path), None
    except OSError as error:
        raise FileError(f"Cannot read '{error.filename}': {error.strerror}.") from None

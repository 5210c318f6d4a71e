"""Train a classifier on an image folder or a .npz file."""

import argparse
import functools
import json
import time
from pathlib import Path
from typing import Any

import numpy as np

from torchkiln import _arrays, compiler
from torchkiln._stages import log
from torchkiln.cli import model_options, resuming, terminal, training_options
from torchkiln.data import image_formats
from torchkiln.errors import Error, FileError, InputError
from torchkiln.training import data_parallel, datasets
from torchkiln.training.datasets import Data
from torchkiln.training.epochs import Epochs, Samples
from torchkiln.training.trainer import Trainer

_BATCH_SIZE = 32
_HELD_OUT_SHARE = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_model_arguments(parser)
    parser.add_argument(
        "--data", required=True, type=Path, metavar="PATH", help="a folder for each class, or a .npz with x and y"
    )
    parser.add_argument(
        "--val", type=Path, metavar="PATH", help="validation data (default: the data's own, or a tenth of the data)"
    )
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FILE", help="the checkpoint to write")
    parser.add_argument(
        "--epochs", type=training_options.at_least(1), default=5, metavar="N", help="in all (default: 5)"
    )
    parser.add_argument("--batch-size", type=training_options.at_least(1), metavar="N", help=f"default: {_BATCH_SIZE}")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint in FILE, if there is one")
    training_options.add_arguments(parser)
    model_options.add_engine_arguments(parser)
    parser.set_defaults(precision=None)  # a checkpoint has its own


def _read(options: argparse.Namespace) -> tuple[Data, Data | None]:
    with terminal.working(f"Reading {options.data}"):
        data, held = datasets.read_data(options.data)
        held = datasets.read_data(options.val)[0] if options.val else held
    if data.classes is not None and len(data.classes) < 2:
        raise InputError(f"'{options.data}' has only the class folder '{data.classes[0]}'; a classifier needs two.")
    if held is not None or len(data.labels) < _HELD_OUT_SHARE:
        return data, held
    # Every tenth of a shuffle sorted by class, so that each class gives its share.
    order = np.random.default_rng(0).permutation(len(data.labels))
    order = order[np.argsort(data.labels[order], kind="stable")]
    chosen = np.arange(len(order)) % _HELD_OUT_SHARE == _HELD_OUT_SHARE - 1
    return data.subset(np.sort(order[~chosen])), data.subset(np.sort(order[chosen]))


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _open(options: argparse.Namespace, data: Data) -> tuple[Trainer, dict[str, Any]]:
    """The trainer, and how far it has come."""
    if not _has_content(options.output):
        if options.resume:
            log.warning("There is no '%s' to resume from, so training starts afresh.", options.output)
        return training_options.compile_trainer(options, data), resuming.fresh_progress(options)
    trainer = compiler.load(options.output, options.threads, winograd=options.winograd)
    if not isinstance(trainer, Trainer):
        raise FileError(f"'{options.output}' is a program for inference, so there is nothing to resume.")
    progress = resuming.saved_progress(trainer, options)
    resuming.apply_options(trainer, options, progress)
    return trainer, progress


def _not_finite(trainer: Trainer) -> set[str]:
    """The weights, buffers and moments that hold a NaN or an infinity."""
    moments = {f"{name} ({role})": value for (name, role), value in trainer._core.optimizer_state().items()}
    values = trainer._core.state_dict() | moments
    return {name for name, value in values.items() if not np.isfinite(_arrays.to_numpy(value)).all()}


def _check_labels(trainer: Trainer, data: Data) -> None:
    scores = trainer.signatures["predict"].outputs[0].shape if "predict" in trainer.signatures else ()
    count = scores[1] if len(scores) == 2 else None
    if isinstance(count, int) and len(wrong := data.labels[(data.labels < 0) | (data.labels >= count)]):
        raise InputError(
            f"The data have the label {wrong[0]}, but the model's classes are 0 to {count - 1}. "
            "--classes gives it a new head."
        )


def _prepare(trainer: Trainer, parts: list[Data], keeps_classes: bool) -> list[Samples]:
    if len(trainer.inputs) != 2:
        raise InputError(
            f"kiln train gives samples and labels, but the step takes: {', '.join(map(str, trainer.inputs))}."
        )
    spec = trainer.inputs[0]
    image_format, classes = image_formats.from_metadata(trainer.metadata)
    if image_format is None and parts[0].holds_images:
        shape = [size if isinstance(size, int) else None for size in spec.shape[1:]]
        image_format = image_formats.format_of((parts[0].sample_shape or ()) if None in shape else shape)  # type: ignore[arg-type]
    if parts[0].classes and not (classes and (keeps_classes or set(parts[0].classes) <= set(classes))):
        classes = parts[0].classes
    for key, value in image_formats.as_metadata(image_format, classes).items():
        trainer.set_metadata(key, value)
    if classes:
        parts = [part.numbered_as(classes) for part in parts]
    for part in parts:
        _check_labels(trainer, part)
    dtype, label_dtype = (given.dtype.replace("bfloat16", "float32") for given in trainer.inputs)
    return [
        Samples(part.reader(image_format, dtype, terminal.progress), part.labels.astype(label_dtype)) for part in parts
    ]


def _epochs(trainer: Trainer, processes: data_parallel.ProcessGroup, wanted: int, seed: int, count: int) -> Epochs:
    taken = trainer.inputs[0].shape[0] if trainer.inputs[0].shape else 1
    fixed = taken * processes.size if isinstance(taken, int) else None
    size = wanted or fixed or _BATCH_SIZE
    if fixed and size != fixed:
        raise InputError(f"--batch-size is {size}, but the model was captured for a batch of exactly {fixed}.")
    if min(size, count) < (fixed or processes.size):
        raise InputError(f"A step needs {fixed or processes.size} samples, but a batch would have {min(size, count)}.")
    return Epochs(
        trainer,
        processes,
        size,
        fixed is not None,
        seed,
        functools.partial(terminal.progress, shown=processes.rank == 0),
    )


def _train(options: argparse.Namespace, processes: data_parallel.ProcessGroup) -> None:
    say = terminal.say if processes.rank == 0 else lambda text: None
    data, held = _read(options)
    trainer, progress = _open(options, data)
    if held and "evaluate" not in trainer.signatures:
        log.warning("The model has no graph for evaluation mode, so there is no validation.")
        held = None
    training, *validation = _prepare(
        trainer, [data, held] if held else [data], keeps_classes=progress["batch size"] > 0
    )
    epochs = _epochs(
        trainer, processes, options.batch_size or progress["batch size"], progress["seed"], len(data.labels)
    )
    say(f"Training on {len(data.labels)} samples" + (f", validating on {len(held.labels)}" if held else ""))

    masks = _not_finite(trainer)

    def save(epoch: int, samples: int) -> None:
        if broken := _not_finite(trainer) - masks:
            raise Error(f"'{min(broken)}' is no longer finite, so no checkpoint is written. Try a lower --lr.")
        reached = progress | {"epochs": epoch, "samples": samples, "batch size": epochs.batch_size}
        trainer.set_metadata(resuming.PROGRESS_KEY, json.dumps(reached))
        if processes.rank == 0:
            trainer.save(options.output)

    for epoch in range(progress["epochs"], options.epochs):
        label, start = f"epoch {epoch + 1}/{options.epochs}", time.perf_counter()
        seen = progress["samples"] if epoch == progress["epochs"] else 0
        line = f"{label}: {epochs.train(training, epoch, seen, label, functools.partial(save, epoch))}"
        for score in map(epochs.validate, validation):
            if not np.isfinite(score.loss):
                raise Error(f"The validation loss became {score.loss} in epoch {epoch + 1}. Try a lower --lr.")
            line += f"; validation {score}"
        save(epoch + 1, 0)
        say(f"{line} ({time.perf_counter() - start:.1f} s)")
    if progress["epochs"] >= options.epochs:
        say(f"{options.output} has had {progress['epochs']} epochs already. Ask for more with --epochs.")
    else:
        size = terminal.size_text(options.output.stat().st_size) if processes.rank == 0 else ""
        say(f"Wrote {options.output} ({size})")


def execute(options: argparse.Namespace) -> None:
    training_options.refuse_inference_options(options)
    if _has_content(options.output) and not options.resume:
        raise FileError(f"'{options.output}' exists. Go on from it with --resume, or remove it, or choose another -o.")
    with data_parallel.launched_group() as processes:
        options.threads = options.threads or processes.threads
        _train(options, processes)

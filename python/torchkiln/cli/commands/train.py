"""Train a classifier on images, arrays or text, or tune a language model."""

import argparse
import functools
import json
import time
from pathlib import Path
from typing import Any

import numpy as np

from torchkiln import _arrays, compiler
from torchkiln._stages import log
from torchkiln.cli import (
    model_options,
    option_types,
    resuming,
    terminal,
    trainers,
    training_data,
    training_options,
)
from torchkiln.data import adapter_files
from torchkiln.errors import Error, FileError, InputError
from torchkiln.training import data_parallel, texts, token_batches
from torchkiln.training.datasets import Data
from torchkiln.training.epochs import Epochs
from torchkiln.training.trainer import Trainer

_BATCH_SIZE = 32
# A language model holds scores for every token.
_LANGUAGE_BATCH_SIZE = 4


def _column(option: str) -> tuple[str, str]:
    role, _, name = option.partition("=")
    if role not in texts.ROLES or not name:
        raise argparse.ArgumentTypeError(f"must be ROLE=NAME, where ROLE is one of {', '.join(texts.ROLES)}")
    return role, name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_model_arguments(parser)
    model_options.add_shape_argument(parser)
    parser.add_argument(
        "--precision",
        choices=("fp32", "bf16", "int8", "int4"),
        help="of the products; int8 and int4 are for frozen weights, as with --lora (default: fp32, or a checkpoint's)",
    )
    parser.add_argument(
        "--data",
        required=True,
        type=Path,
        metavar="PATH",
        help="a folder for each class, a .npz with x and y, or text in CSV or JSON Lines",
    )
    parser.add_argument(
        "--column", action="append", default=[], type=_column, metavar="ROLE=NAME", help="for text, as in label=stars"
    )
    model_options.add_encoding_argument(parser, "--data and --val")
    parser.add_argument(
        "--max-length",
        type=option_types.at_least(4),
        metavar="N",
        help=f"cut texts to this many tokens (default: {token_batches.USUAL_MAX_LENGTH})",
    )
    parser.add_argument(
        "--val", type=Path, metavar="PATH", help="validation data (default: the data's own, or a tenth of the data)"
    )
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FILE", help="the checkpoint to write")
    parser.add_argument("--save-adapter", type=Path, metavar="DIR", help="also write the adapter alone, for peft")
    parser.add_argument("--epochs", type=option_types.at_least(1), default=5, metavar="N", help="in all (default: 5)")
    parser.add_argument(
        "--batch-size",
        type=option_types.at_least(1),
        metavar="N",
        help=f"default: {_BATCH_SIZE}, or {_LANGUAGE_BATCH_SIZE} for a language model",
    )
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint in FILE, if there is one")
    training_options.add_arguments(parser)
    model_options.add_engine_arguments(parser)


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _open(options: argparse.Namespace, data: Data, checkpoint: Path | None) -> tuple[Trainer, dict[str, Any]]:
    """The trainer, and how far it has come."""
    if checkpoint is None:
        if options.resume:
            log.warning("There is no '%s' to resume from, so training starts afresh.", options.output)
        return trainers.compile_trainer(options, data), resuming.fresh_progress(options)
    trainer = compiler.load(checkpoint, options.threads, winograd=options.winograd)
    if not isinstance(trainer, Trainer):
        raise FileError(f"'{options.output}' is a program for inference, so there is nothing to resume.")
    progress = resuming.saved_progress(trainer, options)
    resuming.apply_options(trainer, options, progress)
    return trainer, progress


def _not_finite(trainer: Trainer) -> set[str]:
    """The weights, buffers and moments that hold a NaN or an infinity."""
    moments = {f"{name} ({role})": value for (name, role), value in trainer._core.optimizer_state().items()}
    values = trainer._core.state_dict(with_frozen=False) | moments
    return {name for name, value in values.items() if not np.isfinite(_arrays.to_numpy(value)).all()}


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
    data, held = training_data.read(options)
    if isinstance(data, texts.Texts) and data.classes:
        counts = np.bincount(data.labels, minlength=len(data.classes))
        rarest = [f"{data.classes[index]} ({counts[index]})" for index in np.argsort(counts, kind="stable")[:10]]
        say(f"{len(counts)} classes, the rarest first: {', '.join(rarest)}{', ...' * (len(counts) > len(rarest))}")
    with processes.first_file(options.output) as checkpoint:
        trainer, progress = _open(options, data, checkpoint)
    if held and "evaluate" not in trainer.signatures:
        log.warning("The model has no graph for evaluation mode, so there is no validation.")
        held = None
    if options.save_adapter and adapter_files.from_metadata(trainer.metadata) is None:
        raise InputError("--save-adapter needs --lora, or a model that has an adapter.")
    parts, batch_size = [data, held] if held else [data], options.batch_size or progress["batch size"]
    if isinstance(data, texts.Texts):
        training, *validation = training_data.text_samples_of(trainer, parts, options.max_length)
        batch_size = batch_size or (0 if data.classes else _LANGUAGE_BATCH_SIZE * processes.size)
    else:
        training, *validation = training_data.samples_of(trainer, parts, keeps_classes=progress["batch size"] > 0)
    epochs = _epochs(trainer, processes, batch_size, progress["seed"], len(training.labels))
    checked = "".join(f", validating on {len(part.labels)}" for part in validation)
    say(f"Training on {len(training.labels)} samples{checked}")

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
    if options.save_adapter and processes.rank == 0:
        trainer.save_adapter(options.save_adapter)
        say(f"Wrote {options.save_adapter}")


def execute(options: argparse.Namespace) -> None:
    if _has_content(options.output) and not options.resume:
        raise FileError(f"'{options.output}' exists. Go on from it with --resume, or remove it, or choose another -o.")
    with data_parallel.launched_group() as processes:
        options.threads = options.threads or processes.threads
        _train(options, processes)

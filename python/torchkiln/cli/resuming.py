"""The options of `kiln train` when it starts from a checkpoint. Each one given takes effect, or is refused."""

import argparse
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from torchkiln import _core, _metadata
from torchkiln.data import adapter_files
from torchkiln.errors import InputError
from torchkiln.training.optimizers import kind_of
from torchkiln.training.parameters import matches
from torchkiln.training.trainer import Trainer

PROGRESS_KEY = "progress"


def fresh_progress(options: argparse.Namespace) -> dict[str, Any]:
    names = {"model": PurePath(options.model).name, "task": options.task or ""}
    names["cache length"] = str(options.cache_length)
    return {"epochs": 0, "samples": 0, "seed": options.seed or 0, "batch size": 0, **names}


def progress_of(trainer: Trainer) -> dict[str, Any]:
    """Empty if it is not from `kiln train`."""
    saved: dict[str, Any] = _metadata.read(trainer.metadata, PROGRESS_KEY, Mapping[str, Any]) or {}
    return saved


def saved_progress(trainer: Trainer, options: argparse.Namespace) -> dict[str, Any]:
    fresh = fresh_progress(options)
    progress = fresh | progress_of(trainer)
    for key, value in progress.items():
        is_valid = key not in fresh or (type(value) is type(fresh[key]) and (isinstance(value, str) or value >= 0))
        _metadata.require(is_valid, PROGRESS_KEY, f"'{key}' is {value!r:.60}")
    return progress


def with_given_numbers(optimizer: _core.Optimizer, options: argparse.Namespace) -> _core.Optimizer:
    if options.momentum is not None and kind_of(optimizer) != "sgd":
        raise InputError("--momentum applies only with --optimizer sgd.")
    given = {"learning_rate": options.lr, "momentum": options.momentum, "weight_decay": options.weight_decay}
    groups = optimizer.groups
    for group in groups:
        for name, value in given.items():
            if value is not None:
                setattr(group, name, value)
    optimizer.groups = groups
    return optimizer


def _trains_only(trainer: Trainer, patterns: list[str]) -> bool:
    flags = trainer._core.requires_grad()
    return all(flag == any(matches(name, pattern) for pattern in patterns) for name, flag in flags.items())


def _takes_shapes(trainer: Trainer, options: argparse.Namespace) -> bool:
    """The batch's size comes from --batch-size, so it is left out."""
    by_name = {spec.name: spec for spec in trainer.inputs}
    for place, option in enumerate(options.shape):
        spec = by_name.get(option.name or [*by_name, ""][min(place, len(by_name))])
        if spec is None or len(spec.shape) != len(option.sizes):
            return False
        pairs = zip(spec.shape[1:], option.sizes[1:], strict=True)
        if any(isinstance(taken, int) and taken != given for taken, given in pairs):
            return False
    return True


def apply_options(trainer: Trainer, options: argparse.Namespace, progress: dict[str, Any]) -> None:
    optimizer = trainer._core.optimizer()
    scores = trainer.signatures["predict"].outputs[0].shape if "predict" in trainer.signatures else ()
    models = (progress["model"], options.output.name)
    adapter = adapter_files.from_metadata(trainer.metadata)
    agrees = {
        f"the model '{options.model}'": PurePath(options.model).name in models,
        "--optimizer": options.optimizer in (None, kind_of(optimizer)),
        "--seed": options.seed in (None, progress["seed"]),
        "--seeded": not options.seeded or "weights" in trainer.metadata,
        "--task": options.task in (None, progress["task"]),
        "--precision": options.precision in (None, trainer.metadata.get("kiln:precision", "fp32")),
        "--classes": options.classes in (None, *scores[1:2]),
        "--trainable": not options.trainable or _trains_only(trainer, options.trainable),
        "--cache-length": str(options.cache_length) in ("None", progress["cache length"]),
        "--lora": options.lora in (None, adapter and adapter.config.get("r")),
        "--shape": _takes_shapes(trainer, options),
    }
    if differing := [name for name, is_same in agrees.items() if not is_same]:
        raise InputError(
            f"'{options.output}' was not started with {differing[0]} as given, which --resume cannot change. "
            "Repeat the first command's, or start a new run with another -o."
        )
    if options.dump:
        raise InputError("--dump does not apply when resuming, since nothing is captured.")
    trainer._core.set_optimizer(with_given_numbers(optimizer, options))

"""The options of `kiln train` and `kiln compile --train` that say how to train."""

import argparse
import dataclasses
from typing import Any

from torchkiln.cli import model_options, option_types
from torchkiln.errors import InputError
from torchkiln.training.optimizers import Optimizer

_ARGUMENTS = ("classes", "trainable", "lora", "optimizer", "lr", "momentum", "weight_decay", "seed")


def add_arguments(parser: Any) -> None:
    parser.add_argument(
        "--classes", type=option_types.at_least(2), metavar="N", help="give the model a new head with N classes"
    )
    parser.add_argument(
        "--trainable",
        action="extend",
        type=lambda text: [pattern.strip() for pattern in text.split(",")],
        metavar="PATTERN",
        help="train only these parameters, as in 'fc.*', and freeze the BatchNorm statistics of the rest",
    )
    parser.add_argument(
        "--lora",
        type=option_types.at_least(1),
        metavar="RANK",
        help="freeze an hf: model, and train adapters on its linear layers",
    )
    parser.add_argument("--optimizer", choices=("adamw", "adam", "sgd"), help="default: adamw")
    parser.add_argument(
        "--lr",
        type=option_types.at_least(0, float),
        metavar="X",
        help="the learning rate (default: 0.001; on text 0.00005, or 0.0005 with adapters)",
    )
    parser.add_argument("--momentum", type=option_types.at_least(0, float), metavar="X", help="for sgd (default: 0.9)")
    parser.add_argument(
        "--weight-decay", type=option_types.at_least(0, float), metavar="X", help="default: 0.01 for adamw, else 0"
    )
    parser.add_argument(
        "--seed", type=option_types.at_least(0), metavar="N", help="for dropout and the data's order (default: 0)"
    )


def given_arguments(options: argparse.Namespace) -> list[str]:
    return [model_options.flag_of(name) for name in _ARGUMENTS if getattr(options, name) is not None]


def settings(options: argparse.Namespace, rate: float = Optimizer.lr) -> dict[str, Any]:
    """As keywords of `compile_training`."""
    kind: Any = options.optimizer or "adamw"
    if options.momentum is not None and kind != "sgd":
        raise InputError("--momentum applies only with --optimizer sgd.")
    chosen = {key: value for key in ("lr", "momentum", "weight_decay") if (value := getattr(options, key)) is not None}
    usual = Optimizer(kind, rate, momentum=0.9 * (kind == "sgd"))
    engine = model_options.engine_settings(options) | {"precision": options.precision or "fp32", "dump": options.dump}
    return engine | {"optimizer": dataclasses.replace(usual, **chosen), "seed": options.seed or 0}

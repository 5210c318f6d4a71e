"""The options that choose a model, and say how to compile it."""

import argparse
from pathlib import Path
from typing import Any

from torchkiln.cli import option_types
from torchkiln.errors import InputError
from torchkiln.precision import PRECISIONS

_ANY_MODEL = "a .pt2 or .kiln file, torchvision:NAME, timm:NAME, hf:OWNER/NAME[@REVISION], or file.py:Class"


def add_loading_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--task", metavar="NAME", help="for an hf: model, such as fill-mask (default: as its configuration says)"
    )
    parser.add_argument(
        "--seeded", action="store_true", help="give a torchvision:, timm: or hf: model seeded random weights"
    )


def add_shape_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        type=option_types.shape,
        metavar="[NAME=]SIZES[:DTYPE]",
        help="set an input, as in x=batch:1..64,3,224,224:float32",
    )


def add_method_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--method", default="forward", metavar="NAME", help="the method to use (default: forward)")


def add_cache_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache-length",
        type=int,
        metavar="N",
        help="the tokens that an hf: language model's KV cache holds (default: 2048, or the model's limit)",
    )


def add_encoding_argument(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument(
        "--encoding",
        type=option_types.encoding,
        metavar="NAME",
        help=f"of the text in {what} (default: Unicode, or else Windows-1252)",
    )


def add_precision_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32", help="of the weights (default: fp32)")
    parser.add_argument(
        "--calibration",
        action="extend",
        nargs="+",
        default=[],
        type=Path,
        metavar="PATH",
        help="for int8 or int4: tensor files, pictures, sounds, text with a sample on each line, or folders of them",
    )
    add_encoding_argument(parser, "--calibration")
    parser.add_argument(
        "--max-error",
        type=float,
        metavar="E",
        help="keep the most sensitive layers wider until the relative error on held-out --calibration is within E",
    )


def add_model_arguments(parser: argparse.ArgumentParser, kinds: str = _ANY_MODEL) -> None:
    parser.add_argument("model", metavar="MODEL", help=kinds)
    add_loading_arguments(parser)
    add_cache_argument(parser)
    parser.add_argument("--dump", type=Path, metavar="DIR", help="write the graph after each stage to this folder")


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=int, metavar="N", help="default: KILN_THREADS, or the cores that the process may use"
    )
    parser.add_argument(
        "--no-winograd",
        dest="winograd",
        action="store_false",
        help="keep a NaN from spreading to its neighbours; slower",
    )


def engine_settings(options: argparse.Namespace) -> dict[str, Any]:
    """Those that the command has."""
    return {name: getattr(options, name) for name in ("threads", "winograd", "low_memory") if name in options}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def refuse_for_captured(file: str, options: argparse.Namespace, *names: str) -> None:
    for name in names:
        if getattr(options, name) not in (None, []):
            raise InputError(
                f"'{file}' is already captured, so {flag_of(name)} cannot change it. "
                "Give that option with the model's name or its Python file."
            )


def check_precision(options: argparse.Namespace) -> None:
    if options.calibration and options.precision not in ("int8", "int4"):
        raise InputError("--calibration applies only with --precision int8 or int4.")
    if options.max_error is not None and not options.calibration:
        raise InputError("--max-error needs --precision int8 or int4, and --calibration to measure the error on.")

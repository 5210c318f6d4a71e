"""Describe a .kiln program or checkpoint, or a .pt2 or .pte file."""

import argparse
from pathlib import Path

from torchkiln import _core
from torchkiln.cli.inspecting import executorch, programs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a .kiln, .pt2 or .pte file")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON, with every tensor and all the metadata")
    form.add_argument("--graph", action="store_true", help="print the graph; of a checkpoint, that for inference")


def execute(options: argparse.Namespace) -> None:
    (executorch if _core.is_executorch_file(str(options.file)) else programs).execute(options)

"""`kiln inspect` for what the engine opens: a program, a checkpoint or a .pt2 file."""

import argparse
import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torchkiln import _metadata, compiler
from torchkiln._arrays import Array
from torchkiln.cli import resuming, terminal
from torchkiln.cli.inspecting import checkpoints
from torchkiln.cli.inspecting.summaries import counted, counts_text, tensor_lines
from torchkiln.errors import FileError
from torchkiln.program import Program
from torchkiln.signature import Signature
from torchkiln.specs import TensorSpec
from torchkiln.training.trainer import Trainer

# Of metadata, where a tokenizer takes megabytes.
_LONGEST_SHOWN = 400
_FIRST_ITEMS = 5


def _open(path: Path) -> Program | Trainer:
    with contextlib.suppress(FileError):  # another format, or a fault that compiling names
        opened: Program | Trainer = compiler.load(path, threads=1, low_memory=True, data_parallel=False)
        return opened
    return compiler.compile(path, threads=1, low_memory=True)


def _methods_facts(signatures: Mapping[str, Signature]) -> dict[str, Any]:
    return {
        name: {
            "inputs": list(map(dataclasses.asdict, signature.inputs)),
            "outputs": list(map(dataclasses.asdict, signature.outputs)),
            "operators": signature.operators,
        }
        for name, signature in signatures.items()
    }


def _signatures_of(program: Program) -> dict[str, Signature]:
    return {name: method.signature for name, method in program.methods.items()}


def _program_facts(program: Program) -> dict[str, Any]:
    return {
        "weight_bytes": program.weight_bytes,
        "precision": program.precision,
        "state": {name: list(value.shape) for name, value in program.state_dict().items()},
        "methods": _methods_facts(_signatures_of(program)),
    }


def _facts(path: Path, opened: Program | Trainer) -> dict[str, Any]:
    """A checkpoint is also described as the program that `kiln run` makes of it."""
    facts = {"file": str(path), "file_bytes": path.stat().st_size, "metadata": opened.metadata}
    if isinstance(opened, Program):
        return facts | _program_facts(opened)
    training = checkpoints.facts_of(opened) | {"methods": _methods_facts(opened.signatures)}
    return (
        facts | (_program_facts(opened.to_program()) if "predict" in opened.signatures else {}) | {"training": training}
    )


def _metadata_text(metadata: Mapping[str, str], key: str) -> str:
    if len(metadata[key]) <= _LONGEST_SHOWN:
        return metadata[key]
    with contextlib.suppress(FileError):  # it is no list of names
        names = _metadata.read(metadata, key, Sequence[str]) if metadata[key].startswith("[") else []
        if 0 < len(first := ", ".join(names[:_FIRST_ITEMS])) <= _LONGEST_SHOWN:
            return f"{first}, ... ({len(names):,} in all)"
    return terminal.size_text(len(metadata[key]))


def _show_metadata(metadata: Mapping[str, str]) -> None:
    for key, value in metadata.items():
        if value and key != resuming.PROGRESS_KEY and not key.startswith("kiln:precision"):
            terminal.say(f"{key}: {_metadata_text(metadata, key)}")


def _show_methods(signatures: Mapping[str, Signature]) -> None:
    for name, signature in signatures.items():
        terminal.say(f"\n{name}()")
        for role, specs in (("input ", signature.inputs), ("output", signature.outputs)):
            for line in tensor_lines(specs):
                terminal.say(f"  {role} {line}")
        terminal.say(f"  operators: {counts_text(signature.operators)}")


def _show_state(state: Mapping[str, Array]) -> None:
    size = terminal.size_text(sum(value.nbytes for value in state.values()))
    terminal.say(f"\nstate: {counted(len(state), 'tensor')}, {size}")
    largest_first = sorted(state.items(), key=lambda entry: -entry[1].nbytes)
    specs = [
        TensorSpec(name, value.dtype.name.replace("uint16", "bfloat16"), value.shape) for name, value in largest_first
    ]
    for line in tensor_lines(specs):
        terminal.say(f"  {line}")


def _show_program(heading: str, program: Program) -> None:
    terminal.say(f"{heading}, weights {terminal.size_text(program.weight_bytes)}")
    if program.precision != "fp32":
        terminal.say(f"{program.precision}: {program.precision_report or 'its error was not measured'}")
    _show_metadata(program.metadata)
    _show_methods(_signatures_of(program))
    if state := program._core.state_dict():
        _show_state(state)


def _show_checkpoint(heading: str, trainer: Trainer) -> None:
    precision = trainer.metadata.get("kiln:precision")
    terminal.say(f"{heading}, a training checkpoint{f' in {precision}' if precision else ''}")
    for line in checkpoints.lines_of(checkpoints.facts_of(trainer)):
        terminal.say(line)
    _show_metadata(trainer.metadata)
    _show_methods(trainer.signatures)


def execute(options: argparse.Namespace) -> None:
    with terminal.working(f"Reading {options.file}"):
        opened = _open(options.file)
    heading = f"{options.file}: {terminal.size_text(options.file.stat().st_size)}"
    if options.graph:
        terminal.say((opened if isinstance(opened, Program) else opened.to_program()).graph_text().rstrip())
    elif options.json:
        print(json.dumps(_facts(options.file, opened), indent=2))
    elif isinstance(opened, Program):
        _show_program(heading, opened)
    else:
        _show_checkpoint(heading, opened)

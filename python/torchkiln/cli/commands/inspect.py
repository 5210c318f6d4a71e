"""Describe a .kiln, .pt2 or .pte file."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from torchkiln import _core, compiler
from torchkiln.cli import terminal
from torchkiln.cli.commands import inspect_executorch
from torchkiln.program import Program

# Of metadata, where a tokenizer takes megabytes.
_LONGEST_SHOWN = 2000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--graph", action="store_true", help="print the graph")


def _facts(path: Path, program: Program) -> dict[str, Any]:
    return {
        "file": str(path),
        "file_bytes": path.stat().st_size,
        "weight_bytes": program.weight_bytes,
        "precision": program.precision,
        "metadata": program.metadata,
        "state": {name: list(value.shape) for name, value in program.state_dict().items()},
        "methods": {
            name: {
                "inputs": list(map(dataclasses.asdict, method.inputs)),
                "outputs": list(map(dataclasses.asdict, method.outputs)),
                "operators": method.signature.operators,
            }
            for name, method in program.methods.items()
        },
    }


def _show(facts: dict[str, Any], program: Program) -> None:
    terminal.say(
        f"{facts['file']}: {terminal.size_text(facts['file_bytes'])}, weights "
        f"{terminal.size_text(facts['weight_bytes'])}"
    )
    if program.precision != "fp32":
        terminal.say(f"{program.precision}: {program.precision_report or 'its error was not measured'}")
    for key, value in facts["metadata"].items():
        if not key.startswith("kiln:precision"):
            terminal.say(f"{key}: {value if len(value) <= _LONGEST_SHOWN else terminal.size_text(len(value))}")
    for name, method in program.methods.items():
        terminal.say(f"\n{name}()")
        for role, specs in (("input ", method.inputs), ("output", method.outputs)):
            for spec in specs:
                terminal.say(f"  {role} {spec}")
        counts = sorted(method.signature.operators.items(), key=lambda entry: -entry[1])
        terminal.say("  operators: " + (", ".join(f"{count} {operator}" for operator, count in counts) or "none"))
    if facts["state"]:
        terminal.say("\nstate")
    for name, shape in facts["state"].items():
        terminal.say(f"  {name} {shape}")


def execute(options: argparse.Namespace) -> None:
    if _core.is_executorch_file(str(options.file)):
        inspect_executorch.execute(options)
        return
    with terminal.working(f"Reading {options.file}"):
        program = compiler.compile(options.file)
    if options.graph:
        terminal.say(program.graph_text().rstrip())
    elif options.json:
        print(json.dumps(_facts(options.file, program), indent=2))
    else:
        _show(_facts(options.file, program), program)

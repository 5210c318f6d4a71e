"""`kiln inspect` for a .pte file. It only reads the file, so any delegate and any kernel will do."""

import argparse
import collections
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchkiln import _core
from torchkiln.cli import terminal
from torchkiln.cli.inspecting.summaries import counted, counts_text

_NAMES_PREFIX = "__et_training_fqn_"
_FIRST_NAMES = 4


def _delegated(method: Mapping[str, Any]) -> collections.Counter[str]:
    return sum((collections.Counter(delegate["operators"]) for delegate in method["delegates"]), collections.Counter())


def _delegated_share(method: Mapping[str, Any]) -> float | None:
    """Of the operators. It is unknown where a delegate's payload is opaque."""
    if any(delegate["operators"] is None for delegate in method["delegates"]):
        return None
    delegated = _delegated(method).total()
    return delegated / (delegated + sum(method["operators"].values())) if delegated else 0.0


def _facts(path: Path) -> dict[str, Any]:
    methods = {method.pop("name"): method for method in json.loads(_core.summarize_executorch(str(path)))}
    for name, method in methods.items():
        method["delegated_share"] = _delegated_share(method)
        names = methods.get(_NAMES_PREFIX + name, {"outputs": []})["outputs"]
        method["trained_parameters"] = [output.get("value") for output in names]
    return {"file": str(path), "file_bytes": path.stat().st_size, "methods": methods}


def _port_text(port: Mapping[str, Any]) -> str:
    if "value" in port:
        return repr(port["value"])
    shape = f" at most {port['shape']}" if port["dynamic"] else str(port["shape"])
    return f"{port['dtype']}{shape}" + ("" if port["planned"] else ", outside the memory plan")


def _show_method(name: str, method: Mapping[str, Any]) -> None:
    terminal.say(f"\n{name}()")
    trained = len(method["trained_parameters"])
    for role, ports in (("input ", method["inputs"]), ("output", method["outputs"][: -2 * trained or None])):
        for port in ports:
            terminal.say(f"  {role} {_port_text(port)}")
    if trained:
        terminal.say(f"  then {trained} gradients and {trained} parameters")
    terminal.say(f"  portable operators: {counts_text(method['operators'])}")
    if method["delegates"]:
        backends = collections.Counter(delegate["backend"] for delegate in method["delegates"])
        terminal.say(f"  partitions: {counts_text(backends)}")
    if _delegated(method):
        terminal.say(f"  delegated operators: {counts_text(_delegated(method))}")
    share = method["delegated_share"]
    terminal.say(f"  delegated share: {'unknown' if share is None else f'{share:.0%} of the operators'}")
    arenas = " + ".join(map(terminal.size_text, method["arena_bytes"])) or "none"
    terminal.say(f"  memory: planned {arenas}, constants {terminal.size_text(method['constant_bytes'])}")
    if state := [key for key in method["state"] if key not in method["trained_parameters"]]:
        names = ", ".join(state[:_FIRST_NAMES] + ["..."] * (len(state) > _FIRST_NAMES))
        terminal.say(f"  state: {counted(len(state), 'tensor')} ({names})")


def execute(options: argparse.Namespace) -> None:
    if options.graph:
        terminal.say(_core.list_executorch(str(options.file)).rstrip())
        return
    facts = _facts(options.file)
    if options.json:
        print(json.dumps(facts, indent=2))
        return
    terminal.say(f"{facts['file']}: ExecuTorch program, {terminal.size_text(facts['file_bytes'])}")
    for name, method in facts["methods"].items():
        if name.startswith("__et_training_"):
            continue
        if not method["inputs"] and method["outputs"] and all("value" in port for port in method["outputs"]):
            terminal.say(f"{name}() = {', '.join(map(_port_text, method['outputs']))}")
        else:
            _show_method(name, method)

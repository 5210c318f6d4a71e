"""LiteRT. A file runs in its interpreter, with a signature for each method."""

import argparse
import functools
import importlib
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from torchkiln import _core
from torchkiln._arrays import Array
from torchkiln._extras import need
from torchkiln.exporting.runners import check_inputs, failures_of, split_results

TAKES_OPTIMIZER = False
DRAWS_AS_KILN = True


def write(model: _core.Model, path: Path, dump: Path | None) -> None:
    _core.write_litert(model, os.fspath(path))


def add_arguments(group: argparse._ArgumentGroup) -> None:
    """It has no options."""


def _distinct(names: Iterable[str]) -> list[str]:
    """As the writer makes them."""
    taken: dict[str, None] = {}
    for name in names:
        choices = itertools.chain([name or "unnamed"], (f"{name}_{number}" for number in itertools.count(1)))
        taken[next(choice for choice in choices if choice not in taken)] = None
    return list(taken)


class LiteRtRunner:
    def __init__(self, path: Path, methods: Sequence[_core.MethodSpec], threads: int | None, optimize: bool) -> None:
        runtime = need("ai_edge_litert.interpreter", "Running a LiteRT file")
        kinds = runtime.OpResolverType
        # LiteRT depends on this package, but reads a bfloat16 result only once it is imported.
        self._bfloat16 = importlib.import_module("ml_dtypes").bfloat16
        self._specs = {spec.name: spec for spec in methods}
        with failures_of("LiteRT"):
            self._interpreter = runtime.Interpreter(
                os.fspath(path),
                num_threads=threads or len(os.sched_getaffinity(0)),
                experimental_op_resolver_type=kinds.AUTO if optimize else kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
            )
            self._signatures = {name: self._interpreter.get_signature_runner(name) for name in self._specs}

    def run(self, method: str, inputs: Sequence[Array]) -> list[Array]:
        spec = self._specs[method]
        check_inputs(spec, inputs)
        names = [port.name for port in spec.inputs]
        results = _distinct([*(port.name for port in spec.outputs), *(f"new.{names[i]}" for i in spec.changed_inputs)])
        with failures_of("LiteRT"):
            given = self._invoke(method, dict(zip(_distinct(names), inputs, strict=True)))
        return split_results(spec, inputs, [np.asarray(given[name]) for name in results])[0]

    def _invoke(self, method: str, inputs: dict[str, Array]) -> dict[str, Array]:
        signature = self._signatures[method]
        # By name, since NumPy has two types of 64-bit integers and LiteRT knows one.
        inputs = {name: a.view(self._bfloat16 if a.dtype == np.uint16 else a.dtype.name) for name, a in inputs.items()}
        try:
            results = signature(**inputs)
        except ValueError as error:
            if "Invalid tensor size" not in str(error):
                raise
            # The call is done, but the binding cannot read a result with no elements.
            read = functools.partial(self._interpreter.get_tensor, subgraph_index=list(self._specs).index(method))
            results = {
                name: read(port["index"]) if port["shape"].all() else np.empty(port["shape"], port["dtype"])
                for name, port in signature.get_output_details().items()
            }
        return {name: a.view(np.uint16) if a.dtype.name == "bfloat16" else a for name, a in results.items()}


def read_metadata(path: Path) -> dict[str, str]:
    schema = need("ai_edge_litert.schema_py_generated", "Running a LiteRT file")
    contents = np.memmap(path, mode="r")
    model, metadata = schema.Model.GetRootAs(contents.data), {}
    for note in map(model.Metadata, range(model.MetadataLength())):
        buffer = model.Buffers(note.Buffer())
        text = buffer.DataAsNumpy() if buffer.DataLength() else contents[buffer.Offset() :][: buffer.Size()]
        metadata[note.Name().decode()] = text.tobytes().decode(errors="replace")
    return metadata


def open_runner(
    path: Path, methods: Sequence[_core.MethodSpec], threads: int | None = None, *, optimize: bool = True
) -> LiteRtRunner:
    """Without `optimize`, LiteRT's own kernels run in place of XNNPACK's."""
    return LiteRtRunner(path, methods, threads, optimize)

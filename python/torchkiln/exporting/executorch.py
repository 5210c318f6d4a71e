"""ExecuTorch. A file runs in its stock runtime."""

import argparse
import contextlib
import functools
import gc
import json
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchkiln import _arrays, _core, structure
from torchkiln._arrays import Array
from torchkiln._extras import need
from torchkiln._files import replacing
from torchkiln._stages import Stages
from torchkiln.errors import FileError, InputError
from torchkiln.exporting.runners import check_inputs, failures_of

TAKES_OPTIMIZER = True
DRAWS_AS_KILN = True

_RUNTIME = "ExecuTorch"
# In a file for the stock LLM runner, Kiln's methods have these names.
_LLM_METHODS = {"decode": "forward", "decode_step": "forward", "forward": "forward_without_cache"}
_CACHED_TOKENS = "cache.tokens"
_METADATA_METHOD = "kiln_metadata"
_runners: "weakref.WeakSet[Runner]" = weakref.WeakSet()


def write(
    model: _core.Model,
    path: Path,
    dump: Path | None,
    *,
    delegate: str | None = "xnnpack",
    plan_inputs: bool = True,
    plan_outputs: bool = True,
) -> None:
    if delegate not in ("xnnpack", None):
        raise InputError(f"delegate is {delegate!r}, but must be 'xnnpack', or None for the portable kernels alone.")
    stages = Stages()

    def finished(stage: str, describe: Callable[[], str]) -> None:
        if dump:
            with replacing(dump.with_name(f"{dump.name}_{stage.replace(os.sep, '_')}.txt")) as file:
                file.write(describe().encode())
        stages.finished(stage)

    options = _core.ExecuTorchOptions(delegate is not None, bool(plan_inputs), bool(plan_outputs), finished)
    _core.write_executorch(model, os.fspath(path), options)
    stages.finished("file")


def add_arguments(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--no-delegate", dest="delegate", action="store_const", const=None, help="use only the portable kernels")
    add("--no-plan-inputs", dest="plan_inputs", action="store_false", help="leave the inputs out of the memory plan")
    add("--no-plan-outputs", dest="plan_outputs", action="store_false", help="leave the outputs out of it")


def _leaves(tree: structure.Tree) -> Iterator[structure.Tree]:
    if "items" not in tree:
        yield tree
    for item in tree.get("items", ()):
        yield from _leaves(item)


def _to_array(value: Any) -> Array:
    return _arrays.view_of(value, "A result") if _arrays.is_torch_tensor(value) else np.asarray(value)


class _Method:
    """The runtime also passes the arguments and results that are no tensors, and returns the parameters last."""

    def __init__(self, spec: _core.MethodSpec, loaded: Any) -> None:
        self.loaded = loaded
        nesting = json.loads(spec.structure)
        self._arguments = [leaf for argument in nesting["arguments"] for leaf in _leaves(argument["tree"])]
        results = list(_leaves(nesting["result"]))
        self._outputs = [place for place, leaf in enumerate(results) if not {"value", "real"} & set(leaf)]
        self._outputs += range(len(results), len(results) + spec.gradient_count)

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        tensors = [_arrays.to_torch(array if array.flags.writeable else array.copy()) for array in inputs]
        arguments = [
            tensors[leaf["complex"]] if "complex" in leaf else structure.build(leaf, tensors)
            for leaf in self._arguments
        ]
        with failures_of(_RUNTIME):
            results = self.loaded(arguments, clone_outputs=False)
        return [_to_array(results[place]).copy() for place in self._outputs]


@contextlib.contextmanager
def _runtime() -> Iterator[Any]:
    purpose = "Running a .pte file in ExecuTorch"
    need("torch", purpose)
    need("executorch.version", purpose)  # an older runtime may crash on the file
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that its interface may change
        with failures_of(_RUNTIME):
            runtime = need("executorch.extension.pybindings.portable_lib", purpose)
            need("executorch.kernels.quantized", purpose)  # which registers them
        yield runtime


def _method_names(program: Any) -> set[str]:
    return set(map(program.get_method_name, range(program.num_methods())))


def _choose_threads(runtime: Any, threads: int | None) -> None:
    """The runtime has one pool for the process, and the files that are already loaded would go on using an old one."""
    if threads is None or threads == runtime._threadpool_get_thread_count():
        return
    gc.collect()
    if _runners:
        raise InputError("ExecuTorch cannot change its number of threads while another .pte file is loaded.")
    runtime._unsafe_reset_threadpool(threads)


class Runner:
    def __init__(self, path: Path, methods: Sequence[_core.MethodSpec], threads: int | None) -> None:
        self._path = path
        with _runtime() as runtime, failures_of(_RUNTIME):
            _choose_threads(runtime, threads)
            self._program = runtime._load_program(os.fspath(path))
            self._specs = {spec.name: spec for spec in methods}
            is_for_llm_runner = "decode" in self._specs.keys() - _method_names(self._program)
            self._names = _LLM_METHODS if is_for_llm_runner else {}
            self._methods: dict[str, _Method] = {}
            # Each method packs its own copy of the weights, and generating needs only one.
            for name in ["decode"] if is_for_llm_runner else self._specs:
                self._method(name)
        _runners.add(self)

    def _method(self, name: str) -> _Method:
        stored = self._names.get(name, name)
        if stored not in self._methods:
            with failures_of(_RUNTIME):
                self._methods[stored] = _Method(self._specs[name], self._program.load_method(stored))
        return self._methods[stored]

    def run(self, method: str, inputs: Sequence[Array]) -> list[Array]:
        check_inputs(self._specs[method], inputs)
        if self._names and method == "cached_tokens":
            return [_to_array(self._method("decode").loaded.get_attribute(_CACHED_TOKENS)).copy()]
        if self._names.get(method) == "forward":
            inputs = [inputs[0], inputs[1].reshape(1)]
        return self._method(method)(inputs)

    def state(self) -> dict[str, Array]:
        return {
            name: _to_array(self._methods[summary["name"]].loaded.get_attribute(name)).copy()
            for summary in self._summaries
            for name in summary["state"]
        }

    @functools.cached_property
    def _summaries(self) -> Any:
        return json.loads(_core.summarize_executorch(os.fspath(self._path)))


def read_metadata(path: Path) -> dict[str, str]:
    with _runtime() as runtime:
        program = runtime._load_program(os.fspath(path))
        if _METADATA_METHOD not in _method_names(program):
            raise FileError(f"'{path}' is no language model that Kiln wrote. torchkiln.compile runs any .pte file.")
        return dict(json.loads(program.load_method(_METADATA_METHOD)([])[0]))


def open_runner(path: Path, methods: Sequence[_core.MethodSpec], threads: int | None = None) -> Runner:
    return Runner(path, methods, threads)

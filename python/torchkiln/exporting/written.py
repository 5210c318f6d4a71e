"""Writing one file from a source."""

import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchkiln import _core, defaults, models
from torchkiln._arrays import Array
from torchkiln._files import refuse_overwriting, replacing
from torchkiln._stages import Stages
from torchkiln.data import text
from torchkiln.data.preparation import TakesRawInputs
from torchkiln.errors import Error, FileError, InputError, UnsupportedError
from torchkiln.exporting import targets
from torchkiln.exporting.source import Source
from torchkiln.generation.external import ExternalProgram
from torchkiln.signature import Signature
from torchkiln.specs import TensorSpec

# In a file's metadata: its methods, and whether it has state.
_INTERFACE = "kiln:interface"


class LoadedFile(ExternalProgram, TakesRawInputs):
    """An exported file in its own runtime, called as the model is. Its `runner` also gives gradients and state."""

    def __init__(self, file: "ExportedFile", open_runner: Callable[[], targets.Runner]) -> None:
        super().__init__(file.methods, file.metadata, file.has_state)
        self._open_runner = open_runner
        self.runner = open_runner()
        given = defaults.from_metadata(self.metadata)
        self._signatures = {spec.name: Signature(spec, given) for spec in self.methods}

    def _inputs_to_prepare(self) -> Sequence[TensorSpec]:
        return self._signatures.get("forward", next(iter(self._signatures.values()))).inputs

    def run(self, method: str, inputs: list[Array]) -> list[Array]:
        """A call with one array for each flat input, which gives one for each flat output."""
        self.call_count += 1
        return self.runner.run(method, inputs)

    def reset_state(self) -> None:
        self.call_count += 1
        self.runner = self._open_runner()

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the method of that name, with the model's own arguments."""
        if method not in self._signatures:
            raise InputError(f"This file has no method '{method}'. It has: {', '.join(self._signatures)}.")
        return self._signatures[method].call(functools.partial(self.run, method), args, kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call("forward", *args, **kwargs)


@dataclass(frozen=True)
class ExportedFile(os.PathLike[str]):
    """What `torchkiln.export` wrote. It can stand for its path."""

    path: Path
    methods: Sequence[_core.MethodSpec]
    metadata: Mapping[str, str] = field(default_factory=dict, repr=False)
    has_state: bool = False

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def load(self, threads: int | None = None, **options: Any) -> LoadedFile:
        """Opens it in the runtime that it is for, with that runner's options."""
        target = targets.target_for(self.path.suffix)
        return LoadedFile(self, functools.partial(target.open_runner, self.path, self.methods, threads, **options))


def _method_from(entry: Mapping[str, Any]) -> _core.MethodSpec:
    def sizes(triples: Any) -> list[_core.DynamicSize]:
        return [_core.DynamicSize(*triple) for triple in triples]

    inputs, outputs = (
        [_core.TensorSpec(name, dtype, sizes(shape)) for name, dtype, shape in entry[side]]
        for side in ("inputs", "outputs")
    )
    changed, structure, gradients = entry["changed_inputs"], entry["structure"], entry["gradient_count"]
    return _core.MethodSpec(entry["name"], inputs, outputs, sizes(entry["sizes"]), changed, {}, structure, gradients)


def read_file(path: Path) -> ExportedFile:
    """What `write_file` gave when it wrote this one."""
    read_metadata = getattr(targets.target_for(path.suffix), "read_metadata", None)
    if read_metadata is None:
        raise UnsupportedError(f"Kiln opens a {path.suffix} file only through the result of torchkiln.export.")
    if not path.is_file():
        raise FileError(f"Cannot read '{path}': there is no such file.")
    try:
        metadata = read_metadata(path)
        if _INTERFACE not in metadata:
            raise FileError(
                f"'{path}' does not describe its methods. Give the file that torchkiln.export was asked to write."
            )
        interface = json.loads(metadata.pop(_INTERFACE))
        return ExportedFile(path, list(map(_method_from, interface["methods"])), metadata, bool(interface["has_state"]))
    except Error:
        raise
    except Exception as error:  # whatever the format's own reader raises
        raise FileError(f"'{path}' is damaged, or no {path.suffix} file: {error}") from error


def check_request(path: Path, has_optimizer: bool, options: dict[str, Any]) -> None:
    """Before the long work, not after it."""
    targets.check_options(path.suffix, options)
    if has_optimizer and not targets.target_for(path.suffix).TAKES_OPTIMIZER:
        raise UnsupportedError(f"A {path.suffix} file cannot hold an optimiser. Without one, it returns gradients.")
    if not path.resolve().parent.is_dir():
        raise FileError(f"Cannot write '{path}': its folder does not exist.")
    if path.is_dir():
        raise FileError(f"Cannot write '{path}': it is a folder.")


def write_file(source: Source, path: Path, dump: Path | None, options: dict[str, Any]) -> ExportedFile:
    """`dump` is a folder."""
    if models.is_file(source.original):
        refuse_overwriting(path, [Path(source.original)])
    if source.training and path.suffix.lower() == ".kiln":
        trainer = source.trainer()
        trainer.save(path)
        return ExportedFile(path, [spec for spec in trainer._core.methods() if spec.name == "step"])
    model = source.model
    stages = Stages(dump)
    if dump:
        with replacing(dump / f"{path.stem}_graph.txt") as file:
            file.write(model.graph_text().encode())
    targets.target_for(path.suffix).write(model, path, dump and dump / path.stem, **options)
    written = ExportedFile(path, model.methods(), _core.metadata_of(model), _core.has_state(model))
    decodes = any(spec.name == "decode" for spec in written.methods)
    if decodes and text.KEY in written.metadata and path.suffix.lower() != ".kiln":
        with replacing(path.with_suffix(".tokenizer.json")) as file:
            file.write(written.metadata[text.KEY].encode())
    stages.finished(f"write {path.suffix}")
    return written

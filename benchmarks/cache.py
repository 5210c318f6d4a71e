"""Captured, exported and quantised models, kept on disk so that timing them is quick."""

import ast
import contextlib
import functools
import hashlib
import importlib.metadata
import inspect
import json
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from benchmarks.worker import Failure, Worker

_PACKAGES = """
    torchkiln torch onnxruntime openvino ai-edge-litert executorch ncnn iree-base-compiler ctranslate2
    transformers peft timm torchvision torchao onnx onnxscript pnnx iree-turbine gguf numpy pillow scikit-image
""".split()  # noqa: SIM905
_MODEL_FILES = [f"model.{suffix}" for suffix in ("kiln", "onnx", "xml", "tflite", "pte", "gguf", "bin")]
_OUTCOME = "outcome.json"

_Arguments = ParamSpec("_Arguments")


@dataclass(frozen=True)
class Prepared:
    """What a recipe left. If it failed, so does any use of this, and so only the contenders that need it."""

    folder: Path

    @property
    def value(self) -> Any:
        outcome = json.loads((self.folder / _OUTCOME).read_text())
        if "failure" in outcome:
            raise Failure(*outcome["failure"])
        return outcome["value"]

    def checked_folder(self) -> Path:
        self.value  # noqa: B018 (it raises the recipe's failure)
        return self.folder

    def file(self, *names: str) -> Path:
        """The first of these that it has. By default the model, which may have other files beside it."""
        return next(path for name in names or _MODEL_FILES for path in self.checked_folder().rglob(name))


@functools.cache
def versions() -> dict[str, str]:
    """Of the packages that play a part, and are installed."""
    found = {}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def _digest(value: object) -> str:
    return hashlib.sha256(value if isinstance(value, bytes) else repr(value).encode()).hexdigest()[:16]


@functools.cache
def _environment() -> str:
    """Kiln counts by its contents, since installing it again changes the files' dates."""
    from torchkiln import _cache, _core

    files = [Path(_core.__file__), *sorted(Path(_cache.__file__).parent.rglob("*.py"))]
    return _digest([[_digest(file.read_bytes()) for file in files], versions(), sys.version, _cache.cpu_name()])


def _names_in(tree: ast.AST, scope: dict[str, Any]) -> Iterator[Any]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            yield scope.get(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            module = scope.get(node.value.id)
            if inspect.ismodule(module) and module.__name__.startswith(__package__):
                yield getattr(module, node.attr)


def _contents(value: Any, seen: set[Any]) -> Any:
    """For this package's own code, that is its syntax and the contents of all that it names."""
    if isinstance(value, dict | list | tuple):
        return [_contents(item, seen) for item in (value.items() if isinstance(value, dict) else value)]
    if isinstance(value, str | int | float | Prepared):
        return value
    if not (inspect.isfunction(value) or inspect.isclass(value)) or not value.__module__.startswith(__package__):
        return None
    if value in seen:
        return value.__name__
    seen.add(value)
    body = ast.Module(next(ast.iter_child_nodes(ast.parse(inspect.getsource(value)))).body, [])  # type: ignore[attr-defined]
    return ast.dump(body), _contents(list(_names_in(body, vars(sys.modules[value.__module__]))), seen)


def _identity(value: Any) -> Any:
    """What stays the same from one version of an entry to the next."""
    if isinstance(value, Prepared):
        return value.folder.parent.name
    return f"{value.__module__}.{value.__name__}" if callable(value) else value


class Cache:
    folder = Path("build/benchmark/cache")
    retries_failures = False


def _is_settled(outcome: Path) -> bool:
    """A failure may have taken long, so it is kept too. What was missing is quick to look for again."""
    if not outcome.exists():
        return False
    failure = json.loads(outcome.read_text()).get("failure")
    return not failure or (failure[0] == "failed" and not Cache.retries_failures)


def _run(recipe: Callable[..., Any], folder: Path, args: tuple[Any, ...]) -> dict[str, Any]:
    def steps() -> Iterator[Any]:
        yield recipe(folder, *args)

    with contextlib.closing(Worker(steps)) as worker:
        try:
            return {"value": worker.ask()}
        except Failure as failure:
            print(f"    {recipe.__name__} {failure.status}: {failure.note[:200]}")
            return {"failure": failure.args}


def recipe(write: Callable[Concatenate[Path, _Arguments], Any]) -> Callable[_Arguments, Prepared]:
    """Caches a function that fills a folder, and may return what JSON can hold. It runs in a process of its own.

    An entry is used again only with the same arguments, code, build of Kiln, package versions and CPU. One recipe does
    not call another: it takes the other's result as an argument.
    """

    @functools.wraps(write)
    def prepared(*args: Any) -> Prepared:
        slot = Cache.folder / f"{write.__name__}-{_digest([_identity(value) for value in (write, *args)])}"
        folder = slot / _digest([_contents([write, *args], set()), _environment()])
        if not _is_settled(folder / _OUTCOME):
            shutil.rmtree(slot, ignore_errors=True)
            folder.mkdir(parents=True)
            (folder / _OUTCOME).write_text(json.dumps(_run(write, folder, args)))
        return Prepared(folder)

    return prepared  # type: ignore[return-value]

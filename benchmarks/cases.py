"""PyTorch models with fixed inputs, and contenders made from the back ends of `kiln compare`."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import torch
import torchkiln
from torchkiln.backends import backend_named
from torchkiln.backends.artifact_cache import ArtifactCache
from torchkiln.backends.backend import Runner
from torchkiln.benchmark.case import Case, make_case

from benchmarks import runtimes, zoo
from benchmarks.cache import Prepared, recipe
from benchmarks.race import Contender, Trial, checked
from benchmarks.worker import Failure

# From a name to the module and its arguments.
Build = Callable[[str], tuple[Any, ...]]


def classifier(name: str) -> tuple[Any, ...]:
    return zoo.build(name), zoo.images(1)


def save_model(folder: Path, model: Any) -> None:
    torch.save(model, folder / "module.pt", pickle_module=cloudpickle)


def model_of(source: Prepared) -> Any:
    return torch.load(source.file("module.pt"), weights_only=False)


@recipe
def reference(folder: Path, build: Build, name: str, train: bool) -> None:
    """The module, its inputs and what eager gives for them."""
    torch.manual_seed(0)
    model, *args = build(name)
    if train:
        case = make_case(model.train(), torchkiln.Method((*args, torch.arange(len(args[0])))), True, "classify")
    else:
        case = make_case(model.eval(), torchkiln.Method(tuple(args)), False, None)
    save_model(folder, case.model)
    torch.save(dataclasses.replace(case, model=None), folder / "case.pt")  # type: ignore[arg-type]
    runtimes.save_example(folder / "example.npz", case.calls[0], case.expected[0][0])


def case_of(source: Prepared) -> Case:
    """Without its model."""
    case: Case = torch.load(source.file("case.pt"), weights_only=False)
    return case


@recipe
def compiled(folder: Path, source: Prepared) -> None:
    torchkiln.compile(model_of(source), case_of(source).calls[0], verify=False).save(folder / "model.kiln")


@recipe
def reduced(folder: Path, program: Prepared, precision: str) -> None:
    torchkiln.compile(program.file(), precision=precision).save(folder / "model.kiln")


@recipe
def exported(folder: Path, program: Prepared, suffix: str) -> None:
    torchkiln.export(program.file(), folder / f"model{suffix}")


def start(backend: str, source: Prepared, threads: int, model: Any, kept: Path | None = None) -> Runner:
    """A back end that finds its files in `kept` needs no model."""
    case, chosen = case_of(source), backend_named(backend)
    trains = case.learning_rate is not None
    if reason := chosen.why_not(trains):
        raise Failure("missing", reason)
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    folder, artifacts = Path(tempfile.mkdtemp()), ArtifactCache(kept, "") if kept else None
    job = torchkiln.Job(model, case.calls[0], threads, folder, case.learning_rate or 0, artifacts=artifacts)
    return (chosen.prepare_training if trains and chosen.prepare_training else chosen.prepare)(job)


@recipe
def converted(folder: Path, source: Prepared, backend: str, threads: int) -> None:
    """By that runtime's own exporter."""
    start(backend, source, threads, model_of(source), folder)


def _trial(run: Runner, source: Prepared) -> Trial:
    case = case_of(source)
    return checked(functools.partial(run, *case.calls[0]), case.expected[0][0])


def from_module(backend: str, source: Prepared, threads: int) -> Contender:
    """It starts from the module when the race does."""
    return lambda: _trial(start(backend, source, threads, model_of(source)), source)


def from_own_exporter(backend: str, source: Prepared, threads: int) -> Contender:
    files = converted(source, backend, threads)
    return lambda: _trial(start(backend, source, threads, None, files.checked_folder()), source)


def on_file(open_file: runtimes.Open, model: Prepared, source: Prepared, threads: int) -> Contender:
    return functools.partial(runtimes.on_example, open_file, model, source, threads)

"""Which runtime is fastest, and right, for a model."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchkiln._extras import need
from torchkiln.benchmark.report import Report
from torchkiln.benchmark.results import Row
from torchkiln.benchmark.settings import Settings, choose_backends, thread_count
from torchkiln.errors import InputError
from torchkiln.example import Method

__all__ = ["Report", "Row", "compare"]


def compare(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    backends: Sequence[str] | str | None = None,
    train: bool = False,
    loss: Callable[[Any, Any], Any] | str | None = None,
    threads: int | None = None,
    atol: float = 0.0,
    rtol: float | None = None,
    rounds: int = 7,
    timeout: float = 600.0,
    options: Mapping[str, Any] | None = None,
    keep: str | os.PathLike[str] | None = None,
    name: str | None = None,
    on_progress: Callable[[Report], None] | None = None,
) -> Report:
    """Runs a model on several back ends, each in its own process, checks each against PyTorch eager and times it.

    Args:
        model: An `nn.Module`, an `ExportedProgram` or a model's name.
        args, kwargs: The inputs to measure with.
        backends: Names, or "all". By default, all that are ready here and quick to prepare.
        train: Measures a step of plain SGD, with dropout off so that the results can be compared.
        loss: As for `torchkiln.compile_training`.
        threads: For every back end. By default, as for `torchkiln.compile`.
        atol, rtol: A result is right within `atol + rtol * max(abs(expected))`. `rtol` is 1e-4 by default, and more
            for a lower precision.
        rounds: How many turns each back end gets.
        timeout: The seconds that a back end may take to prepare, or over one turn.
        options: For the back ends, such as `trials` for `tvm_tuned`.
        keep: A folder where other runtimes' exported files are kept, and reused by a later comparison.
        name: What the report calls the model.
        on_progress: Is shown the report whenever a row changes.
    """
    need("torch", "Comparing runtimes")
    need("cloudpickle", "Comparing runtimes")
    from torchkiln.benchmark import process, runner
    from torchkiln.benchmark.case import make_case

    if loss is not None and not train:
        raise InputError("loss= needs train=True.")
    chosen = choose_backends(backends, train)
    threads, folder = thread_count(threads), None if keep is None else Path(keep)
    settings = Settings(threads, atol, rtol, rounds, timeout, dict(options or {}), folder)
    case = make_case(model, Method(args, kwargs), train, loss)
    label = name or (model if isinstance(model, str) else type(model).__name__)
    with contextlib.closing(process.Launcher(threads)) as launcher:
        return runner.measure(label, case, chosen, settings, launcher, on_progress or (lambda report: None))

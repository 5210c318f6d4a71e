"""What a comparison is asked to do."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchkiln import _core, _options
from torchkiln.backends import Backend, all_backends, backend_named
from torchkiln.benchmark.results import BASELINE
from torchkiln.errors import FileError, InputError


@dataclass(frozen=True)
class Settings:
    threads: int
    atol: float
    rtol: float | None
    rounds: int
    timeout: float
    options: Mapping[str, Any]
    keep: Path | None

    def __post_init__(self) -> None:
        if not (isinstance(self.rounds, int) and self.rounds >= 1 and 0 < self.timeout < math.inf):
            raise InputError("rounds must be a whole number above zero, and timeout a finite one.")
        if not (self.atol >= 0 and (self.rtol is None or self.rtol >= 0)):
            raise InputError("atol and rtol must not be below zero.")
        try:
            if self.keep:
                self.keep.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FileError(f"Cannot cache files in '{self.keep}': {error.strerror}.") from None


def thread_count(threads: int | None) -> int:
    _options.run_options(threads, True)
    return threads or _core.default_thread_count()


def choose_backends(names: Sequence[str] | str | None, train: bool) -> list[Backend]:
    """The baseline comes first, asked for or not."""
    if names is None:
        chosen = [backend for backend in all_backends() if not backend.is_slow and not backend.why_not(train)]
    elif names in ("all", ["all"]):
        chosen = all_backends()
    else:
        chosen = [backend_named(name.strip()) for name in (names.split(",") if isinstance(names, str) else names)]
    return list({backend.name: backend for backend in (backend_named(BASELINE), *chosen)}.values())

"""The `options=` of `torch.compile`."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchkiln import _core, _options, backends
from torchkiln._stages import log
from torchkiln.backends import Backend
from torchkiln.errors import BackendError, InputError, UnsupportedError

_said: set[str] = set()


@dataclass(frozen=True)
class Settings:
    freeze: bool = False
    strict: bool = False
    runtime: str = "kiln"
    # Those that runtime="fastest" chooses among.
    backends: Sequence[str] | None = None
    threads: int | None = None
    precision: str = "fp32"
    winograd: bool = True
    low_memory: bool = False
    cache: bool = True
    trials: int | None = None

    @classmethod
    def from_options(cls, options: Mapping[str, Any], mode: str | None) -> "Settings":
        known = [field.name for field in dataclasses.fields(cls)]
        if mode not in (None, "default"):
            raise InputError(f"mode={mode!r} is Inductor's. Kiln takes options=: {', '.join(known)}.")
        if unknown := [name for name in options if name not in known]:
            raise InputError(f"Kiln has no option '{unknown[0]}'. Its options are: {', '.join(known)}.")
        settings = cls(**options)
        _options.run_options(settings.threads, settings.winograd)
        _core.precision_named(str(settings.precision))
        if settings.precision != "fp32" and settings.runtime != "kiln":
            raise InputError("precision applies only to runtime='kiln'.")
        if settings.precision in ("int8", "int4") and not settings.freeze:
            raise InputError(f"precision={settings.precision!r} narrows constant weights, so it needs freeze.")
        if settings._foreign and (reason := settings._foreign.why_not()):
            raise BackendError(f"The runtime '{settings.runtime}' cannot run here: {reason}")
        return settings

    @property
    def _foreign(self) -> Backend | None:
        return None if self.runtime in ("kiln", "fastest") else backends.backend_named(self.runtime)

    @property
    def uses_gpu(self) -> bool:
        return self._foreign is not None and self._foreign.device == "cuda"

    @property
    def thread_count(self) -> int:
        return self.threads or int(torch.get_num_threads())

    def warn_once(self, text: str) -> None:
        if text not in _said:
            _said.add(text)
            log.warning("%s", text)

    def leave_to_pytorch(self, what: str) -> None:
        if self.strict:
            raise UnsupportedError(f"Kiln cannot run {what}. Without the option strict, PyTorch would.")
        self.warn_once(f"Kiln cannot run {what}, so PyTorch does.")

"""Narrower weights for a program, and the report of what that cost."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from torchkiln import _core
from torchkiln._arrays import Array
from torchkiln._stages import log
from torchkiln.data.calibration import Calibration
from torchkiln.errors import InputError
from torchkiln.example import Method
from torchkiln.signature import Signature

PRECISIONS = ("fp32", "bf16x3", "bf16", "fp16", "int8", "int4")
# What still counts as right, as a share of the largest result.
BFLOAT16X3_RTOL = 1e-3
BFLOAT16_RTOL = 5e-2
FLOAT16_RTOL = 1e-2
INT8_RTOL = 0.25
INT4_RTOL = 0.5


@dataclass(frozen=True)
class PrecisionReport:
    """How far a program's results were from float32's, on its calibration batches or else its example.

    Attributes:
        largest_error: The largest difference over the largest value, for the worst result.
        rms_error: The same in root mean squares.
        agreement: The share of the first result's rows whose largest element is the same one.
        batches: How many calls were compared.
        max_error: The accuracy budget, if there was one. The calls were then held out of calibration.
        wider_layers: The layers that it kept wider, the most sensitive first: each one's name and precision.
    """

    largest_error: float
    rms_error: float
    agreement: float
    batches: int
    max_error: float | None = None
    wider_layers: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        text = (
            f"results differ from float32's by {self.rms_error:.2%} (root mean square; at most "
            f"{self.largest_error:.2%} of the largest), and {self.agreement:.1%} of rows keep their top class, "
            f"on {self.batches} {'held-out ' * (self.max_error is not None)}batch{'es' * (self.batches != 1)}"
        )
        if self.max_error is None:
            return text
        wider = ", ".join(f"'{name}' ({precision})" for name, precision in self.wider_layers)
        return f"{text}; kept wider for max_error={self.max_error:g}: {wider or 'no layer'}"


def report_of(core: _core.Program) -> PrecisionReport | None:
    if (error := _core.precision_error_of(core)) is None:
        return None
    return PrecisionReport(
        error.largest, error.rms, error.agreement, error.batches, error.max_error, tuple(error.wider)
    )


def check(precision: Any, calibration: Any = None, max_error: Any = None) -> _core.Precision:
    named = _core.precision_named(str(precision))
    if calibration is not None and precision not in ("int8", "int4"):
        raise InputError(f"calibration applies only to precision='int8' and 'int4', but that is {precision!r}.")
    if max_error is not None and not (isinstance(max_error, Real) and 0 < float(max_error) < math.inf):
        raise InputError(f"max_error is {max_error!r}, but must be a number above zero, such as 0.01.")
    if max_error is not None and calibration is None:
        raise InputError("max_error needs precision='int8' or 'int4', and calibration batches to measure the error on.")
    return named


def _arrays_of(signature: Signature, batch: Any) -> list[Array]:
    if isinstance(batch, Method):
        args, kwargs = batch.args, batch.kwargs or {}
    else:
        args, kwargs = (None, batch) if isinstance(batch, Mapping) else (batch, {})
    args = () if args is None else args if isinstance(args, tuple | list) else (args,)
    return signature.run(lambda arrays: arrays, signature.flatten(args, kwargs))


def _calibration_arrays(core: _core.Program, signature: Signature, calibration: Any) -> list[list[Array]]:
    if isinstance(calibration, str | os.PathLike):
        calibration = [Path(calibration)]
    if hasattr(calibration, "shape") or isinstance(calibration, Mapping):
        calibration = [calibration]
    if not isinstance(calibration, Iterable):
        raise InputError(f"calibration must be an iterable of batches, but is a {type(calibration).__name__}.")
    batches = []
    for number, batch in enumerate(Calibration(core, signature).batches(calibration)):
        try:
            # Copies, since a loader may fill the same memory again.
            batches.append([array.copy() for array in _arrays_of(signature, batch)])
        except InputError as error:
            raise InputError(f"Calibration batch {number}: {error}") from None
    if not batches:
        raise InputError("calibration has no batches. Leave it out to do without.")
    return batches


def reduce(
    core: _core.Program,
    signature: Signature,
    precision: str,
    calibration: Any,
    example: Any,
    max_error: float | None,
    formats: Sequence[_core.ExportFormat] = (),
) -> _core.Program:
    """With `formats`, the error is that of files in those."""
    batches = [] if calibration is None else _calibration_arrays(core, signature, calibration)
    examples = [] if example is None else [_arrays_of(signature, example)]
    reduced = _core.reduce_precision(
        core, check(precision, calibration), signature.name, batches, examples, max_error, formats
    )
    if report := report_of(reduced):
        log.warning("At %s, %s.", precision, report)
    elif precision.startswith("int"):
        log.warning("The error of %s was not measured, since no inputs were given.", precision)
    return reduced

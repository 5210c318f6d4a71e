"""An iterator cannot be copied or put back, so one that the model holds is kept out of its reach during a trace."""

import types
from collections.abc import Iterator
from typing import Any, NoReturn

from torchkiln.capture.diagnosis import advice, present_line
from torchkiln.errors import CaptureError


class _Withheld:
    def __init__(self, path: str) -> None:
        self._path = path

    def __iter__(self) -> "_Withheld":
        return self

    def __next__(self, *_: Any) -> NoReturn:
        fix = advice("Keep the values in a buffer, and index it with a counter that is a buffer too.", present_line())
        raise CaptureError(f"The model advances the iterator '{self._path}', which a program cannot do.{fix}")

    send = __next__


def withheld(path: str, value: Any) -> Any:
    """One that has attributes shows its state in them."""
    if not isinstance(value, Iterator) or hasattr(value, "__dict__") or hasattr(value, "__slots__"):
        return value
    is_spent = isinstance(value, types.GeneratorType) and value.gi_frame is None
    return value if is_spent else _Withheld(path)

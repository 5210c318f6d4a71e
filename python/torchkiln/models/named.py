"""What opening a model by name gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torchkiln.errors import InputError
from torchkiln.example import Method


@dataclass
class NamedModel:
    name: str
    module: Any
    example: Method | None = None
    # For an image model: from a Pillow image to one input without its batch axis, and the names of its classes.
    preprocess: Callable[[Any], Any] | None = None
    classes: Sequence[str] | None = None

    def require_example(self) -> Method:
        if self.example is None:
            raise InputError(
                f"Kiln cannot tell what inputs '{self.name}' takes. Give example inputs, or --shape "
                "NAME=2,3:float32 for each."
            )
        return self.example

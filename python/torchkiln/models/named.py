"""What opening a model by name gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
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
    tokenizer: Any = None
    # What Kiln chose on the user's behalf.
    summary: str = ""
    metadata: Mapping[str, str] = field(default_factory=dict)
    # For a model that gives its own loss: example `labels`, and the input whose leading sizes they share.
    labels: tuple[Any, str] | None = None
    # For a language model: from the cache's length to the methods that `generate` uses.
    generation_methods: Callable[[int | None], dict[str, Method]] | None = None

    def require_example(self) -> Method:
        if self.example is None:
            raise InputError(
                f"Kiln cannot tell what inputs '{self.name}' takes. Give example inputs, or --shape "
                "NAME=2,3:float32 for each."
            )
        return self.example

    def example_or(self, given: Method) -> Method:
        """The model's own example stands in for whatever the caller left out."""
        if given.args is not None or given.kwargs is not None:
            return given
        own = self.require_example()
        return own if given.dynamic_shapes is None else Method(own.args, own.kwargs, given.dynamic_shapes)

    def methods_to_generate(self, cache_length: int | None) -> dict[str, Method]:
        if self.generation_methods is None and cache_length is not None:
            raise InputError(
                f"A cache length applies only to a Hugging Face language model, and '{self.name}' is none."
            )
        return self.generation_methods(cache_length) if self.generation_methods and cache_length != 0 else {}

"""What opening a model by name gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torchkiln.data import image_formats, image_probing, images, labels
from torchkiln.data.labels import Scoring
from torchkiln.errors import InputError
from torchkiln.example import Method

# The metadata that marks a program whose weights are not the model's.
SEEDED = {"weights": "seeded random, not pretrained"}


@dataclass
class NamedModel:
    name: str
    module: Any
    example: Method | None = None
    # For an image model: from a Pillow image to one input without its batch axis, and the names of its classes.
    preprocess: Callable[[Any], Any] | None = None
    classes: Sequence[str] | None = None
    scoring: Scoring = "softmax"
    tokenizer: Any = None
    # Of the hub's repository, if one was asked for.
    revision: str | None = None
    # The weights of a head that the checkpoint lacks, in a model opened for training.
    new_weights: Sequence[str] = ()
    # What Kiln chose on the user's behalf.
    summary: str = ""
    metadata: dict[str, str] = field(default_factory=dict)
    # For a model that gives its own loss: example `labels`, and the input whose leading sizes they share.
    labels: tuple[Any, str] | None = None
    # For a language model: from the cache's length, and `for_devices`, to the methods that `generate` uses.
    generation_methods: Callable[[int | None, bool], dict[str, Method]] | None = None

    def keep_formats(self, image_shape: Sequence[int] | None, loader: images.Loader) -> "NamedModel":
        """Adds to the metadata how it takes pictures, and what its results stand for."""
        form = None
        if self.preprocess and image_shape and image_formats.takes_images(image_shape):
            form = replace(image_probing.measure(tuple(image_shape), self.preprocess), loader=loader)
        self.metadata |= image_formats.as_metadata(form) | labels.as_metadata(self.classes, self.scoring)
        return self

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

    def methods_to_generate(self, cache_length: int | None, for_devices: bool = False) -> dict[str, Method]:
        """`for_devices`, the cache holds one text, and a prompt is read in small pieces."""
        if self.generation_methods is None and cache_length is not None:
            raise InputError(
                f"A cache length applies only to a Hugging Face language model, and '{self.name}' is none."
            )
        if self.generation_methods is None or cache_length == 0:
            return {}
        return self.generation_methods(cache_length, for_devices)

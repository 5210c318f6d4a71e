"""The case to measure for a model that was opened by name."""

from collections.abc import Sequence
from typing import Any

import torch

from torchkiln._torch_internals import pytree
from torchkiln.benchmark.case import Case, failing_in_pytorch, make_case
from torchkiln.capture.tracing import example_call
from torchkiln.example import Method
from torchkiln.models import examples
from torchkiln.models.named import NamedModel
from torchkiln.specs import ShapeOption
from torchkiln.training.classifiers import scores_of
from torchkiln.training.compiler import CLASSIFY


def _with_batch(tensor: Any, size: int) -> Any:
    """Repeats the samples. Real values are shifted each time round, so that no two are alike."""
    if tensor.dim() == 0 or len(tensor) == 0:
        return tensor
    shifts = tensor.is_floating_point() and tensor.dim() > 1
    return torch.cat([tensor.roll(7 * turn * shifts, -1) for turn in range(-(-size // len(tensor)))])[:size]


def _with_labels(named: NamedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Method, str | None]:
    """The example for training, and the loss if the model has none of its own."""
    with torch.no_grad(), failing_in_pytorch():
        scores = scores_of(named.module(*args, **kwargs))
    if isinstance(scores, torch.Tensor) and scores.dim() == 2:
        return Method((*args, torch.arange(len(scores)) % scores.shape[1]), kwargs), CLASSIFY
    if named.labels:
        labels, like = named.labels
        inputs = dict(zip(examples.parameters_of(named, "forward"), args, strict=False)) | kwargs
        kwargs = kwargs | {"labels": labels.new_zeros(inputs[like].shape[: labels.dim()])}
    return Method(args, kwargs), None


def case_for(named: NamedModel, shapes: Sequence[ShapeOption], batch_size: int | None, train: bool) -> Case:
    call = example_call(examples.example_for(named, "forward", shapes, {}))
    if batch_size:
        call = pytree.tree_map_only(torch.Tensor, lambda tensor: _with_batch(tensor, batch_size), call)
    if not train:
        return make_case(named.module, Method(*call), False, None)
    example, loss = _with_labels(named, *call)
    return make_case(named.module.train(), example, True, loss)

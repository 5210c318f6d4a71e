"""Fits a PyTorch classifier to a new task: its loss, a new head, and a frozen trunk."""

from collections.abc import Sequence
from typing import Any

import torch

from torchkiln.errors import InputError, UnsupportedError
from torchkiln.models.weights import seeded
from torchkiln.training.parameters import matches


def scores_of(results: Any) -> Any:
    """Some classifiers wrap their scores, or follow them with those of auxiliary heads."""
    results = getattr(results, "logits", results)
    return results[0] if isinstance(results, tuple | list) else results


def cross_entropy(results: Any, labels: Any) -> Any:
    return torch.nn.functional.cross_entropy(scores_of(results), labels)


def best_class(results: Any) -> Any:
    return scores_of(results).detach().argmax(1)


def _resized(head: Any, classes: int) -> Any:
    if isinstance(head, torch.nn.Linear):
        return torch.nn.Linear(head.in_features, classes, head.bias is not None, dtype=head.weight.dtype)
    window = head.kernel_size, head.stride, head.padding
    return torch.nn.Conv2d(head.in_channels, classes, *window, bias=head.bias is not None, dtype=head.weight.dtype)


def replace_head(model: Any, present: int, classes: int) -> list[str]:
    """Gives the model fresh last layers with `classes` scores in place of `present`. Returns their parameters."""
    before = set(model.parameters())
    heads = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d) and len(module.weight) == present and name
    ]
    with seeded():
        if hasattr(model, "reset_classifier"):
            model.reset_classifier(classes)
        elif heads:
            model.set_submodule(heads[-1][0], _resized(heads[-1][1], classes))
        else:
            raise UnsupportedError(f"The model has no layer that gives its {present} scores, so none can be replaced.")
    return [name for name, parameter in model.named_parameters() if parameter not in before]


def train_only(model: Any, patterns: Sequence[str]) -> None:
    """Freezes the parameters that no pattern matches, and the BatchNorm statistics beside them."""
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]

    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            tops = dict.fromkeys(f"{name.partition('.')[0]}.*" if "." in name else name for name in names)
            raise InputError(f"No parameter matches '{pattern}'. The model has: {', '.join(tops)}.")
    model.requires_grad_(False)
    for name in names:
        if any(matches(name, pattern) for pattern in patterns):
            model.get_parameter(name).requires_grad_(True)
    for name, module in model.named_modules():
        own = [f"{name}.{key}" for key in ("weight", "bias")]
        if getattr(module, "track_running_stats", False) and not any(matches(n, p) for n in own for p in patterns):
            module.eval()

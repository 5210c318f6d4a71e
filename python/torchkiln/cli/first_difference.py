"""Finds the first module whose result differs between Kiln and PyTorch."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torchkiln import compiler
from torchkiln.cli.check import as_numpy, relative_error
from torchkiln.errors import Error


class _EveryResult(torch.nn.Module):
    """Gives each module's results, in the order that the modules finish."""

    def __init__(self, model: Any, method: str) -> None:
        super().__init__()
        self.model = model
        self._method = method
        self.names: list[str] = []

    def forward(self, args: Any, kwargs: Any) -> list[Any]:
        found: list[tuple[str, Any]] = []

        def keep(name: str, results: Any) -> None:
            # Clones, since a later module may work in place.
            found.extend((name, leaf.clone()) for leaf in pytree.tree_leaves(results) if isinstance(leaf, torch.Tensor))

        hooks = [
            module.register_forward_hook(
                lambda module, _, results, name=name: keep(f"'{name}' ({type(module).__name__})", results)
            )
            for name, module in self.model.named_modules()
            if name
        ]
        try:
            keep("the model's own code", getattr(self.model, self._method)(*args, **kwargs))
        finally:
            for hook in hooks:
                hook.remove()
        if not torch.compiler.is_exporting():
            self.names = [name for name, _ in found]
        return [tensor for _, tensor in found]


def first_difference(model: Any, method: str, call: Sequence[Any], tolerance: float, threads: int) -> str:
    """A sentence to add to the report of a wrong result."""
    exposed = _EveryResult(copy.deepcopy(model), method)
    try:
        got = compiler.compile(exposed, tuple(call), threads=threads)(*copy.deepcopy(call))
    except Error:
        return "The modules' own results could not be captured to find where it starts."
    with torch.no_grad():
        expected = exposed(*copy.deepcopy(call))
    for name, ours, theirs in zip(exposed.names, got, expected, strict=False):
        if not (error := relative_error(as_numpy(ours), as_numpy(theirs))) <= tolerance:
            return f"The first result to differ is that of {name}, by {error:.2g}."
    return "Each module's result is right when all are kept, so the cause lies in fusion, state or dynamic sizes."

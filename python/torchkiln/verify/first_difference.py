"""Finds the first module whose result differs between Kiln and PyTorch."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from torchkiln import _core, _options
from torchkiln._torch_internals import pytree
from torchkiln.capture.audit import Audit
from torchkiln.capture.eager import EagerCall, evaluating, returning_no_cache
from torchkiln.capture.recorder import Recorder, preserving
from torchkiln.capture.tracing import trace
from torchkiln.capture.wrappers import WRAPPED, MethodOf
from torchkiln.errors import Error
from torchkiln.example import Method
from torchkiln.program import Program
from torchkiln.verify.comparison import relative_error


class _EveryResult(torch.nn.Module):
    """Gives each module's results by name, in the order that the modules finish."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.add_module(WRAPPED, model)

    def forward(self, args: Any, kwargs: Any) -> dict[str, Any]:
        model = getattr(self, WRAPPED)
        found: dict[str, Any] = {}

        def keep(name: str, results: Any) -> None:
            for leaf in pytree.tree_leaves(results):
                if isinstance(leaf, torch.Tensor):
                    found[f"{len(found)}:{name}"] = leaf.clone()  # a later module may work in place

        with contextlib.ExitStack() as hooks:
            for path, module in model.named_modules():
                if name := ".".join(part for part in path.split(".") if part != WRAPPED):
                    label = f"'{name}' ({type(module).__name__})"
                    hooks.enter_context(module.register_forward_hook(lambda _, __, y, label=label: keep(label, y)))
            keep("the model's own code", model(*args, **kwargs))
        return found


def first_difference_in(call: EagerCall, tolerance: float, threads: int | None = None) -> str:
    """A sentence to add to the report of a wrong result."""
    exposed = dataclasses.replace(call, model=_EveryResult(call.model), example=(call.example, {}))
    options = _core.CompileOptions(_options.run_options(threads, winograd=True))
    recorder = Recorder()
    try:
        with (
            evaluating(call.model) if call.in_evaluation_mode else contextlib.nullcontext(),
            returning_no_cache(call.model, call.example),
        ):
            example = Method(call.example)
            methods = Audit(for_training=False).run(lambda audit: [trace("forward", exposed.model, example, audit)])
        program = Program(_core.compile(methods, options))
        got = [program(*exposed.arguments()[0]) for _ in range(2)]
    except Error:
        return "The modules' own results could not be captured to find where it starts."
    with preserving([exposed.model], recorder), returning_no_cache(call.model, call.example):
        for results in got:
            expected = exposed.run(exposed.arguments(), recorder)
            for key, theirs in expected.items():
                if (
                    not recorder.is_arbitrary(theirs)
                    and (error := relative_error(results.get(key), theirs)) > tolerance
                ):
                    return f"The first result to differ is that of {key.partition(':')[2]}, by {error:.2g}."
    return "Each module's result is right when all are kept, so the cause lies in fusion, state or dynamic sizes."


def first_difference(model: Any, method: str, call: Sequence[Any], tolerance: float, threads: int) -> str:
    return first_difference_in(EagerCall(method, MethodOf(model, method), (call[0], call[1])), tolerance, threads)

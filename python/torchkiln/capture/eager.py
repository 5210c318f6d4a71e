"""The example call of a captured method, as PyTorch itself runs it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchkiln._extras import is_transformer
from torchkiln._torch_internals import compile_lock, pytree
from torchkiln.capture.diagnosis import Change, find_change
from torchkiln.capture.dynamic import Call
from torchkiln.capture.fake_quantizers import ranges_fixed
from torchkiln.capture.recorder import Recorder, preserving
from torchkiln.capture.wrappers import WRAPPED
from torchkiln.errors import InputError

# Tracing changes the model and much of the process. With torch.compile's own lock, neither can deadlock the other.
one_at_a_time = compile_lock


def own_copy(value: Any) -> Any:
    """With the same strides, since they decide whether `contiguous` and `reshape` copy."""
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy(order="K"))
    if not isinstance(value, torch.Tensor):
        return value
    if not value.is_cpu:
        raise InputError(f"An example input is on '{value.device}'. Move the model and its inputs to the CPU.")
    if value.layout is not torch.strided or value.is_nested or value.is_contiguous() or 0 in value.stride():
        return value.detach().clone(memory_format=torch.contiguous_format)
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype).copy_(value.detach())


@contextlib.contextmanager
def returning_no_cache(model: Any, call: Call) -> Iterator[None]:
    """By default a `transformers` model also returns a new KV cache, which is no tensor and which export refuses."""
    inner = getattr(model, WRAPPED, model)
    is_given_one = any(type(value).__name__.endswith("Cache") for value in (*call[0], *call[1].values()))
    modules = inner.modules() if is_transformer(inner) and not is_given_one else ()
    configs = [m.config for m in modules if is_transformer(m) and getattr(m.config, "use_cache", False)]
    try:
        for config in configs:
            config.use_cache = False
        yield
    finally:
        for config in configs:
            config.use_cache = True


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        with ranges_fixed(model):
            model.eval()
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@dataclass(frozen=True)
class EagerCall:
    name: str
    model: torch.nn.Module
    example: Call
    needs_gradients: bool = False
    in_evaluation_mode: bool = False
    other_examples: tuple[Call, ...] = ()  # one for each further path through the model's branches on sizes

    def arguments(self) -> Call:
        call: Call = pytree.tree_map(own_copy, self.example)
        return call

    def first_change(self, probe: Callable[[], Any]) -> Change | None:
        """Where in a run `probe` first gives something else. The model is left as it was."""
        recorder, arguments = Recorder(), self.arguments()
        with preserving([self.model], recorder):
            return find_change(probe, lambda: self.run(arguments, recorder))

    def run(self, call: Call, recorder: Recorder) -> Any:
        with (
            evaluating(self.model) if self.in_evaluation_mode else contextlib.nullcontext(),
            returning_no_cache(self.model, call),
            torch.inference_mode(False),
            torch.set_grad_enabled(self.needs_gradients),
            torch.compiler.set_stance("force_eager"),
            torch.overrides.BaseTorchFunctionMode(),  # turns nn.Transformer's fast path off, in this thread alone
            recorder,
        ):
            return self.model(*call[0], **call[1])

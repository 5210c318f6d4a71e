"""A float32 model whose large weights stay in the 16 bits of its checkpoint, and are widened only as they are read.

It gives the float32 model's results in half the memory. In a graph the widening is a `dequantize`, which is not folded.
"""

import contextlib
import threading
from collections.abc import Collection, Iterator
from typing import Any

import torch
import transformers
from torch.nn.utils import parametrize

_HALVES = (torch.bfloat16, torch.float16)
_LAYERS = (torch.nn.Linear, torch.nn.Embedding, transformers.Conv1D)

torch.library.define("kiln::widen", "(Tensor self) -> Tensor")
torch.library.impl("kiln::widen", "CompositeExplicitAutograd", torch.Tensor.float)


class _Widen(torch.nn.Module):
    def forward(self, weight: Any) -> Any:
        return torch.ops.kiln.widen(weight)


def _is_large(module: Any, weight: Any) -> bool:
    is_experts = hasattr(module, "_apply_gate")
    return bool(weight.dim() == 3 if is_experts else weight.dim() == 2 and isinstance(module, _LAYERS))


@contextlib.contextmanager
def built_narrow(dtype: Any) -> Iterator[None]:
    """`from_pretrained` reads each weight in the dtype that the model was built with."""
    thread = threading.get_ident()

    def narrowed(module: Any, name: str, weight: Any) -> Any:
        if threading.get_ident() == thread and dtype in _HALVES and weight.is_meta and _is_large(module, weight):
            return torch.nn.Parameter(weight.to(dtype)) if weight.dtype is torch.float32 else None
        return None

    with torch.nn.modules.module.register_module_parameter_registration_hook(narrowed):
        yield


def widen_when_read(model: Any, missing: Collection[str]) -> None:
    """`missing` are weights that the checkpoint lacks, which must keep their names."""
    places = [
        (module, name, weight, f"{path}.{name}".removeprefix("."))
        for path, module in model.named_modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.dtype in _HALVES
    ]
    for module, _, weight, path in places:
        if path in missing or not _is_large(module, weight):
            weight.data = weight.data.float()
    for module, name, weight, _ in places:
        if weight.dtype in _HALVES:
            parametrize.register_parametrization(module.requires_grad_(False), name, _Widen(), unsafe=True)
    for module in model.modules() if places else ():
        if isinstance(module, transformers.PreTrainedModel):  # whose `dtype` is that of its first parameter
            module.register_parameter("kiln_dtype", torch.nn.Parameter(torch.zeros(1), requires_grad=False))

"""timm's "same" padding in whole numbers, so that a dynamic size cancels out of the padded layer's own.

The library's form names the size three times, and so the expressions grow threefold with each layer.
"""

import contextlib
import sys
from typing import Any

import torch

from torchkiln.capture.patching import replaced


def _same_padding(x: Any, kernel_size: int, stride: int, dilation: int) -> Any:
    span = (kernel_size - 1) * dilation + 1
    padding = (x + stride - 1) // stride * stride - stride + span - x
    if isinstance(padding, torch.Tensor):
        return padding.clamp(min=0)
    return padding if span >= stride else torch.sym_max(padding, 0)


def same_padding_stand_in() -> contextlib.AbstractContextManager[Any]:
    library = sys.modules.get("timm.layers.padding")
    return contextlib.nullcontext() if library is None else replaced(library.get_same_padding, _same_padding)

"""Functions that take the place of some in `transformers` while a model is captured.

The library's models share these functions by name. Its own versions loop in Python over tokens or experts, or branch on
the length, either of which would fix the graph to the example. Verification compares with the library's own.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

from torchkiln.capture import scans

_SDPA = "transformers.integrations.sdpa_attention"


def _causal_convolution(
    conv: Any, x: Any, cache: Any, layer_idx: int, activation: Any = None, state_idx: int = 0, **options: Any
) -> Any:
    dilation, (size,) = options.get("dilation", 1), conv.kernel_size
    if cache is None:
        padded = F.pad(x, ((size - 1) * dilation, 0))
    else:
        past = cache.get_conv_state(layer_idx, state_idx=state_idx)
        joined = cache.update_conv_state(x, layer_idx, state_idx=state_idx, conv_kernel_size=size)
        padded = F.pad(x, (size - 1, 0)) if past is None else joined[..., past.shape[-1] - (size - 1) * dilation :]
    y = F.conv1d(padded.to(conv.weight.dtype), conv.weight, conv.bias, dilation=dilation, groups=x.shape[1])
    return (y if activation is None else sys.modules["transformers.activations"].ACT2FN[activation](y)).to(x.dtype)


def _recurrent_mask(config: Any, inputs_embeds: Any, attention_mask: Any, *_: Any, **__: Any) -> Any:
    if attention_mask is None or attention_mask.ndim != 2:
        return None
    order = torch.arange(inputs_embeds.shape[1])
    mask = attention_mask.index_select(1, order + (attention_mask.shape[1] - inputs_embeds.shape[1]))
    return mask.masked_fill(order.sum() == 0, 1)  # the library masks no lone token


_RECURRENT = {
    "causal_conv1d_forward": _causal_convolution,
    "create_recurrent_attention_mask": _recurrent_mask,
    "mamba_scan_forward": scans.mamba,
    "mamba2_scan_forward": scans.mamba2,
    "torch_chunk_gated_delta_rule": scans.gated_delta_rule,
}


def _chosen_linear(x: Any, weight: Any, bias: Any = None, is_transposed: bool = False) -> Any:
    """Each row by its own expert's weight, in the form that the engine runs without gathering them."""
    y = (x.unsqueeze(1) @ (weight if is_transposed else weight.transpose(1, 2))).squeeze(1)
    return y if bias is None else y + bias


def _attention(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *rest: Any, **options: Any) -> Any:
    """With a mask, the library's tests for a lone query change nothing, but each would cost one more trace."""
    library = sys.modules[_SDPA]
    if attention_mask is None or rest or any(options.get(name) is not None for name in ("position_bias", "softcap")):
        return library.sdpa_attention_forward(module, query, key, value, attention_mask, *rest, **options)
    key, value = (library.repeat_kv(each, getattr(module, "num_key_value_groups", 1)) for each in (key, value))
    dropout, scale = options.get("dropout", 0.0), options.get("scaling")
    y = F.scaled_dot_product_attention(query, key, value, attention_mask, dropout, scale=scale)
    return y.transpose(1, 2).contiguous(), None


def _library_modules(model: Any) -> list[Any]:
    names = {kind.__module__ for layer in set(map(type, model.modules())) for kind in layer.__mro__}
    return [sys.modules[name] for name in names if name.startswith("transformers.models.")]


@contextlib.contextmanager
def recurrences_as_scans(model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for module in _library_modules(model):
            for name in _RECURRENT.keys() & vars(module).keys():
                undo.enter_context(mock.patch.object(module, name, _RECURRENT[name]))
        yield


@contextlib.contextmanager
def library_stand_ins(model: Any) -> Iterator[None]:
    with recurrences_as_scans(model), contextlib.ExitStack() as undo:
        if _library_modules(model) and _SDPA in sys.modules:
            attention = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
            if attention["sdpa"] is sys.modules[_SDPA].sdpa_attention_forward:
                undo.enter_context(mock.patch.dict(attention._local_mapping, sdpa=_attention))
            moe: Any = sys.modules.get("transformers.integrations.moe")
            if hasattr(moe, "_batched_linear"):
                batched = moe.batched_mm_experts_forward
                undo.enter_context(mock.patch.object(moe.ALL_EXPERTS_FUNCTIONS, "get_interface", lambda *_: batched))
                undo.enter_context(mock.patch.object(moe, "_batched_linear", _chosen_linear))
        yield

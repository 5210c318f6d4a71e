"""Shows a `CacheStore`'s buffers to a model as one of the caches that `transformers` has."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from transformers import cache_utils, masking_utils, modeling_utils

_RECURRENT_PARTS = ("conv_states", "recurrent_states")
_KNOWN_LAYERS = (
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "DummyLayer",
)


@dataclasses.dataclass
class Layout:
    """Where the tokens of one call go."""

    # Of each token, row by row.
    cells: Any
    # The first row's first position.
    position: Any
    # For each row, the slot that its recurrent state comes from and the one that it goes to.
    slots: Any
    # With several rows: the position of each token and of each cell, and the cells that each row sees.
    query_positions: Any = None
    key_positions: Any = None
    visible: Any = None
    # The keys that the cache has handed out.
    keys: list[Any] = dataclasses.field(default_factory=list)


class _CacheOffset(int):
    """A zero that marks a mask as one over the cache."""

    layout: Layout


class _AttentionLayer(cache_utils.StaticLayer):
    def __init__(self, keys: Any, values: Any, layout: Layout) -> None:
        cache_utils.CacheLayerMixin.__init__(self)
        self.keys, self.values, self.layout, self.device = keys, values, layout, keys.device
        self.max_cache_len, self.cumulative_length, self.is_initialized = keys.shape[2], layout.position, True
        self.is_compileable = layout.visible is None  # which keeps the mask. Ours is kept without a test of the length

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> tuple[Any, ...]:
        whole = []
        for stored, new in ((self.keys, key_states), (self.values, value_states)):
            stored.index_copy_(2, self.layout.cells, new.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None])
            whole.append(stored.expand(new.shape[0], -1, -1, -1))
        self.layout.keys.append(whole[0])
        return tuple(whole)

    def get_seq_length(self) -> Any:
        return self.layout.position.clone()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        if self.layout.visible is None:
            return self.max_cache_len, 0
        offset = _CacheOffset()
        offset.layout = self.layout
        return self.max_cache_len, offset


@functools.cache
def _hybrid_layer() -> Any:
    return type("HybridLayer", (_AttentionLayer, cache_utils.LinearAttentionLayer), {})


def are_known(layers: Any) -> bool:
    """Whether they hold something, and only keys, values and recurrent state."""
    return bool(layers) and all(type(layer).__name__ in _KNOWN_LAYERS for layer in layers)


def recurrent_states(layers: Sequence[Any]) -> dict[str, Any]:
    return {
        f"{part}_{index}_{number}": state
        for index, layer in enumerate(layers)
        for part in _RECURRENT_PARTS
        for number, state in getattr(layer, part, {}).items()
        if state is not None
    }


def tensors_like(layers: Sequence[Any], cells: int, rows: int) -> dict[str, Any]:
    """Empty buffers for the layers of a model's own cache, by name."""
    tensors = {name: like.new_zeros(rows, *like.shape[1:]) for name, like in recurrent_states(layers).items()}
    for index, layer in enumerate(layers):
        for name in ("keys", "values"):
            if (like := getattr(layer, name, None)) is not None:
                tensors[f"{name}_{index}"] = like.new_zeros(1, like.shape[1], cells, like.shape[3])
    return tensors


def _load_recurrent_state(layer: Any, index: int, buffers: Mapping[str, Any], layout: Layout) -> None:
    numbers = [
        int(name.rpartition("_")[2])
        for name in buffers
        if name.startswith(tuple(f"{p}_{index}_" for p in _RECURRENT_PARTS))
    ]
    cache_utils.LinearAttentionLayer.__init__(layer, number_of_states=max(numbers, default=0) + 1)
    layer.cumulative_length_linear, layer.device = layout.position.clone(), layout.position.device
    starts = layout.position if layout.query_positions is None else layout.query_positions[:, 0]
    for part in _RECURRENT_PARTS:
        for number in set(numbers):
            if (stored := buffers.get(f"{part}_{index}_{number}")) is None:
                continue
            is_fresh = (starts == 0).view(-1, *[1] * (stored.dim() - 1))
            getattr(layer, part)[number] = torch.where(is_fresh, 0, stored.index_select(0, layout.slots[:, 0]))
            getattr(layer, f"is_{part}_initialized")[number] = layer.has_previous_state[number] = True
            if part == "conv_states":
                layer.conv_kernel_size[number] = stored.shape[-1]


def cache_over(kinds: Sequence[Any], buffers: Mapping[str, Any], layout: Layout) -> Any:
    """`kinds` are the classes of the model's own cache's layers."""
    layers = []
    for index, kind in enumerate(kinds):
        is_recurrent = hasattr(kind, "update_recurrent_state")
        if f"keys_{index}" in buffers:
            own = _hybrid_layer() if is_recurrent else _AttentionLayer
            layer = own(buffers[f"keys_{index}"], buffers[f"values_{index}"], layout)
        else:
            layer = cache_utils.LinearAttentionLayer() if is_recurrent else cache_utils.DummyLayer()
        if is_recurrent:
            _load_recurrent_state(layer, index, buffers, layout)
        layers.append(layer)
    return cache_utils.Cache(layers=layers)


def _mask_by_position(original: Callable[..., Any], **arguments: Any) -> Any:
    """The model's own rule, such as a sliding window, goes by the cells' positions and not their order."""
    offset, allows = arguments.get("kv_offset"), arguments.get("mask_function")
    if not isinstance(offset, _CacheOffset) or allows is None:
        return original(**arguments)
    layout = offset.layout

    def by_position(row: Any, head: Any, *_: Any) -> Any:
        queries, keys = layout.query_positions[:, None, :, None], layout.key_positions[None, None, None]
        return allows(row, head, queries, keys) & layout.visible[:, None, None]

    plain = {"q_offset": 0, "kv_offset": 0, "attention_mask": None, "use_vmap": False, "allow_is_causal_skip": False}
    return original(**arguments | plain | {"mask_function": by_position})


def _attend(
    original: Callable[..., Any], layout: Layout, module: Any, query: Any, key: Any, *rest: Any, **more: Any
) -> Any:
    if more.get("position_bias") is not None and any(key is handed_out for handed_out in layout.keys):
        more["position_bias"] = more["position_bias"].index_select(-1, layout.key_positions)
    return original(module, query, key, *rest, **more)


@contextlib.contextmanager
def attending_by_position(layout: Layout) -> Iterator[None]:
    """Has the library's masks and position biases follow the layout. Other models are not affected."""
    masks, attention = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, modeling_utils.ALL_ATTENTION_FUNCTIONS
    ours = {name: functools.partial(_mask_by_position, masks[name]) for name in ("sdpa", "eager")}
    find = attention.get_interface
    with contextlib.ExitStack() as undo:
        if layout.visible is not None:
            undo.enter_context(mock.patch.dict(masks._local_mapping, ours))
            undo.enter_context(
                mock.patch.object(attention, "get_interface", lambda *a: functools.partial(_attend, find(*a), layout))
            )
        yield

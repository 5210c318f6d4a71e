"""The methods that `generate` uses, around a `transformers` language model. They keep its KV cache as state."""

import inspect
from typing import Any

import torch
from transformers import cache_utils

from torchkiln._stages import log
from torchkiln._torch_internals import assert_async
from torchkiln.capture.dynamic import suggested_dim
from torchkiln.capture.wrappers import WRAPPED, OtherModule
from torchkiln.errors import InputError
from torchkiln.example import Method
from torchkiln.models.generation_config import rope_thresholds
from torchkiln.models.hub_inputs import made_up_tokens, position_limit

_USUAL_CACHE_LENGTH = 2048
_LEAST_CACHE_LENGTH = 4
_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


def _cache_parameter(model: Any) -> str | None:
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in parameters), None)


class _Store(torch.nn.Module):
    """The cache's tensors, and the token at each position, or -1 where there is none yet."""

    def __init__(self, layers: Any, length: int, thresholds: list[int]) -> None:
        super().__init__()
        self.count = len(layers)
        self.thresholds = [threshold for threshold in thresholds if threshold < length]
        self.register_buffer("tokens", torch.full((length,), -1), persistent=False)
        for index, layer in enumerate(layers):
            for name, like in (("keys", layer.keys), ("values", layer.values)):
                tensor = like.new_zeros(1, like.shape[1], length, like.shape[3])
                self.register_buffer(f"{name}_{index}", tensor, persistent=False)

    def clear(self) -> None:
        for tensor in self.buffers():
            tensor.fill_(-1 if tensor is self.tokens else 0)

    def open_at(self, position: Any, tokens: Any) -> Any:
        """Forgets all from `position` on, and gives a cache that the model will write `tokens` to."""
        length = len(self.tokens)
        assert_async(
            position + tokens.shape[0] <= length,
            f"The cache is full at its limit of {length} tokens. Compile with a larger cache_length, or start again",
        )
        assert_async(
            (position >= 0) & (position <= (self.tokens >= 0).sum()),
            "The position must be from 0 to the number of tokens in the cache",
        )
        for threshold in self.thresholds:
            assert_async(
                (position == 0) | ((position + tokens.shape[0] > threshold) == (self.tokens[threshold] >= 0)),
                f"LongRoPE encodes every position anew past {threshold} tokens, so cross that length from position 0",
            )
        self.tokens.masked_fill_(torch.arange(length) >= position, -1)
        self.tokens.index_copy_(0, position + torch.arange(tokens.shape[0]), tokens)
        layers = [cache_utils.StaticLayer(length) for _ in range(self.count)]
        for index, layer in enumerate(layers):
            layer.keys, layer.values = getattr(self, f"keys_{index}"), getattr(self, f"values_{index}")
            layer.cumulative_length, layer.device, layer.is_initialized = position.clone(), position.device, True
        return cache_utils.Cache(layers=layers)


class _CachedTokens(torch.nn.Module):
    def __init__(self, store: _Store) -> None:
        super().__init__()
        self.cache = store

    def forward(self) -> Any:
        return self.cache.tokens.clone()


class _Decode(torch.nn.Module):
    """Reads `input_ids` into the cache from `position` on, and scores the token after them."""

    def __init__(self, model: Any, store: _Store) -> None:
        super().__init__()
        self.add_module(WRAPPED, model)
        self.cache = store

    def scores(self, cache: Any, **arguments: Any) -> Any:
        model = getattr(self, WRAPPED)
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            arguments["logits_to_keep"] = 1
        return model(**arguments, **{str(_cache_parameter(model)): cache}, use_cache=True).logits[:, -1]

    def forward(self, input_ids: Any, position: Any) -> Any:
        return self.scores(self.cache.open_at(position, input_ids[0]), input_ids=input_ids)


class _Encode(torch.nn.Module):
    """Gives the encoder's result, and the keys and values that each decoder layer makes of it."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.add_module(WRAPPED, model)

    def first_step(self, source: Any) -> Any:
        model = getattr(self, WRAPPED)
        start = torch.zeros(1, 1, dtype=torch.int64)
        return model(**{model.main_input_name: source}, decoder_input_ids=start, use_cache=True)

    def forward(self, source: Any) -> Any:
        results = self.first_step(source)
        layers = results[_cache_parameter(getattr(self, WRAPPED))].cross_attention_cache.layers
        return [results.encoder_last_hidden_state, *(part for layer in layers for part in (layer.keys, layer.values))]


class _DecodeEncoded(_Decode):
    def forward(self, input_ids: Any, position: Any, encoded: Any = None) -> Any:
        layers = [cache_utils.DynamicLayer() for _ in encoded[1::2]]
        for layer, keys, values in zip(layers, encoded[1::2], encoded[2::2], strict=True):
            layer.keys, layer.values, layer.device, layer.is_initialized = keys, values, keys.device, True
        own = self.cache.open_at(position, input_ids[0])
        cache = cache_utils.EncoderDecoderCache(own, cache_utils.Cache(layers=layers))
        return self.scores(cache, decoder_input_ids=input_ids, encoder_outputs=(encoded[0],))


def _cache_length(model: Any, wanted: int | None) -> int:
    limit = position_limit(model.config, decoder=True)
    if wanted is None:
        return min(limit or _USUAL_CACHE_LENGTH, _USUAL_CACHE_LENGTH)
    if not isinstance(wanted, int) or not _LEAST_CACHE_LENGTH <= wanted <= (limit or wanted):
        most = f"to the model's limit of {limit}" if limit else "up"
        raise InputError(f"cache_length is {wanted!r}, but must be a whole number from {_LEAST_CACHE_LENGTH} {most}.")
    return wanted


def _agrees_with_model(decode: _Decode, source: Any, encoded: list[Any]) -> bool:
    """Some models take a cache's length for the number of tokens in it, and would be wrong with a fixed one."""
    model = getattr(decode, WRAPPED)
    tokens = made_up_tokens(model.config, _LEAST_CACHE_LENGTH, decoder=True)[:1]
    arguments = {model.main_input_name: source, "decoder_input_ids": tokens} if encoded else {"input_ids": tokens}
    rest = (encoded,) if encoded else ()
    with torch.no_grad():
        expected = model(**arguments, use_cache=False).logits[:, -1].float()
        try:
            decode(tokens[:, :-1], torch.tensor(0), *rest)
            got = decode(tokens[:, -1:], torch.tensor(tokens.shape[1] - 1), *rest).float()
        except Exception:  # whatever the model raises
            return False
        decode.cache.clear()
    tolerance = max(1e-3, 8 * torch.finfo(model.dtype).eps)
    return bool((got - expected).abs().max() <= tolerance * expected.abs().max())


def _without_cache(model: Any) -> dict[str, Method]:
    log.warning(
        "%s cannot use a plain KV cache, so generate() will read every token at each step.", type(model).__name__
    )
    return {}


def generation_methods(model: Any, source: Any, source_sizes: Any, cache_length: int | None) -> dict[str, Method]:
    """`source` is an example of the model's main input. Gives nothing if the model's cache is not keys and values."""
    length = _cache_length(model, cache_length)
    if model.training:  # running it here would draw random numbers, and no two runs would agree
        log.warning("The model is in training mode, so it gets no KV cache. Call .eval() first.")
        return {}
    has_encoder = model.config.is_encoder_decoder
    source, encode = source[:1], _Encode(model)
    with torch.no_grad():
        results = encode.first_step(source) if has_encoder else model(source[:, :1], use_cache=True)
    cache = results.get(_cache_parameter(model))
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", None)
    if not layers or not all(type(layer) in _PLAIN_LAYERS and layer.is_initialized for layer in layers):
        return _without_cache(model)
    store, encoded = _Store(layers, length, rope_thresholds(model.config)), []
    if has_encoder:
        encoded = [results.encoder_last_hidden_state]
        encoded += [part for layer in cache.cross_attention_cache.layers for part in (layer.keys, layer.values)]
    decode = (_DecodeEncoded if has_encoder else _Decode)(model, store)
    if not _agrees_with_model(decode, source, encoded):
        return _without_cache(model)
    call = (torch.zeros(1, 3, dtype=torch.int64), torch.tensor(0))
    shapes = ({1: suggested_dim("length", length)}, None)
    methods: dict[str, Method] = {"cached_tokens": OtherModule((), module=_CachedTokens(store))}
    if not has_encoder:
        return methods | {"decode": OtherModule(call, None, shapes, decode)}
    frames = suggested_dim("source_length")
    shapes_of_encoded = [{part.dim() - 2: frames} for part in encoded]
    sizes = {axis: size for axis, size in source_sizes.items() if axis > 0}
    return methods | {
        "encode": OtherModule((source,), None, (sizes,), encode),
        "decode": OtherModule((*call, encoded), None, (*shapes, shapes_of_encoded), decode),
    }

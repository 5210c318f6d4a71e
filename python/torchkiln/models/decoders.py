"""The methods that `generate` uses, around a `transformers` language model. They keep its cache as state."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from transformers import cache_utils

from torchkiln._extras import is_older
from torchkiln._stages import log
from torchkiln.capture.dynamic import suggested_dim
from torchkiln.capture.eager import one_at_a_time
from torchkiln.capture.stand_ins import recurrences_as_scans
from torchkiln.capture.wrappers import WRAPPED, OtherModule
from torchkiln.errors import InputError, UnsupportedError
from torchkiln.example import Method
from torchkiln.models import cache_layers
from torchkiln.models.cache_store import ARRANGED, CacheStore
from torchkiln.models.generation_config import rope_thresholds
from torchkiln.models.hub_inputs import made_up_tokens, position_limit

_USUAL_CACHE_LENGTH = 2048
_LEAST_CACHE_LENGTH = 4
# A cache that is shorter than usual has cells for this many texts of its length.
_SHORT_TEXTS = 8
_ROWS = 32
_RECURRENT_ROWS = 16
# Another runtime plans its memory for the most tokens that one call can read.
_DEVICE_CHUNK = 128
# The first release of `transformers` whose recurrent layers share the functions that Kiln stands in for.
RECURRENT_RELEASE = "5.25"


def _parameters(model: Any) -> Any:
    return inspect.signature(model.forward).parameters


def _cache_parameter(model: Any) -> str | None:
    return next((name for name in ("cache", "past_key_values") if name in _parameters(model)), None)


class _CachedTokens(torch.nn.Module):
    def __init__(self, store: CacheStore) -> None:
        super().__init__()
        self.cache = store

    def forward(self) -> Any:
        return self.cache.tokens[: self.cache.length].clone()


class _Arrange(_CachedTokens):
    def forward(self, cells: Any, positions: Any, visible: Any, slots: Any, is_one_text: Any) -> Any:  # type: ignore[override]
        self.cache.arrange(cells, positions, visible, slots, is_one_text)
        return ()


class _Decode(torch.nn.Module):
    """Reads `input_ids` into the cache, and scores the token after each row."""

    def __init__(self, model: Any, store: CacheStore) -> None:
        super().__init__()
        self.add_module(WRAPPED, model)
        self.cache = store

    def scores(self, cache: Any, layout: cache_layers.Layout, **arguments: Any) -> Any:
        model = getattr(self, WRAPPED)
        if "logits_to_keep" in _parameters(model):
            arguments["logits_to_keep"] = 1
        # The library's own scans start afresh whenever they are given several tokens.
        with cache_layers.attending_by_position(layout), recurrences_as_scans(model):
            results = model(**arguments, **{str(_cache_parameter(model)): cache}, use_cache=True)
        self.cache.close(getattr(cache, "self_attention_cache", cache), layout)
        return results.logits[:, -1]

    def forward(self, input_ids: Any, position: Any) -> Any:
        cache, layout = self.cache.open(input_ids, position)
        takes_positions = layout.query_positions is not None and "position_ids" in _parameters(getattr(self, WRAPPED))
        positions = {"position_ids": layout.query_positions} if takes_positions else {}
        return self.scores(cache, layout, input_ids=input_ids, **positions)


class _Encode(torch.nn.Module):
    """Gives the encoder's result, the keys and values that each decoder layer makes of it, and for tokens a mask."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.add_module(WRAPPED, model)

    def first_step(self, source: Any) -> Any:
        model = getattr(self, WRAPPED)
        start = torch.zeros(1, 1, dtype=torch.int64)
        return model(**{model.main_input_name: source}, decoder_input_ids=start, use_cache=True)

    def parts_of(self, results: Any, source: Any) -> list[Any]:
        layers = results[_cache_parameter(getattr(self, WRAPPED))].cross_attention_cache.layers
        states = results.encoder_last_hidden_state
        mask = [] if source.is_floating_point() else [torch.ones(*states.shape[:2], 1, dtype=torch.bool)]
        return [states, *(part for layer in layers for part in (layer.keys, layer.values)), *mask]

    def forward(self, source: Any) -> Any:
        return self.parts_of(self.first_step(source), source)


class _DecodeEncoded(_Decode):
    def forward(self, input_ids: Any, position: Any, encoded: Any = None) -> Any:
        mask = {"attention_mask": encoded[-1][..., 0]} if encoded[-1].dtype is torch.bool else {}
        layers = [cache_utils.DynamicLayer() for _ in encoded[2::2]]
        for layer, keys, values in zip(layers, encoded[1::2], encoded[2::2], strict=False):
            layer.keys, layer.values, layer.device, layer.is_initialized = keys, values, keys.device, True
        own, layout = self.cache.open(input_ids, position)
        cache = cache_utils.EncoderDecoderCache(own, cache_utils.Cache(layers=layers))
        return self.scores(cache, layout, decoder_input_ids=input_ids, encoder_outputs=(encoded[0],), **mask)


def _cache_length(model: Any, wanted: int | None) -> int:
    limit = position_limit(model.config, decoder=True)
    if wanted is None:
        return min(limit or _USUAL_CACHE_LENGTH, _USUAL_CACHE_LENGTH)
    if not isinstance(wanted, int) or not _LEAST_CACHE_LENGTH <= wanted <= (limit or wanted):
        most = f"to the model's limit of {limit}" if limit else "up"
        raise InputError(f"cache_length is {wanted!r}, but must be a whole number from {_LEAST_CACHE_LENGTH} {most}.")
    return wanted


def _require_release(model: Any, layers: Any) -> None:
    if is_older(transformers, RECURRENT_RELEASE) and (
        getattr(model, "_is_stateful", False) or any(hasattr(layer, "update_recurrent_state") for layer in layers or ())
    ):
        raise UnsupportedError(
            f"{type(model).__name__} has recurrent layers, which need transformers {RECURRENT_RELEASE} or later, "
            f"and so Python 3.11 or later. This is transformers {transformers.__version__}."
        )


def _arrangement(cells: Any, spans: list[range], count: int) -> tuple[Any, ...]:
    """The arguments of `arrange`. `cells` has a row for each text, of which `spans` are the positions to read."""
    positions, visible = torch.zeros(count, dtype=torch.int64), torch.zeros(len(spans), count, dtype=torch.bool)
    for row, span in enumerate(spans):
        positions[cells[row, : span.stop]] = torch.arange(span.stop)
        visible[row, cells[row, : span.stop]] = True
    written = torch.cat([cells[row, span.start : span.stop] for row, span in enumerate(spans)])
    return written, positions, visible, torch.arange(len(spans)).repeat(2, 1).T.contiguous(), torch.tensor(False)


def _in_two_rows(encoded: list[Any]) -> tuple[Any, ...]:
    """The rest of `decode`'s arguments, with padding where there is a mask."""
    padding = (0, 0, 0, int(bool(encoded) and encoded[-1].dtype is torch.bool))
    return ([F.pad(torch.cat([part, part]), padding) for part in encoded],) if encoded else ()


class _Trial:
    """Some models take a token's place in the cache for its position, or the cache's length for that of the text."""

    def __init__(self, model: Any, encoded: list[Any]) -> None:
        self._encoded, self._tokens = encoded, made_up_tokens(model.config, _LEAST_CACHE_LENGTH, decoder=True)
        arguments = {"input_ids": self._tokens}
        if encoded:
            arguments = {"decoder_input_ids": self._tokens, "encoder_outputs": (torch.cat([encoded[0]] * 2),)}
        self._expected = model(**arguments, use_cache=False).logits.float()
        self._rounding = 8 * torch.finfo(model.dtype).eps

    def _is_near(self, got: Any, expected: Any, tolerance: float) -> bool:
        return bool((got.float() - expected).abs().max() <= max(tolerance, self._rounding) * expected.abs().max())

    def _reads_one_text(self, decode: _Decode) -> bool:
        tokens, rest = self._tokens[:1], (self._encoded,) if self._encoded else ()
        for first, end in ((0, 1), (1, tokens.shape[1] - 1), (tokens.shape[1] - 1, tokens.shape[1])):
            got = decode(tokens[:, first:end], torch.tensor(first), *rest)
        return self._is_near(got, self._expected[:1, -1], 1e-3)

    def _reads_rows(self, decode: _Decode) -> bool:
        """In cells that are far apart and out of order. Without an encoder, one row is ahead of the other."""
        count, length, lead = len(decode.cache.tokens), self._tokens.shape[1], int(not self._encoded)
        cells = torch.linspace(count - 1, 0, 2 * length).long().view(length, 2).T
        calls = [[range(lead)]] * lead + [[range(lead, length - 1), range(length - 1 - lead)]]
        calls.append([range(length - 1, length), range(length - 1 - lead, length - lead)])
        for spans in calls:
            decode.cache.arrange(*_arrangement(cells, spans, count))
            tokens = torch.stack([self._tokens[row, span.start : span.stop] for row, span in enumerate(spans)])
            got = decode(tokens, torch.tensor(ARRANGED), *_in_two_rows(self._encoded))
        return self._is_near(got, self._expected[[0, 1], [-1, -1 - lead]], 1e-4)

    def passes(self, decode: _Decode) -> bool:
        try:
            agrees = self._reads_one_text(decode) and (decode.cache.rows == 1 or self._reads_rows(decode))
        except Exception as error:  # whatever the model raises
            log.info("With a cache for %d rows, the model fails: %r", decode.cache.rows, error)
            return False
        decode.cache.clear()
        return agrees


def _decoder(model: Any, layers: Any, length: int, trial: _Trial, for_devices: bool) -> _Decode | None:
    """For many rows if the model allows, or else for one."""
    thresholds = rope_thresholds(model.config)
    shapes = [(length, 1)]
    # Rows would cross a threshold at different steps.
    if not for_devices and not any(threshold < length for threshold in thresholds):
        rows = _RECURRENT_ROWS if cache_layers.recurrent_states(layers) else _ROWS
        shapes.insert(0, (max(length, min(_SHORT_TEXTS * length, _USUAL_CACHE_LENGTH)), rows))
    kind = _DecodeEncoded if model.config.is_encoder_decoder else _Decode
    decoders = (kind(model, CacheStore(layers, length, cells, rows, thresholds)) for cells, rows in shapes)
    return next(filter(trial.passes, decoders), None)


def _decoding_methods(decode: _Decode, encoded: list[Any], for_devices: bool) -> dict[str, Method]:
    store = decode.cache
    methods: dict[str, Method] = {"cached_tokens": OtherModule((), module=_CachedTokens(store))}
    tokens, position, batch = torch.zeros(1, 3, dtype=torch.int64), 0, {}
    rest = (encoded,) if encoded else ()
    if store.rows > 1:
        count, batch = len(store.tokens), {0: suggested_dim("batch", store.rows)}
        tokens, position, rest = torch.arange(6).view(2, 3), ARRANGED, _in_two_rows(encoded)
        shapes = ({0: suggested_dim("tokens", count)}, None, batch, batch, None)
        methods["arrange"] = OtherModule(_arrangement(tokens, [range(3)] * 2, count), None, shapes, _Arrange(store))
    frames = suggested_dim("source_length")
    shapes_of_rest = ([batch | {part.dim() - 2: frames} for part in encoded],) if encoded else ()

    def method(input_ids: Any, sizes: dict[int, Any]) -> Method:
        return OtherModule((input_ids, torch.tensor(position), *rest), None, (sizes, None, *shapes_of_rest), decode)

    # A text that crosses a threshold is read whole.
    chunk = min(store.length, _DEVICE_CHUNK) if for_devices and not store.thresholds else store.length
    methods["decode"] = method(tokens, batch | {1: suggested_dim("length", chunk)})
    if store.is_recurrent:  # a graph with no loop runs in one piece, and so changes the cache in place
        methods["decode_step"] = method(tokens[:, :1].contiguous(), batch)
    return methods


def generation_methods(
    model: Any, source: Any, source_sizes: Any, cache_length: int | None, for_devices: bool = False
) -> dict[str, Method]:
    """`source` is an example of the model's main input. Gives nothing if the model's cache is of an unknown kind."""
    length = _cache_length(model, cache_length)
    if model.training:  # running it here would draw random numbers, and no two runs would agree
        log.warning("The model is in training mode, so it gets no KV cache. Call .eval() first.")
        return {}
    has_encoder = model.config.is_encoder_decoder
    source, encode, decode = source[:1], _Encode(model), None
    with one_at_a_time, torch.no_grad():
        results = encode.first_step(source) if has_encoder else model(source[:, :2], use_cache=True)
        cache = results.get(_cache_parameter(model))
        layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", None)
        _require_release(model, layers)
        if cache_layers.are_known(layers):
            encoded = encode.parts_of(results, source) if has_encoder else []
            decode = _decoder(model, layers, length, _Trial(model, encoded), for_devices)
    if decode is None:
        name = type(model).__name__
        log.warning("%s cannot use a plain KV cache, so generate() will read every token at each step.", name)
        return {}
    methods = _decoding_methods(decode, encoded, for_devices)
    if has_encoder:
        sizes = {axis: size for axis, size in source_sizes.items() if axis > 0}
        methods["encode"] = OtherModule((source,), None, (sizes,), encode)
    return methods

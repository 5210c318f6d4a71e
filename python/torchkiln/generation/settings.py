"""How to generate: the model's generation configuration, which a program keeps, under the call's own options."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torchkiln.errors import FileError, InputError, UnsupportedError

_KEY = "generation"
# As the first release's files have them.
_FORMER_NAMES = {
    "endings": "eos_token_id",
    "padding": "pad_token_id",
    "decoder_start": "decoder_start_token_id",
    "banned": "suppress_tokens",
    "banned_first": "begin_suppress_tokens",
}
# These change the speed or what is reported, or matter only beside an option that is refused.
HARMLESS = frozenset(
    """
    transformers_version use_cache cache_implementation max_cache_len compile_config disable_compile low_memory
    prefill_chunk_size continuous_batching_config output_attentions output_hidden_states output_scores output_logits
    return_dict_in_generate num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind
    use_mtp diversity_penalty alignment_heads max_initial_timestamp_index prev_sot_token_id
    """.split()  # noqa: SIM905
)
# Kiln lacks these, and at these values they do nothing. Nor does any option that is None, False or empty.
_NEUTRAL = {"num_return_sequences": 1, "num_beam_groups": 1, "guidance_scale": 1, "penalty_alpha": 0}


def _is_whole(value: Any, least: int = -(2**62)) -> bool:
    return type(value) is int and least <= value < 2**62


def _is_number(value: Any) -> bool:
    return _is_whole(value) or (isinstance(value, float) and not math.isnan(value))


def _is_list(value: Any, of: Callable[[Any], bool] = _is_whole) -> bool:
    return isinstance(value, list) and all(map(of, value))


def _is_phrase(value: Any) -> bool:
    return _is_list(value) and bool(value)


def _is_pair(value: Any, first: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and len(value) == 2 and first(value[0]) and _is_number(value[1])


_KINDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "flag": ("True or False", lambda value: isinstance(value, bool)),
    "token": ("a whole number", _is_whole),
    "tokens": ("a token or a list of them", _is_list),
    "count": ("a whole number from 0 up", lambda value: _is_whole(value, 0)),
    "beams": ("a whole number from 1 up", lambda value: _is_whole(value, 1)),
    "number": ("a number", lambda value: _is_number(value) and math.isfinite(value)),
    "scale": ("a number from 0 up", lambda value: _is_number(value) and 0 <= value < math.inf),
    "factor": ("a number above 0", lambda value: _is_number(value) and 0 < value < math.inf),
    "share": ("above 0 and at most 1", lambda value: _is_number(value) and 0 < value <= 1),
    "cutoff": ("from 0 to 1", lambda value: _is_number(value) and 0 <= value <= 1),
    "phrases": ("a list of lists of tokens", lambda value: _is_list(value, _is_phrase)),
    "biases": ("a list of [tokens, bias]", lambda value: _is_list(value, lambda pair: _is_pair(pair, _is_phrase))),
    "decay": ("[start, factor]", lambda value: _is_pair(value, _is_whole)),
    "stopping": ("True, False or 'never'", lambda value: value in (True, False, "never")),
    "text": ("a string", lambda value: isinstance(value, str)),
}


def _option(kind: str, default: Any = None) -> Any:
    return dataclasses.field(default=default, metadata={"kind": kind})


@dataclasses.dataclass(frozen=True)
class Settings:
    """Names and meanings are those of `transformers.GenerationConfig`, but for the last group."""

    eos_token_id: Sequence[int] = _option("tokens", ())
    pad_token_id: int | None = _option("token")
    decoder_start_token_id: int = _option("token", 0)

    max_new_tokens: int | None = _option("count")
    max_length: int | None = _option("count")
    min_new_tokens: int | None = _option("count")
    min_length: int = _option("count", 0)

    sequence_bias: Sequence[tuple[Sequence[int], float]] = _option("biases", ())
    repetition_penalty: float = _option("factor", 1.0)
    encoder_repetition_penalty: float = _option("factor", 1.0)
    no_repeat_ngram_size: int = _option("count", 0)
    encoder_no_repeat_ngram_size: int = _option("count", 0)
    bad_words_ids: Sequence[Sequence[int]] = _option("phrases", ())
    forced_bos_token_id: int | None = _option("token")
    forced_eos_token_id: Sequence[int] = _option("tokens", ())
    remove_invalid_values: bool = _option("flag", False)
    exponential_decay_length_penalty: tuple[int, float] | None = _option("decay")
    suppress_tokens: Sequence[int] = _option("tokens", ())
    begin_suppress_tokens: Sequence[int] = _option("tokens", ())
    renormalize_logits: bool = _option("flag", False)

    do_sample: bool = _option("flag", False)
    temperature: float = _option("scale", 1.0)
    top_k: int = _option("count", 0)
    top_p: float = _option("share", 1.0)
    min_p: float = _option("cutoff", 0.0)
    typical_p: float = _option("share", 1.0)
    epsilon_cutoff: float = _option("cutoff", 0.0)
    eta_cutoff: float = _option("cutoff", 0.0)

    num_beams: int = _option("beams", 1)
    length_penalty: float = _option("number", 1.0)
    early_stopping: bool | str = _option("stopping", False)

    # The decoder's prompt is its start token, the likeliest of `language_token_ids` if any, and `task_token_ids`.
    language_token_ids: Sequence[int] = _option("tokens", ())
    task_token_ids: Sequence[int] = _option("tokens", ())
    # Whether the start token is put before `decoder_input_ids` that lack it.
    adds_start_token: bool = _option("flag", False)
    # Past each of these lengths, the model encodes every position differently.
    rope_thresholds: Sequence[int] = _option("tokens", ())
    # The method by which the model departs from the usual decoding loop, if it does.
    own_method: str = _option("text", "")


_FIELDS = {field.name: field.metadata["kind"] for field in dataclasses.fields(Settings)}
_SAMPLING = ("top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")


def _plain(value: Any) -> Any:
    """As JSON would hold it. A mapping from phrases to biases becomes a list of pairs."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return _plain(list(value.items()))
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    return value


def as_metadata(options: Mapping[str, Any]) -> dict[str, str]:
    """Options that Kiln lacks are kept too, so that a saved program refuses them as a fresh one does."""
    kept = {name: _plain(value) for name, value in options.items() if value is not None and name not in HARMLESS}
    return {_KEY: json.dumps(kept, default=lambda value: type(value).__name__)}


def _stored(metadata: Mapping[str, str]) -> dict[str, Any]:
    try:
        return {_FORMER_NAMES.get(name, name): value for name, value in json.loads(metadata.get(_KEY, "{}")).items()}
    except (ValueError, AttributeError, RecursionError) as error:
        raise FileError(f"The program's metadata '{_KEY}' is damaged: {error}") from None


def _checked(name: str, value: Any, is_given: bool) -> Any:
    wanted, holds = _KINDS[_FIELDS[name]]
    listed = [value] if _FIELDS[name] == "tokens" and _is_whole(value) else value
    if holds(listed):
        return listed
    if is_given:
        raise InputError(f"{name} is {value!r}, but must be {wanted}.")
    raise FileError(f"The program's metadata '{_KEY}' is damaged: {name} is {value!r}, but must be {wanted}.")


def _refuse(name: str, value: Any, is_given: bool) -> None:
    if is_given:
        raise InputError(f"generate() has no option '{name}'.")
    raise UnsupportedError(
        f"The model's generation configuration has {name}={value!r}, which Kiln lacks. "
        f"Pass {name}=None to generate() to go without it."
    )


def settings_for(metadata: Mapping[str, str], given: Mapping[str, Any]) -> Settings:
    """An option that is given as None takes away the model's own."""
    values = {}
    for name, value in (_stored(metadata) | {name: _plain(value) for name, value in given.items()}).items():
        if name in _FIELDS and value is not None:
            values[name] = _checked(name, value, name in given)
        elif not (name in HARMLESS or value is False or value in (None, [], _NEUTRAL.get(name))):
            _refuse(name, value, name in given)
    if given.get("temperature") is not None and "do_sample" not in given:
        values["do_sample"] = True
    if values.get("temperature") == 0:
        values["do_sample"] = False
    settings = Settings(**values)
    if not settings.do_sample and (idle := [name for name in _SAMPLING if given.get(name) is not None]):
        raise InputError(f"{idle[0]} applies only when sampling. Give a temperature above 0 too.")
    if settings.do_sample and settings.num_beams > 1:
        raise UnsupportedError(
            f"Kiln cannot sample with num_beams={settings.num_beams}. Pass num_beams=1 or temperature=0 to generate()."
        )
    if settings.own_method:
        raise UnsupportedError(
            f"This model generates through its own {settings.own_method}(), which Kiln cannot follow. "
            "Call the program for its scores instead."
        )
    return settings

"""Continues tokens or text with a compiled language model. It needs no PyTorch."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln import _arrays, _core
from torchkiln._arrays import Array
from torchkiln.errors import InputError
from torchkiln.generation import texts
from torchkiln.generation.external import ExternalProgram
from torchkiln.generation.options import as_json
from torchkiln.program import Program

_SEEDS = 2**62


def _array_of(value: Any, name: str) -> Array:
    try:
        array = np.array(value) if isinstance(value, list | tuple) else value
    except ValueError:
        raise InputError(f"{name} has rows of different lengths. Pad them, and give an attention_mask.") from None
    return _arrays.dense(_arrays.view_of(array, name))


def _listener(callback: Callable[[int, int], Any] | None, on_token: Callable[[int], Any] | None) -> Any:
    if on_token is None and callback is None:
        return None

    def listen(row: int, token: int) -> Any:
        if row == 0 and on_token:
            on_token(token)
        answer = callback and callback(row, token)
        return bool(answer) and type(answer) is not int  # such as the count that `write` returns

    return listen


def generate(
    program: Program | ExternalProgram,
    input_ids: Any,
    max_new_tokens: int | None = None,
    *,
    attention_mask: Any = None,
    decoder_input_ids: Any = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    on_token: Callable[[int], Any] | None = None,
    callback: Callable[[int, int], Any] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    return_segments: bool = False,
    **options: Any,
) -> Any:
    """Gives each row of `input_ids` with its continuation: as int64 of the same kind and rank, or as text for text.

    What the call leaves out comes from the model's generation configuration. Earlier calls play no part: to go on
    with a conversation, pass all of it, and what the program's cache already holds is not computed again.

    Args:
        program: A language model from `torchkiln.compile` or `torchkiln.load`, which also opens exported files.
        input_ids: The prompt, as [length] or [batch, length]. For an encoder-decoder model it is the encoder's input,
            which may be features, and the result is the decoder's tokens. It may also be a string, a list of chat
            messages, the path of a sound file, or a list of any of those; messages give the reply alone.
        max_new_tokens: The most tokens to add to each row. By default the model's own limit, or else 50.
        attention_mask: Zero where `input_ids` is padding.
        decoder_input_ids: How an encoder-decoder model's result starts. By default, as the model says.
        temperature: Zero takes the likeliest token; more samples.
        top_k: Samples only from this many of the likeliest tokens; 0 for all.
        top_p: Samples only from the fewest likeliest tokens that have this much of the probability.
        seed: Makes sampling repeatable.
        eos_token_id: A row ends with one of these, and is then padded. `[]` for none.
        on_token: Is given each new token, one row after another: the first row's once they are chosen.
        callback: Is given the row and each new token once it is chosen. Returning True ends that row.
        chat_template_kwargs: Further variables for the chat template, such as `tools`.
        return_segments: For a speech model, gives a dict of the `sequences` and each row's timed `segments`.
        options: Others of `transformers.GenerationConfig`, such as `num_beams`. None takes away the model's own.
    """
    if not isinstance(program, Program | ExternalProgram):
        raise InputError(f"generate() takes a compiled program, but got a {type(program).__name__}.")
    named: dict[str, Any] = {"max_new_tokens": max_new_tokens, "eos_token_id": eos_token_id}
    named |= {"temperature": temperature, "top_k": top_k, "top_p": top_p, "return_timestamps": return_segments or None}
    named["seed"] = seed % _SEEDS if isinstance(seed, int) and seed >= _SEEDS else seed
    options |= {name: value for name, value in named.items() if value is not None}

    is_one, prompts = texts.is_one_prompt(input_ids), None
    if is_one or texts.is_prompt_batch(input_ids):
        if attention_mask is not None:
            raise InputError("attention_mask applies only to tokens or features.")
        prompts = texts.Prompts(program, [input_ids] if is_one else input_ids, chat_template_kwargs)
        given, attention_mask, options = prompts.input, prompts.mask, prompts.options | options
    else:
        given = _array_of(input_ids, "input_ids")
        is_one = given.ndim == 1
    mask = None if attention_mask is None else _array_of(attention_mask, "attention_mask")
    start = None if decoder_input_ids is None else _array_of(decoder_input_ids, "decoder_input_ids")

    model = program._core if isinstance(program, Program) else program
    with contextlib.nullcontext() if isinstance(program, Program) else program.generation_lock:
        result = _core.generate(model, given, mask, start, as_json(options), _listener(callback, on_token))
    for token in (token for row in result.new_tokens[1:] for token in row) if on_token else ():
        on_token(token)  # type: ignore[misc]

    def of_rows(rows: Any) -> Any:
        return rows[0] if is_one else rows

    convert = _arrays.converter_for([input_ids])
    if prompts:
        sequences = of_rows([prompts.text_after(row, tokens) for row, tokens in enumerate(result.new_tokens)])
    else:
        sequences = convert(of_rows(np.asarray(result.sequences)))
    if not return_segments:
        return sequences

    def described(row: int, segment: _core.SpeechSegment) -> dict[str, Any]:
        fields = {"start": segment.start, "end": segment.end, "tokens": convert(np.array(segment.tokens, np.int64))}
        return fields | ({"text": prompts.text_after(row, segment.tokens)} if prompts else {})

    segments = [[described(row, segment) for segment in each] for row, each in enumerate(result.segments)]
    return {"sequences": sequences, "segments": of_rows(segments)}

"""The options that say how to generate, and showing the text as it comes."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchkiln.cli import model_options, terminal
from torchkiln.data.text import GENERATION_KEY
from torchkiln.generation import generate, texts
from torchkiln.program import Program

# By the names that `generate` has for them.
_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "max_new_tokens": ("the most tokens to add", {"type": int, "metavar": "N"}),
    "temperature": ("0 takes the likeliest tokens, and more samples", {"type": float, "metavar": "T"}),
    "top_k": ("sample from this many of the likeliest tokens", {"type": int, "metavar": "K"}),
    "top_p": ("sample from the likeliest tokens that have this much probability", {"type": float, "metavar": "P"}),
    "min_p": ("leave out tokens with under this share of the best one's chance", {"type": float, "metavar": "P"}),
    "repetition_penalty": ("above 1, makes earlier tokens less likely", {"type": float, "metavar": "X"}),
    "num_beams": ("search with this many beams", {"type": int, "metavar": "N"}),
    "stop_strings": ("end after this text; may be repeated", {"action": "append", "metavar": "TEXT"}),
    "prompt_lookup_num_tokens": ("draft up to this many tokens from the text so far", {"type": int, "metavar": "N"}),
    "seed": ("make sampling repeatable", {"type": int, "metavar": "N"}),
}
_FLAGS = {"stop_strings": "--stop", "prompt_lookup_num_tokens": "--draft"}
_REPLY_WITHOUT_CACHE = 256
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def flag_of(name: str) -> str:
    return _FLAGS.get(name, model_options.flag_of(name))


def add_arguments(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("generation (default: as the model says)")
    for name, (summary, settings) in _OPTIONS.items():
        group.add_argument(flag_of(name), dest=name, help=summary, **settings)
    return group


def given_options(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _OPTIONS if (value := getattr(options, name)) is not None}


def is_language_model(program: Program) -> bool:
    return GENERATION_KEY in program.metadata


def _to_the_end(program: Program, length: int) -> dict[str, Any]:
    """A reply goes on until the model ends it or the cache is full."""
    if "cached_tokens" not in program.methods or texts.has_encoder(program):
        return {"max_new_tokens": _REPLY_WITHOUT_CACHE}
    (limit,) = program.cached_tokens.outputs[0].shape
    return {"max_new_tokens": max(limit + 1 - length, 1) if isinstance(limit, int) else _REPLY_WITHOUT_CACHE}


def stream(program: Program, prompt: Any, settings: dict[str, Any], tokens: list[int]) -> str:
    """Shows what follows a string or messages as it comes. The new tokens are added to `tokens`."""
    prompts, shown = texts.Prompts(program, [prompt], None), ""

    def show(text: str) -> None:
        nonlocal shown
        terminal.write(text[len(shown) :])
        shown = text

    def take(token: int) -> None:
        tokens.append(token)
        if not (text := prompts.text_after(0, tokens)).endswith(_INCOMPLETE):
            show(text)

    length = {} if isinstance(prompt, str) else _to_the_end(program, prompts.input.shape[1])
    try:
        show(generate(program, prompt, on_token=take, **length | settings))
    finally:
        if shown:
            terminal.say()
    return shown


def _say_speed(count: int, start: float) -> None:
    seconds = time.perf_counter() - start
    terminal.say(f"time:  {seconds:.3g} s for {count} new tokens, {count / seconds:.3g} a second")


def show_texts(program: Program, given: Sequence[str], settings: dict[str, Any], raw: bool) -> None:
    """A chat model takes each text as a user's message, unless `raw`."""
    chats = bool(texts.tokenizer_of(program).chat_template) and not raw
    prompts: list[Any] = [[{"role": "user", "content": text}] if chats else text for text in given]
    start, tokens = time.perf_counter(), list[int]()
    if len(prompts) == 1:
        stream(program, prompts[0], settings, tokens)
    else:
        length = _to_the_end(program, texts.Prompts(program, prompts, None).input.shape[1]) if chats else {}
        with terminal.working("Generating"):
            replies = generate(program, prompts, on_token=tokens.append, **length | settings)
        terminal.say("\n\n".join(replies))
    _say_speed(len(tokens), start)


def show_transcripts(program: Program, paths: Sequence[Path], settings: dict[str, Any], timestamps: bool) -> None:
    start, tokens = time.perf_counter(), list[int]()
    for path in paths:
        with terminal.working(f"Listening to {path}"):
            result = generate(program, path, on_token=tokens.append, return_segments=timestamps, **settings)
        terminal.say(str(path))
        for segment in result["segments"] if timestamps else ():
            terminal.say(f"  {segment['start']:7.2f} to {segment['end']:7.2f}  {segment['text'].strip()}")
        if not timestamps:
            terminal.say(f"  {result.strip()}")
    _say_speed(len(tokens), start)

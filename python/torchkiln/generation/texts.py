"""Text, messages or a sound file as a model's input, and its tokens as text."""

import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torchkiln._arrays import Array
from torchkiln.data import sound, sound_formats
from torchkiln.data.text import Tokenizer
from torchkiln.errors import InputError
from torchkiln.generation.external import ExternalProgram
from torchkiln.program import Program

_TOKENIZERS: weakref.WeakKeyDictionary[Program | ExternalProgram, Tokenizer] = weakref.WeakKeyDictionary()


def tokenizer_of(program: Program | ExternalProgram) -> Tokenizer:
    if program not in _TOKENIZERS:
        _TOKENIZERS[program] = Tokenizer(program.metadata)
    return _TOKENIZERS[program]


def has_encoder(program: Program | ExternalProgram) -> bool:
    methods = program.methods.values() if isinstance(program, Program) else program.methods
    inputs = {method.name: [spec.name for spec in method.inputs] for method in methods}
    return "encode" in inputs or "decoder_input_ids" in inputs.get("forward", ())


def _is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, kind) for item in value)


def is_one_prompt(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) or _is_list_of(value, Mapping)


def is_prompt_batch(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(map(is_one_prompt, value))


class Prompts:
    """A batch of strings or conversations, or for a speech model of sound files."""

    def __init__(
        self, program: Program | ExternalProgram, prompts: Sequence[Any], template_variables: Mapping[str, Any] | None
    ) -> None:
        self._tokenizer, self._prompts = tokenizer_of(program), prompts
        self._continues = not has_encoder(program)
        self._rows: list[list[int]] = []
        self.mask: Array | None = None
        # What these prompts need of `generate`.
        self.options: dict[str, Any] = {}
        if not self._continues and (sound_format := sound_formats.from_metadata(program.metadata)):
            if not all(isinstance(path, str | os.PathLike) and sound.is_sound(Path(path)) for path in prompts):
                raise InputError("This model takes sound. Give the path of a sound file, or features.")
            sounds = [sound.read(Path(path), sound_format.rate) for path in prompts]
            self.input, self.mask = sound_format.batch(sounds)
            if 0 < sound_format.least_samples < max(map(len, sounds)):  # each window starts at a timestamp
                self.options["return_timestamps"] = True
            return
        if any(isinstance(prompt, os.PathLike) for prompt in prompts):
            raise InputError("A path stands for a sound file, and this program does not say how to prepare one.")
        self._rows = [
            self._tokenizer.encode(prompt)
            if isinstance(prompt, str)
            else self._tokenizer.encode_chat(prompt, template_variables)
            for prompt in prompts
        ]
        self.input, self.mask = self._tokenizer.padded(self._rows, on_left=self._continues)

    def text_after(self, row: int, tokens: Sequence[int]) -> str:
        """A string comes back with its continuation, as tokens do. Anything else gives the reply alone."""
        prompt = self._prompts[row]
        if not (self._continues and isinstance(prompt, str)):
            return self._tokenizer.decode(tokens)
        # Decoded alone, the new tokens could lose the space that they start with.
        before, whole = (self._tokenizer.decode([*self._rows[row], *more]) for more in ((), tokens))
        return prompt + (whole[len(before) :] if whole.startswith(before) else self._tokenizer.decode(tokens))

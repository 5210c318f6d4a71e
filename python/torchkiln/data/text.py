"""The tokenizer that a program carries in its metadata."""

import json
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln._arrays import Array
from torchkiln._extras import need
from torchkiln.data import chat_template
from torchkiln.errors import FileError, InputError, UnsupportedError

# The `tokenizers` package's own JSON, and what `transformers` keeps beside it.
KEY = "tokenizer"
_CONFIG_KEY = "tokenizer config"
# What a sentence model does to a text besides.
FORMAT_KEY = "text format"
# What `kiln train` cut its texts to.
MAX_LENGTH_KEY = "max length"
_NO_LIMIT = 2**31


def padding_of(tokenizer: Any) -> int:
    return next((token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id) if token is not None), 0)


def as_metadata(tokenizer: Any, first_timestamp: int | None = None) -> dict[str, str]:
    """Of a `transformers` tokenizer. Nothing if that is written in Python, since no code from a file runs."""
    if (core := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return {}
    template = tokenizer.chat_template
    config = {
        "chat_template": template.get("default") if isinstance(template, Mapping) else template,
        "special_tokens": {name: token for name, token in tokenizer.special_tokens_map.items() if type(token) is str},
        "padding": padding_of(tokenizer),
        "pads_on_left": tokenizer.padding_side == "left",
        "padding_type": tokenizer.pad_token_type_id,
        "cuts_on_left": tokenizer.truncation_side == "left",
        "model_max_length": min(tokenizer.model_max_length, _NO_LIMIT),
        "splits_special_tokens": bool(getattr(tokenizer, "split_special_tokens", False)),
        "first_timestamp": first_timestamp,
    }
    return {KEY: core.to_str(), _CONFIG_KEY: json.dumps(config)}


class Tokenizer:
    def __init__(self, metadata: Mapping[str, str]) -> None:
        if KEY not in metadata:
            raise InputError("This program has no tokenizer, so it takes no text. Compile the model by its hf: name.")
        tokenizers = need("tokenizers", "Text")
        try:
            self._core = tokenizers.Tokenizer.from_str(metadata[KEY])
            config, form = (json.loads(metadata.get(key, "{}")) for key in (_CONFIG_KEY, FORMAT_KEY))
            self.chat_template: str | None = config.get("chat_template")
            self.pads_on_left = bool(config.get("pads_on_left"))
            self._special_tokens = dict(config.get("special_tokens", {}))
            self._padding = int(config.get("padding", 0))
            self._first_timestamp = int(config.get("first_timestamp") or 2**32)
            self._prefix = str(form.get("prompt", ""))
            self._prompts = {str(name): str(prompt) for name, prompt in form.get("prompts", {}).items()}
            self._pools_prompt = bool(form.get("include_prompt", True))
            self._padding_type = int(config.get("padding_type", 0))
            self._cut_side = "left" if config.get("cuts_on_left") else "right"
            self._model_limit = int(config.get("model_max_length", _NO_LIMIT))
            # A language model that learned from short texts still reads long ones.
            trained = metadata.get(MAX_LENGTH_KEY) if "classes" in metadata else None
            self._cut = min(int(form.get("max_length") or _NO_LIMIT), int(trained or _NO_LIMIT))
            self._core.encode_special_tokens = bool(config.get("splits_special_tokens"))
            self._core.no_padding()
            self._lock = threading.Lock()  # the limit is part of the core's state
        except Exception as error:  # which is the class that `tokenizers` raises
            raise FileError(f"The program's metadata '{KEY}' is damaged: {error}") from None

    def _encoded(self, texts: Sequence[str], add_special_tokens: bool, cut: int) -> Any:
        """Of one text, or a pair."""
        try:
            with self._lock:
                self._core.enable_truncation(cut, direction=self._cut_side)
                encoding = self._core.encode(*texts, add_special_tokens=add_special_tokens)
        except Exception as error:  # as above
            raise InputError(f"The tokenizer cannot read the text, which must be valid Unicode: {error}") from None
        if not len(encoding):
            raise InputError("The text is empty.")
        return encoding

    def _rendered(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None) -> str:
        """With its special tokens, which the template writes."""
        if not self.chat_template:
            raise InputError("This model has no chat template, so it takes a string and no messages.")
        return chat_template.render(self.chat_template, messages, {**self._special_tokens, **(variables or {})})

    def encode(self, text: str) -> list[int]:
        return list(self._encoded([self._prefix + text], True, self._cut).ids)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        return list(self._encoded([self._rendered(messages, variables)], False, self._cut).ids)

    def prompt_for(self, prompt: str | None, name: str | None) -> str:
        """What goes before each text. As in sentence-transformers, a `prompt` comes before a `name`."""
        if prompt is None and name is not None and name not in self._prompts:
            raise InputError(f"The model has no prompt '{name}'. It has: {', '.join(self._prompts) or 'none'}.")
        chosen = prompt if prompt is not None else self._prefix if name is None else self._prompts[name]
        if not self._pools_prompt and chosen not in ("", self._prefix):
            raise UnsupportedError(
                "The model leaves a prompt out of its pooling (include_prompt is false), and the program can do that "
                "only for the default prompt. Set default_prompt_name in config_sentence_transformers.json."
            )
        return chosen

    def batch(
        self, samples: Sequence[Any], prompt: str, limit: int | None, truncate: bool, pads_to_limit: bool
    ) -> dict[str, Array]:
        """Of strings, pairs of them, or lists of messages. `limit` is the most tokens that the program takes."""
        most = limit or _NO_LIMIT
        cut = min(self._cut, most, self._model_limit) if truncate else self._cut

        def encoded(sample: Any) -> Any:
            first, *rest = [sample] if isinstance(sample, str) else sample
            if isinstance(first, Mapping):
                return self._encoded([self._rendered(sample)], False, cut)
            return self._encoded([prompt + first, *rest], True, cut)

        rows = list(map(encoded, samples))
        if (longest := max(map(len, rows))) > most:
            raise InputError(
                f"A text has {longest} tokens, but the program takes at most {most}. truncate=True, or --truncate, "
                "cuts it."
            )
        tokens, mask = self.padded([row.ids for row in rows], self.pads_on_left, most if pads_to_limit else None)
        types = np.full_like(tokens, self._padding_type)
        types[mask == 1] = np.concatenate([row.type_ids for row in rows])
        return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": types}

    def decode(self, tokens: Sequence[int]) -> str:
        """Without special tokens or timestamps."""
        return str(self._core.decode([token for token in tokens if 0 <= token < self._first_timestamp]))

    def padded(self, rows: Sequence[Sequence[int]], on_left: bool, length: int | None = None) -> tuple[Array, Array]:
        """The batch and its attention mask."""
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(length or lengths.max())[:: -1 if on_left else 1] < lengths[:, None]
        tokens = np.full(mask.shape, self._padding, np.int64)
        tokens[mask] = np.concatenate(rows)
        return tokens, mask.astype(np.int64)

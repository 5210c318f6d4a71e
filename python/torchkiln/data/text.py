"""The tokenizer that a program carries in its metadata."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln._arrays import Array
from torchkiln._extras import need
from torchkiln.data import chat_template
from torchkiln.errors import FileError, InputError

# The `tokenizers` package's own JSON, and what `transformers` keeps beside it.
KEY = "tokenizer"
_CONFIG_KEY = "tokenizer config"
# What a sentence model does to a text besides.
FORMAT_KEY = "text format"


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
            self._core.no_padding()
            self._core.no_truncation()
            if form.get("max_length"):
                self._core.enable_truncation(form["max_length"])
        except Exception as error:  # which is the class that `tokenizers` raises
            raise FileError(f"The program's metadata '{KEY}' is damaged: {error}") from None

    def _encoded(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            tokens: list[int] = self._core.encode(text, add_special_tokens=add_special_tokens).ids
        except Exception as error:  # as above
            raise InputError(f"The tokenizer cannot read the text, which must be valid Unicode: {error}") from None
        if not tokens:
            raise InputError("The text is empty.")
        return tokens

    def encode(self, text: str) -> list[int]:
        return self._encoded(self._prefix + text, add_special_tokens=True)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        if not self.chat_template:
            raise InputError("This model has no chat template, so it takes a string and no messages.")
        text = chat_template.render(self.chat_template, messages, {**self._special_tokens, **(variables or {})})
        return self._encoded(text, add_special_tokens=False)  # the template writes them

    def decode(self, tokens: Sequence[int]) -> str:
        """Without special tokens or timestamps."""
        return str(self._core.decode([token for token in tokens if 0 <= token < self._first_timestamp]))

    def padded(self, rows: Sequence[Sequence[int]], on_left: bool) -> tuple[Array, Array]:
        """The batch and its attention mask."""
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max())[:: -1 if on_left else 1] < lengths[:, None]
        tokens = np.full(mask.shape, self._padding, np.int64)
        tokens[mask] = np.concatenate(rows)
        return tokens, mask.astype(np.int64)

"""The tokenizer that a program carries in its metadata."""

import contextlib
import dataclasses
import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln import _metadata
from torchkiln._arrays import Array
from torchkiln._extras import need
from torchkiln.data import chat_template, labels
from torchkiln.errors import Error, InputError, UnsupportedError

# The `tokenizers` package's own JSON, and what `transformers` keeps beside it.
KEY = "tokenizer"
_CONFIG_KEY = "tokenizer config"
_FORMAT_KEY = "text format"
# The options that `generate` starts from.
GENERATION_KEY = "generation"
# What `kiln train` cut its texts to.
MAX_LENGTH_KEY = "max length"
_NO_LIMIT = 2**31
# The largest vocabularies take a tenth of this.
_MOST_CHARACTERS = 2**28


@dataclasses.dataclass(frozen=True)
class _Config:
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = dataclasses.field(default_factory=dict)
    padding: int = 0
    pads_on_left: bool = False
    padding_type: int = 0
    cuts_on_left: bool = False
    model_max_length: int = _NO_LIMIT
    splits_special_tokens: bool = False
    first_timestamp: int | None = None


@dataclasses.dataclass(frozen=True)
class TextFormat:
    """What a sentence-transformers model does to a text before its tokenizer."""

    prompt: str = ""
    prompts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Whether the prompt's tokens are pooled too.
    include_prompt: bool = True
    max_length: int | None = None

    def as_metadata(self) -> dict[str, str]:
        return {_FORMAT_KEY: json.dumps(dataclasses.asdict(self))}


def padding_of(tokenizer: Any) -> int:
    return next((token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id) if token is not None), 0)


def as_metadata(tokenizer: Any, first_timestamp: int | None = None) -> dict[str, str]:
    """Of a `transformers` tokenizer. Nothing if that is written in Python, since no code from a file runs."""
    if (core := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return {}
    template = tokenizer.chat_template
    config = _Config(
        chat_template=template.get("default") if isinstance(template, Mapping) else template,
        special_tokens={name: token for name, token in tokenizer.special_tokens_map.items() if type(token) is str},
        padding=padding_of(tokenizer),
        pads_on_left=tokenizer.padding_side == "left",
        padding_type=tokenizer.pad_token_type_id,
        cuts_on_left=tokenizer.truncation_side == "left",
        model_max_length=int(tokenizer.model_max_length) if 0 < tokenizer.model_max_length < _NO_LIMIT else _NO_LIMIT,
        splits_special_tokens=bool(getattr(tokenizer, "split_special_tokens", False)),
        first_timestamp=first_timestamp,
    )
    return {KEY: core.to_str(), _CONFIG_KEY: json.dumps(dataclasses.asdict(config))}


def trained_length(metadata: Mapping[str, str]) -> int | None:
    length: int | None = _metadata.read(metadata, MAX_LENGTH_KEY, int)
    _metadata.require(length is None or length > 0, MAX_LENGTH_KEY, "it must be above zero")
    return length


@contextlib.contextmanager
def _blaming_the_file() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # `tokenizers` raises Exception itself, and its panics are not even that
        raise _metadata.damaged(KEY, f"{error!s:.200}") from None


class Tokenizer:
    def __init__(self, metadata: Mapping[str, str]) -> None:
        if KEY not in metadata:
            raise InputError("This program has no tokenizer, so it takes no text. Compile the model by its hf: name.")
        _metadata.require(len(metadata[KEY]) <= _MOST_CHARACTERS, KEY, f"it has over {_MOST_CHARACTERS:,} characters")
        self._config: _Config = _metadata.read(metadata, _CONFIG_KEY, _Config) or _Config()
        self._form: TextFormat = _metadata.read(metadata, _FORMAT_KEY, TextFormat) or TextFormat()
        config, own_length = self._config, self._form.max_length
        in_range = min(config.padding, config.padding_type, config.model_max_length - 1) >= 0
        _metadata.require(in_range, _CONFIG_KEY, "its padding or its length is out of range")
        _metadata.require(own_length is None or own_length > 0, _FORMAT_KEY, "'max_length' must be above zero")
        # A language model that learned from short texts still reads long ones.
        trained = trained_length(metadata) if labels.KEY in metadata else None
        self._cut = min(own_length or _NO_LIMIT, trained or _NO_LIMIT)
        self.chat_template = config.chat_template
        tokenizers = need("tokenizers", "Text")
        if not tokenizers.__version__.startswith("0."):  # 1.0 has another interface
            raise Error(f"Text needs tokenizers below 1.0, not {tokenizers.__version__}: pip install 'tokenizers<1'")
        with _blaming_the_file():
            self._core = tokenizers.Tokenizer.from_str(metadata[KEY])
            self._core.encode_special_tokens = config.splits_special_tokens
            self._core.no_padding()
        self._lock = threading.Lock()  # the limit is part of the core's state

    def _encoded(self, texts: Sequence[str], add_special_tokens: bool, cut: int) -> Any:
        """Of one text, or a pair."""
        try:
            "".join(texts).encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The text is not valid Unicode: it has {error.object[error.start]!r}.") from None
        with self._lock, _blaming_the_file():
            self._core.enable_truncation(cut, direction="left" if self._config.cuts_on_left else "right")
            encoding = self._core.encode(*texts, add_special_tokens=add_special_tokens)
        if not len(encoding):
            raise InputError("The text is empty.")
        return encoding

    def _rendered(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None) -> str:
        """With its special tokens, which the template writes."""
        if not self.chat_template:
            raise InputError("This model has no chat template, so it takes a string and no messages.")
        return chat_template.render(self.chat_template, messages, {**self._config.special_tokens, **(variables or {})})

    def encode(self, text: str) -> list[int]:
        return list(self._encoded([self._form.prompt + text], True, self._cut).ids)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        return list(self._encoded([self._rendered(messages, variables)], False, self._cut).ids)

    def prompt_for(self, prompt: str | None, name: str | None) -> str:
        """What goes before each text. As in sentence-transformers, a `prompt` comes before a `name`."""
        if prompt is None and name is not None and name not in self._form.prompts:
            raise InputError(f"The model has no prompt '{name}'. It has: {', '.join(self._form.prompts) or 'none'}.")
        chosen = prompt if prompt is not None else self._form.prompt if name is None else self._form.prompts[name]
        if not self._form.include_prompt and chosen not in ("", self._form.prompt):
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
        cut = min(self._cut, most, self._config.model_max_length) if truncate else self._cut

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
        length = most if pads_to_limit else None
        tokens, mask = self.padded([row.ids for row in rows], self._config.pads_on_left, length)
        types = np.full_like(tokens, self._config.padding_type)
        types[mask == 1] = np.concatenate([row.type_ids for row in rows])
        return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": types}

    def decode(self, tokens: Sequence[int]) -> str:
        """Without special tokens or timestamps."""
        end = self._config.first_timestamp or 2**32
        with _blaming_the_file():
            return str(self._core.decode([token for token in tokens if 0 <= token < end]))

    def piece(self, token: int) -> str:
        """The token as the vocabulary spells it."""
        return str(self._core.id_to_token(token))

    def padded(self, rows: Sequence[Sequence[int]], on_left: bool, length: int | None = None) -> tuple[Array, Array]:
        """The batch and its attention mask."""
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(length or lengths.max())[:: -1 if on_left else 1] < lengths[:, None]
        tokens = np.full(mask.shape, self._config.padding, np.int64)
        tokens[mask] = np.concatenate(rows)
        return tokens, mask.astype(np.int64)

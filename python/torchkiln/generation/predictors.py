"""The ways in which a program can score the token that comes next."""

import abc
from collections.abc import Sequence

import numpy as np

from torchkiln._arrays import Array
from torchkiln.errors import InputError
from torchkiln.generation.settings import Settings
from torchkiln.program import CompiledMethod, Program
from torchkiln.specs import Dim, TensorSpec

# Longer prompts go in pieces, since a call's mask has a row of the cache's length for each token.
_MOST_AT_ONCE = 512


def _least(size: int | Dim) -> int:
    return size.min if isinstance(size, Dim) else size


def _most(size: int | Dim) -> int | None:
    return size.max if isinstance(size, Dim) else size


class Predictor(abc.ABC):
    has_encoder = False
    # The most tokens that it can read, and a sentence that says so.
    limit: int | None = None
    limit_text = ""

    @abc.abstractmethod
    def begin(self, source: Array | None) -> None:
        """Starts on a row. `source` is the encoder's input, without a batch axis."""

    @abc.abstractmethod
    def next_scores(self, tokens: Array) -> Array:
        """Fastest when `tokens` goes on from those of the last call."""


class OwnCache(Predictor):
    """The methods that Kiln adds to a Hugging Face model. Their state also records which tokens it holds."""

    def __init__(self, program: Program, rope_thresholds: Sequence[int]) -> None:
        self._thresholds = rope_thresholds
        self._decode, self._held = program.method("decode"), program.method("cached_tokens")
        self._encode = program.methods.get("encode")
        self._encoded: list[Array] = []
        self._is_stale = False
        self.has_encoder = self._encode is not None
        self.limit = _most(self._held.outputs[0].shape[0])
        self.limit_text = f"the cache would be full at its limit of {self.limit}. Compile with a larger cache_length"

    def begin(self, source: Array | None) -> None:
        if self._encode and source is not None:
            self._encoded, self._is_stale = self._encode.run_flat([source[None]]), True

    def _last_threshold(self, length: int) -> int:
        return max((threshold for threshold in self._thresholds if threshold < length), default=0)

    def next_scores(self, tokens: Array) -> Array:
        held, threshold = self._held.run_flat([])[0], self._last_threshold(len(tokens))
        is_stale = self._is_stale or threshold != self._last_threshold(int((held >= 0).sum()))
        held, self._is_stale = held[: 0 if is_stale else len(tokens) - 1], False
        changed = np.flatnonzero(held != tokens[: len(held)])
        start = int(changed[0]) if changed.size else len(held)
        while start < len(tokens):
            # The model goes by a piece's last position, so each must end past the threshold.
            end = max(start + _MOST_AT_ONCE, threshold + 1)
            call = [tokens[None, start:end], np.array(start, np.int64), *self._encoded]
            scores: Array = self._decode.run_flat(call)[0][0]
            start = end
        return scores


class _Forward(Predictor):
    """A `forward` whose inputs are known by their names: tokens, and perhaps their positions and a mask."""

    def __init__(self, method: CompiledMethod) -> None:
        self._method = method
        names = [spec.name for spec in method.inputs]
        self._source: Array | None = None
        self.has_encoder = "decoder_input_ids" in names
        place = next((names.index(name) for name in ("decoder_input_ids", "input_ids") if name in names), 0)
        if not names or method.inputs[place].dtype not in ("int32", "int64") or not method.inputs[place].shape:
            raise InputError(f"generate() needs a model that takes tokens, but this one takes: {self._taken()}.")
        self._tokens = method.inputs[place]
        outputs = [spec.name for spec in method.outputs]
        self._logits = outputs.index("logits") if "logits" in outputs else 0
        scores_each_token = outputs and len(method.outputs[self._logits].shape) == len(self._tokens.shape) + 1
        if not outputs or "float" not in method.outputs[self._logits].dtype or outputs[self._logits].endswith("state"):
            raise InputError("generate() needs a model whose first result, or the one named 'logits', scores tokens.")
        if self._tokens.name == "input_ids" and "logits" in outputs and not scores_each_token:
            raise InputError("generate() needs a language model, but this one gives no score for each position.")

    def _taken(self) -> str:
        return ", ".join(map(str, self._method.inputs))

    def begin(self, source: Array | None) -> None:
        self._source = source

    def _input(self, spec: TensorSpec, tokens: Array, start: int) -> Array:
        """For one row, and with its axis of tokens only."""
        end = start + len(tokens)
        if spec == self._tokens:
            return tokens
        if self._source is not None and not spec.name.startswith("decoder_"):
            return self._source if spec == self._method.inputs[0] else np.ones(len(self._source))
        if spec.name.endswith("attention_mask"):
            return np.arange(max(end, _least(spec.shape[-1]))) < end
        if spec.name == "token_type_ids":
            return np.zeros(len(tokens))
        if "pos" in spec.name and spec.dtype in ("int32", "int64"):
            return np.arange(start, end)[: _most(spec.shape[-1])] if spec.shape else np.array(start)
        raise InputError(f"generate() cannot tell what to pass as '{spec.name}'. The model takes: {self._taken()}.")

    def _run(self, tokens: Array, start: int, wanted: int) -> Array:
        arrays = []
        for spec in self._method.inputs:
            array = self._input(spec, tokens, start).astype(spec.dtype.replace("bfloat16", "float32"))
            has_batch = len(spec.shape) > array.ndim
            arrays.append(np.stack([array] * max(_least(spec.shape[0]), 1)) if has_batch else array)
        logits = self._method.run_flat(arrays)[self._logits]
        rows = np.atleast_2d(logits[0] if len(self._tokens.shape) > 1 and logits.ndim > 1 else logits)
        if len(rows) != len(tokens) and wanted != len(tokens) - 1:
            raise InputError(f"This model scores only its last position, so it needs {len(tokens)} tokens or more.")
        scores: Array = rows[wanted if len(rows) == len(tokens) else -1]
        return scores


class Recomputing(_Forward):
    """With no cache, each step reads every token again. Padding at the end cannot change a causal model's scores."""

    def __init__(self, method: CompiledMethod) -> None:
        super().__init__(method)
        self.limit = _most(self._tokens.shape[-1])
        self.limit_text = f"the program takes at most {self.limit}. Compile it with a wider range in dynamic_shapes"

    def next_scores(self, tokens: Array) -> Array:
        padding = max(_least(self._tokens.shape[-1]) - len(tokens), 0)
        return self._run(np.pad(tokens, (0, padding)), 0, len(tokens) - 1)


class Stateful(Recomputing):
    """A model with state, which may be its own cache. Nothing says what that holds, so each row starts it afresh."""

    def __init__(self, program: Program, rope_thresholds: Sequence[int]) -> None:
        super().__init__(program.method())
        self._program = program
        self._held = np.zeros(0, np.int64)
        self._is_cache: bool | None = None
        self._threshold = min(rope_thresholds, default=None)
        self.limit, self._longest_call = None, self.limit

    def _restart(self) -> None:
        self._program.reset_state()
        self._held = np.zeros(0, np.int64)

    def _remembers(self) -> bool:
        """Whether it can go on from the last call, a token at a time. State may as well be a counter or a table."""
        scores = []
        for first in (0, 1):
            self._restart()
            try:
                self._run(np.array([first]), 0, 0)
                scores.append(self._run(np.array([1]), 1, 0))
            except InputError:
                return False
        return not np.array_equal(scores[0], scores[1])

    def begin(self, source: Array | None) -> None:
        super().begin(source)
        if self._is_cache is None:
            self._is_cache = self._longest_call == 1 or self._remembers()
            self.limit = self._threshold if self._is_cache else self._longest_call
            if self._is_cache:
                self.limit_text = f"past {self.limit}, LongRoPE outdates the model's own cache. Compile it without that"
        self._restart()

    def next_scores(self, tokens: Array) -> Array:
        if not self._is_cache:
            self._restart()
            return super().next_scores(tokens)
        if not np.array_equal(self._held, tokens[:-1][: len(self._held)]):
            self._restart()
        at_once = min(self._longest_call or _MOST_AT_ONCE, _MOST_AT_ONCE)
        for start in range(len(self._held), len(tokens), at_once):
            piece = tokens[start : start + at_once]
            scores = self._run(piece, start, len(piece) - 1)
        self._held = tokens
        return scores


def predictor_for(program: Program, settings: Settings) -> Predictor:
    if {"decode", "cached_tokens"} <= program.methods.keys():
        return OwnCache(program, settings.rope_thresholds)
    return Stateful(program, settings.rope_thresholds) if program.state_dict() else Recomputing(program.method())

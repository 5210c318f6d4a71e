"""What a program's metadata says about generating with it."""

import dataclasses
import json
from collections.abc import Mapping, Sequence

import numpy as np

from torchkiln._arrays import Array
from torchkiln.errors import FileError

_KEY = "generation"


@dataclasses.dataclass(frozen=True)
class Settings:
    endings: Sequence[int] = ()
    padding: int | None = None
    decoder_start: int = 0
    # Tokens that the model must never give, and those that it must not give first.
    banned: Sequence[int] = ()
    banned_first: Sequence[int] = ()

    def as_metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(dataclasses.asdict(self))}

    @classmethod
    def of(cls, metadata: Mapping[str, str]) -> "Settings":
        try:
            found = cls(**json.loads(metadata.get(_KEY, "{}")))
            tokens = (*found.endings, found.padding or 0, found.decoder_start, *found.banned, *found.banned_first)
            if not all(isinstance(token, int) and abs(token) < 2**62 for token in tokens):
                raise ValueError("a token is not a whole number")
        except (ValueError, TypeError, RecursionError) as error:
            raise FileError(f"The program's metadata '{_KEY}' is damaged: {error}") from None
        return found

    def without_banned(self, scores: Array, is_first: bool) -> Array:
        """Changes `scores`."""
        for tokens in (self.banned, self.banned_first if is_first else ()):
            if tokens:
                scores[[token for token in tokens if 0 <= token < len(scores)]] = -np.inf
        return scores

"""Generation options as the JSON that the extension reads."""

import json
import math
from collections.abc import Mapping
from typing import Any

# What `transformers` samples from where a configuration does not say.
USUAL_TOP_K = 50


def _plain(value: Any) -> Any:
    """A mapping, such as that from phrases to biases, becomes a list of pairs."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def as_json(options: Mapping[str, Any]) -> str:
    return json.dumps({name: _plain(value) for name, value in options.items()}, default=lambda v: type(v).__name__)

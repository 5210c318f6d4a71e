"""The example call that a method is captured with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Method:
    """Example arguments for one method of a model."""

    args: Any = ()
    kwargs: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None

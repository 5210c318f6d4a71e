"""The names of a model's classes, and how its results become their scores."""

import json
from collections.abc import Mapping, Sequence
from typing import Literal

from torchkiln import _metadata

KEY, SCORING_KEY = "classes", "scoring"

Scoring = Literal["softmax", "sigmoid", "none"]


def as_metadata(classes: Sequence[str] | None, scoring: Scoring = "softmax") -> dict[str, str]:
    named = {KEY: json.dumps(list(map(str, classes)), ensure_ascii=False)} if classes else {}
    return named if scoring == "softmax" else named | {SCORING_KEY: scoring}


def from_metadata(metadata: Mapping[str, str]) -> list[str] | None:
    return _metadata.read(metadata, KEY, Sequence[str]) or None

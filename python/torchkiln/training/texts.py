"""Samples of text from a table: texts with classes, conversations, or plain texts to continue."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchkiln.data import text_files
from torchkiln.errors import InputError
from torchkiln.training.datasets import Data

# What a column may be for, and the names that it is found by.
ROLES = {
    "messages": ("messages",),
    "text": ("text", "sentence", "review", "content"),
    "label": ("label", "labels", "class", "category", "sentiment", "target"),
    "prompt": ("prompt", "instruction", "question", "input"),
    "response": ("response", "completion", "output", "answer"),
    "context": ("context", "input"),
    "system": ("system",),
}
_MOST_CLASSES = 10_000


@dataclass
class Texts(Data):
    """Each sample is a string or a list of messages. Without classes, the labels are all zero."""

    def numbered_as(self, classes: Sequence[str]) -> Data:
        if (known := self.names_among(classes)) is None:
            unknown = next(name for name in self.classes or () if _place(name, classes) is None)
            listed = ", ".join(classes[:10]) + ", ..." * (len(classes) > 10)
            raise InputError(f"The label '{unknown}' is not one of the model's classes: {listed}.")
        return Texts(self.samples, np.array(known)[self.labels], list(classes))

    def names_among(self, classes: Sequence[str]) -> list[int] | None:
        """Where each of its classes is among a model's, if they all are. Numbers that name none of them are places."""
        own = self.classes or []
        places = [_place(name, classes) for name in own]
        if None not in places:
            return [place for place in places if place is not None]
        are_places = all(name.isdecimal() and int(name) < len(classes) for name in own)
        return list(map(int, own)) if are_places and not any(map(str.isdecimal, classes)) else None


def _place(name: str, classes: Sequence[str]) -> int | None:
    return next((index for index, other in enumerate(classes) if other.casefold() == name.casefold()), None)


class _Columns:
    def __init__(self, path: Path, chosen: Mapping[str, str], encoding: str | None) -> None:
        given = {role: text_files.column_name(name) for role, name in chosen.items()}
        self._path = path
        self.table = text_files.read_table(
            path, {*given.values(), *(name for names in ROLES.values() for name in names)}, encoding
        )
        for role, name in given.items():
            if name not in self.table.columns:
                raise self._missing(chosen[role], "")
        self.names = dict(given)
        for role, names in ROLES.items():
            if free := [name for name in names if name in self.table.columns and name not in self.names.values()]:
                self.names.setdefault(role, free[0])

    def _missing(self, name: str, advice: str) -> InputError:
        present = ", ".join(repr(column[:40]) for column in self.table.columns[:20])
        return InputError(f"'{self._path}' has no column '{name}'. It has: {present}.{advice}")

    def require(self, *roles: str) -> None:
        for role in roles:
            if role not in self.names:
                raise self._missing(role, f" If it has another name, give --column {role}=NAME.")

    def fault(self, line: int, what: str) -> InputError:
        return InputError(f"Line {line} of '{self._path}' {what}.")

    def cell(self, line: int, cells: Mapping[str, Any], role: str, is_optional: bool = False) -> str:
        value = cells.get(self.names.get(role))  # type: ignore[arg-type]
        if isinstance(value, list | dict):
            raise self.fault(line, f"has a {type(value).__name__} as its '{self.names[role]}', which must be one value")
        if value is not None and str(value).strip():
            return str(value)
        if is_optional:
            return ""
        raise self.fault(line, f"has no '{self.names[role]}'")


def _as_samples(values: Sequence[Any]) -> Any:
    return np.fromiter(values, object, len(values))


def _label(cell: str) -> str:
    """A spreadsheet may write 1 as 1.0, 1,00 or 1.00E+00."""
    return re.sub(r"^(-?\d+)([.,]0{1,2})?([eE]\+?0+)?$", r"\1", unicodedata.normalize("NFKC", cell).strip())


def _classified(columns: _Columns) -> Texts:
    columns.require("text", "label")
    rows = columns.table.rows
    labels = [_label(columns.cell(*row, "label")) for row in rows]
    for (line, _), label in zip(rows, labels, strict=True):
        if re.fullmatch(r"-?\d*[.,]\d+", label):
            raise columns.fault(line, f"has the label {label}, but a class is a name or a whole number")
    spellings = {label.casefold(): label for label in sorted(labels)}
    if len(spellings) > _MOST_CLASSES:
        raise InputError(f"The labels have {len(spellings)} values, and the limit is {_MOST_CLASSES} classes.")
    order = sorted(spellings, key=lambda name: (int(name) if re.fullmatch(r"-?\d{1,18}", name) else np.inf, name))
    places = {name: index for index, name in enumerate(order)}
    return Texts(
        _as_samples([columns.cell(*row, "text") for row in rows]),
        np.array([places[label.casefold()] for label in labels]),
        [spellings[name] for name in order],
    )


def _conversation(columns: _Columns, line: int, cells: Mapping[str, Any]) -> list[dict[str, Any]]:
    if "messages" in columns.names:
        messages = cells.get(columns.names["messages"])
        if not isinstance(messages, list) or not all(isinstance(m, dict) and "role" in m for m in messages):
            raise columns.fault(line, 'must have a list of messages, each like {"role": "user", "content": "Hello"}')
        if not any(message["role"] == "assistant" for message in messages[1:]):
            raise columns.fault(line, "has no reply with the role 'assistant' to learn from")
        return messages
    system, context = (columns.cell(line, cells, role, is_optional=True) for role in ("system", "context"))
    prompt = "\n\n".join(filter(None, (columns.cell(line, cells, "prompt"), context)))
    turns = {"system": system, "user": prompt, "assistant": columns.cell(line, cells, "response")}
    return [{"role": role, "content": content} for role, content in turns.items() if content]


def read_texts(path: Path, chosen: Mapping[str, str], classifies: bool | None, encoding: str | None = None) -> Texts:
    """`chosen` names the column for some of the `ROLES`. With `classifies` None, the columns say what the task is."""
    columns = _Columns(path, chosen, encoding)
    roles = columns.names.keys()
    is_chat = bool(roles & {"messages", "prompt", "response"}) and not chosen.keys() & {"text", "label"}
    if classifies or (classifies is None and "label" in roles and ("text" in roles or not is_chat)):
        return _classified(columns)
    if not is_chat:
        columns.require("text")
    elif "messages" not in roles:
        columns.require("prompt", "response")
    rows = columns.table.rows
    samples = [_conversation(columns, *row) if is_chat else columns.cell(*row, "text") for row in rows]
    return Texts(_as_samples(samples), np.zeros(len(rows), np.int64))

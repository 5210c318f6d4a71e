"""Text files as people and spreadsheets save them: lines, and tables in CSV or JSON Lines."""

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchkiln._extras import need
from torchkiln._stages import log
from torchkiln.errors import FileError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *_JSON_SUFFIXES)
# Code pages are too alike to tell apart, so any but the commonest must be named.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# What another script, UTF-8 with a stray byte, or Polish looks like in Windows-1252.
_GARBLED = re.compile("[^\0-\x7f\xa0\u2014\u2022\u2026]{4,}|[\xc2\xc3\xe2\xef][^\0-\x7f\xa0]|[a-z][³¹¿£¥¯¾][a-z]")
_DELIMITERS = ",;\t|"
_UNIT_SEPARATOR = "\x1f"
# A title or a note may stand above the header.
_MOST_ROWS_TO_HEADER = 20


@dataclass
class Table:
    """Each row has the line that it ends on, and its cells by `column_name`."""

    columns: list[str]
    rows: list[tuple[int, dict[str, Any]]]


def read_text(path: Path, encoding: str | None = None) -> str:
    """With each kind of line ending as a newline. Without an `encoding`, it is Unicode or Windows-1252."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise FileError(f"Cannot read '{path}': {error.strerror}.") from None
    # With no sample to score, the first encoding that fits wins. Scores make it take odd UTF-8 for a code page.
    found = (
        need("charset_normalizer", f"Reading '{path}'")
        .from_bytes(
            content,
            steps=1,
            chunk_size=0,
            cp_isolation=[encoding] if encoding else _ENCODINGS,
            preemptive_behaviour=False,
        )
        .best()
    )
    if found is None:
        raise FileError(
            f"'{path}' is not text in {encoding or 'UTF-8, Windows-1252, or UTF-16 with a byte-order mark'}. "
            "Save it as UTF-8, or name its encoding, as in --encoding cp1251."
        )
    if "\0" in (text := str(found)):
        raise FileError(
            f"'{path}' has a NUL character, which text does not. Remove it or, if the file is UTF-16 without a "
            "byte-order mark, give --encoding utf-16-le."
        )
    if not encoding and found.encoding == "cp1252":
        if garbled := _GARBLED.search(text):
            raise FileError(
                f"'{path}' is not UTF-8, and in Windows-1252 it would read {garbled[0][:30]!r}. "
                "Save it as UTF-8, or name its encoding, as in --encoding cp1251."
            )
        sample = next((line for line in text.splitlines() if not line.isascii()), "")
        log.warning(
            "'%s' is not UTF-8, so it is read as Windows-1252, which gives %r. If that is garbled, save it as UTF-8, "
            "or name its encoding, as in --encoding cp1251.",
            path,
            " ".join(word for word in sample.split() if not word.isascii())[:60],
        )
    return re.sub(r"\r\n?", "\n", text)


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """Those that are not blank, without spaces at their ends."""
    if lines := [line.rstrip() for line in read_text(path, encoding).split("\n") if line.strip()]:
        return lines
    raise FileError(f"'{path}' has no text.")


def column_name(text: str) -> str:
    return " ".join(text.replace("_", " ").casefold().split())


def _cells(text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        if strict:
            raise ValueError(f"line {reader.line_num}: {error}. Check its quotes") from None


def _delimited(text: str, known: Collection[str]) -> Table:
    """The header is the first row with the most known names, under the delimiter that gives it the most."""
    candidates = [
        (len(set(map(column_name, cells)).intersection(known)), -line, len(cells), delimiter, cells)
        for delimiter in _DELIMITERS
        for line, cells in itertools.islice(_cells(text, delimiter, strict=False), _MOST_ROWS_TO_HEADER)
    ]
    if not candidates:
        return Table([], [])
    _, start, _, delimiter, header = max(candidates, key=lambda candidate: candidate[:3])
    if len(header) == 1:  # a spreadsheet quotes only its own delimiter, which such a file does not show
        delimiter = _UNIT_SEPARATOR
    columns, rows = list(map(column_name, header)), []
    if twice := [name for name in columns if name in known and columns.count(name) > 1]:
        raise ValueError(f"it has two columns named '{twice[0]}'")
    for line, cells in _cells("\n" * -start + "".join(text.split("\n", -start)[-start:]), delimiter, strict=True):
        if any(cells[len(columns) :]):
            raise ValueError(
                f"line {line} has {len(cells)} cells, but the header has {len(columns)}. "
                f"Put quotes around a text that holds {delimiter!r}"
            )
        if list(map(column_name, cells)) != columns:  # files that were joined repeat it
            rows.append((line, dict(zip(columns, cells, strict=False))))
    return Table([name for name in columns if name], rows)


def _json_records(text: str) -> Table:
    """An object on each line, or one list of objects, whose places then stand for lines."""
    is_list = text.lstrip().startswith("[")
    items = enumerate(json.loads(text) if is_list else text.split("\n"), 1)
    rows = []
    for line, item in items:
        if not is_list and not item.strip():
            continue
        try:
            record = item if is_list else json.loads(item)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {line} is not JSON: {error.msg}") from None
        if not isinstance(record, dict):
            raise ValueError(f"line {line} is not a JSON object")
        rows.append((line, {column_name(key): value for key, value in record.items()}))
    return Table(list(dict.fromkeys(name for _, cells in rows for name in cells)), rows)


def read_table(path: Path, known: Collection[str], encoding: str | None = None) -> Table:
    """`known` are the names that its columns may have."""
    text = read_text(path, encoding)
    try:
        table = _json_records(text) if path.suffix.lower() in _JSON_SUFFIXES else _delimited(text, known)
    except (ValueError, RecursionError) as error:
        raise FileError(f"Cannot read '{path}': {error}.") from None
    if not table.rows:
        raise FileError(f"'{path}' has no rows of data.")
    return table

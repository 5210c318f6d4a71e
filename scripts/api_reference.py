"""Writes docs/api.md from the package's docstrings: python scripts/api_reference.py"""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torchkiln
from torchkiln.benchmark import Row
from torchkiln.exporting.written import LoadedFile
from torchkiln.program import CompiledMethod

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
HEADING = """# Python API

`python scripts/api_reference.py` writes this page from the docstrings. `kiln COMMAND --help` describes the command
line, and [C and C++](native.md) the native APIs.
"""
# Users get these as results, and never import them.
RESULT_CLASSES = (CompiledMethod, LoadedFile, Row)


def public_names() -> dict[str, Any]:
    """The functions, the main classes, the other classes, and then the errors."""
    named = {name: getattr(torchkiln, name) for name in torchkiln.__all__}
    named |= {kind.__name__: kind for kind in RESULT_CLASSES}

    def place(name: str) -> tuple[bool, bool, bool, str]:
        is_class = inspect.isclass(named[name])
        return is_class, is_class and issubclass(named[name], Exception), name not in ("Program", "Trainer"), name

    return {name: named[name] for name in sorted(named, key=place)}


def members_of(value: Any) -> dict[str, Any]:
    """The public methods and properties that a class has from this package."""
    bases = (base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("torchkiln."))
    members = {name: inspect.getattr_static(value, name) for base in bases for name in vars(base) if name[0] != "_"}
    return {name: each for name, each in members.items() if inspect.isfunction(each) or isinstance(each, property)}


def docstring_of(value: Any) -> str:
    """Empty for the one that `dataclass` makes up, and for one that a class only inherits."""
    text = (value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)) or ""
    return "" if dataclasses.is_dataclass(value) and re.match(r"\w+\(", text) else inspect.cleandoc(text)


def _call(name: str, value: Any) -> str:
    signature = inspect.signature(value)
    given = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return f"{name}{inspect.Signature(given)}"


def _paragraphs(value: Any) -> Iterator[str]:
    """A section of arguments or attributes becomes a table."""
    for paragraph in docstring_of(value).split("\n\n"):
        title, _, body = paragraph.partition(":\n")
        if column := {"Args": "Argument", "Attributes": "Attribute"}.get(title):
            entries = re.findall(r"^(\S[^:]*): (.*(?:\n .*)*)", textwrap.dedent(body), re.MULTILINE)
            rows = (f"| `{names.replace(', ', '`, `')}` | {' '.join(text.split())} |" for names, text in entries)
            yield "\n".join([f"| {column} | Meaning |", "|---|---|", *rows])
        else:
            yield paragraph.replace(":\n    ", ": ")


def _section(name: str, value: Any, owners: dict[Any, str]) -> Iterator[str]:
    """`owners` has the first class to show each member, since several share some."""
    yield f"## {name}"
    if inspect.isfunction(value):
        call = textwrap.fill(_call(f"torchkiln.{name}", value), 100, subsequent_indent="    ")
        yield f"```text\n{call}\n```"
    yield from _paragraphs(value)
    if dataclasses.is_dataclass(value) and "Attributes:" not in docstring_of(value):
        yield f"Fields: {', '.join(f'`{field.name}`' for field in dataclasses.fields(value))}."
    for member, each in members_of(value).items():
        shown, owner = f"{name}.{member}", owners.setdefault(each, name)
        summary, *rest = _paragraphs(each) if owner == name else [f"As for [`{owner}`](#{owner.lower()})."]
        yield f"**`{shown if isinstance(each, property) else _call(shown, each)}`**: {summary}"
        yield from rest


def page() -> str:
    named = public_names()
    index = textwrap.fill(", ".join(f"[`{name}`](#{name.lower()})" for name in named), 120, break_on_hyphens=False)
    owners: dict[Any, str] = {}
    sections = (block for name, value in named.items() for block in _section(name, value, owners))
    return "\n\n".join([HEADING.rstrip(), index, *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())

"""Tells the user's own code from installed libraries, and finds the names that it uses."""

import dis
import functools
import sys
import types
from pathlib import Path
from typing import Any, NamedTuple

import torch

# PyTorch may lie outside site-packages, as a source build or after `pip install --target`.
_NOT_OWN = (*(f"{Path(file).parent}/" for file in (dis.__file__, torch.__file__, Path(__file__).parent)), "<frozen")


def is_own_file(file: str) -> bool:
    return not (file.startswith(_NOT_OWN) or "/site-packages/" in file or "/dist-packages/" in file)


def is_own_module(module: types.ModuleType) -> bool:
    """A notebook's `__main__` has no file."""
    attributes = vars(module)
    file = attributes.get("__file__")
    return is_own_file(file) if isinstance(file, str) else attributes.get("__name__") == "__main__"


def is_own_class(kind: type) -> bool:
    """A file that was run by its path may be in no module."""
    module = sys.modules.get(kind.__module__)
    return module is None or is_own_module(module)


def function_of(member: Any) -> types.FunctionType | None:
    """What a class's member runs."""
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    elif isinstance(member, property):
        member = member.fget
    return member if isinstance(member, types.FunctionType) else None


class Names(NamedTuple):
    of_globals: tuple[str, ...]
    of_anything: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    """With those of the functions and comprehensions within it."""
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    own = (step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    return Names(
        tuple(sorted(set(own).union(*(names.of_globals for names in inner)))),
        tuple(sorted(set(code.co_names).union(*(names.of_anything for names in inner)))),
    )

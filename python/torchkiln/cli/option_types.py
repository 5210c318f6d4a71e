"""Parses the values of options."""

import argparse
import codecs
import math
import re
from typing import Any

from torchkiln.specs import Dim, ShapeOption

_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
_DYNAMIC = re.compile(r"(?P<name>[A-Za-z_]\w*)(:(?P<min>[0-9]{1,12})?\.\.(?P<max>[0-9]{1,12})?)?")


def at_least(least: float, kind: type = int) -> Any:
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return value

    return number


def encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name.removesuffix("-sig")
    except LookupError:
        raise argparse.ArgumentTypeError(f"'{name}' is no encoding, as cp1251, shift_jis and gb18030 are") from None


def _size(text: str) -> int | Dim:
    if re.fullmatch(r"[0-9]{1,12}", text):
        return int(text)
    match = _DYNAMIC.fullmatch(text)
    if not match:
        raise argparse.ArgumentTypeError(
            f"'{text}' is not a size. Write a number, a name, or NAME:MIN..MAX, and end with :DTYPE if need be."
        )
    dim = Dim(match["name"], int(match["min"] or 1), int(match["max"]) if match["max"] else None)
    if dim.max is not None and dim.max < dim.min:
        raise argparse.ArgumentTypeError(f"'{text}' has its bounds out of order.")
    return dim.min if dim.min == dim.max else dim


def shape(text: str) -> ShapeOption:
    """Such as `input_ids=batch:1..64,len:1..256:int64`."""
    name, _, sizes = text.rpartition("=")
    rest, _, dtype = sizes.rpartition(":")
    has_dtype = dtype in _DTYPES
    sizes = rest if has_dtype else sizes
    parts = [part.strip() for part in sizes.split(",")] if sizes.strip() else []
    return ShapeOption(name or None, tuple(map(_size, parts)), dtype if has_dtype else None)

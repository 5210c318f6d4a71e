"""Puts a stand-in in a library function's place while a model is traced."""

import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any


def _forwarding(*args: Any, _kiln_target: Any, **kwargs: Any) -> Any:
    return _kiln_target(*args, **kwargs)


@contextlib.contextmanager
def replaced(function: Any, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Changes the function object itself, since a model may have imported it by name. Other threads see no change."""
    thread, code, defaults = threading.current_thread(), function.__code__, function.__kwdefaults__
    original = types.FunctionType(code, function.__globals__, argdefs=function.__defaults__)
    original.__kwdefaults__ = defaults

    def target(*args: Any, **kwargs: Any) -> Any:
        return (stand_in if threading.current_thread() is thread else original)(*args, **kwargs)

    function.__kwdefaults__ = {**(defaults or {}), "_kiln_target": target}
    function.__code__ = _forwarding.__code__
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, defaults

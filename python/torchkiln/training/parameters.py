"""Parameters by name."""

import fnmatch


def matches(name: str, pattern: str) -> bool:
    """A pattern is a glob, or the name of a module that holds the parameter."""
    return fnmatch.fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")

"""How long work tells its caller how far it has come."""

import contextlib
from collections.abc import Callable

# Takes the amount just done, and a note.
Advance = Callable[[int, str], None]
# Takes the activity's name and its total amount.
Progress = Callable[[str, int], contextlib.AbstractContextManager[Advance]]


def silent(activity: str, total: int) -> contextlib.AbstractContextManager[Advance]:
    return contextlib.nullcontext(lambda amount, note: None)

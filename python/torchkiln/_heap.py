"""The C heap of this process."""

import contextlib
import ctypes


def release_freed() -> None:
    """glibc keeps what has been freed, which after tracing a model is tens of megabytes."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)

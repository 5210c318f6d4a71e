"""Cleaning up that happens even if this process is killed."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def if_killed(*command: str) -> Iterator[None]:
    """Has a shell run `command` if this process dies within the block, which closes the pipe that the shell reads."""
    with subprocess.Popen(
        ["/bin/sh", "-c", 'read -r _; "$@"', "sh", *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of reach of a signal to the whole group
    ) as shell:
        try:
            yield
        finally:
            shell.kill()


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    folder = tempfile.TemporaryDirectory(prefix="kiln-")
    with if_killed("rm", "-rf", "--", folder.name), folder:
        yield Path(folder.name)

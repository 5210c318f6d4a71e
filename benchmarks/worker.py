"""A process of its own for each piece of work, so that a crash is one cell of a table and memory is given back.

The parent must compute nothing in PyTorch or any other runtime, since their threads do not survive a fork.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

_TIMEOUT_SECONDS = 1800

# What a worker does. Each item is the answer to one request.
Steps = Callable[[], Iterator[Any]]


class Failure(Exception):
    def __init__(self, status: Literal["failed", "missing"], note: str) -> None:
        super().__init__(status, note)
        self.status, self.note = status, note


def _as_failure(error: Exception) -> Failure:
    if isinstance(error, ModuleNotFoundError):
        return Failure("missing", f"{error.name} is not installed")
    return error if isinstance(error, Failure) else Failure("failed", f"{type(error).__name__}: {error}")


def _serve(steps: Steps, connection: Connection, parents: Connection, log: Path, scratch: str) -> None:
    tempfile.tempdir = scratch
    parents.close()
    os.setpgid(0, 0)  # so that signals also reach the processes that it starts
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        answers = steps()
        while connection.recv():
            connection.send(next(answers))
    except Exception as error:
        traceback.print_exc()
        sys.stderr.flush()
        connection.send(_as_failure(error))
    finally:
        os.killpg(0, signal.SIGKILL)


class Worker:
    """It is stopped between requests, so that its threads cannot spin through another's turn."""

    log = Path(os.devnull)

    def __init__(self, steps: Steps, fresh: bool = False) -> None:
        """A `fresh` one has imported nothing, and its `steps` must be picklable."""
        context: Any = multiprocessing.get_context("spawn" if fresh else "fork")
        self._connection, theirs = context.Pipe()
        self._scratch = tempfile.TemporaryDirectory()  # the process is killed, and cannot clear up after itself
        arguments = steps, theirs, self._connection, self.log, self._scratch.name
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def ask(self) -> Any:
        self._signal(signal.SIGCONT)
        try:
            self._connection.send(True)
            # A second at a time, so that a suspended command does not use up the limit.
            if not any(self._connection.poll(1) for _ in range(_TIMEOUT_SECONDS)):
                raise Failure("failed", f"no answer in {_TIMEOUT_SECONDS} s")
            answer = self._connection.recv()
        except (EOFError, OSError):
            self._process.join()
            code = self._process.exitcode
            raise Failure("failed", f"crashed: {signal.strsignal(-code) if code < 0 else f'status {code}'}") from None
        if isinstance(answer, Failure):
            raise answer
        self._signal(signal.SIGSTOP)
        return answer

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self._connection.close()
        self._scratch.cleanup()

"""The parent's side of the back ends' processes."""

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

import cloudpickle

from torchkiln.benchmark.results import Status
from torchkiln.errors import BackendError

_MAX_NOTE = 300


class WorkerFailure(Exception):
    def __init__(self, status: Status, note: str) -> None:
        super().__init__(note)
        self.status = status
        self.note = " ".join(note.split())[:_MAX_NOTE]


def _last_words(log: bytes) -> str:
    return log.decode(errors="replace").strip().rpartition("\n")[2]


class Launcher:
    """Starts and ends the processes, for any number of comparisons on any threads."""

    def __init__(self, threads: int) -> None:
        environment = os.environ | {
            "OMP_NUM_THREADS": str(threads),
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # the usual check starts CUDA, which a fork would break
        }
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "torchkiln.benchmark.launcher", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # it outlives a Ctrl-C, to end the others
            )
        self._connection = Connection(ours.detach())
        self._turn = threading.Lock()

    def _ask(self, request: tuple[Any, ...], descriptor: int | None = None) -> int:
        try:
            with self._turn:
                self._connection.send(request)
                if descriptor is not None:
                    send_handle(self._connection, descriptor, self._process.pid)
                return int(self._connection.recv())
        except (EOFError, OSError):
            self._log.seek(0)
            raise BackendError(f"The back ends cannot be started: {_last_words(self._log.read())}") from None

    def start(self, modules: Sequence[str], log: Path) -> tuple[int, Connection]:
        """`modules` are imported before the fork, so that the next process finds them there."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            search_path = [os.fspath(Path(entry).resolve()) for entry in sys.path]
            return self._ask(("start", search_path, modules, log), theirs.fileno()), Connection(ours.detach())

    def end(self, pid: int) -> int:
        """Gives the process's exit code."""
        return self._ask(("end", pid))

    def close(self) -> None:
        self._connection.close()
        self._process.wait()
        self._log.close()


class WorkerProcess:
    """It is stopped between its turns, so that its threads cannot spin through another's."""

    def __init__(self, launcher: Launcher, modules: Sequence[str], folder: Path, timeout: float) -> None:
        self._launcher = launcher
        self._timeout = timeout
        self._log = folder / "log.txt"
        self.pid, self._connection = launcher.start(modules, self._log)
        self._exit_code: int | None = None

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def _crash(self) -> WorkerFailure:
        code = self.close()
        cause = f"it ended with status {code}" if code >= 0 else f"{signal.strsignal(-code)}"
        last_line = _last_words(self._log.read_bytes())
        return WorkerFailure("crashed", f"{cause}: {last_line}" if last_line else cause)

    def _answers_in_time(self) -> bool:
        """It waits a second at a time, so that a suspended command or machine does not use up the limit."""
        waits = math.ceil(self._timeout)
        return any(self._connection.poll(self._timeout / waits) for _ in range(waits))

    def ask(self, request: Any) -> dict[str, Any]:
        try:
            message = cloudpickle.dumps(request)
        except Exception as error:  # whatever a closure holds
            raise WorkerFailure("failed", f"it cannot be sent to another process: {error}") from error
        self._signal(signal.SIGCONT)
        try:
            self._connection.send_bytes(message)
            if not self._answers_in_time():
                raise WorkerFailure("timed out", f"no answer in {self._timeout:g} s")
            answer: dict[str, Any] | str = self._connection.recv()
        except (EOFError, OSError):
            raise self._crash() from None
        if isinstance(answer, str):
            raise WorkerFailure("failed", answer)
        self._signal(signal.SIGSTOP)
        return answer

    def close(self) -> int:
        """Gives the process's exit code."""
        if self._exit_code is None:
            self._exit_code = self._launcher.end(self.pid)
            self._connection.close()
        return self._exit_code

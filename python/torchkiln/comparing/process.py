"""The parent's side of a back end's process."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from torchkiln.comparing.report import Status

_MAX_NOTE = 300


class DroppedOut(Exception):
    def __init__(self, status: Status, note: str) -> None:
        super().__init__(note)
        self.status = status
        self.note = " ".join(note.split())[:_MAX_NOTE]


class Contender:
    """It is stopped between its turns, so that its threads cannot spin through another's."""

    def __init__(self, folder: Path, threads: int, timeout: float) -> None:
        self._timeout = timeout
        self._log = folder / "log.txt"
        environment = os.environ | {
            "OMP_NUM_THREADS": str(threads),
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        }
        ours, theirs = socket.socketpair()
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "torchkiln.comparing.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env=environment,
                preexec_fn=os.setpgrp,  # so that a signal also reaches the compilers that it starts
            )
        self._connection = Connection(ours.detach())
        self._connection.send([os.fspath(Path(entry).resolve()) for entry in sys.path])

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def _crash(self) -> DroppedOut:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode
        cause = f"it ended with status {code}" if code is None or code >= 0 else f"{signal.strsignal(-code)}"
        last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        return DroppedOut("crashed", f"{cause}: {last_line}" if last_line else cause)

    def ask(self, request: Any) -> dict[str, Any]:
        try:
            message = cloudpickle.dumps(request)
        except Exception as error:  # whatever a closure holds
            raise DroppedOut("failed", f"it cannot be sent to another process: {error}") from error
        self._signal(signal.SIGCONT)
        try:
            self._connection.send_bytes(message)
            if not self._connection.poll(self._timeout):
                raise DroppedOut("timed out", f"no answer in {self._timeout:g} s")
            answer: dict[str, Any] | str = self._connection.recv()
        except (EOFError, OSError):
            raise self._crash() from None
        if isinstance(answer, str):
            raise DroppedOut("failed", answer)
        self._signal(signal.SIGSTOP)
        return answer

    def close(self) -> None:
        if not self._connection.closed:
            self._signal(signal.SIGKILL)
            self._process.wait()
            self._connection.close()

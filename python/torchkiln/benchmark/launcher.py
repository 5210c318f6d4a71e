"""The process that the back ends' processes are forked from, so that PyTorch is imported only once.

It is started as `python -m torchkiln.benchmark.launcher DESCRIPTOR`. It computes nothing and touches no GPU, since
neither OpenMP's threads nor CUDA survive a fork.
"""

import contextlib
import gc
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path

from torchkiln.benchmark import worker


def _start(parent: Connection, modules: Sequence[str], log: Path) -> int:
    descriptor = recv_handle(parent)
    for module in modules:
        with contextlib.suppress(Exception):  # the worker meets the same error, and reports it
            importlib.import_module(module)
    gc.freeze()
    if (pid := os.fork()) == 0:
        try:
            parent.close()
            os.setpgid(0, 0)
            os.set_inheritable(descriptor, False)
            with log.open("wb") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
            worker.serve(Connection(descriptor))
        finally:
            os._exit(1)
    os.close(descriptor)
    # In a group of its own, a signal also reaches the compilers that it starts.
    os.setpgid(pid, pid)
    return pid


def _end(pid: int) -> int:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main() -> None:
    warnings.simplefilter("ignore")
    parent, children = Connection(int(sys.argv[1])), set()
    with contextlib.suppress(EOFError, OSError):
        while True:
            match parent.recv():
                case ("start", search_path, modules, log):
                    sys.path[:] = search_path
                    children.add(pid := _start(parent, modules, log))
                    parent.send(pid)
                case ("end", pid):
                    children.remove(pid)
                    parent.send(_end(pid))
    for pid in children:
        _end(pid)
    os._exit(0)  # tearing PyTorch down takes a second


if __name__ == "__main__":
    main()

"""Logs a compile's stages, and writes the graph after each if asked."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

from torchkiln._files import make_folder, replacing

log = logging.getLogger("torchkiln")


class Stages:
    def __init__(self, dump: str | os.PathLike[str] | None = None) -> None:
        self._folder = None if dump is None else Path(dump)
        self._count = 0
        self._start = time.perf_counter()
        if self._folder:
            make_folder(self._folder)

    def finished(self, stage: str, describe: Callable[[], str] | None = None) -> None:
        log.info("%-18s %7.3f s", stage, time.perf_counter() - self._start)
        if self._folder and describe:
            self._count += 1
            with replacing(self._folder / f"{self._count:02}-{stage}.txt") as file:
                file.write(describe().encode())
        self._start = time.perf_counter()

"""Prepares the back ends one at a time, and then times them in turns."""

import contextlib
import math
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from torchkiln import _cache, _core, _options
from torchkiln._cleanup import temporary_folder
from torchkiln.backends import Backend, all_backends, backend_named
from torchkiln.backends.artifact_cache import ArtifactCache
from torchkiln.benchmark.case import Case
from torchkiln.benchmark.process import Launcher, WorkerFailure, WorkerProcess
from torchkiln.benchmark.report import Report
from torchkiln.benchmark.results import BASELINE, Row
from torchkiln.errors import BackendError, FileError, InputError

_RTOL = 1e-4
# With less of the memory free, those that are prepared are timed and closed before any more start.
_LEAST_FREE_SHARE = 0.4
# One turn is enough for a back end whose call takes this long, and this many times as long as eager's.
_STRAGGLER_SECONDS = 1.0
_STRAGGLER_FACTOR = 4.0
# They are slow to import, and safe to fork after.
_MODEL_LIBRARIES = ("timm", "torchvision", "transformers")

Show = Callable[[Report], None]


@dataclass(frozen=True)
class Settings:
    threads: int
    atol: float
    rtol: float | None
    rounds: int
    timeout: float
    options: Mapping[str, Any]
    keep: Path | None

    def __post_init__(self) -> None:
        if not (isinstance(self.rounds, int) and self.rounds >= 1 and 0 < self.timeout < math.inf):
            raise InputError("rounds must be a whole number above zero, and timeout a finite one.")
        if not (self.atol >= 0 and (self.rtol is None or self.rtol >= 0)):
            raise InputError("atol and rtol must not be below zero.")
        try:
            if self.keep:
                self.keep.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FileError(f"Cannot cache files in '{self.keep}': {error.strerror}.") from None


@dataclass
class _Entry:
    row: Row
    worker: WorkerProcess
    folder: Path
    # Of its calls in the present group.
    times: list[float] = field(default_factory=list)

    @property
    def stays(self) -> bool:
        """Those that the others are measured against run in every group."""
        return self.row.backend == BASELINE or self.row.is_kiln


def thread_count(threads: int | None) -> int:
    _options.run_options(threads, True)
    return threads or _core.default_thread_count()


def choose_backends(names: Sequence[str] | str | None, train: bool) -> list[Backend]:
    """The baseline comes first, asked for or not."""
    if names is None:
        chosen = [backend for backend in all_backends() if not backend.is_slow and not backend.why_not(train)]
    elif names in ("all", ["all"]):
        chosen = all_backends()
    else:
        chosen = [backend_named(name.strip()) for name in (names.split(",") if isinstance(names, str) else names)]
    return list({backend.name: backend for backend in (backend_named(BASELINE), *chosen)}.values())


def _is_short_of_memory() -> bool:
    try:
        sizes = {line.split(":")[0]: int(line.split()[1]) for line in Path("/proc/meminfo").read_text().splitlines()}
        return sizes["MemAvailable"] < _LEAST_FREE_SHARE * sizes["MemTotal"]
    except (OSError, KeyError):
        return False


def _save_case(case: Case, path: Path) -> None:
    """Classes that another process could not import, such as those of `file.py:Class`, go by value."""
    names = {type(module).__module__ for module in case.model.modules()} & sys.modules.keys()
    homeless = [
        sys.modules[name]
        for name in names - cloudpickle.list_registry_pickle_by_value()
        if not any(finder.find_spec(name.partition(".")[0], None) for finder in sys.meta_path)
    ]
    try:
        for module in homeless:
            cloudpickle.register_pickle_by_value(module)
        with path.open("wb") as file:
            cloudpickle.dump((case.model, case.calls, case.learning_rate), file)
    except Exception as error:  # whatever the model holds
        raise InputError(f"The model cannot be sent to the back ends' processes: {error}") from error
    finally:
        for module in homeless:
            cloudpickle.unregister_pickle_by_value(module)


class _Runner:
    def __init__(
        self, report: Report, case: Case, settings: Settings, launcher: Launcher, folder: Path, show: Show
    ) -> None:
        self._report = report
        self._case = case
        self._settings = settings
        self._launcher = launcher
        self._folder = folder
        self._show = show
        self._entries: list[_Entry] = []
        self._artifacts = ArtifactCache(settings.keep.absolute(), case.fingerprint()) if settings.keep else None
        homes = {type(module).__module__ for module in case.model.modules()}
        self._modules = ["torch._dynamo", *sorted(name for name in homes if name.partition(".")[0] in _MODEL_LIBRARIES)]
        _save_case(case, folder / "case")

    def close(self) -> None:
        for entry in list(self._entries):
            self._close_worker(entry)

    def _close_worker(self, entry: _Entry) -> None:
        entry.worker.close()
        self._entries.remove(entry)
        shutil.rmtree(entry.folder, ignore_errors=True)
        if self._artifacts:
            self._artifacts.discard_unfinished(entry.worker.pid)

    @contextlib.contextmanager
    def _watching(self, entry: _Entry) -> Iterator[None]:
        try:
            yield
        except WorkerFailure as failure:
            if entry.row.backend == BASELINE:
                raise BackendError(
                    f"There is nothing to compare with, as eager itself {failure.status}: {failure.note}"
                ) from None
            entry.row.status, entry.row.note = failure.status, failure.note
            self._close_worker(entry)
        self._show(self._report)

    def prepare(self, backend: Backend) -> None:
        if not all(entry.stays for entry in self._entries) and _is_short_of_memory():
            self.time_group()
        settings, row = self._settings, self._report[backend.name]
        row.status = "preparing"
        self._show(self._report)
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        entry = _Entry(row, WorkerProcess(self._launcher, self._modules, folder, settings.timeout), folder)
        self._entries.append(entry)
        prepare = backend.prepare_training if self._report.train else backend.prepare
        request = {"prepare": prepare, "case": self._folder / "case", "folder": folder, "artifacts": self._artifacts}
        with self._watching(entry):
            facts = entry.worker.ask(request | {"threads": settings.threads, "options": settings.options})
            row.compile_seconds, row.reused = facts["compile_seconds"], facts["reused"]
            row.file_bytes = facts["file_bytes"]
            rtol = settings.rtol if settings.rtol is not None else backend.rtol or _RTOL
            row.error, row.note = self._case.check(facts["answers"], settings.atol, rtol)
            row.status = "wrong" if row.note else "ok"

    def time_group(self) -> None:
        """Times all that are prepared, in turns."""
        self._report.groups.append({})
        for entry in self._entries:
            entry.times = []
        for _ in range(self._settings.rounds):
            for entry in list(self._entries):
                with self._watching(entry):
                    self._take_turn(entry)
        for entry in [entry for entry in self._entries if not entry.stays]:
            self._close_worker(entry)

    def _take_turn(self, entry: _Entry) -> None:
        facts, row, group = entry.worker.ask(True), entry.row, self._report.groups[-1]
        entry.times += facts["times"]
        group.setdefault(row.backend, []).append(1e3 * statistics.median(facts["times"]))
        times = np.array(entry.times)
        row.p10_ms, row.median_ms, row.p90_ms = (1e3 * float(q) for q in np.percentile(times, (10, 50, 90)))
        row.total_seconds, row.calls, row.peak_bytes = float(times.sum()), len(times), facts["peak_bytes"]
        row.speed_up = self._report.speed_up(row.backend)
        if not entry.stays and times.min() > _STRAGGLER_SECONDS and row.speed_up < 1 / _STRAGGLER_FACTOR:
            self._close_worker(entry)


def _note_close_calls(report: Report) -> None:
    """Of those that beat the fastest in a quarter of the rounds or more."""
    fastest, *others = report.ranking or [BASELINE]
    for name in others:
        wins = [ratio >= 1 for ratio in report.speed_ups(name, over=fastest)]
        if 4 * sum(wins) >= len(wins):
            report[name].note = f"the noise is larger than its difference from {fastest}"


def _find_peers(report: Report, backends: Sequence[Backend]) -> None:
    rtols = {backend.name: backend.rtol or _RTOL for backend in backends}
    right = [report[name] for name in report.ranking]
    for row in (row for row in right if row.is_kiln):
        peers = (peer.backend for peer in right if not peer.is_kiln and rtols[peer.backend] <= rtols[row.backend])
        if ratios := [(report.speed_up(row.backend, over=peer), peer) for peer in peers]:
            row.speed_up_over_peer, row.peer = min(ratios)


def measure(
    name: str, case: Case, backends: Sequence[Backend], settings: Settings, launcher: Launcher, show: Show
) -> Report:
    inputs = [f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in case.calls[0]]
    report = Report(name, case.learning_rate is not None, inputs, settings.threads, _cache.cpu_name())
    for backend in backends:
        reason = backend.why_not(report.train)
        report.rows.append(Row(backend.name, "unavailable", reason) if reason else Row(backend.name))
    with (
        temporary_folder() as folder,
        contextlib.closing(_Runner(report, case, settings, launcher, folder, show)) as runner,
    ):
        # Those that run in every group come first.
        for backend in sorted(backends, key=lambda b: (b.name != BASELINE, not report[b.name].is_kiln)):
            if report[backend.name].status == "waiting":
                runner.prepare(backend)
        runner.time_group()
    _note_close_calls(report)
    _find_peers(report, backends)
    return report

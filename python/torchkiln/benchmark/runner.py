"""Prepares the back ends one at a time, and then times them in turns."""

import contextlib
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from torchkiln import _cache
from torchkiln._cleanup import temporary_folder
from torchkiln.backends import Backend
from torchkiln.backends.artifact_cache import ArtifactCache
from torchkiln.benchmark.case import Case
from torchkiln.benchmark.process import Launcher, WorkerFailure, WorkerProcess
from torchkiln.benchmark.report import Report
from torchkiln.benchmark.results import BASELINE, Row, figure
from torchkiln.benchmark.settings import Settings
from torchkiln.errors import BackendError

_RTOL = 1e-4
# With less of the memory free, those that are prepared are timed and closed before any more start.
_LEAST_FREE_SHARE = 0.4
# One turn is enough for a back end whose call takes this long, and this many times as long as eager's.
_STRAGGLER_SECONDS = 1.0
_STRAGGLER_FACTOR = 4.0
# They are slow to import, and safe to fork after.
_MODEL_LIBRARIES = ("timm", "torchvision", "transformers")

Show = Callable[[Report], None]


@dataclass
class _Entry:
    row: Row
    worker: WorkerProcess
    folder: Path
    # The seconds of each call in each turn.
    turns: list[list[float]] = field(default_factory=list)

    @property
    def stays(self) -> bool:
        """Those that the others are measured against run in every group."""
        return self.row.backend == BASELINE or self.row.is_kiln


def _is_short_of_memory() -> bool:
    try:
        sizes = {line.split(":")[0]: int(line.split()[1]) for line in Path("/proc/meminfo").read_text().splitlines()}
        return sizes["MemAvailable"] < _LEAST_FREE_SHARE * sizes["MemTotal"]
    except (OSError, KeyError):
        return False


def _percentiles(turns: Sequence[Sequence[float]]) -> list[float]:
    """The 10th, 50th and 90th in milliseconds. Turns weigh the same, though a quiet one holds more calls."""
    times = np.concatenate(turns)
    order = np.argsort(times)
    weights = np.concatenate([np.full(len(turn), 1 / len(turn) / len(turns)) for turn in turns])[order]
    found = np.interp((0.1, 0.5, 0.9), np.cumsum(weights) - weights / 2, times[order])
    return [float(figure(1e3 * seconds)) for seconds in found]


class Comparison:
    """One model on several back ends. Call `prepare`, then `measure`, then `close`.

    Several may prepare at once on threads of their own, so long as they are then measured one at a time.
    """

    def __init__(
        self,
        name: str,
        case: Case,
        backends: Sequence[Backend],
        settings: Settings,
        launcher: Launcher,
        show: Show = lambda report: None,
    ) -> None:
        inputs = [f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in case.calls[0]]
        self._report = Report(name, case.learning_rate is not None, inputs, settings.threads, _cache.cpu_name())
        for backend in backends:
            reason = backend.why_not(self._report.train)
            self._report.rows.append(Row(backend.name, "unavailable", reason) if reason else Row(backend.name))
        self._case = case
        self._backends = backends
        self._settings = settings
        self._launcher = launcher
        self._show = show
        self._entries: list[_Entry] = []
        self._artifacts = ArtifactCache(settings.keep.absolute(), case.fingerprint()) if settings.keep else None
        homes = {type(module).__module__ for module in case.model.modules()}
        self._modules = ["torch._dynamo", *sorted(name for name in homes if name.partition(".")[0] in _MODEL_LIBRARIES)]
        self._held = contextlib.ExitStack()
        self._folder = self._held.enter_context(temporary_folder())

    def prepare(self) -> None:
        """Has each back end compile the model, and checks its results."""
        report = self._report
        self._case.save(self._folder / "case")
        # Those that run in every group come first.
        for backend in sorted(self._backends, key=lambda b: (b.name != BASELINE, not report[b.name].is_kiln)):
            if report[backend.name].status == "waiting":
                self._prepare(backend)

    def measure(self) -> Report:
        self._time_group()
        _note_close_calls(self._report)
        _find_peers(self._report, self._backends)
        return self._report

    def close(self) -> None:
        with self._held:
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

    def _prepare(self, backend: Backend) -> None:
        if not all(entry.stays for entry in self._entries) and _is_short_of_memory():
            self._time_group()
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

    def _time_group(self) -> None:
        """Times all that are prepared, in turns."""
        self._report.groups.append({})
        for _ in range(self._settings.rounds):
            for entry in list(self._entries):
                with self._watching(entry):
                    self._take_turn(entry)
        for entry in [entry for entry in self._entries if not entry.stays]:
            self._close_worker(entry)

    def _take_turn(self, entry: _Entry) -> None:
        facts, row, group = entry.worker.ask(True), entry.row, self._report.groups[-1]
        entry.turns.append(facts["times"])
        group.setdefault(row.backend, []).append(1e3 * statistics.median(facts["times"]))
        row.p10_ms, row.median_ms, row.p90_ms = _percentiles(entry.turns)
        row.total_seconds, row.calls = sum(map(sum, entry.turns)), sum(map(len, entry.turns))
        row.peak_bytes = facts["peak_bytes"]
        for timed in (other for other in self._report.rows if other.calls):  # eager's turn changes them all
            timed.speed_up = self._report.speed_up(timed.backend)
        is_slow = (
            min(facts["times"]) > _STRAGGLER_SECONDS
            and self._report.speed_up(BASELINE, row.backend) > _STRAGGLER_FACTOR
        )
        if is_slow and not entry.stays:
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
    with contextlib.closing(Comparison(name, case, backends, settings, launcher, show)) as comparison:
        comparison.prepare()
        return comparison.measure()

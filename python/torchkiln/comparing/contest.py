"""Prepares the back ends one at a time, and then times them in turns."""

import contextlib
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
from torchkiln.backends import Backend, all_backends, backend_named
from torchkiln.comparing.problem import Problem
from torchkiln.comparing.process import Contender, DroppedOut
from torchkiln.comparing.report import Report, Row
from torchkiln.errors import BackendError, InputError

_BASELINE = "eager"
_RTOL = 1e-4
# With less of the memory free, those that are prepared are timed and closed before any more start.
_LEAST_FREE_SHARE = 0.4


@dataclass(frozen=True)
class Rules:
    threads: int
    atol: float
    rtol: float | None
    rounds: int
    timeout: float
    options: Mapping[str, Any]


@dataclass
class _Entry:
    row: Row
    contender: Contender
    folder: Path
    # The calls of each turn.
    turns: list[list[float]] = field(default_factory=list)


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
    return list({backend.name: backend for backend in (backend_named(_BASELINE), *chosen)}.values())


def _is_short_of_memory() -> bool:
    try:
        sizes = {line.split(":")[0]: int(line.split()[1]) for line in Path("/proc/meminfo").read_text().splitlines()}
        return sizes["MemAvailable"] < _LEAST_FREE_SHARE * sizes["MemTotal"]
    except (OSError, KeyError):
        return False


def _save_problem(problem: Problem, path: Path) -> None:
    """Classes that another process could not import, such as those of `file.py:Class`, go by value."""
    names = {type(module).__module__ for module in problem.model.modules()} & sys.modules.keys()
    homeless = [
        sys.modules[name]
        for name in names - cloudpickle.list_registry_pickle_by_value()
        if not any(finder.find_spec(name.partition(".")[0], None) for finder in sys.meta_path)
    ]
    try:
        for module in homeless:
            cloudpickle.register_pickle_by_value(module)
        with path.open("wb") as file:
            cloudpickle.dump((problem.model, problem.calls, problem.learning_rate), file)
    except Exception as error:  # whatever the model holds
        raise InputError(f"The model cannot be sent to the back ends' processes: {error}") from error
    finally:
        for module in homeless:
            cloudpickle.unregister_pickle_by_value(module)


class _Contest:
    def __init__(
        self, report: Report, problem: Problem, rules: Rules, folder: Path, show: Callable[[Report], None]
    ) -> None:
        self._report = report
        self._problem = problem
        self._rules = rules
        self._folder = folder
        self._show = show
        self._entries: list[_Entry] = []
        self._speed_ups: dict[str, list[float]] = {}
        _save_problem(problem, folder / "problem")

    def close(self, kept: int = 0) -> None:
        for entry in self._entries[kept:]:
            self._dismiss(entry)

    def _dismiss(self, entry: _Entry) -> None:
        entry.contender.close()
        self._entries.remove(entry)
        shutil.rmtree(entry.folder, ignore_errors=True)

    @contextlib.contextmanager
    def _watching(self, entry: _Entry) -> Iterator[None]:
        try:
            yield
        except DroppedOut as failure:
            if entry.row.backend == _BASELINE:
                raise BackendError(
                    f"There is nothing to compare with, as eager itself {failure.status}: {failure.note}"
                ) from None
            entry.row.status, entry.row.note = failure.status, failure.note
            self._dismiss(entry)
        self._show(self._report)

    def enter(self, backend: Backend) -> None:
        if len(self._entries) > 1 and _is_short_of_memory():
            self.race()
        rules, row = self._rules, self._report[backend.name]
        row.status = "preparing"
        self._show(self._report)
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        entry = _Entry(row, Contender(folder, rules.threads, rules.timeout), folder)
        self._entries.append(entry)
        prepare = backend.prepare_training if self._report.train else backend.prepare
        order = {"prepare": prepare, "problem": self._folder / "problem", "folder": folder}
        with self._watching(entry):
            facts = entry.contender.ask(order | {"threads": rules.threads, "options": rules.options})
            row.compile_seconds, row.file_bytes = facts["compile_seconds"], facts["file_bytes"]
            rtol = rules.rtol if rules.rtol is not None else backend.rtol or _RTOL
            row.error, row.note = self._problem.judge(facts["answers"], rules.atol, rtol)
            row.status = "wrong" if row.note else "ok"

    def race(self) -> None:
        """Only the baseline stays, to tie this heat's figures to the next one's."""
        self._entries[0].turns = []
        for _ in range(self._rules.rounds):
            for entry in list(self._entries):
                with self._watching(entry):
                    facts = entry.contender.ask(True)
                    entry.turns.append(facts["times"])
                    entry.row.peak_bytes = facts["peak_bytes"]
                    self._summarize(entry)
        self.close(kept=1)

    def _summarize(self, entry: _Entry) -> None:
        row, times = entry.row, np.concatenate(entry.turns)
        row.p10_ms, row.median_ms, row.p90_ms = (1e3 * float(q) for q in np.percentile(times, (10, 50, 90)))
        row.total_seconds, row.calls = float(times.sum()), len(times)
        pairs = zip(self._entries[0].turns, entry.turns, strict=True)
        self._speed_ups[row.backend] = [statistics.median(base) / statistics.median(own) for base, own in pairs]
        row.speed_up = statistics.median(self._speed_ups[row.backend])

    def note_close_calls(self) -> None:
        """Of those that beat the fastest in a quarter of the rounds or more."""
        ranking = self._report.ranking
        for name in ranking[1:]:
            wins = [own >= best for own, best in zip(self._speed_ups[name], self._speed_ups[ranking[0]], strict=True)]
            if 4 * sum(wins) >= len(wins):
                self._report[name].note = f"the noise is larger than its difference from {ranking[0]}"


def hold(
    name: str, problem: Problem, backends: Sequence[Backend], rules: Rules, show: Callable[[Report], None]
) -> Report:
    inputs = [f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in problem.calls[0]]
    report = Report(name, problem.learning_rate is not None, inputs, rules.threads, _cache.cpu_name())
    for backend in backends:
        reason = backend.why_not(report.train)
        report.rows.append(Row(backend.name, "unavailable", reason) if reason else Row(backend.name))
    with (
        tempfile.TemporaryDirectory(prefix="kiln-") as folder,
        contextlib.closing(_Contest(report, problem, rules, Path(folder), show)) as contest,
    ):
        for backend in backends:
            if report[backend.name].status == "waiting":
                contest.enter(backend)
        contest.race()
        contest.note_close_calls()
    return report

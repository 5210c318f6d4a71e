"""What each module of `sections` describes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.race import Contender, Settings
from benchmarks.report import Races, Report


@dataclass(frozen=True)
class Section:
    title: str
    cases: Sequence[str]
    # Calls the recipes that a case needs. All other work is left to the contenders themselves.
    contenders: Callable[[str, Settings], Mapping[str, Contender]]
    # Is given the cases that have been measured.
    report: Callable[[Report, Races], None]
    rounds: int = 7
    # Modules that are slow to import and safe to fork after.
    imports: Sequence[str] = ()
    # Whether each contender starts in a process that has imported nothing.
    fresh: bool = False
    # Whether its figures depend on having the CPU to themselves.
    is_timed: bool = True

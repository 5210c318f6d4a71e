"""The page of figures is only as honest as the code that compares and reports."""

import os
import signal

import numpy as np
import pytest

from benchmarks import page, race
from benchmarks.race import Result
from benchmarks.report import Report
from benchmarks.results import Measurement, Results
from benchmarks.section import Section


def test_a_race_tells_right_from_wrong_and_survives_a_crash():
    expected = np.ones(3)
    contenders = {
        "Kiln": lambda: race.checked(lambda: [expected], expected),
        "off": lambda: race.checked(lambda: [1.01 * expected], expected),
        "crashing": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "absent": lambda: __import__("no_such_runtime"),
        "timing itself": lambda: race.Trial(lambda: 7.0, 0, True, times_itself=True),
    }
    found = race.run(contenders, 2)
    assert [result.status for result in found.values()] == ["ok", "wrong", "failed", "missing", "ok"]
    assert len(found["Kiln"].seconds) == 2 and found["timing itself"].seconds == [7.0, 7.0]


def test_the_lead_is_over_the_fastest_peer_that_is_right():
    times = {"Kiln": [1.0, 2.0, 1.0], "slow": [3.0, 6.0, 3.0], "fast": [2.0, 4.0, 9.0]}
    found = {name: Result(seconds=seconds) for name, seconds in times.items()}
    lead = Report().lead("case", found | {"fastest": Result("wrong", seconds=[0.1] * 3)})
    assert (lead.ratio, lead.peer) == (pytest.approx(2), "fast")


def test_the_page_names_losses_disturbances_and_what_was_not_measured(tmp_path):
    section = Section("Speed", ["lost", "skipped"], dict, lambda report, races: report.speed_table("Case", races))
    found = {"Kiln": Result(seconds=[2.0], disturbed_turns=1), "peer": Result(seconds=[1.0])}
    results = Results("a CPU with AMX, on 2 threads", {"speed": {"lost": Measurement("2026-01-01", {}, found)}})
    results.save(tmp_path / "results.json")
    page.write(Results.load(tmp_path / "results.json", results.machine), {"speed": section}, tmp_path)
    text = " ".join((tmp_path / "performance.md").read_text().split())
    assert "lost: 0.50 of the speed of peer" in text
    assert "trust them less:** lost. Not measured: skipped." in text
    assert "nothing of AVX2 alone, AVX-512, Arm or GPUs" in text

import json

import pytest
import torch
import torchkiln
from torchkiln import Profile, ProfileStep
from torchkiln.cli import main, profiling

STEPS = Profile(
    ProfileStep(module, operators, "gemm", (2, 3), 1e6, milliseconds / 1e3)
    for module, operators, milliseconds in [
        ("stem", "conv", 4),
        ("blocks.0.attention", "matmul", 2),
        ("blocks.0.attention", "attention", 3),
        ("blocks.0", "add", 0.0000004),
        ("", "mul", 1 / 3),
        ("blocks.1.attention", "attention", 1),
    ]
)


def test_layers_sum_their_steps_and_come_slowest_first():
    first, second, *_ = STEPS.layers()
    assert first == ProfileStep("blocks.0.attention", "attention", "gemm", (2, 3), 2e6, 0.005)
    assert second.module == "stem"
    assert [row.module for row in STEPS.layers(lambda name: name.split(".")[0])] == ["blocks", "stem", ""]


def test_a_trace_nests_steps_in_their_modules(tmp_path):
    STEPS.save_trace(tmp_path / "trace.json")
    events = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if "ts" in event]
    open_spans, paths = [], []
    for event in events:
        start, end = round(1e3 * event["ts"]), round(1e3 * event["ts"]) + round(1e3 * event["dur"])
        open_spans = [(name, stop) for name, stop in open_spans if stop > start]
        assert all(end <= stop for _, stop in open_spans)
        open_spans.append((event["name"], end))
        if event["cat"] == "step":
            paths.append([name for name, _ in open_spans])
    assert paths[2:5] == [
        ["blocks", "blocks.0", "blocks.0.attention", "attention"],
        ["blocks", "blocks.0", "add"],
        ["mul"],
    ]
    assert len(paths) == len(STEPS) and end == pytest.approx(1e9 * STEPS.seconds)


def test_the_report_leads_with_the_slowest_layers(capsys, monkeypatch):
    monkeypatch.setattr(profiling, "_SLOWEST", 2)
    profiling._show(STEPS)
    slowest, repeated, steps = (part.splitlines() for part in capsys.readouterr().out.strip().split("\n\n"))
    assert slowest[0] == "Slowest layers (2 of 5, with 87% of 10.3 ms):"
    assert [line.split()[:2] for line in slowest[2:]] == [["blocks.0.attention", "5.000"], ["stem", "4.000"]]
    assert repeated[2].split()[:2] == ["blocks.*.attention", "6.000"]
    assert len(steps) == 2 + len(STEPS)


def test_the_command_writes_a_trace(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(profiling.timing, "SECONDS", 0)
    torchkiln.compile(torch.nn.Sequential(torch.nn.Linear(3, 2)), (torch.ones(3),)).save("m.kiln")
    assert main(["run", "m.kiln", "--trace", "trace.json"]) == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(event["cat"], event["name"]) for event in events[1:]] == [("module", "0"), ("step", "matmul+add")]
    assert main(["run", "m.kiln", "--trace", "m.kiln"]) == 1
    assert "would overwrite the input" in capsys.readouterr().err

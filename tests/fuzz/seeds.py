"""Writes the fuzzers' first inputs into a folder, from the operator tests' cases."""

import contextlib
import json
import struct
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import torch
import torchkiln
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))

import export_cases
import quantized_models

MOST_BYTES = 40_000
folder, scratch = Path(sys.argv[1]), Path(tempfile.mkdtemp())


def keep(kind, name, data):
    (folder / kind).mkdir(parents=True, exist_ok=True)
    if len(data) <= MOST_BYTES:
        (folder / kind / name).write_bytes(data)


def compact(value):
    """Without the nodes' stack traces, which are most of the text and only ever printed."""
    if isinstance(value, dict):
        return {key: {} if key == "metadata" and "target" in value else compact(item) for key, item in value.items()}
    return list(map(compact, value)) if isinstance(value, list) else value


def keep_description(name, path):
    data = path.read_bytes()
    keep("kiln", name, data[40 : 40 + struct.unpack_from("<q", data, 16)[0]])


def keep_kiln(name, program):
    program.save(scratch / "m.kiln")
    keep_description(name, scratch / "m.kiln")


def keep_all(name, exported):
    keep_kiln(name, torchkiln.compile(exported))
    torch.export.save(exported, scratch / "m.pt2")
    with zipfile.ZipFile(scratch / "m.pt2") as archive:
        entries = {entry: archive.read(entry) for entry in archive.namelist()}
    for entry, data in entries.items():
        is_data = "/data/" in entry
        entries[entry] = (
            compact(json.loads(data)) if entry.endswith(".json") else len(data) if is_data else data.decode()
        )
    keep("pt2", name, json.dumps(entries, separators=(",", ":")).encode())
    for delegate in ("xnnpack", None):
        with contextlib.suppress(torchkiln.UnsupportedError):
            written = torchkiln.export(exported, scratch / "m.pte", delegate=delegate)
            keep("pte", f"{name}-{delegate}", written.path.read_bytes())


for name in export_cases.STATIC:
    keep_all(name, export_cases.captured(name)[0])
for name in export_cases.DYNAMIC:
    keep_all(f"dynamic-{name}", export_cases.captured_dynamic(name)[0])

block = [
    nn.Conv2d(16, 32, 1),
    nn.ReLU6(),
    nn.Conv2d(32, 32, 3, 1, 1, groups=32),
    nn.Conv2d(32, 16, 3),
    nn.BatchNorm2d(16),
]
model, x = nn.Sequential(*block, nn.Flatten(), nn.Linear(64, 5)).eval(), torch.randn(1, 16, 4, 4)
keep_all("layers", torch.export.export(model, (x,)))
for precision, calibration in (("bf16", None), ("int8", None), ("int8", [x])):
    keep_kiln(
        f"{precision}-{bool(calibration)}", torchkiln.compile(model, (x,), precision=precision, calibration=calibration)
    )
table, tokens = nn.Sequential(nn.Embedding(4, 64), nn.Linear(64, 2)), torch.arange(4)
for name, network, example, options in (
    ("static", model, x, {"precision": "int8", "calibration": list(torch.randn(40, 1, 16, 4, 4))}),
    ("dynamic", model, x, {"precision": "int8"}),
    ("groups", table, tokens, {"precision": "int4"}),
):
    keep("pte", name, torchkiln.export(network, (example,), scratch / "m.pte", **options).path.read_bytes())
keep_kiln("int4", torchkiln.compile(table, (tokens,), precision="int4"))
(prepared := quantized_models.pt2e_prepared(model, x))(x)
keep_all("pt2e", torch.export.export(convert_pt2e(prepared), (x,)))
for path in (Path(__file__).parents[1] / "files/version1").rglob("*.kiln"):
    keep_description(f"version1-{path.parent.name}-{path.stem}", path)
    keep_kiln(f"upgraded-{path.parent.name}-{path.stem}", torchkiln.load(path))

tiny = torch.export.export(nn.Linear(2, 2), (torch.ones(1, 2),))
torch.export.save(tiny, scratch / "m.pt2")
torchkiln.compile(tiny).save(scratch / "m.kiln")
for kind in ("pt2", "kiln"):
    keep(kind, "whole", (scratch / f"m.{kind}").read_bytes())
for number, array in enumerate(
    [np.ones((2, 3), np.float32), np.ones((2, 2, 3), np.int16).T, np.array(True), np.ones((0, 2))]
):
    np.save(scratch / "a.npy", array)
    keep("npy", str(number), (scratch / "a.npy").read_bytes())

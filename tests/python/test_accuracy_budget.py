"""`max_error` keeps the layers that matter wider."""

import json

import numpy as np
import pytest
import torch
import torchkiln
from torch import nn
from torchkiln.cli import main


@pytest.fixture
def model():
    """One large weight in each row of layer 4 takes all of its scale, and meets an input that is always zero."""
    model = nn.Sequential(*(part for _ in range(5) for part in (nn.Linear(64, 64), nn.Tanh())))
    with torch.no_grad():
        for layer in model[::2]:
            layer.weight *= 2
        model[2].weight[::16], model[2].bias[::16], model[4].weight[:, ::16] = 0, 0, 30
    return model


@pytest.fixture
def batches():
    return [torch.randn(64, 64) for _ in range(8)]


def test_only_the_sensitive_layer_stays_wide(model, batches, tmp_path, capsys):
    whole = torchkiln.compile(model, (batches[0],))
    assert whole.with_precision("int8", batches).precision_report.rms_error > 0.1
    program = whole.with_precision("int8", batches, max_error=0.08)
    report = program.precision_report
    assert (report.wider_layers, report.batches, program.precision) == ((("4", "fp32"),), 2, "int8")
    assert report.rms_error <= report.max_error == 0.08
    fresh = torch.randn(64, 64)
    assert (program(fresh) - model(fresh)).norm() < 0.08 * model(fresh).norm()
    program.save(tmp_path / "m.kiln")
    assert torchkiln.load(tmp_path / "m.kiln").precision_report == report
    assert main(["inspect", str(tmp_path / "m.kiln")]) == 0
    assert "'4' (fp32)" in capsys.readouterr().out
    assert whole.with_precision("int8", batches, max_error=10).precision_report.wider_layers == ()


def test_int4_goes_by_way_of_int8(model, batches):
    program = torchkiln.compile(model, (batches[0],), precision="int4", calibration=batches, max_error=0.1)
    wider = dict(program.precision_report.wider_layers)
    assert (wider.pop("4"), set(wider.values()), program.precision) == ("fp32", {"int8"}, "int4")


def test_from_the_command_line(model, batches, tmp_path):
    torchkiln.compile(model, (batches[0],)).save(tmp_path / "whole.kiln")
    files = [str(tmp_path / f"{number}.npy") for number in range(len(batches))]
    for file, batch in zip(files, batches, strict=True):
        np.save(file, batch.numpy())
    options = ["--precision", "int8", "--max-error", "0.08", "--calibration", *files]
    assert main(["compile", str(tmp_path / "whole.kiln"), "-o", str(tmp_path / "m.kiln"), *options]) == 0
    assert json.loads(torchkiln.load(tmp_path / "m.kiln").metadata["kiln:precision_budget"])["wider"] == [["4", "fp32"]]


def test_refusals(model, batches):
    whole = torchkiln.compile(model, (batches[0],))
    for calibration, max_error, complaint in (
        (batches, 1e-6, "Nothing narrower than float32 meets max_error"),
        (batches[:1], 0.1, "at least two calibration batches"),
        (None, 0.1, "needs precision='int8' or 'int4', and calibration"),
        (batches, float("nan"), "must be a number above zero"),
    ):
        with pytest.raises(torchkiln.InputError, match=complaint):
            whole.with_precision("int8", calibration, max_error=max_error)

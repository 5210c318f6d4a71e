"""Every operator case in each foreign runtime, with that runtime's optimiser on and off."""

import export_cases
import onnx
import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import Function, assert_same

SUFFIXES = ("onnx", "tflite", "mlir")
# What a format cannot express, and a word of its refusal.
REFUSED = {
    ("float64", "tflite"): "float64",
    ("float64_angles", "tflite"): "float64",
    ("fractional_resize", "tflite"): "float64",
    ("linalg", "tflite"): "float64",
    ("sort", "tflite"): "float64",
    ("float64_angles", "mlir"): "float64 sine",
}
# The derivative of `lgamma` is `digamma`.
REFUSED_IN_TRAINING = REFUSED | {("special", "mlir"): "float64 sine"}
# LiteRT's own kernels, unlike XNNPACK's, give the largest float in place of an infinity.
NEEDS_XNNPACK = {"extreme_functions", "logic", "nan_and_infinity"}
# iree-compile takes seconds for each case, so only these run by default.
QUICK_IN_IREE = {"computed_loop", "indexing", "scattered_extremes"}


def across_formats(names, suffixes=SUFFIXES):
    def case(name, suffix):
        is_slow = suffix == "mlir" and name not in QUICK_IN_IREE
        return pytest.param(name, suffix, marks=[pytest.mark.slow] if is_slow else export_cases.marks_of(name))

    return pytest.mark.parametrize(("name", "suffix"), [case(name, suffix) for name in names for suffix in suffixes])


def loaded(program, name, suffix, folder, **options):
    path = folder / f"model.{suffix}"
    if cause := (REFUSED_IN_TRAINING if options.get("train") else REFUSED).get((name, suffix)):
        with pytest.raises(torchkiln.UnsupportedError, match=cause):
            torchkiln.export(program, path, **options)
        assert not list(folder.iterdir())
        return []
    written = torchkiln.export(program, path, **options)
    if suffix == "onnx":
        onnx.checker.check_model(path, full_check=True)
    settings = [True] if suffix == "tflite" and name in NEEDS_XNNPACK else [True, False]
    return [written.load(threads=1, optimize=optimize) for optimize in settings]


@across_formats(export_cases.STATIC)
def test_results(name, suffix, tmp_path):
    program, args, expected = export_cases.captured(name)
    for file in loaded(program, name, suffix, tmp_path):
        assert_same(file(*args), expected, export_cases.TOLERANCES.get(name, 1e-5))


@across_formats(export_cases.DYNAMIC)
def test_dynamic_sizes(name, suffix, tmp_path):
    program, calls = export_cases.captured_dynamic(name)
    for file in loaded(program, name, suffix, tmp_path):
        for args, expected in calls:
            assert_same(file(*args), expected)


@across_formats(export_cases.DIFFERENTIABLE, ("onnx", "mlir"))
def test_gradients(name, suffix, tmp_path):
    program, expected = export_cases.captured_loss(name)
    for file in loaded(program, name, suffix, tmp_path, train=True):
        results = file.runner.run("forward", [torch.tensor(1.0).numpy()])
        got = dict(zip((spec.name for spec in file.methods[0].outputs), results, strict=True))
        assert_same([got[key] for key in expected], list(expected.values()), 5e-5)


@pytest.mark.parametrize("suffix", ["tflite", "mlir"])
def test_a_fourier_transform_needs_no_float64(suffix, tmp_path):
    torchkiln.export(
        Function(lambda x: torch.fft.rfft(x).abs()), (torch.randn(2, 12),), tmp_path / f"m.{suffix}", check=True
    )


@pytest.mark.parametrize("opset", [13, 17, 24])
@pytest.mark.parametrize("name", ["activations", "norms", "attention", "extremes", "padding"])
def test_other_opsets(name, opset, tmp_path):
    program, args, expected = export_cases.captured(name)
    for file in loaded(program, name, "onnx", tmp_path, opset=opset):
        assert_same(file(*args), expected)
    assert onnx.load(tmp_path / "model.onnx").opset_import[0].version == opset


@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_keeping_nan_changes_no_bit_of_a_maximum(suffix, tmp_path):
    def pools(x):
        return F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x.relu(), 3, 2, 1)

    x = torch.randn(1, 16, 12, 12) * 10.0 ** torch.arange(-32, 32, 4).view(16, 1, 1)
    x[0, 0, :4], x[0, 1, :4], x[0, 2, :4], x[0, 3, 5, 5] = torch.finfo().max, torch.finfo().min, 1, torch.nan
    for file in loaded(torch.export.export(Function(pools), (x,)), "pools", suffix, tmp_path):
        assert_same(file(x), pools(x), 0)

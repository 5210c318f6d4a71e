"""Every family of `families.py` in each target's own runtime, against eager PyTorch."""

import families
import numpy as np
import pytest
import torchkiln

SUFFIXES = ("onnx", "pte", "tflite", "mlir")


def error_in_runtime(stem, suffix, folder):
    """Of the largest expected magnitude. `stem` is what `families.capture` wrote."""
    x, *expected = np.load(stem.with_suffix(".npz")).values()
    written = torchkiln.export(stem.with_suffix(".pt2"), folder / f"model.{suffix}")
    file = written.load(**{"compile_timeout": 3600} if suffix == "mlir" else {})
    pairs = zip(file.runner.run("forward", [x]), expected, strict=True)
    return np.max([np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in pairs])


def case(name):
    ill_conditioned = pytest.mark.xfail(reason="eager itself is 1.1e-4 from its float64 result", raises=AssertionError)
    return pytest.param(name, marks=[ill_conditioned] * (name == "torchvision:fcn_resnet50"))


@pytest.fixture(scope="module", params=list(map(case, families.default_names())))
def captured(request, tmp_path_factory):
    stem = tmp_path_factory.mktemp("family") / "model"
    families.capture(request.param, stem)
    yield stem
    stem.with_suffix(".pt2").unlink()


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_family_matches_in_its_runtime(captured, suffix, tmp_path):
    assert error_in_runtime(captured, suffix, tmp_path) <= families.TOLERANCE
    for file in tmp_path.iterdir():
        file.unlink()

"""What a runtime would get wrong, or fail on, if a file were written the obvious way."""

import numpy as np
import onnx
import onnx.reference
import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import Function, assert_same
from torch import nn
from torchkiln.exporting import iree_compiler
from torchkiln.exporting.onnx_runner import openvino_session


@pytest.mark.parametrize("suffix", ["pte", "tflite", pytest.param("mlir", marks=pytest.mark.slow)])
def test_a_long_chain_of_layers(suffix, tmp_path):
    """Such a chain is written in pieces. With three lengths of lead, some piece would end inside a layer."""
    weight = torch.eye(2).view(2, 2, 1, 1).repeat(1, 1, 1, 3) / 3

    def chain(x, lead):
        for _ in range(lead):
            x = x.tanh()
        for _ in range(68):
            x = F.conv2d(x, weight, padding=(0, 1))
        return x

    model, x = Function(lambda x: [chain(x + lead, lead) for lead in range(3)]), torch.randn(1, 2, 2, 9)
    assert_same(torchkiln.export(model, (x,), tmp_path / f"m.{suffix}").load(1)(x), model(x), 1e-4)


@pytest.mark.parametrize(
    ("suffix", "options"), [("onnx", {}), ("onnx", {"runtime": "openvino"}), ("tflite", {}), ("pte", {})]
)
def test_small_results_keep_their_digits(suffix, options, tmp_path):
    def function(x):
        return x.sigmoid(), x.expm1(), x.log1p(), x.sinh(), x.asinh(), F.elu(x), F.softplus(x), F.logsigmoid(x)

    x = torch.logspace(-9, 1.8, 200) * torch.tensor([[1], [-1]])
    got = torchkiln.export(Function(function), (x,), tmp_path / f"m.{suffix}").load(**options)(x)
    torch.testing.assert_close(got, function(x), rtol=2e-5, atol=0, equal_nan=True)


def test_onnx_keeps_the_sigmoid_that_runtimes_fuse(tmp_path):
    model = Function(lambda x: F.silu(x) + x * (1.702 * x).sigmoid())
    path = torchkiln.export(model, (torch.randn(9),), tmp_path / "m.onnx", check=True).path
    assert [node.op_type for node in onnx.load(path).graph.node].count("Sigmoid") == 2


def test_onnx_asks_for_wide_enough_sums(tmp_path):
    """The reference evaluator computes in just the dtypes that the file names."""
    model = Function(lambda half, double: (half.sum(0), F.layer_norm(double, (9,))))
    args = torch.ones(4096, 2, dtype=torch.float16), torch.randn(3, 9, dtype=torch.float64) + 1e6
    file = onnx.load(torchkiln.export(model, args, tmp_path / "m.onnx").path)
    feeds = {port.name: arg.numpy() for port, arg in zip(file.graph.input, args, strict=True)}
    assert_same(onnx.reference.ReferenceEvaluator(file).run(None, feeds), list(model(*args)), 1e-7)


@pytest.mark.parametrize("suffix", ["onnx", "tflite", "pte", pytest.param("mlir", marks=pytest.mark.slow)])
def test_an_empty_selection(suffix, tmp_path):
    def function(x):
        y = x[x[:, 0] > 0]
        return y.amax(1), y.argmin(1), y.prod(0), y[:, 0].sort()[0], y[y[:, 1] > 0], y.T @ y, y.softmax(1)

    x = torch.randn(7, 4)
    file = torchkiln.export(Function(function), (x,), tmp_path / f"m.{suffix}").load()
    for given in (x, -x.abs(), x.abs()):
        assert_same(file(given), function(given))


def test_onnx_state_is_an_input_in_openvino(tmp_path):
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(2))

        def forward(self, x):
            return self.total.add_(x) * 2

    x = np.ones(2, np.float32)
    session = openvino_session(torchkiln.export(Total(), (torch.ones(2),), tmp_path / "m.onnx").path, 1)
    state = np.load(tmp_path / "m.state.npz")["total"]
    for expected in (4, 6):
        result, state = session([x, state])
        assert result.tolist() == [expected] * 2
    written = torchkiln.export(Total(), (torch.ones(2),), tmp_path / "own.onnx", state_defaults=True, check=True)
    assert "total" in {tensor.name for tensor in onnx.load(written.path).graph.initializer}


def test_openvino_makes_the_files_checks(tmp_path):
    model, args = Function(lambda x, index: x[index]), (torch.randn(4), torch.tensor([1]))
    shapes = (({0: torch.export.Dim("n", min=2, max=8)}, None),)
    file = torchkiln.export(model, args, tmp_path / "m.onnx", dynamic_shapes=shapes).load(runtime="openvino")
    for refused in ((args[0], torch.tensor([4])), (torch.randn(9), args[1])):
        with pytest.raises(torchkiln.BackendError):
            file(*refused)
    assert_same(file(*args), model(*args))


def test_openvino_fails_where_it_would_draw_only_zeros(tmp_path):
    written = torchkiln.export(nn.Dropout(), (torch.ones(8),), tmp_path / "m.onnx")
    with pytest.raises(torchkiln.BackendError, match="64-bit"):
        written.load(runtime="openvino")(torch.ones(8))


def test_openvino_is_not_given_an_integer_that_it_would_cut(tmp_path):
    x = torch.tensor([3, -(2**31)])
    file = torchkiln.export(Function(lambda x: x + 1), (x,), tmp_path / "m.onnx").load(runtime="openvino")
    assert_same(file(x), x + 1)
    with pytest.raises(torchkiln.BackendError, match="32 bits"):
        file(x + 2**40)


def test_another_release_of_iree_is_refused(monkeypatch):
    monkeypatch.setattr("iree.compiler.version.VERSION", "3.15.0")
    with pytest.raises(torchkiln.BackendError, match=r"IREE is 3\.15\.0"):
        iree_compiler.find_compiler()

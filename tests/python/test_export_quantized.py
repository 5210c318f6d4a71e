"""Reduced models in other runtimes. Each file is compared with its own graph, and that graph with float32."""

import collections
import logging
import re

import numpy as np
import pytest
import torch
import torchkiln
from quantized_models import convnet, pt2e_prepared
from torch import nn
from torchkiln import _core, _options
from torchkiln.example import Method
from torchkiln.exporting.checking import check_file
from torchkiln.exporting.source import Source
from torchkiln.program import Program

SUFFIXES = [".onnx", ".pte"]


class Block(nn.Module):
    """A strided stem, a pool, an inverted residual, a gate, a concatenation, an average and a head."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 32, 1))
        self.inverted = nn.Sequential(
            nn.Conv2d(32, 64, 1), nn.ReLU6(), nn.Conv2d(64, 64, 3, 1, 1, groups=64), nn.SiLU(), nn.Conv2d(64, 32, 1)
        )
        self.gate = nn.Conv2d(32, 32, 1)
        self.side = nn.Conv2d(32, 32, 3, padding=1, bias=False)
        self.head = nn.Linear(64, 48)

    def forward(self, x):
        x = self.stem(x)
        x = (x + self.inverted(x)).relu()
        x = torch.cat([x * self.gate(x).sigmoid(), self.side(x)], 1)
        return self.head(x.mean((2, 3)))


class Text(nn.Module):
    """Its head is tied to its embedding."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(512, 64)
        self.layer = nn.TransformerEncoderLayer(64, 4, 128, 0, "gelu", batch_first=True, norm_first=True)

    def forward(self, tokens):
        return self.layer(self.embed(tokens)) @ self.embed.weight.T


def case(name):
    """A model, and batches of which the first is its example."""
    torch.manual_seed(0)
    if name == "block":
        return Block().eval(), list(torch.randn(5, 8, 3, 24, 24))
    if name == "text":
        return Text().eval(), list(torch.randint(512, (5, 2, 24)))
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)).eval(), list(torch.randn(5, 32, 64))


def distance(got, expected):
    got, expected = np.asarray(got), expected.detach().numpy()
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("kind", list(_core.ExportFormat))
def test_saved_program_keeps_the_ranges_that_integer_kernels_need(tmp_path, kind):
    model, batches = case("block")
    torchkiln.compile(model, (batches[0],), precision="int8", calibration=batches[1:]).save(tmp_path / "m.kiln")
    graph = _core.as_exported(_core.Model(torchkiln.load(tmp_path / "m.kiln")._core), kind, 0)
    roundings = len(re.findall(r"= quantize\b", graph.graph_text()))
    assert roundings > 15 if kind != _core.ExportFormat.STABLEHLO else roundings < 8
    assert distance(Program(graph.to_program(_options.run_options(1, False)))(batches[0]), model(batches[0])) < 0.02


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["mlp", "block", "text"])
@pytest.mark.parametrize(
    ("precision", "calibrated", "limit"),
    [("int8", True, 0.03), ("int8", False, 0.03), ("int4", False, 0.15), ("fp16", False, 2e-3)],
)
def test_file_matches_its_graph_and_is_near_float32(tmp_path, caplog, suffix, name, precision, calibrated, limit):
    model, (x, *others) = case(name)
    with caplog.at_level(logging.INFO, "torchkiln"):
        written = torchkiln.export(
            model,
            (x,),
            tmp_path / f"m{suffix}",
            precision=precision,
            calibration=others if calibrated else None,
            check=True,
        )
    assert "matches its reduced graph" in caplog.text
    assert "from float32" in caplog.text
    assert 0 < distance(written.load()(x), model(x)) < limit


def fused_operators(path):
    """What ONNX Runtime makes of the file."""
    import onnx
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    settings.optimized_model_filepath = f"{path}.fused"
    onnxruntime.InferenceSession(path, settings)
    return collections.Counter(node.op_type for node in onnx.load(f"{path}.fused", format="protobuf").graph.node)


def test_onnx_runtime_fuses_every_layer_and_openvino_agrees(tmp_path):
    model, (x, *others) = case("block")
    written = torchkiln.export(model, (x,), tmp_path / "m.onnx", precision="int8", calibration=others)
    operators = fused_operators(written.path)
    assert (operators["QLinearConv"], operators["QGemm"], operators["QuantizeLinear"]) == (7, 1, 2)
    assert operators["Mul"] == 1  # the smoothing before the head
    assert not {"Conv", "Add", "Sigmoid", "Concat", "Relu", "Clip", "GlobalAveragePool"} & set(operators)
    assert distance(written.load(runtime="openvino")(x), model(x)) < 0.03


@pytest.mark.parametrize(
    ("precision", "operator", "share"), [("int8", "QGemm", 0.36), ("int4", "MatMulNBits", 0.25), ("fp16", "Gemm", 0.58)]
)
def test_onnx_holds_tied_weights_once_and_narrow(tmp_path, precision, operator, share):
    model, (x, *_) = case("text")
    written = torchkiln.export(model, (x,), tmp_path / "m.onnx", precision=precision)
    operators = fused_operators(written.path)
    assert operators[operator] >= 4
    assert written.path.stat().st_size < share * 4 * sum(weight.numel() for weight in model.parameters())
    assert distance(written.load(runtime="openvino")(x), model(x)) < 0.15


def test_onnx_weights_that_could_saturate_are_unsigned(tmp_path):
    """Three channels pair up across taps. Without VNNI, two products of 255 and 127 would pass 16 bits."""
    model, x = nn.Conv2d(3, 8, 5, bias=False).eval(), torch.ones(1, 3, 12, 12)
    model.weight.data = torch.tensor([0.0, 0, 1]).view(3, 1, 1).repeat(8, 1, 5, 5)
    model.weight.data[:, 0] = 1
    written = torchkiln.export(model, (x,), tmp_path / "m.onnx", precision="int8", calibration=[x, x / 2, x * 0])
    assert fused_operators(written.path)["QLinearConv"] == 1
    assert distance(written.load()(x), model(x)) < 0.01


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_silenced_channel_keeps_its_bias(tmp_path, suffix):
    torch.manual_seed(0)
    model, (x, *others) = nn.Conv2d(16, 4, 3).eval(), torch.randn(3, 2, 16, 8, 8)
    model.weight.data[:2] *= torch.tensor([0, 1e-12]).view(2, 1, 1, 1)
    model.bias.data[:2] = 1
    written = torchkiln.export(model, (x,), tmp_path / f"m{suffix}", precision="int8", calibration=others, check=True)
    torch.testing.assert_close(written.load()(x)[:, :2], torch.ones(2, 2, 6, 6), atol=0.02, rtol=0)


def test_check_refuses_a_file_that_is_slightly_off(tmp_path):
    model, (x, *others) = case("mlp")
    source = Source(torchkiln.compile(model, (x,), precision="int8", calibration=others), Method(None))
    model[2].weight.data *= 1.02
    written = torchkiln.export(model, (x,), tmp_path / "m.onnx", precision="int8", calibration=others)
    with pytest.raises(torchkiln.BackendError, match="differs from its reduced graph"):
        check_file(source, written)


def test_float16_leaves_weights_that_it_cannot_hold():
    model, x = nn.Linear(32, 4).eval(), torch.ones(1, 32)
    model.weight.data[0, 0] = 1e6
    assert distance(torchkiln.compile(model, (x,), precision="fp16")(x), model(x)) < 1e-6


def test_budget_bounds_the_file_and_not_only_the_program(tmp_path):
    """One loud channel coarsens the first layer's rounded result, which the engine never rounds."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(16, 16, 1), nn.Tanh(), nn.Conv2d(16, 16, 1)).eval()
    model[0].bias.data[0] = 200
    x, *others = torch.randn(9, 4, 16, 8, 8)
    program = torchkiln.compile(model, (x,), precision="int8", calibration=others, max_error=0.05)
    assert distance(torchkiln.export(program, tmp_path / "loose.onnx").load()(x), model(x)) > 0.1
    written = torchkiln.export(model, (x,), tmp_path / "m.onnx", precision="int8", calibration=others, max_error=0.05)
    assert distance(written.load()(x), model(x)) < 0.05
    assert fused_operators(written.path)["QLinearConv"] == 1


def test_pt2e_model_reaches_onnx_runtimes_integer_kernels(tmp_path):
    x = torch.randn(2, 16, 12, 12)
    prepared = pt2e_prepared(convnet().eval(), x, is_per_channel=True)
    prepared(x)
    model = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e").convert_pt2e(prepared)
    written = torchkiln.export(model, (x,), tmp_path / "m.onnx", check=True)
    operators = fused_operators(written.path)
    assert (operators["QLinearConv"], operators["QGemm"]) == (3, 1)
    assert distance(written.load()(x), model(x)) < 0.01


@pytest.mark.parametrize(("group", "mapping"), [(32, "ASYMMETRIC"), (256, "SYMMETRIC"), (8, "SYMMETRIC")])
def test_torchao_int4_in_onnx(tmp_path, group, mapping):
    ao = pytest.importorskip("torchao.quantization")
    model, x = nn.Linear(256, 96).eval(), torch.randn(2, 3, 256)
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(group), ao.MappingType[mapping]))
    written = torchkiln.export(model, (x,), tmp_path / "m.onnx")
    assert fused_operators(written.path)["MatMulNBits"] == (group >= 16)
    assert written.path.stat().st_size < 1.2 * 256 * 96
    assert distance(written.load()(x), model(x)) < 1e-5

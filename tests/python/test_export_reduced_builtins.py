"""Reduced models in LiteRT and IREE: their answers, their kernels and their size."""

import re
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import assert_same
from torch import nn
from torch.export import Dim
from torchkiln import _core
from torchkiln.program import Program

litert_schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
pytest.importorskip("iree.compiler")
pytest.importorskip("torch.ao.quantization.fx._decomposed")
OPERATORS = torch.ops.quantized_decomposed


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def litert_steps(path):
    """Each as its name, and the types of its first two inputs."""
    file = litert_schema.ModelT.InitFromPackedBuf(path.read_bytes())
    names, types = (
        {number: name for name, number in vars(table).items() if name.isupper()}
        for table in (litert_schema.BuiltinOperator, litert_schema.TensorType)
    )
    body = file.subgraphs[0]
    return Counter(
        (
            names[file.operatorCodes[step.opcodeIndex].builtinCode],
            *(types[body.tensors[i].type] for i in step.inputs[:2]),
        )
        for step in body.operators
    )


def distance(got, expected):
    return float((got - expected).norm() / expected.norm())


def runtimes(written):
    return (
        [written.load(optimize=flag) for flag in (True, False)]
        if written.path.suffix == ".tflite"
        else [written.load()]
    )


def exact_graph(program, suffix):
    kind = _core.ExportFormat.LITERT if suffix == "tflite" else _core.ExportFormat.STABLEHLO
    return Program(_core.as_exported(_core.Model(program._core), kind, 0).to_program(_core.RunOptions(1, False, False)))


def float_bytes(model):
    return sum(parameter.numel() for parameter in model.parameters()) * 4


class Image(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(16, 64, 3, 2, 1), nn.Conv2d(64, 64, 3, padding=1, groups=64)
        self.mix, self.side, self.head = nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 64, 1), nn.Linear(128, 40)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x).relu(), 3, 2, 1)
        x = x + self.mix(F.silu(self.depthwise(x)))
        x = F.max_pool2d(torch.cat([x, F.relu6(self.side(x))], 1), 3, 2, 1)
        return self.head(x.mean((2, 3), keepdim=True).flatten(1))


@pytest.fixture(scope="module")
def static():
    torch.manual_seed(0)
    model, batches = Image().eval(), [torch.randn(16, 16, 16, 16) for _ in range(3)]
    shapes = ({0: Dim("batch")},)
    return model, torchkiln.compile(model, (batches[0],), precision="int8", calibration=batches, dynamic_shapes=shapes)


def test_static_int8_stays_in_bytes_in_litert(static, tmp_path):
    (model, program), x = static, torch.randn(3, 16, 16, 16)
    written = torchkiln.export(program, tmp_path / "m.tflite")
    for run in runtimes(written):
        assert distance(run(x), exact_graph(program, "tflite")(x)) < 1.5e-2  # a step of the result is 1e-2 of it
    steps = litert_steps(written.path)
    assert steps["QUANTIZE", "FLOAT32"] == steps["DEQUANTIZE", "INT8"] == 1
    of_sizes = {"SHAPE", "CAST", "DIV", "ROUND"}
    assert {name for name, *types in steps if "FLOAT32" in types} - of_sizes <= {"TRANSPOSE", "QUANTIZE"}
    assert steps["CONV_2D", "INT8", "INT8"] == 3 and steps["DEPTHWISE_CONV_2D", "INT8", "INT8"] == 1
    assert written.path.stat().st_size < 0.35 * float_bytes(model)


def test_static_int8_has_integer_products_in_iree(static, tmp_path):
    (_, program), x = static, torch.randn(3, 16, 16, 16)
    written = torchkiln.export(program, tmp_path / "m.mlir")
    assert distance(written.load()(x), exact_graph(program, "mlir")(x)) < 1e-3
    layers = re.findall(r"stablehlo\.(?:convolution|dot_general).*xi8>, .*xi8>\) -> .*xi32>", written.path.read_text())
    assert len(layers) == 4


def test_a_static_convolution_over_one_axis(tmp_path):
    model = nn.Sequential(nn.Conv1d(16, 32, 3, padding=1), nn.ReLU(), nn.Conv1d(32, 32, 3, 2), nn.Hardtanh(-0.2, 0.3))
    x = torch.randn(4, 16, 40)
    written = torchkiln.export(model, (x,), tmp_path / "m.tflite", precision="int8", calibration=[x], check=True)
    assert litert_steps(written.path)["CONV_2D", "INT8", "INT8"] == 2


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix = nn.Embedding(1024, 256), nn.Linear(256, 256)
        self.words.weight.data[5] = 0

    def forward(self, ids):
        x = self.words(ids)
        return x, F.linear(self.mix(x).tanh(), self.words.weight)


@pytest.mark.parametrize(
    ("suffix", "precision", "share", "tolerance"),
    [
        ("tflite", "int8", 0.29, 2e-2),
        ("tflite", "int4", 0.17, 2e-2),
        ("tflite", "fp16", 0.51, 1e-5),
        ("vmfb", "int8", 0.5, 1e-5),
        ("vmfb", "int4", 0.19, 1e-5),
        ("vmfb", "bf16", 0.95, 1e-5),
        ("vmfb", "fp16", 0.95, 1e-5),
    ],
)
def test_weights_and_a_tied_embedding_stay_narrow(tmp_path, suffix, precision, share, tolerance):
    model, ids = Language(), torch.tensor([[5, 1023, 7], [0, 9, 7]])
    program = torchkiln.compile(model, (ids,), precision=precision, dynamic_shapes=({1: Dim("length")},))
    written, (rows, scores) = torchkiln.export(program, tmp_path / f"m.{suffix}"), exact_graph(program, suffix)(ids)
    for run in runtimes(written):
        assert_same(run(ids)[0], rows, 1e-6)
        assert distance(run(ids)[1], scores) < tolerance
    assert written.path.stat().st_size < share * float_bytes(model)
    if suffix == "tflite" and precision != "fp16":
        assert litert_steps(written.path)["FULLY_CONNECTED", "FLOAT32", precision.upper()] == 2


@pytest.mark.parametrize("size", [1e-9, 1e7])
def test_int4_scales_beyond_float16(tmp_path, size):
    model, x = nn.Linear(64, 16, bias=False), torch.randn(3, 64)
    model.weight.data *= size
    torchkiln.export(model, (x,), tmp_path / "m.tflite", precision="int4", check=True)


@pytest.mark.parametrize(("suffix", "precision"), [("tflite", "int8"), ("tflite", "fp16"), ("vmfb", "int8")])
def test_convolutions_without_calibration(tmp_path, suffix, precision):
    model = Image().eval()
    written = torchkiln.export(
        model, (torch.randn(1, 16, 9, 9),), tmp_path / f"m.{suffix}", precision=precision, check=True
    )
    assert written.path.stat().st_size < (0.6 if suffix == "vmfb" or precision == "fp16" else 0.34) * float_bytes(model)


class Imported(nn.Module):
    """A layer as PT2E leaves it."""

    def __init__(self, most, groups, has_zero_points, is_static=False):
        super().__init__()
        self.range, self.is_static = (-most - 1, most, torch.int8), is_static
        self.register_buffer("numbers", torch.randint(-most - 1, most + 1, (256, 128), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(256, groups) / most + 1e-3)
        self.register_buffer("zeros", torch.randint(-3, 4, (256, groups)) * has_zero_points)

    def forward(self, x):
        if self.is_static:
            grid = 0.03, 4, -127, 127, torch.int8
            x = OPERATORS.dequantize_per_tensor(OPERATORS.quantize_per_tensor(x, *grid), *grid)
        size = 128 // self.scales.shape[1]
        parts = self.numbers, self.scales, self.zeros, *self.range, size, torch.float32
        return F.linear(x, OPERATORS.dequantize_per_channel_group(*parts))


@pytest.mark.parametrize("suffix", ["tflite", "vmfb"])
@pytest.mark.parametrize("scheme", [(7, 4, True), (127, 1, True), (127, 1, False, True)])
def test_imported_weights_keep_their_values(tmp_path, suffix, scheme):
    model, x = Imported(*scheme), torch.randn(5, 128)
    written = torchkiln.export(model, (x,), tmp_path / f"m.{suffix}")
    for run in runtimes(written):
        assert distance(run(x), model(x)) < 1e-5
    assert written.path.stat().st_size < 0.45 * 4 * model.numbers.numel()


@pytest.mark.parametrize("suffix", ["tflite", "mlir"])
def test_a_static_layer_with_no_integer_kernel_is_refused(tmp_path, suffix):
    model = nn.Sequential(nn.Tanh(), Imported(127, 1, True, True))
    with pytest.raises(torchkiln.UnsupportedError, match=r"module '1'.*must be symmetric"):
        torchkiln.export(model, (torch.randn(5, 128),), tmp_path / f"m.{suffix}")
    assert not list(tmp_path.iterdir())


def test_litert_refuses_bf16(tmp_path):
    with pytest.raises(torchkiln.UnsupportedError, match=r"module '0'.*fp16"):
        torchkiln.export(
            nn.Sequential(nn.Linear(32, 32)), (torch.randn(2, 32),), tmp_path / "m.tflite", precision="bf16"
        )


def test_litert_takes_a_depthwise_layer_with_zero_points(tmp_path):
    class Model(nn.Conv2d):
        def forward(self, x):
            scales, zeros = torch.full((32,), 0.01), torch.arange(32, dtype=torch.int32) - 16
            weight = torch.fake_quantize_per_channel_affine(self.weight, scales, zeros, 0, -127, 127)
            return self._conv_forward(torch.fake_quantize_per_tensor_affine(x, 0.03, 0, -128, 127), weight, self.bias)

    model, x = Model(32, 32, 3, groups=32).eval(), torch.randn(2, 32, 6, 6)
    assert_same(torchkiln.export(model, (x,), tmp_path / "m.tflite", check=True).load()(x), model(x))

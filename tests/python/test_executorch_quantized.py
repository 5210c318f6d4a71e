"""Quantised .pte files: Kiln's in the stock runtime, and the stock route's on the engine."""

import collections
import contextlib
import json
import os
import random

import executorch.kernels.quantized  # noqa: F401
import pytest
import torch
import torch.nn.functional as F
import torchkiln
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from executorch.runtime import Runtime
from helpers import Function
from test_executorch_reading import write_stock
from test_export_quantized import case, distance
from torch import nn
from torch.export import Dim
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    IntxWeightOnlyConfig,
    PerAxis,
    PerGroup,
    quantize_,
)
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchkiln import _core

DECOMPOSED = torch.ops.quantized_decomposed


def operators(path):
    """How often the first method has each portable kernel and each XNNPACK node."""
    method = json.loads(_core.summarize_executorch(os.fspath(path)))[0]
    parts = [method["operators"], *(delegate["operators"] for delegate in method["delegates"])]
    return sum(map(collections.Counter, parts), collections.Counter())


def in_stock_runtime(path, *args):
    return Runtime.get().load_program(path).load_method("forward").execute(args)[0]


def with_pt2e(model, x, **settings):
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(**settings))
    model = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    model(x)
    return convert_pt2e(model)


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(3, 32, 3, 1, 1), nn.Conv2d(32, 32, 3, 1, 1, groups=32)
        self.mix, self.head = nn.Conv2d(32, 32, 1), nn.Linear(32, 16)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x).relu(), 2)
        x = (x + self.mix(self.depthwise(x).relu())).relu()
        return self.head(F.adaptive_avg_pool2d(x, 1).flatten(1))


def test_a_calibrated_network_stays_in_bytes_and_reads_back(tmp_path):
    model, (x, *others) = case("block")
    shapes = ({0: Dim("batch", min=1, max=8)},)
    written = torchkiln.export(
        model, (x,), tmp_path / "m.pte", precision="int8", calibration=others, dynamic_shapes=shapes
    )
    counts = operators(written)
    assert counts["Convolution[int8]"] == 7
    assert all(
        counts[f"{name}[int8]"] for name in ("MaxPool", "Add", "Multiply", "Sigmoid", "Concat2", "GlobalAverage")
    )
    assert not counts.keys() & {"Convolution", "FullyConnected", "MaxPool", "Add", "Clamp"}
    program = torchkiln.compile(written.path)
    for batch in (x, x[:3]):
        assert distance(written.load()(batch), model(batch)) < 0.02
        assert distance(program(batch), written.load()(batch)) < 0.01


@pytest.mark.parametrize(
    ("layers", "shape", "node"),
    [
        (lambda: [nn.Conv1d(32, 32, 3, padding=2, dilation=2), nn.ReLU(), nn.Conv1d(32, 8, 1)], (4, 32, 20), None),
        (lambda: [nn.Conv2d(64, 64, 3, 2, groups=2), nn.Conv2d(64, 128, 3, groups=64)], (4, 64, 11, 13), None),
        (lambda: [nn.Conv2d(32, 32, 1), nn.AvgPool2d(3, 2), nn.Conv2d(32, 8, 1)], (4, 32, 11, 13), None),
        (lambda: [nn.Conv2d(32, 32, 1), nn.Hardswish(), nn.Conv2d(32, 8, 1)], (4, 32, 7, 5), "HardSwish[int8]"),
        (lambda: [nn.Conv2d(32, 8, 3), nn.Flatten(), nn.Linear(72, 8)], (40, 32, 5, 5), "Transpose[int8]"),
    ],
    ids=["one_axis", "groups", "average", "table", "flattened"],
)
@pytest.mark.parametrize("calibrated", [True, False])
def test_kinds_of_layer(tmp_path, layers, shape, node, calibrated):
    model, (x, *others) = nn.Sequential(*layers()).eval(), torch.randn(4, *shape)
    calibration = [x, *others] if calibrated else None
    written = torchkiln.export(model, (x,), tmp_path / "m.pte", precision="int8", calibration=calibration, check=True)
    assert distance(written.load()(x), model(x)) < 0.04
    assert distance(torchkiln.compile(written.path)(x), written.load()(x)) < 0.02
    if calibrated:
        counts = operators(written)
        assert counts["Convert"] == 2
        assert node is None or counts[node]


@pytest.mark.parametrize(
    ("precision", "layer", "table", "share"),
    [
        ("int8", "FullyConnected[int8 dynamic]", "quantized_decomposed::embedding_byte.dtype_out", 0.45),
        ("int4", "FullyConnected[int4 dynamic]", "quantized_decomposed::embedding_4bit.dtype_out", 0.35),
        ("fp16", "FullyConnected", "aten::index_select.out", 0.8),
    ],
)
def test_narrow_weights_and_embeddings(tmp_path, precision, layer, table, share):
    model, (x, *_) = case("text")
    written = torchkiln.export(model, (x,), tmp_path / "m.pte", precision=precision)
    counts = operators(written)
    assert counts[layer] >= 5
    assert counts[table]
    assert written.path.stat().st_size < share * torchkiln.export(model, (x,), tmp_path / "f.pte").path.stat().st_size
    assert distance(torchkiln.compile(written.path)(x), written.load()(x)) < 0.01
    with pytest.raises(torchkiln.BackendError):
        written.load()(torch.full_like(x, 512))


def grouped_layer(bits, group, zero_points):
    """A linear layer that dequantises its weights as it runs. Its scales have both signs, and one is zero."""
    low, high, shape = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, (24, 64 // group)
    numbers = torch.randint(low, high + 1, (24, 64), dtype=torch.int8)
    scales = torch.randn(shape).bfloat16().float()
    scales[0, 0] = 0
    zeros = torch.randint(low // 2, high // 2, shape).float() * zero_points
    settings = low, high, torch.int8, group, torch.float32
    return Function(lambda x: F.linear(x, DECOMPOSED.dequantize_per_channel_group(numbers, scales, zeros, *settings)))


@pytest.mark.parametrize(("bits", "group", "limit"), [(4, 32, 0.01), (8, 64, 1e-5)])
@pytest.mark.parametrize("zero_points", [False, True])
def test_zero_points_and_negative_scales(tmp_path, bits, group, limit, zero_points):
    model, x = grouped_layer(bits, group, zero_points), torch.randn(2, 5, 64) + 1
    written = torchkiln.export(model, (x,), tmp_path / "m.pte")
    assert distance(written.load()(x), model(x)) < limit
    assert operators(written)["FullyConnected[int4 dynamic]" if bits == 4 else "FullyConnected[int8 weights]"] == 1


@pytest.mark.parametrize("groups", [1, 8])
def test_a_convolution_with_zero_points(tmp_path, groups):
    numbers = torch.randint(256, (8, 8 // groups, 3, 3), dtype=torch.uint8)

    def layer(x):
        x = DECOMPOSED.quantize_per_tensor(x, 0.03, 120, 0, 255, torch.uint8)
        x = DECOMPOSED.dequantize_per_tensor(x, 0.03, 120, 0, 255, torch.uint8)
        return F.conv2d(
            x, DECOMPOSED.dequantize_per_tensor(numbers, 0.01, 100, 0, 255, torch.uint8), None, 1, 1, 1, groups
        )

    x = torch.randn(2, 8, 6, 6)
    assert distance(torchkiln.export(Function(layer), (x,), tmp_path / "m.pte").load()(x), layer(x)) < 0.02


def test_what_xnnpack_cannot_express_is_refused_by_layer(tmp_path):
    x, path = torch.randn(2, 64), tmp_path / "m.pte"
    model = nn.Sequential(grouped_layer(8, 32, False), nn.Linear(24, 64), grouped_layer(4, 16, False))
    with pytest.raises(torchkiln.UnsupportedError, match=r"(?s)'0'.*groups only of 4-bit.*'2'.*groups of 16"):
        torchkiln.export(model, (x,), path)
    for options, reason in [
        ({"precision": "int8", "delegate": None}, "only XNNPACK has layers with integer weights"),
        ({"precision": "fp16", "delegate": None}, "leave out delegate=None"),
        ({"precision": "bf16"}, "use the precision fp16"),
    ]:
        with pytest.raises(torchkiln.UnsupportedError, match=reason):
            torchkiln.export(nn.Linear(64, 8), (x,), path, **options)
    assert not path.exists()


def test_a_model_from_pt2e_keeps_its_scales(tmp_path):
    x = torch.randn(2, 3, 12, 12)
    model = with_pt2e(Pooled().eval(), x, is_per_channel=True)
    written = torchkiln.export(torch.export.export(model, (x,)), path=tmp_path / "m.pte")
    assert distance(written.load()(x), model(x)) < 5e-3
    assert operators(written)["Convert"] == 2


def with_int4(model, _):
    quantize_(model, Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=PerGroup(32)))
    return model


STOCK_SCHEMES = {
    "by_tensor": (with_pt2e, 1e-3),
    "dynamic": (lambda model, x: with_pt2e(model, x, is_per_channel=True, is_dynamic=True), 0.02),
    "int4": (with_int4, 0.02),
}


@pytest.mark.parametrize(
    ("scheme", "delegates"),
    [("by_tensor", True), ("by_tensor", False), ("int4", True)]
    + [pytest.param("dynamic", delegates, marks=pytest.mark.slow) for delegates in (True, False)],
)
def test_the_stock_routes_linear_layers(tmp_path, scheme, delegates):
    (quantized, limit), x = STOCK_SCHEMES[scheme], torch.randn(32, 64)
    model = quantized(nn.Sequential(nn.Linear(64, 64), nn.ReLU()).eval(), x)
    path = write_stock(torch.export.export(model, (x,)), tmp_path / "m.pte", delegates)
    program = torchkiln.compile(path)
    assert distance(program(x), in_stock_runtime(path, x)) < limit
    assert any("int" in step.kernel for step in program.profile(x))
    assert distance(torchkiln.export(program, tmp_path / "again.pte").load()(x), in_stock_runtime(path, x)) < 0.02


@pytest.mark.slow
def test_the_stock_routes_convolutions(tmp_path):
    x = torch.randn(2, 3, 12, 12)
    exported = torch.export.export(with_pt2e(Pooled().eval(), x, is_per_channel=True), (x,))
    path = write_stock(exported, tmp_path / "m.pte", True)
    assert distance(torchkiln.compile(path)(x), in_stock_runtime(path, x)) < 5e-3


@pytest.mark.slow
def test_the_runtimes_own_quantised_kernels(tmp_path):
    table, scales = torch.randint(256, (9, 16), dtype=torch.uint8), torch.rand(9, 2)
    weights, row = torch.randint(-128, 128, (4, 6), dtype=torch.int8), torch.rand(4)

    torch.library.register_fake("quantized_decomposed::mixed_linear", lambda x, w, *_: x.new_empty(len(x), len(w)))
    torch.library.register_fake("quantized_decomposed::mixed_mm", lambda x, w, *_: x.new_empty(len(x), w.shape[1]))
    torch.library.register_fake("quantized_decomposed::add", lambda a, *_: torch.empty_like(a))

    def kernels(tokens, x, a):
        return (
            DECOMPOSED.embedding_byte(table, scales, scales * 99, 0, 255, tokens),
            DECOMPOSED.embedding_4bit(table, scales, None, -8, 7, tokens),
            DECOMPOSED.embedding_2bit(table, scales, None, -2, 1, tokens),
            DECOMPOSED.mixed_linear(x, weights, row, None),
            DECOMPOSED.mixed_mm(x[:, :4].clone(), weights, row, None),
            DECOMPOSED.add(a, 0.11, 3, 0, 255, a.flip(0), 0.23, 100, 0, 255, 0.171, 20, 5, 250),
        )

    args = torch.tensor([[8, 0, 3]]), torch.randn(3, 6), torch.randint(256, (50,), dtype=torch.uint8)
    path = write_stock(torch.export.export(Function(kernels), args), tmp_path / "m.pte")
    expected = Runtime.get().load_program(path).load_method("forward").execute(args)
    torch.testing.assert_close(list(torchkiln.compile(path)(*args)), list(expected), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_damaged_file_is_refused_or_harmless(tmp_path, precision):
    model, x = nn.Sequential(nn.Embedding(4, 64), nn.Linear(64, 2)), torch.arange(40) % 4
    path = torchkiln.export(model, (x,), tmp_path / "m.pte", precision=precision, calibration=[x]).path
    contents, chance, reasons = path.read_bytes(), random.Random(0), set()
    for count, place in enumerate([contents.index(b"forward"), *chance.sample(range(len(contents)), len(contents))]):
        if count >= 600 and any("scale" in reason for reason in reasons):
            break
        damaged = bytearray(contents)
        damaged[place] = chance.choice((0, 1, 2, 5, 127, 255)) if count else 255
        path.write_bytes(damaged)
        with contextlib.suppress(torchkiln.InputError, torchkiln.UnsupportedError):
            try:
                torchkiln.compile(path, threads=1)(x)
            except torchkiln.FileError as error:
                reasons.add(str(error))
    assert any("scale" in reason for reason in reasons)


@pytest.mark.parametrize(
    ("dtype", "granularity", "limit"),
    [(torch.int8, PerAxis(0), 1e-5), (torch.int4, PerAxis(0), 1e-5), (torch.int4, PerGroup(32), 0.02)],
)
def test_a_layer_with_integer_weights_alone_keeps_its_bias(tmp_path, dtype, granularity, limit):
    model, x = nn.Sequential(nn.Linear(64, 24), nn.ReLU()), torch.randn(5, 64)
    quantize_(model, IntxWeightOnlyConfig(dtype, granularity))
    assert distance(torchkiln.export(model, (x,), tmp_path / "m.pte", check=True).load()(x), model(x)) < limit


def test_max_size_bounds_a_trainers_batch(tmp_path):
    x, path = torch.randn(4, 2, 8), tmp_path / "m.pte"
    trainer = torchkiln.compile_training(nn.Linear(8, 8), (x, x), loss=F.mse_loss)
    with pytest.raises(torchkiln.UnsupportedError, match="max_size="):
        torchkiln.export(trainer, path)
    loaded, x = torchkiln.export(trainer, path, max_size=6, check=True).load(), torch.randn(7, 2, 8)
    torch.testing.assert_close(loaded(x[:6]), trainer.to_program()(x[:6]))
    with pytest.raises(torchkiln.BackendError):
        loaded(x)

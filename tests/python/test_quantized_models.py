"""Models that PT2E or torchao quantised run as they do in PyTorch, with narrow weights and on integer kernels."""

import copy
import re

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torchkiln
from helpers import Function, assert_same, check
from quantized_models import convnet, has_integer_kernels, integer_layers, mlp, pt2e_prepared
from test_export_quantized import SUFFIXES
from torch import nn

ao = pytest.importorskip("torchao.quantization")
ops = torch.ops.quantized_decomposed


def converted(model, x, **config):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    prepared = pt2e_prepared(model.eval(), x, **config)
    prepared(x)
    return convert_pt2e(prepared)


def assert_nearly_all_same(got, expected):
    """A tie may round the other way, which moves the results that read it."""
    errors = (got - expected).abs().float() / expected.abs().max()
    assert errors.median() < 1e-5
    assert errors.max() < 2e-2


def saved_size(program, tmp_path):
    program.save(tmp_path / "m.kiln")
    return (tmp_path / "m.kiln").stat().st_size


def round_trip(kind, *parameters, dequantized_with=()):
    def function(x, *tensors):
        numbers = getattr(ops, f"quantize_{kind}")(x, *tensors, *parameters)
        return numbers, getattr(ops, f"dequantize_{kind}")(numbers, *tensors, *parameters, *dequantized_with)

    return function


def test_the_operators_give_pytorchs_numbers():
    x = torch.randn(6, 8) * 3
    scales, zeros = torch.rand(6, 2) / 10 + 0.02, torch.randint(-3, 4, (6, 2))
    every = [
        (round_trip("per_tensor", 0.03, 4, -128, 127, torch.int8), ()),
        (round_trip("per_tensor", 0.05, 60, 0, 127, torch.uint8), ()),
        (round_trip("per_tensor", 1e-3, 0, -32767, 32767, torch.int16), ()),
        (round_trip("per_tensor", 1e-4, 0, -(2**31), 2**31 - 1, torch.int32), ()),
        (round_trip("per_channel", 0, -127, 127, torch.int8), (scales[:, 0], zeros[:, 0])),
        (round_trip("per_token", -128, 127, torch.int8, dequantized_with=[torch.float]), (scales[:, :1], zeros[:, :1])),
        (round_trip("per_channel_group", -8, 7, torch.int8, 4, dequantized_with=[torch.float]), (scales, zeros)),
        (round_trip("per_channel_group", -8, 7, torch.int8, 4, dequantized_with=[torch.float]), (scales, zeros + 0.3)),
    ]

    def all_of_them(x, tensors):
        results = [function(x, *own) for (function, _), own in zip(every, tensors, strict=True)]
        return [
            *results,
            ops.choose_qparams.tensor(x, -128, 127, 1e-06, torch.int8),
            ops.choose_qparams_symmetric.tensor(x, 0, 255, 1e-06, torch.uint8),
            ops.choose_qparams_per_token_asymmetric(x, torch.int8),
            *(
                ao.choose_qparams_affine(x, mapping, blocks, torch.int8, -8, 7)
                for mapping in ao.MappingType
                for blocks in ((1, 4), (6, 8), (2, 1))
            ),
        ]

    tensors = [[each.clone() for each in own] for _, own in every]
    check(all_of_them, (x, tensors), (x.abs(), tensors))


@pytest.mark.parametrize(
    "config", [{"is_per_channel": True}, {}, {"is_per_channel": True, "is_dynamic": True}], ids=str
)
def test_pt2e_linear_layers(config, tmp_path):
    x = torch.randn(48, 128)
    model = converted(mlp(), x, **config)
    program = torchkiln.compile(model, (x,))
    assert_nearly_all_same(program(x), model(x))
    assert program.precision == "int8"
    assert integer_layers(program, x) == 2 or not has_integer_kernels()
    assert saved_size(program, tmp_path) < 1.2 * 128 * 256 * 2


def test_pt2e_convolutions_from_a_file(tmp_path):
    x = torch.randn(2, 16, 12, 12)
    model = converted(convnet(), x, is_per_channel=True)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "m.pt2")
    program = torchkiln.compile(tmp_path / "m.pt2")
    assert_nearly_all_same(program(x), model(x))
    assert integer_layers(program, x) >= 2 or not has_integer_kernels()
    assert any("depthwise" in step.kernel for step in program.profile(x))


def int4_for_cpu():
    from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig

    return PrototypeInt4WeightOnlyConfig(32, set_inductor_config=False)


GROUPS, SKEWED = ao.PerGroup(32), ao.MappingType.ASYMMETRIC
QUIET = {"set_inductor_config": False}
# With the precision, and whether the input is rounded.
TORCHAO = {
    "int8": (lambda: ao.Int8WeightOnlyConfig(**QUIET), "int8", False),
    "int8 dynamic": (lambda: ao.Int8DynamicActivationInt8WeightConfig(**QUIET), "int8", True),
    "int8 dynamic skewed": (
        lambda: ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=SKEWED, **QUIET),
        "int8",
        True,
    ),
    "int4": (lambda: ao.IntxWeightOnlyConfig(torch.int4, GROUPS), "int4", False),
    "int3 skewed": (lambda: ao.IntxWeightOnlyConfig(torch.int3, GROUPS, SKEWED), "int4", False),
    "int4 dynamic": (lambda: ao.Int8DynamicActivationIntxWeightConfig(torch.int4, GROUPS), "int4", True),
    "int4 for the CPU": (int4_for_cpu, "int4", False),
}


@pytest.mark.parametrize("name", TORCHAO)
def test_torchao_configurations(name, tmp_path):
    config, precision, is_rounded = TORCHAO[name]
    model, x = mlp(), torch.randn(2, 24, 128)
    ao.quantize_(model, config())
    program = torchkiln.compile(model, (x,), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    for given in x, torch.randn(2, 3, 128):
        (assert_nearly_all_same if is_rounded else assert_same)(program(given), model(given))
    assert program.precision == precision
    assert integer_layers(program, x) == 2 * is_rounded or not has_integer_kernels()
    assert saved_size(program, tmp_path) < (1.2 if precision == "int8" else 0.9) * 128 * 256 * 2
    assert_same(torchkiln.load(tmp_path / "m.kiln")(x), program(x), 0)


@pytest.mark.parametrize("has_vnni", [False, True])
def test_torchao_products_stay_in_integers_whichever_cpu_traced_them(has_vnni, monkeypatch):
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_vnni_supported", lambda: has_vnni)
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_amx_tile_supported", lambda: False)
    model, x = mlp(), torch.randn(48, 128)
    ao.quantize_(model, TORCHAO["int8 dynamic"][0]())
    assert ("uint8" in str(torch.export.export(model, (x,)).run_decompositions())) == has_vnni
    program = torchkiln.compile(model, (x,))
    assert_nearly_all_same(program(x), model(x))
    assert program.precision == "int8" and integer_layers(program, x) == 2 * has_integer_kernels()


@pytest.mark.parametrize(("shift", "factor", "is_same"), [(127, 128, True), (128, 127, True), (128, 128, False)])
def test_a_shift_that_is_not_undone_stays(shift, factor, is_same):
    weights, other = torch.randint(-128, 128, (2, 128, 64), dtype=torch.int8)

    def product(x):
        totals = (weights if is_same else other).sum(0, keepdim=True, dtype=torch.int32)
        return ((x.int() + shift).byte().int() @ weights.int() - totals * factor).float()

    check(Function(product), (torch.randint(-128, 128, (8, 128), dtype=torch.int8),), tolerance=0)


def test_torchao_embeddings_and_bfloat16():
    model = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 32)).bfloat16()
    ao.quantize_(model[:2], ao.Int8WeightOnlyConfig(**QUIET), lambda module, _: hasattr(module, "weight"))
    ao.quantize_(model[3], ao.Int8DynamicActivationIntxWeightConfig(torch.int4, GROUPS))
    program = check(model, (torch.randint(50, (2, 9)),), tolerance=3e-2)
    assert not re.search(r"(float32|bfloat16)\[(50|64|32), 64\] = constant", program.graph_text())


def test_torchao_exported_programs_and_files(tmp_path):
    from torchao.utils import unwrap_tensor_subclass

    model, x = mlp(), torch.randn(4, 128)
    ao.quantize_(model, ao.Int8WeightOnlyConfig(**QUIET))
    exported = torch.export.export(model, (x,))
    assert_same(torchkiln.compile(exported)(x), model(x))
    torch.export.save(exported, tmp_path / "pickled.pt2")
    with pytest.raises(torchkiln.FileError, match="unwrap_tensor_subclass"):
        torchkiln.compile(tmp_path / "pickled.pt2")
    torch.export.save(torch.export.export(unwrap_tensor_subclass(copy.deepcopy(model)), (x,)), tmp_path / "m.pt2")
    program = torchkiln.compile(tmp_path / "m.pt2")
    assert_same(program(x), model(x))
    assert program.precision == "int8"


def test_the_replay_allows_for_ties_but_not_for_faults():
    class Deep(nn.Module):
        def __init__(self, fault):
            super().__init__()
            self.layers, self.fault = nn.ModuleList(nn.Linear(256, 256) for _ in range(3)), fault

        def forward(self, x):
            nudge = 1 + 2e-7 * torch.compiler.is_exporting()  # on some CPUs, Kiln's sums have eager's very bits
            for layer in self.layers:
                x = round_trip("per_tensor", 0.02, 0, -128, 127, torch.int8)(layer(x) * nudge)[1]
            return x * (self.fault if torch.compiler.is_exporting() else 1)

    x = torch.randn(1024, 256) * 2
    model = Deep(1)
    with torch.no_grad():
        assert (torchkiln.compile(model, (x,))(x) - model(x)).abs().max() > 0.01
    with pytest.raises(torchkiln.CaptureError, match="differs from PyTorch's"):
        torchkiln.compile(Deep(1.15), (x,))


def test_a_nan_reaches_its_own_row():
    model, x = mlp(), torch.randn(40, 128)
    ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, GROUPS))
    program = torchkiln.compile(Function(model), (x,))
    x[3, 5] = torch.nan
    assert program(x).isnan().all(1).tolist() == model(x).isnan().all(1).tolist()


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["static", "int8", "int8 dynamic", "int4 dynamic"])
def test_they_export_narrow(name, suffix, tmp_path):
    model, x = mlp(), torch.randn(8, 128)
    if name == "static":
        model = converted(model, x, is_per_channel=True)
    else:
        ao.quantize_(model, TORCHAO[name][0]())
    written = torchkiln.export(model, (x,), tmp_path / f"m{suffix}", check=True)
    assert_same(written.load()(x), model(x), 3e-2)
    assert (tmp_path / f"m{suffix}").stat().st_size < (2 if suffix == ".vmfb" else 1.25) * 128 * 256 * 2

"""Modules in bfloat16 and float16: on tuned kernels, and at least as near to float64 as eager."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import Function
from torch import nn

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def distance(got, exact):
    return float((got.double() - exact).norm() / exact.norm())


def kernels_of(program, *args):
    """An optimiser's settings are single float64 numbers, which need no kernel."""
    return {step.kernel for step in program.profile(*args) if step.shape}


def images():
    def unit(inputs, outputs, taps, **options):
        norm = nn.BatchNorm2d(outputs)
        norm.running_var.uniform_(0.1, 1)
        return nn.Conv2d(inputs, outputs, taps, padding=taps // 2, **options), norm, nn.SiLU()

    layers = *unit(3, 32, 3), *unit(32, 32, 3), *unit(32, 96, 1), *unit(96, 96, 3, groups=96), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.ConvTranspose2d(96, 8, 2, 2), nn.Flatten(), nn.Linear(2048, 50)), (2, 3, 16, 16)


def tokens():
    layer = nn.TransformerEncoderLayer(64, 4, 128, 0.0, "gelu", batch_first=True)
    return nn.Sequential(layer, nn.RMSNorm(64), nn.Linear(64, 50), nn.LogSoftmax(-1)), (2, 20, 64)


def made(make, dtype):
    torch.manual_seed(0)
    model, shape = make()
    return model.eval().to(dtype), torch.randn(shape).to(dtype)


@pytest.mark.parametrize("make", [images, tokens])
@torch.no_grad()
def test_inference(dtype, make):
    model, x = made(make, dtype)
    program, exact = torchkiln.compile(model, (x,)), copy.deepcopy(model).double()(x.double())
    assert program(x).dtype == dtype
    assert distance(program(x), exact) <= distance(model(x), exact)
    assert "reference" not in kernels_of(program, x)
    assert program.weight_bytes < 2.1 * sum(weight.numel() for weight in model.parameters())
    for precision, tolerance in [("bf16", 0.02), ("int8", 0.04), ("int4", 0.25)]:
        assert distance(program.with_precision(precision, example=x)(x), exact) < tolerance


@pytest.mark.parametrize("make", [images, tokens])
def test_training(dtype, make):
    model, x = made(make, dtype)
    with torch.no_grad():
        target = torch.randn_like(model(x))

    def stepped(module):
        F.mse_loss(module(x.to(next(module.parameters()).dtype)), target.to(next(module.parameters()).dtype)).backward()
        torch.optim.SGD(module.parameters(), lr=1).step()
        return torch.cat([weight.detach().flatten() for weight in module.parameters()])

    model.train()
    trainer = torchkiln.compile_training(model, (x, target), loss=F.mse_loss, optimizer=torchkiln.Optimizer("sgd", 1))
    exact, eager = stepped(copy.deepcopy(model).double()), stepped(copy.deepcopy(model))
    trainer.step(x, target)
    state = trainer.state_dict()
    got = torch.cat([state[name].flatten() for name, _ in model.named_parameters()])
    assert distance(got, exact) <= distance(eager, exact)
    assert "reference" not in kernels_of(trainer, x, target)


def test_adam_keeps_its_settings_in_float32(dtype):
    """0.999 is 1 in bfloat16, and 1e-8 is 0 in float16."""
    layer, x = nn.Linear(4, 3, bias=False).to(dtype), torch.tensor([[1.0, -2, 0, 4]]).to(dtype)
    nn.init.zeros_(layer.weight)
    batch = (x, torch.ones(1, 3).to(dtype))
    trainer = torchkiln.compile_training(layer, batch, loss=F.mse_loss, optimizer=torchkiln.Optimizer("adam", 0.125))
    trainer.step(*batch)
    assert trainer.state_dict()["weight"].tolist() == [[0.125, -0.125, 0, 0.125]] * 3


def test_autocast_and_torch_compile(dtype):
    model, x = made(tokens, torch.float32)
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(x.double())

    def mixed(x):
        with torch.autocast("cpu", dtype):
            return model(x)

    # With gradients, so that eager leaves its fused path as it does for a compiler.
    assert distance(torch.compile(mixed, backend="kiln")(x).detach(), exact) <= distance(mixed(x).detach(), exact)
    half = copy.deepcopy(model).to(dtype)
    with torch.no_grad():
        exact = copy.deepcopy(half).double()(x.to(dtype).double())
        assert distance(torch.compile(half, backend="kiln")(x.to(dtype)), exact) <= distance(half(x.to(dtype)), exact)


def test_the_models_own_casts_still_round(dtype):
    def residuals(x):
        stored = torch.empty_like(x, dtype=dtype).copy_(x * 3)
        return x - x.to(dtype).float(), x * 3 - stored, (x * 1e5).to(dtype).isinf()

    x = torch.randn(5, 40, generator=torch.Generator().manual_seed(0)).mul(4096).round() / 4096
    for got, expected in zip(torchkiln.compile(Function(residuals), (x,))(x), residuals(x), strict=True):
        assert torch.equal(got, expected)


def test_a_fraction_agrees_with_its_whole_part(dtype):
    def fractions(x):
        y = x * 3.3
        return y - y.floor(), y - y.long(), y.T - y.T.round()

    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    for got, expected in zip(torchkiln.compile(Function(fractions), (x,))(x), fractions(x), strict=True):
        assert torch.equal(got, expected)


def test_compiling_under_autocast(dtype):
    model, x = made(tokens, torch.float32)
    exact = copy.deepcopy(model).double()(x.double()).detach()
    with torch.autocast("cpu", dtype):
        program, expected = torchkiln.compile(model, (x,)), model(x).detach()
    assert program(x).dtype == expected.dtype
    assert distance(program(x), exact) <= distance(expected, exact)

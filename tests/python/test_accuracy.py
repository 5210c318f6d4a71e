"""Inputs on which a fast algorithm, or a plain float32 sum, is far from eager."""

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import Function, assert_same
from torch import nn


def uses_winograd(program, *args):
    return any("winograd" in step.kernel for step in program.profile(*args))


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d])
def test_an_outlying_pixel_stays_in_its_window(layer, low_memory):
    model, x = layer(64, 64, 3, padding=1), torch.randn(1, 64, 41, 38)
    program = torchkiln.compile(model, (x,), low_memory=low_memory)
    assert uses_winograd(program, x)
    outside = torch.ones(41, 38, dtype=torch.bool)
    outside[20:23, 10:13] = False
    for value in (torch.nan, torch.inf, -torch.inf, 1e9, 1e4):
        x[0, 5, 21, 11] = value
        got, expected = program(x), model(x).detach()
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
        assert_same(got[..., outside], expected[..., outside], 1e-4)


def test_convolution_of_huge_values_does_not_overflow():
    model, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 24, 24) * 1e37
    assert_same(torchkiln.compile(model, (x,))(x), model(x), 1e-4)


def test_an_infinite_weight_gives_infinite_results():
    model, x = nn.Conv2d(64, 64, 3), torch.rand(1, 64, 26, 26) + 1
    model.weight.data[3, 4, 1, 1] = torch.inf
    assert torch.equal(torchkiln.compile(model, (x,))(x).isinf(), model(x).isinf())


def test_a_masked_region_is_exactly_zero():
    model, x = nn.Conv2d(64, 64, 3, padding=1, bias=False), torch.rand(2, 64, 40, 40)
    x[..., 13:30, 17:35] = 0
    program = torchkiln.compile(model, (x,))
    assert uses_winograd(program, x)
    assert torch.equal(program(x) == 0, model(x) == 0)


def test_both_gradients_of_a_convolution_keep_to_their_windows():
    model = Function(lambda mask: (F.conv2d(model.x, model.weight, padding=1) * mask).sum())
    model.x, model.weight = nn.Parameter(torch.randn(2, 64, 30, 30)), nn.Parameter(torch.randn(64, 64, 3, 3))
    mask = torch.randn(2, 64, 30, 30)
    mask[..., 5:20, 7:22] = 0
    model.x.data[0, :, 6, 8] = 1e9
    model.x.data[1, 3, 29, 29] = torch.nan
    got = torchkiln.compile_training(model, (mask,)).gradients(mask)
    model(mask).backward()
    assert torch.equal(got["x"] == 0, model.x.grad == 0)
    assert_same(got["x"], model.x.grad, 1e-4)
    assert got["weight"].isnan().sum() == 64 * 4  # the taps that reach the corner
    model.x.data[1, 3, 29, 29] = 0
    expected = torch.autograd.grad(model(mask), model.weight)[0]
    finite = got["weight"].isfinite()
    assert_same(got["weight"][finite], expected[finite], 1e-4)


def test_norms_of_a_white_page_with_a_dark_corner():
    x = torch.full((2, 2, 512, 512), 0.9)
    x[..., 0, 0] = 0.3
    function = Function(
        lambda x: (
            F.batch_norm(x, None, None, training=True),
            F.instance_norm(x),
            F.group_norm(x, 1),
            F.layer_norm(x, x.shape[1:]),
            x.var((2, 3)),
        )
    )
    assert_same(torchkiln.compile(function, (x,))(x), [y.float() for y in function(x.double())], 2e-5)


def test_variance_when_the_mean_dwarfs_the_spread():
    x = torch.stack([torch.randn(999) * 0.1 + 1e6, torch.full((999,), 0.1)])
    got = torchkiln.compile(Function(lambda x: x.std(1)), (x,))(x)
    torch.testing.assert_close(got, x.double().std(1).float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("threads", [1, 2])
def test_long_sums_of_equal_terms(threads):
    x, y = torch.full((2, 1 << 21), 0.1), torch.full((1 << 21, 2), 0.7)
    y[0] = 1

    def sums(x, y):
        scores = y[:, 0]
        return x[0] @ scores, x[:1] @ y, x[:1] @ x.T, x @ y, y.T @ y, x.sum(1), x.cumsum(1), scores.softmax(0)

    got = torchkiln.compile(Function(sums), (x, y), threads=threads, verify=False)(x, y)
    assert_same(got, [z.float() for z in sums(x.double(), y.double())], 2e-5)


def test_attention_over_many_keys():
    query, key, value = torch.randn(1, 1, 8, 4), torch.zeros(1, 1, 100_000, 4), torch.full((1, 1, 100_000, 4), 0.1)
    got = torchkiln.compile(Function(F.scaled_dot_product_attention), (query, key, value))(query, key, value)
    assert_same(got, torch.full_like(query, 0.1), 2e-5)


def test_workers_flush_denormals_when_the_caller_does():
    x = torch.full((1 << 21,), 1e-39)
    program = torchkiln.compile(Function(lambda x: x * 2), (x,), threads=2)
    try:
        for flush in (False, True, False):
            flushes = torch.set_flush_denormal(flush) and flush
            for _ in range(5):
                assert (program(x).view(torch.int32).numpy() == 0).mean() == flushes
    finally:
        torch.set_flush_denormal(False)

"""Scans, selection and losses that run on kernels of their own, with their gradients, against eager."""

import math

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import Function, assert_same, check


def awkward(*shape):
    values = torch.randint(-4, 5, shape).float()
    for special in (math.nan, math.inf, -math.inf):
        values[torch.rand(shape) < 0.02] = special
    return values


def test_scans_and_selection_agree_on_ties_and_special_values():
    def function(x, y):
        ordered = x.sort(stable=True)
        scans = [(*x.cummax(axis), *x.cummin(axis), x.logcumsumexp(axis)) for axis in (0, 1)]
        places = [torch.searchsorted(ordered[0], y, right=right) for right in (False, True)]
        chosen = x.topk(5)[0], x.nanmedian(1)[0], x.median(0)[0], x.kthvalue(70)[0], y.nan_to_num().mode()[0]
        return *ordered, scans, places, chosen, x[x > 1], torch.nonzero_static(y > 3, size=90)

    torch.manual_seed(0)
    args = awkward(9, 300), awkward(9, 50)
    program = check(function, args, (awkward(9, 300), awkward(9, 50)))
    kernels = {step.kernel for step in program.profile(*args)}
    assert {"scan", "sort", "search", "true_positions"} <= kernels and "reference" not in kernels


def test_a_picture_is_converted_and_parted_in_one_pass():
    torch.manual_seed(0)
    picture = torch.randint(256, (37, 50, 3), dtype=torch.uint8)
    program = check(lambda x: x.permute(2, 0, 1).float() / 255, (picture,))
    assert [step.kernel for step in program.profile(picture)] == ["fused_loop"]


class Losses(torch.nn.Module):
    """One parameter for each function, so that one program tests them all."""

    def __init__(self, cases):
        super().__init__()
        self.functions = [function for function, _ in cases]
        self.inputs = torch.nn.ParameterList(x for _, x in cases)

    def forward(self, scale):
        return sum((function(x) * scale).sin().sum() for function, x in zip(self.functions, self.inputs, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_gradients(dtype):
    torch.manual_seed(0)
    labels = torch.randint(5, (2, 3, 20))
    labels[0, 0] = -100
    cases = [
        (lambda x: x.logcumsumexp(1), torch.randn(3, 40) * 10),
        (lambda x: x.cumprod(1), (torch.rand(6, 9) + 0.5) * (torch.rand(6, 9) > 0.2)),
        (lambda x: x.cummax(0)[0], torch.randn(7, 4)),
        (lambda x: F.cross_entropy(x, labels, reduction="none"), torch.randn(2, 5, 3, 20)),
        (lambda x: F.cross_entropy(x, labels, label_smoothing=0.1), torch.randn(2, 5, 3, 20)),
        (F.mish, torch.linspace(-25, 25, 101)),
        (torch.lgamma, torch.linspace(-3.3, 14, 30)),
        (lambda x: F.local_response_norm(x, 3, alpha=1.0), torch.randn(1, 4, 3, 30)),
        (lambda x: F.max_pool2d(x, 3, 2, 1), torch.randn(2, 1, 5, 50)),
    ]
    model = Losses(cases).to(dtype)
    scale = torch.tensor(1.0, dtype=dtype)
    gradients = torchkiln.compile_training(model, (scale,)).gradients(scale)
    model(scale).backward()
    for name, parameter in model.named_parameters():
        assert_same(gradients[name], parameter.grad, 2e-5 if dtype == torch.float32 else 1e-11)


@pytest.mark.parametrize("shape", [(2, 6, 5, 7), (3, 9, 33), (1, 3, 40, 41), (2, 6, 2)])
def test_group_norm_of_planar_channels(shape):
    torch.manual_seed(0)
    x, (weight, bias) = torch.randn(shape) + 100, torch.randn(2, shape[1])

    def norms(x):
        return [F.group_norm(x * (i + 1), 3, *affine) for i, affine in enumerate([(weight, bias), (weight,), ()])]

    got = torchkiln.compile(Function(norms), (x,), threads=3, verify=False)(x)
    weight, bias = weight.double(), bias.double()
    for ours, exact in zip(got, norms(x.double()), strict=True):
        assert_same(ours, exact.float(), 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sums_over_a_few_long_rows(dtype):
    torch.manual_seed(0)
    x, w = torch.randn(3, 3, 5001, dtype=dtype), torch.randn(3, 1, 5001, dtype=dtype)
    # The stretched factor has the layout of the sum, and dies there.
    check(lambda x, w: (x.sum(1), (x * w.cumsum(2)).sum(1).cumsum(1), x[:, :1].sin().sum(1)), (x, w))


def test_logic_on_large_masks_takes_any_byte_as_true():
    torch.manual_seed(0)
    a, b = torch.randint(3, (2, 40, 41), dtype=torch.uint8)

    def logic(a, b):
        return a & b, a | b[0], a ^ b.flip(0), ~a, a == b, torch.where(a, b, ~b[:, :1]), a < b

    got = torchkiln.compile(Function(logic), (a != 0, b != 0))(a.view(torch.bool), b.view(torch.bool))
    assert_same(got, logic(a != 0, b != 0))

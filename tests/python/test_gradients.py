"""Each gradient rule alone, against PyTorch's."""

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import assert_same
from operator_cases import ALL_CASES, arguments
from torch.utils._pytree import tree_leaves


class Probe(torch.nn.Module):
    """A loss with its own copy of the arguments for each result, so that no rule's error can hide in another's."""

    def __init__(self, function, args):
        super().__init__()
        self.function = function
        results = tree_leaves(function(*(arg.clone().requires_grad_() for arg in args)))
        self.weights = {i: torch.randn_like(y) for i, y in enumerate(results) if getattr(y, "requires_grad", False)}
        self.copies = torch.nn.ModuleDict(
            {str(i): torch.nn.ParameterList(a.clone() for a in args) for i in self.weights}
        )

    def forward(self, scale):
        results = {i: tree_leaves(self.function(*(p * 1 for p in self.copies[str(i)])))[i] for i in self.weights}
        return sum((results[i] * weight).sum() for i, weight in self.weights.items()) * scale


def check_gradients(function, *args, tolerance=2e-5):
    probe, scale = Probe(function, args), torch.tensor(1.5)
    if not probe.weights:
        return False
    trainer = torchkiln.compile_training(torch.export.export(probe, (scale,)))
    probe(scale).backward()
    gradients = trainer.gradients(scale)
    for name, parameter in probe.named_parameters():
        expected = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        got = gradients.get(name, torch.zeros_like(parameter))
        bound = tolerance * max(expected.nan_to_num(0, 0, 0).abs().max().item(), 0.1)
        torch.testing.assert_close(got, expected, rtol=0, atol=bound, equal_nan=True, msg=lambda text, n=name: n + text)
    return True


@pytest.mark.parametrize("name", ALL_CASES)
def test_rule_matches_pytorch(name):
    if not check_gradients(ALL_CASES[name][0], *arguments(name)):
        pytest.skip("no result has a gradient")


KINKS = torch.tensor([-4.0, -3.0, -1.0, -0.0, 0.0, 0.5, 1.0, 3.0, 6.0, 7.0])
TIES = torch.tensor([[1.0, 3.0, 3.0, 0.0], [2.0, 2.0, 2.0, 2.0], [0.0, -1.0, 0.0, -1.0]])


def test_kinks():
    functions = (F.relu, F.relu6, F.hardtanh, F.hardswish, F.hardsigmoid, F.leaky_relu, F.elu, F.softplus, torch.abs)
    assert check_gradients(lambda x: [function(x) for function in functions], KINKS)
    assert check_gradients(lambda x: (x.clamp(0, 1), x.clamp(min=0.5), x.clamp_max(3), x.abs().sqrt(), x**2), KINKS)
    assert check_gradients(lambda x: (F.l1_loss(x, KINKS), F.smooth_l1_loss(x, KINKS + 1), (x - KINKS).norm()), KINKS)


def test_ties():
    assert check_gradients(lambda x: (x.amax(1), x.amin(0), x.max(), x.max(1).values, x.min(1).values), TIES)
    assert check_gradients(lambda x: (x.prod(1), x.prod(0), x.cumprod(1)), TIES)
    assert check_gradients(lambda x, y: (torch.maximum(x, y), torch.minimum(x, y)), TIES, TIES.flip(1))
    image = torch.randint(0, 2, (2, 19, 7, 8)).float()
    assert check_gradients(lambda x: (F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2), F.adaptive_max_pool2d(x, 3)), image)


def test_detach_and_no_grad_stop_the_gradient():
    def partly_stopped(x, y):
        with torch.no_grad():
            stopped = x * y
        return x * stopped + y.detach() * x

    assert check_gradients(partly_stopped, torch.randn(5), torch.randn(5))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes(dtype):
    model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.LayerNorm(8), torch.nn.GELU(), torch.nn.Linear(8, 3))
    x, labels = torch.randn(6, 5, dtype=dtype), torch.arange(6) % 2  # no gradient all but cancels
    gradients = torchkiln.compile_training(model.to(dtype), (x, labels), loss=F.cross_entropy).gradients(x, labels)
    F.cross_entropy(model(x), labels).backward()
    for name, parameter in model.named_parameters():
        assert_same(gradients[name], parameter.grad, 1e-12 if dtype is torch.float64 else 5e-2)

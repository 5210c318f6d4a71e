"""NaN, infinity, zeros and the ends of each dtype's range, through every elementwise operator and reduction."""

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import Function

UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor frac isfinite
isinf isnan lgamma digamma log log10 log1p log2 logical_not nan_to_num neg reciprocal relu round rsqrt
sigmoid sign signbit sin sinh sqrt square tan tanh trunc elu selu celu hardtanh hardsigmoid leaky_relu
logsigmoid relu6 softplus softsign i0"""
BINARY = """add sub mul div atan2 copysign eq ne lt ge fmax fmin fmod remainder floor_divide hypot logaddexp
logical_and maximum minimum pow xlogy"""
ALONG = """sum prod mean amax amin argmax argmin any all cumsum cumprod cummax cummin logsumexp max min softmax
log_softmax median nansum"""
INTEGER = """add sub mul floor_divide remainder fmod bitwise_and bitwise_xor bitwise_left_shift bitwise_right_shift
maximum lt div"""

FLOATS = [torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-10, -1e-6, 60.0, -100.0, 1e20]


def assert_each_matches(functions, *args, rtol):
    def every(*args):
        return {name: function(*args) for name, function in functions.items()}

    got, wrong = torchkiln.compile(Function(every), args)(*args), []
    for name, expected in every(*args).items():
        try:
            torch.testing.assert_close(got[name], expected, rtol=rtol, atol=rtol / 10, equal_nan=True)
        except AssertionError as error:
            wrong.append(f"{name}: {' '.join(str(error).split())}")
    assert not wrong, "\n".join(wrong)


def named(names):
    return {name: getattr(torch, name, None) or getattr(F, name) for name in names.split()}


def pairs(values):
    return tuple(grid.contiguous() for grid in torch.meshgrid(values, values, indexing="ij"))


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 1e-5), (torch.float64, 1e-10), (torch.bfloat16, 2e-2)])
def test_elementwise_floats(dtype, rtol):
    unary = {name: lambda x, _, function=function: function(x) for name, function in named(UNARY).items()}
    values = torch.tensor(FLOATS).to(dtype)
    assert_each_matches(unary | named(BINARY), *pairs(values), rtol=rtol)


def test_reductions_sorting_and_pooling():
    rows = torch.stack([*pairs(torch.tensor(FLOATS[:7])), torch.full((7, 7), 0.25)], -1).flatten(0, 1)
    functions = {
        name: lambda x, function=function: tuple(leaves(function(x, 1))) for name, function in named(ALONG).items()
    }
    functions["sort"] = lambda x: tuple(x.sort(stable=True, dim=1, descending=True))
    functions["topk"] = lambda x: x.topk(2).values
    functions["max_pool"] = lambda x: F.max_pool2d(x[None], (1, 2), 1, return_indices=True)
    functions["clamp"] = lambda x: (x.clamp(-1, 1), x.clamp(x.flip(1), x.roll(1, 1)), x.clamp(2, 1))
    functions["norm"] = lambda x: (x.norm(dim=1), x.norm(torch.inf, 1), x.var(1))
    assert_each_matches(functions, rows, rtol=1e-5)


def leaves(result):
    return [result] if torch.is_tensor(result) else result


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64])
def test_integers_at_the_ends_of_their_range(dtype):
    limits = torch.iinfo(dtype)
    values = torch.tensor([limits.min + 1, limits.max, limits.max - 2, 1, 2, 7, -3, -1]).to(dtype)
    functions = named(INTEGER)
    functions["by_numbers"] = lambda x, _: (x + 100, x * 3, x // 3, x % 5, x**2, x > 100, x == 0.5, x.clamp(2, 100), -x)
    functions["reduced"] = lambda x, _: (x.sum(0), x.amax(0), x.cumsum(0), x.argmin(0), x.sort(0).values, x.abs())
    functions["cast"] = lambda x, _: (x.float(), x.double(), x.bool(), x.to(torch.int16), x.to(torch.bfloat16))
    assert_each_matches(functions, *pairs(values), rtol=0 if dtype.itemsize < 4 else 1e-7)

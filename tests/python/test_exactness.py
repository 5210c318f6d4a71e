"""Rules that are written through another function or a narrower type, at the values where that would show."""

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import Function, check


def assert_each(functions, *args, rtol=0.0, atol=0.0, expected=None, **options):
    """Element by element, so that a large result hides no small one."""

    def every(*args):
        return {name: function(*args) for name, function in functions.items()}

    got, wrong = torchkiln.compile(Function(every), args, **options)(*args), []
    for name, value in (expected or every(*args)).items():
        try:
            torch.testing.assert_close(got[name], value, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            wrong.append(f"{name}: {' '.join(str(error).split())}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_exact_results_are_whole(dtype):
    twos, tens = (2.0 ** torch.arange(-149.0, 128).double()).to(dtype), (10 ** torch.arange(11)).to(dtype)
    legs = torch.tensor([[5, 8, 7, 20, 9], [12, 15, 24, 21, 40]], dtype=dtype)
    functions = {
        "log2": lambda twos, *_: twos.log2(),
        "exp2": lambda twos, *_: twos.log2().exp2(),
        "log10": lambda _, tens, __: tens.log10(),
        "hypot": lambda *args: torch.hypot(*args[2]),
        "abs": lambda *args: torch.complex(*args[2]).abs(),
        "lgamma": lambda twos, *_: twos[149:151].lgamma(),
    }
    assert_each(functions, twos, tens, legs)


def test_small_and_large_arguments():
    functions = {
        "digamma": lambda x: (-x.abs().clamp(max=0.25)).digamma(),
        "lgamma": lambda x: (-x.abs().clamp(max=0.25)).lgamma(),
        "abs": lambda x: torch.complex(x, x / 2).abs(),
        "log": lambda x: torch.complex(x, x / 2).log().real,
        "div": lambda x: torch.view_as_real(torch.complex(x, x * 3) / torch.complex(x, x / 2)),
        "erfinv": lambda x: (1 - x.double().abs().clamp(1e-15, 0.5)).erfinv(),
    }
    assert_each(functions, torch.tensor([1e-30, -1e-20, 1e-9, 0.3, 1e25, -1e37]), rtol=1e-6)


def test_signs_of_zero_and_nan():
    functions = {
        "add": lambda x: 1 / (x + 0.0),
        "sub": lambda x: 1 / (x - -0.0),
        "floor_divide": lambda x: 1 / (x // -2),
        "signbit": torch.signbit,
        "copysign": lambda x: torch.ones_like(x).copysign(-x),
    }
    assert_each(functions, torch.tensor([0.0, -0.0, -0.5, torch.nan, -torch.nan]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_once(dtype):
    labels = torch.arange(4096) % 2
    activations = ["softplus", "mish", "elu", "selu", "logsigmoid", "hardsigmoid", "glu"]
    functions = {name: getattr(F, name) for name in activations} | {
        "sinc": lambda x: torch.sinc(x / 32),
        "leaky_relu": lambda x: F.leaky_relu(x, 0.3),
        "addcmul": lambda x: torch.addcmul(x.abs(), x * 64, x / 1024, value=300),
        "lerp": lambda x: torch.lerp(x * 2048, x * -2048, 0.3),
        "mse_loss": lambda x: F.mse_loss(x * 16, -x * 0),
        "cross_entropy": lambda x: F.cross_entropy(x.view(-1, 2) * 4, labels),
        "group_norm": lambda x: F.group_norm(x.view(8, 4, -1), 2, x[:4], x[4:8].abs() + 64),
        "baddbmm": lambda x: torch.baddbmm(x[:1], x.view(1, 1, -1), x.view(1, -1, 1), alpha=1 / 64),
        "bag": lambda x: F.embedding_bag(labels[None], x.view(2, -1)[:, :8] * 64, mode="mean"),
    }
    x = (torch.rand(8192) * 40 - 20).to(dtype)
    expected = {name: function(x.float()).to(dtype) for name, function in functions.items()}
    assert_each(functions, x, rtol=torch.finfo(dtype).eps, atol=1e-6, expected=expected)


def test_a_float32_mask_keeps_its_range_in_float16_attention():
    x, mask = torch.randn(1, 1, 3, 4).half(), torch.tensor([[-1e5, -1e5, -2e5]]).expand(3, 3).contiguous()
    check(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask), (x, mask), tolerance=1e-2)


def test_large_integers_keep_their_low_bits():
    big = 2**53 + 1
    functions = {
        "max_pool": lambda x: F.max_pool2d(x, (1, 2), return_indices=True),
        "hardtanh": lambda x: F.hardtanh(x, big, big + 2),
        "threshold": lambda x: F.threshold(x, big, big + 2),
        "avg_pool": lambda x: F.avg_pool2d(torch.ones_like(x).repeat(1, 7, 2) * (x[..., :1] % 9 + 1), 7),
    }
    assert_each(functions, torch.tensor([[[big - 1, big, 2**63 - 1, 0]]]))


def test_an_integer_average_that_would_be_inexact_is_refused():
    program = check(lambda x: F.avg_pool2d(x, 2), (torch.full((1, 2, 2), 2**50 + 1),))
    with pytest.raises(torchkiln.InputError, match="Average pooling"):
        program(torch.full((1, 2, 2), 2**60 + 1))


def test_wide_random_numbers_use_all_their_bits():
    ranges = [(0, 2**62), (-(2**63), 2**63 - 1), (2**62, 2**62 + 2**40)]

    def draws(x):
        return [x + torch.randint(*ends, x.shape) for ends in ranges], torch.rand(x.shape, dtype=torch.float64)

    x = torch.zeros(4000, dtype=torch.int64)
    integers, reals = torchkiln.compile(Function(draws), (x,))(x)
    for (low, high), drawn in zip(ranges, integers, strict=True):
        assert low <= drawn.min() and drawn.max() < high
        shares = [(drawn >> bit & 1).double().mean() for bit in range((high - low).bit_length() - 1)]
        assert max(abs(share - 0.5) for share in shares) < 0.05
    assert (reals.float() != reals).any()


def test_gradients_where_a_formula_takes_a_shortcut():
    functions = {
        "sinc": torch.sinc,
        "log2": lambda x: (x + 2).log2() + (x + 2).log10(),
        "xlogy": lambda x: torch.xlogy(x, x + 3) + torch.special.xlog1py(x, x + 3),
        "logaddexp": lambda x: torch.logaddexp(x, x * 2) + torch.logaddexp2(x * 3, x),
        "lgamma": lambda x: (x.abs() + 1).lgamma(),
        "shrink": lambda x: F.softshrink(x) + F.hardshrink(x) + F.tanhshrink(x) + F.softsign(x),
        "logit": lambda x: torch.logit(x, 0.25),
        "entr": lambda x: torch.special.entr(x + 2),
        "hypot": lambda x: torch.hypot(x * 1e30, x * 2e30 + 1) / 1e30,
        "soft_margin": lambda x: F.soft_margin_loss(x * 50, torch.ones(5)),
        "ndtr": torch.special.ndtr,
    }

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.at = torch.nn.ParameterDict({name: torch.tensor([0, -1, 1, 0.5, -0.5]) for name in functions})

        def forward(self, scale):
            return sum(function(self.at[name]).sum() for name, function in functions.items()) * scale

    model, scale = Model(), torch.ones(())
    got = torchkiln.compile_training(model, (scale,)).gradients(scale)
    model(scale).backward()
    torch.testing.assert_close(got, {name: p.grad for name, p in model.named_parameters()}, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("channels", [3, 5])
def test_resizing_bytes_gives_pytorchs_levels(channels):
    def resizer(mode, antialias, options):
        return lambda x: F.interpolate(x, mode=mode, antialias=antialias, **options)

    sizes = [{"size": (7, 31)}, {"size": (13, 5), "align_corners": True}, {"scale_factor": 1.7}]
    settings = [
        (mode, antialias, size) for mode in ("bilinear", "bicubic") for antialias in (False, True) for size in sizes
    ]
    x = torch.randint(256, (2, channels, 13, 18), dtype=torch.uint8)
    assert_each({str(setting): resizer(*setting) for setting in settings}, x)


def test_nearest_resizing_that_depends_on_the_layout_is_refused():
    with pytest.raises(torchkiln.Error, match="memory layout"):
        torchkiln.compile(Function(lambda x: F.interpolate(x, scale_factor=1.01)), (torch.randn(1, 4, 70, 70),))


def test_special_functions_in_float32_are_within_a_few_ulps():
    x = torch.cat([torch.logspace(-30, 30, 2001), torch.linspace(0, 9, 4001)])
    functions = {
        "erfc": lambda x: torch.cat([x.clamp(max=9), -x]).erfc(),
        "erfinv": lambda x: torch.cat([-x, 1 - (x * 64).round().clamp(max=999) / 2**24]).erfinv(),
        "lgamma": torch.lgamma,
    }
    expected = {name: function(x.double()).float() for name, function in functions.items()}
    assert_each(functions, x, rtol=1e-6, expected=expected)


def test_a_nan_keeps_to_its_row_where_resizing_leaves_the_height():
    x = torch.arange(60.0).view(1, 2, 5, 6)
    x[0, 0, 2, 3] = torch.nan
    assert_each({"bilinear": lambda x: F.interpolate(x, (5, 9), mode="bilinear")}, x, rtol=1e-6, atol=1e-6)

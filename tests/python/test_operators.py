import pytest
import torch
import torchkiln
from helpers import Function, assert_same, check
from operator_cases import ALL_CASES, arguments


@pytest.mark.parametrize("name", ALL_CASES)
def test_engine_and_reference_match_eager(name):
    function, args = ALL_CASES[name][0], arguments(name)
    program = check(function, args)
    assert_same(program.forward.run_reference(*args), function(*args))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)]
)
def test_other_floating_dtypes(dtype, tolerance):
    model = torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.LayerNorm(4), torch.nn.GELU(), torch.nn.Softmax(-1))
    check(model.to(dtype), (torch.randn(3, 5).to(dtype),), tolerance=tolerance)


def test_integers_divide_wrap_and_promote_as_in_pytorch():
    a, b = torch.tensor([11, -11, 11, -11, -12, 0]), torch.tensor([4, 4, -4, -4, 3, -5])
    check(lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a / b, a**2, a > 0.5, a & b), (a, b))
    check(
        lambda x: (x + x, x.sum(), x.cumsum(0), (x > 100).sum(), x * 0.5),
        (torch.tensor([200, 90, 255], dtype=torch.uint8),),
    )


def test_norms_stay_accurate_when_the_mean_dwarfs_the_spread():
    x = torch.randn(4, 6, 48) + 300
    function = Function(
        lambda x: (torch.layer_norm(x, (48,)), torch.nn.functional.batch_norm(x, None, None, training=True))
    )
    assert_same(torchkiln.compile(function, (x,))(x), [y.float() for y in function(x.double())], 2e-5)


def test_winograd_can_be_turned_off_to_keep_a_nan_in_its_place():
    x = torch.randn(1, 64, 28, 28)
    x[0, 3, 10, 10] = torch.nan
    model = torch.nn.Conv2d(64, 64, 3, padding=1)
    assert "winograd" in "".join(step.kernel for step in torchkiln.compile(model, (x,)).profile(x))
    check(model, (x,), winograd=False)


def test_a_spectrogram_of_any_length_and_complex_results():
    def spectrum(x):
        return torch.stft(x, 16, 6, window=torch.hann_window(16), return_complex=True)

    shapes = {"args": ({1: torch.export.Dim.DYNAMIC},)}
    program = torchkiln.compile(Function(spectrum), (torch.randn(2, 50),), dynamic_shapes=shapes)
    for x in (torch.randn(2, 37), torch.randn(2, 120)):
        torch.testing.assert_close(program(x), spectrum(x))

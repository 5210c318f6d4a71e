import pytest
import torch
import torch.nn.functional as F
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


def test_views_of_a_complex_tensor():
    def views(x):
        z = torch.complex(x, x.flip(0))[None, :, None]
        return z.squeeze(), z.squeeze(0), z.squeeze((0, 2)), z.flatten(), z.mT, z.unflatten(1, (2, 3)), z.chunk(2, 1)

    check(views, (torch.randn(6),))


def test_a_spectrogram_of_any_length_and_complex_results():
    def spectrum(x):
        return torch.stft(x, 16, 6, window=torch.hann_window(16), return_complex=True)

    shapes = {"args": ({1: torch.export.Dim.DYNAMIC},)}
    program = torchkiln.compile(Function(spectrum), (torch.randn(2, 50),), dynamic_shapes=shapes)
    for x in (torch.randn(2, 37), torch.randn(2, 120)):
        torch.testing.assert_close(program(x), spectrum(x))


def test_windows_and_resized_lengths_are_worked_out_for_each_size():
    def resized(x):  # 0.7 of 90 is 62 in double precision
        return F.interpolate(x, scale_factor=0.7, mode="linear"), F.adaptive_avg_pool1d(x, 5)

    shapes = {"args": ({2: torch.export.Dim.DYNAMIC},)}
    check(resized, *[(torch.randn(1, 2, length),) for length in (20, 90, 3)], dynamic_shapes=shapes)


def test_explicit_zero_padding_takes_part_in_a_maximum():
    check(lambda x: F.max_pool2d(F.pad(x, (1, 0, 1, 2)), 3, 2, 1), (-1 - torch.rand(1, 3, 6, 7),))


def test_output_padding_beyond_every_window():
    layer = torch.nn.ConvTranspose2d(2, 3, 2, stride=1, dilation=3, output_padding=2)
    check(layer, (torch.randn(1, 2, 4, 5),))


def test_an_embedding_with_max_norm_shortens_the_rows_that_it_reads():
    check(torch.nn.Embedding(6, 4, max_norm=1.5), (torch.tensor([1, 4, 1]),), (torch.tensor([0, 4, 5]),))


def test_a_fractional_nearest_scale_that_keeps_or_doubles_the_size():
    def resized(x):
        return F.interpolate(x, scale_factor=1.1), F.interpolate(x, scale_factor=2.1)

    calls = [(torch.randn(1, 2, rows, 9),) for rows in (20, 8, 200)]
    check(resized, calls[1])
    check(resized, *calls, dynamic_shapes={"args": ({2: torch.export.Dim.DYNAMIC},)})


def test_integers_pool_as_in_pytorch():
    check(lambda x: (F.max_pool2d(x, 2), F.avg_pool2d(x, 3)), (torch.randint(-9, 9, (1, 3, 9, 9)),))

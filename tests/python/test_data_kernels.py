"""Resampling, lookups, Fourier transforms and factorisations against eager, at sizes that reach each kernel form."""

import math

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import Function, assert_same, check
from torch import rand, randint, randn
from torch.utils._pytree import tree_leaves
from torchvision import ops


class Weighted(torch.nn.Module):
    """A loss in which each result counts differently, with the floating-point arguments as its parameters."""

    def __init__(self, function, args):
        super().__init__()
        self.function = function
        self.args = torch.nn.ParameterList([torch.nn.Parameter(x, x.is_floating_point()) for x in args])
        for i, y in enumerate(tree_leaves(function(*args))):
            self.register_buffer(f"factors{i}", torch.randn(y.shape))

    def forward(self, zero):
        results = tree_leaves(self.function(*self.args))
        return sum((y * factors).sum() for y, factors in zip(results, self.buffers(), strict=True)) + zero


def last(x):
    """An image that lies with its channels last."""
    return x.movedim(-1, 1)


def resizes(x):
    modes = ["nearest", "nearest-exact", ["linear", "bilinear", "trilinear"][x.dim() - 3]]
    modes += ["bicubic"] * (x.dim() == 4)
    sizes = [(37, 21, 5), (4, 30, 11)]
    return [F.interpolate(x, size[: x.dim() - 2], mode=mode) for mode in modes for size in sizes]


def antialiased(x):
    options = [("bilinear", (5, 9), False), ("bicubic", (40, 6), True), ("bilinear", (x.shape[2], 7), False)]
    return [F.interpolate(x, size, mode=mode, align_corners=aligned, antialias=True) for mode, size, aligned in options]


def edge_pads(x):
    amounts = (3, 2, 0, 4, 1, 1)[: 2 * (x.dim() - 2)]
    cropping = (-2, 3, *amounts[2:])
    return [F.pad(x, pads, mode) for mode in ("reflect", "replicate", "circular") for pads in (amounts, cropping)]


def grid_samples(x, grid):
    modes = ["bilinear", "nearest"] + ["bicubic"] * (x.dim() == 4)
    paddings = ["zeros", "border", "reflection"]
    return [F.grid_sample(x, grid, m, p, (i + j) % 2 == 0) for i, m in enumerate(modes) for j, p in enumerate(paddings)]


def windows(x):
    settings = [((3, 3), 1, 1, 1), ((2, 4), (2, 1), (0, 2), (1, 2))]
    columns = [F.unfold(x, *setting) for setting in settings]
    return columns, [F.fold(y.sin(), x.shape[-2:], *setting) for y, setting in zip(columns, settings, strict=True)]


BOXES = torch.tensor([[0, 1.2, 0.5, 9, 7.3], [1, -3, -4, 5, 4], [1, 6, 5, 20, 15], [0, 4, 4, 4.2, 4.1]])
OFFSETS = torch.tensor([0, 3, 3, 20])


def bags(table, indices, weights):
    return (
        F.embedding_bag(indices, table, OFFSETS, mode="sum", per_sample_weights=weights),
        F.embedding_bag(indices, table, OFFSETS, mode="mean", padding_idx=2),
        F.embedding_bag(indices[:11].argsort(stable=True), table, OFFSETS[:3], mode="max"),
        F.embedding_bag(indices.view(5, -1), table, mode="mean"),
    )


def messages(x, edges, weights):
    rows = edges[1, :, None].expand(-1, x.shape[1])
    reduced = [
        x.scatter_reduce(0, rows, x[edges[0]] * weights[:, None], how, include_self=own)
        for how, own in [("amax", False), ("amin", True), ("mean", False), ("sum", True)]
    ]
    zeros = torch.zeros_like(x)
    return (
        zeros.index_add(0, edges[1], x[edges[0]] * weights[:, None]),
        zeros.scatter_add(0, rows, x[edges[0]]),
        reduced,
    )


def spectra(x):
    size = x.shape[-1]
    half = torch.fft.rfft(x, norm="ortho")
    whole = torch.fft.ifft(torch.complex(x, x.cos()), size + 2, norm="forward") / size
    signals = torch.fft.irfft(half * (1 + 2j), size), torch.fft.irfft(half[..., : size // 3 + 1], size + 1)
    return torch.view_as_real(half), torch.view_as_real(whole), signals


def short_time(x):
    window = torch.hann_window(48)
    spectrum = torch.stft(x, 48, 18, window=window, return_complex=True)
    return torch.view_as_real(spectrum), torch.istft(spectrum * 0.5j, 48, 18, window=window)


def systems(a, b):
    size = a.shape[-1]
    mixed = (a / size + 2 * torch.eye(size)).flip(-2)
    definite = a @ a.mT / size + torch.eye(size)
    triangular = [
        torch.linalg.solve_triangular(definite, b if left else b.mT, upper=upper, left=left, unitriangular=unit)
        for upper, left, unit in [(True, True, False), (False, True, True), (True, False, False)]
    ]
    determinants = torch.linalg.det(mixed / 2), torch.linalg.slogdet(mixed)
    return (
        torch.linalg.inv(mixed),
        torch.linalg.solve(mixed, b),
        torch.linalg.cholesky(definite),
        triangular,
        determinants,
    )


def distances(a, b):
    exact = "donot_use_mm_for_euclid_dist"
    return [(torch.cdist(a, b, p, exact), F.pdist(b, p)) for p in (1, 2, 3, math.inf)]


CASES = {
    "resize": lambda: (resizes, randn(2, 3, 19, 13)),
    "resize with channels last": lambda: (
        lambda x, y: (resizes(last(x)), resizes(last(y))),
        randn(2, 6, 7, 41),
        randn(1, 9, 8, 3),
    ),
    "resize lines and volumes": lambda: (
        lambda *xs: [resizes(x) for x in xs],
        randn(1, 1, 9),
        randn(3, 5, 50),
        randn(1, 2, 6, 7, 8),
    ),
    "antialias": lambda: (
        lambda x, y: (antialiased(x), antialiased(last(y))),
        randn(2, 3, 23, 31),
        randn(1, 17, 12, 16),
    ),
    "edge pads": lambda: (
        lambda x, y, z, w: [edge_pads(v) for v in (x, last(y), z, w)],
        randn(2, 3, 9, 21),
        randn(1, 5, 6, 20),
        randn(2, 2, 5),
        randn(1, 2, 3, 5, 18),
    ),
    "grid_sample": lambda: (grid_samples, randn(2, 5, 7, 9), randn(2, 13, 11, 2)),
    "grid_sample of colours": lambda: (grid_samples, randn(2, 3, 7, 9), randn(2, 13, 11, 2)),
    "pixel shuffles": lambda: (
        lambda x: ([F.pixel_shuffle(x, k) for k in (2, 3, 6)], F.pixel_unshuffle(x, 2), x.flip(3)),
        randn(1, 36, 2, 38),
    ),
    "grid_sample of many channels": lambda: (grid_samples, randn(1, 43, 5, 4), randn(1, 6, 5, 2)),
    "grid_sample of volumes": lambda: (grid_samples, randn(2, 2, 4, 5, 3), randn(2, 3, 4, 5, 3)),
    "roi_align": lambda: (
        lambda x: (ops.roi_align(x, BOXES, (3, 2), 0.9, 2, True), ops.roi_align(x, BOXES, 2)),
        randn(2, 19, 9, 12),
    ),
    "unfold and fold": lambda: (windows, randn(2, 3, 9, 21)),
    "max_unpool": lambda: (
        lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=(7, 8)),
        randn(2, 3, 7, 8),
    ),
    "embedding bags": lambda: (bags, randn(11, 77), randint(11, (40,)), randn(40)),
    "messages": lambda: (messages, randn(30, 70), randint(28, (2, 400)), randn(400)),
    "fft of many lines": lambda: (
        lambda *xs: [spectra(x) for x in xs],
        randn(19, 2),
        randn(9, 240),
        randn(17, 77),
        randn(11, 134),
    ),
    "fft of one line": lambda: (lambda *xs: [spectra(x) for x in xs], randn(1), randn(2304), randn(1031)),
    "fft of images": lambda: (lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 1j, (12, 20)), randn(3, 14, 22)),
    "stft": lambda: (short_time, randn(2, 400)),
    "small systems": lambda: (systems, randn(5, 3, 3), randn(5, 3, 2)),
    "blocked systems": lambda: (systems, randn(37, 37), randn(2, 37, 19)),
    "distances": lambda: (distances, randn(2, 21, 9), randn(107, 9)),
    "small products": lambda: (
        lambda a, b, v: (a @ b, a.mT @ v, b.mT @ b),
        randn(21, 1, 3, 4),
        randn(21, 3, 4, 5),
        randn(21, 2, 3, 1),
    ),
    "einsum": lambda: (
        lambda *xs: torch.einsum("ij,jk,kl,l->i", *xs),
        randn(30, 2),
        randn(2, 30),
        randn(30, 4),
        randn(4),
    ),
}


def case(name):
    torch.manual_seed(0)
    function, *args = CASES[name]()
    return function, tuple(args)


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_match_eager(name):
    function, args = case(name)
    program = check(function, args, tolerance=2e-5, threads=2, verify=False)
    assert_same(program.forward.run_reference(*args), function(*args), 2e-5)
    model, zero = Weighted(function, args), torch.zeros(())
    exported = torch.export.export(model, (zero,))
    trainer = torchkiln.compile_training(exported, threads=2, verify=False)
    parameters = {key: value for key, value in model.named_parameters() if value.requires_grad}
    gradients = trainer.gradients(zero)
    assert_same(
        [gradients[key] for key in parameters], torch.autograd.grad(model(zero), list(parameters.values())), 5e-5
    )


def test_sizes_may_change_from_call_to_call():
    def layers(x):
        spectrum = torch.view_as_real(torch.fft.rfft(x))
        square = x.mT @ x + torch.eye(x.shape[-1])
        small = F.interpolate(x, (5, 6), mode="bilinear", antialias=True)
        return spectrum, square.inverse(), small, F.pad(x, (2, 1, 1, 2), "reflect"), F.unfold(x, 2), F.pdist(x[0, 0])

    shapes = {"args": ({2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC},)}
    calls = [(rand(1, 2, *size) - 0.5,) for size in ((9, 12), (4, 67), (20, 7))]
    check(layers, *calls, dynamic_shapes=shapes, verify=False)


def test_a_nan_or_a_loud_line_stays_in_its_own_transform():
    x = randn(12, 64)
    x[1, 3], x[2] = math.nan, x[2] * 1e20
    spectrum = Function(lambda x: torch.view_as_real(torch.fft.rfft(x)))
    got = torchkiln.compile(spectrum, (x,), verify=False)(x)
    assert got[1, :, 0].isnan().all()
    assert_same((got[0], got[2], got[3:]), (spectrum(x[0]), spectrum(x[2]), spectrum(x[3:])))


@pytest.mark.parametrize("odd", [math.nan, math.inf])
def test_what_is_not_finite_spreads_through_resampling_as_in_eager(odd):
    def resampled(x, grid):
        options = [(mode, antialias) for mode in ("bilinear", "bicubic") for antialias in (False, True)]
        sizes = [(3, 4), (6, 14), (18, 21)]
        resized = [F.interpolate(x, size, mode=mode, antialias=aa) for mode, aa in options for size in sizes]
        paddings = ["border", "reflection"]
        return resized + [F.grid_sample(x[:, :1], grid, padding_mode=p, align_corners=False) for p in paddings]

    x, grid = randn(1, 2, 6, 7), rand(1, 3, 3, 2) * 2 - 1
    x[0, 1, 2, 3] = x[0, 1, 0, 6] = grid[0, 0, 0, 0] = grid[0, 1, 0, 1] = odd
    got = torchkiln.compile(Function(resampled), (x, grid), verify=False)(x, grid)
    torch.testing.assert_close(got, resampled(x, grid), equal_nan=True, atol=1e-4, rtol=0)


def test_integers_and_truth_values_are_moved_and_combined_by_kernels():
    def moves(x, index):
        reduced = [x.scatter_reduce(0, index, x, how) for how in ("sum", "prod", "amax", "amin")]
        return reduced, x.gather(0, index), x.flip(0), F.pad(x, (1, 2))

    for x in (randint(-9, 9, (7, 5)).char(), randint(-9, 9, (7, 5)), rand(7, 5) > 0.5):
        args = x, randint(7, (7, 5))
        assert "reference" not in [step.kernel for step in check(moves, args, verify=False).profile(*args)]


def test_draws_with_replacement_follow_the_weights():
    weights = torch.tensor([[0, 1, 0, 3, 4, 0.0], [5, 0, 0, 0, 2, 1]])
    program = torchkiln.compile(Function(lambda p: torch.multinomial(p, 20_000, True)), (weights,), seed=1)
    shares = F.one_hot(program(weights), 6).double().mean(1)
    assert (shares[weights == 0] == 0).all()
    assert (shares - weights / 8).abs().max() < 0.015
    for bad in (-1, math.inf, math.nan):
        with pytest.raises(torchkiln.InputError, match="negative, infinite or NaN"):
            program(weights.index_fill(1, torch.tensor([1]), bad))


def test_sampling_large_images_of_few_channels():
    torch.manual_seed(0)
    x, grid = torch.randn(5, 3, 150, 150), torch.rand(5, 110, 110, 2) * 2.2 - 1.1
    check(lambda x, grid: F.grid_sample(x, grid, align_corners=False), (x, grid), tolerance=1e-4, threads=3)

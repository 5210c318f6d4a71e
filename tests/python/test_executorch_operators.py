"""Each operator in a .pte file: in the stock runtime with and without XNNPACK, and read back onto Kiln's engine."""

import random

import export_cases as cases
import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import Function, assert_same, clones
from torch import nn
from torch.export import Dim

DELEGATES = ("xnnpack", None)
# Kiln writes loops, but does not read them.
LOOPS = {"computed_loop", "control_flow", "written_and_kept"}
# roi_align with no sampling_ratio has a size that the data decides and nothing bounds.
UNBOUNDED = {"regions"}


def check_calls(program, calls, path, tolerance=1e-5, reads_back=True):
    for delegate in DELEGATES:
        written = torchkiln.export(program, path, delegate=delegate)
        for run in (written.load(), torchkiln.compile(path)) if reads_back else (written.load(),):
            for args, expected in calls:
                assert_same(run(*clones(args)), expected, tolerance)


def gradients_in_runtime(written, *args):
    outputs = written.load().runner.run("forward", [x.numpy() for x in args])
    return {spec.name: torch.from_numpy(value) for spec, value in zip(written.methods[0].outputs, outputs, strict=True)}


@cases.each(name for name in cases.STATIC if name not in UNBOUNDED)
def test_results(name, tmp_path):
    program, args, expected = cases.captured(name)
    check_calls(program, [(args, expected)], tmp_path / "m.pte", cases.TOLERANCES.get(name, 1e-5), name not in LOOPS)


@cases.each(UNBOUNDED)
def test_an_unbounded_size_is_refused(name, tmp_path):
    with pytest.raises(torchkiln.UnsupportedError, match="has no upper bound"):
        torchkiln.export(cases.captured(name)[0], tmp_path / "m.pte")


@pytest.mark.parametrize("name", cases.DYNAMIC)
def test_bounded_dynamic_shapes(name, tmp_path):
    function, make, shapes = cases.DYNAMIC[name]
    bounded = tuple(axes and {axis: Dim.DYNAMIC(max=100) for axis in axes} for axes in shapes)
    calls = [make(*sizes) for sizes in ((3, 6), (4, 9), (7, 3))]
    program = torch.export.export(Function(function), calls[0], dynamic_shapes=(bounded,))
    calls = [(args, function(*args)) for args in calls]
    check_calls(program, calls, tmp_path / "m.pte", reads_back=name not in LOOPS)


@cases.each(name for name in cases.DIFFERENTIABLE if name not in UNBOUNDED)
def test_gradients(name, tmp_path):
    program, expected = cases.captured_loss(name)
    for delegate in DELEGATES:
        written = torchkiln.export(program, tmp_path / "m.pte", train=True, delegate=delegate)
        got = gradients_in_runtime(written, torch.tensor(1.0))
        assert_same({key: got[key] for key in expected}, expected, 1e-4)


def test_what_xnnpack_gets_wrong_is_kept_from_it(tmp_path):
    def function(x):
        image = x.view(1, -1, 1, 1).expand(1, -1, 2, 2)
        results = x.sqrt(), x.rsqrt(), x.exp(), x.sin(), x.cos(), x.maximum(x.flip(0)), x.relu(), x.sigmoid()
        return *results, F.avg_pool2d(image, 2).flatten(), F.max_pool2d(image, 2).flatten()

    x = torch.tensor([*cases.EXTREMES, 88.5, 3e7, 3e38])
    got = torchkiln.export(Function(function), (x,), tmp_path / "m.pte").load()(x)
    torch.testing.assert_close(got[:8], function(x)[:8], rtol=1e-5, atol=1e-30, equal_nan=True)
    torch.testing.assert_close([y[:-1] for y in got[8:]], [x[:-1]] * 2, equal_nan=True)


def test_sums_of_whole_numbers_are_exact(tmp_path):
    def function(mask, large):
        return mask.float().sum(0).long(), mask.float().sum(1).long(), large.sum(1), large.double().sum(0)

    args = torch.rand(41, 47) > 0.5, torch.randint(2**40, (3, 5))
    program = torch.export.export(Function(function), args)
    check_calls(program, [(args, function(*args))], tmp_path / "m.pte", tolerance=0)


def random_layer(choose):
    rank = choose((1, 2, 2, 2))

    def sizes(*options):
        return tuple(choose(options) for _ in range(rank))

    kernel, stride = sizes(1, 2, 3, 6), sizes(1, 1, 2, 3)
    kind = choose(("Conv", "Conv", "Conv", "ConvTranspose", "MaxPool", "AvgPool"))
    create = getattr(nn, f"{kind}{rank}d")
    if kind.endswith("Pool"):
        return rank, create(kernel, stride, tuple(choose((0, k // 2)) for k in kernel), ceil_mode=choose((False, True)))
    extra = {"output_padding": tuple(choose(range(s)) for s in stride)} if kind == "ConvTranspose" else {}
    window = {"stride": stride, "padding": sizes(0, 1, 3), "dilation": sizes(1, 1, 2)}
    return rank, create(4, 4, kernel, groups=choose((1, 1, 2, 4, 4)), **window, **extra)


class Layers(nn.Module):
    """Random windows side by side, each over a parameter of its own so that both its gradients are needed."""

    def __init__(self, seed):
        super().__init__()
        choose = random.Random(seed).choice
        ranks, layers = zip(*(random_layer(choose) for _ in range(20)), strict=True)
        self.layers = nn.ModuleList(layers)
        self.data = nn.ParameterList(torch.randn(choose((1, 2)), 4, *(11, 14)[:rank]).round() for rank in ranks)

    def forward(self, scale):
        results = [layer(x * scale) for layer, x in zip(self.layers, self.data, strict=True)]
        return sum((y * torch.arange(y.numel()).sin().view_as(y)).sum() for y in results), results


@pytest.mark.parametrize("seed", range(4))
def test_random_convolutions_and_pools_and_both_their_gradients(seed, tmp_path):
    model, scale = Layers(seed), torch.tensor(0.5)
    program, expected = torch.export.export(model, (scale,)), model(scale)
    check_calls(program, [((scale,), expected)], tmp_path / "m.pte", tolerance=1e-4)
    expected[0].backward()
    for delegate in DELEGATES:
        written = torchkiln.export(program, tmp_path / "m.pte", train=True, delegate=delegate)
        got = gradients_in_runtime(written, scale)
        for name, parameter in model.named_parameters():
            assert_same(got[name], parameter.grad, 1e-4)


@pytest.mark.parametrize("through_a_layer", [False, True])
def test_relu_stops_an_infinite_gradient(through_a_layer, tmp_path):
    class Model(nn.Linear):
        def forward(self, x):
            y = super().forward(x).relu()
            return (y @ torch.ones(8, 2) if through_a_layer else y).sqrt().sum()

    model, x = Model(3, 8, bias=False), torch.randn(5, 3)
    x[0] = 0
    model(x).backward()
    got = gradients_in_runtime(torchkiln.export(model, (x,), tmp_path / "m.pte", train=True), x)
    assert_same(got["weight"], model.weight.grad, 1e-4)
    assert got["weight"].isfinite().all()

"""Functions for the exporters' tests: the shared operator cases, and those where other runtimes tend to differ."""

import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import Function
from layer_cases import LAYER_CASES
from operator_cases import ALL_CASES, arguments
from torch._higher_order_ops import scan
from torch.export import Dim
from torch.utils._pytree import tree_leaves

NAN, INF = torch.nan, torch.inf


def odd_values():
    x = torch.randn(1, 3, 6, 8)
    x[0, 0, 1, 2] = x[0, 0, 1, 3] = x[0, 0, 4, 0] = NAN
    x[0, 1, :3] = -INF
    x[0, 2, 2, 5] = INF
    return (x,)


def selections(x):
    return (
        *F.max_pool2d(x, 3, 2, 1, return_indices=True),
        F.max_pool2d(x.relu(), 2),
        F.max_pool2d(x, 2),
        F.max_pool2d(torch.cat([F.max_pool2d(x.relu(), 3, 1, 1), x.clamp(0, 6)], 1), 2),
        F.max_pool2d(F.max_pool2d(x, 2, 1) + x[..., 1:, 1:].relu(), 2),
        *(x[..., :2].scatter_reduce(3, torch.arange(8).expand(1, 3, 6, 8) // 5, x, way) for way in ("amax", "amin")),
        F.adaptive_avg_pool2d(x, (4, 3)),
        x.amax(3),
        x.amin(2),
        x.argmax(3),
        x.argmin(2),
        x.argsort(dim=3, stable=True),
        x.argsort(dim=2, descending=True, stable=True),
        x.maximum(x.flip(3)),
        x.clamp(-1, 1),
        x.clamp(min=0.5),
        x.softmax(3),
        x.sigmoid(),
        x.tanh(),
        x.exp(),
    )


def extreme_functions(x):
    names = ("log1p", "expm1", "sinh", "cosh", "asinh", "acosh", "atanh", "atan", "asin", "acos", "erf", "trunc")
    results = [getattr(torch, name)(x) for name in (*names, "log", "sqrt", "rsqrt")] + [x.atan2(x[:, None]), x.round()]
    # Each as a mantissa, so that the small ones count too.
    return [y / 2 ** (y.abs().clamp(1e-30, 1e30).log2() + 0.37).floor() for y in results]


def integers(a, b):
    return (a // b, a % b, a.fmod(b), a * b, a**2, b ** b.abs(), a & b, a | b, a ^ b, ~a, a.abs(), a.maximum(b), a < b)


def narrow(x):
    return x + x, x * x, x.sum(1), x.cumsum(1), x.amax(0), x.argmax(1), x / 7, x // 3, (x > 9).any(0), x.flip(1)[1:]


def empties(x):
    none = x[:0]
    return none + 1, none.sum(0), torch.cat([none, x]), none.T @ none, x.index_add(0, torch.arange(0), none)


def halves(x, w):
    return F.gelu(F.layer_norm(x @ w, (4,))).softmax(-1), (x + 1).cumsum(0), torch.where(x > 0, x, 2).amax(1)


def transposed(x, w):
    return F.conv_transpose2d(x, w, None, 2, (3, 0)), F.conv_transpose1d(x[:, :, 0], w[..., 0, :], None, 3, 1, 2, 2)


def doubled(x):
    modes = ("nearest", "bilinear", "bicubic")
    return *(F.interpolate(x, scale_factor=2, mode=m) for m in modes), F.interpolate(x, (1, 4), mode="bilinear")


def many_axes(x):
    y = x.view(2, 2, 2, 3, 2, 2, 3)
    return y.permute(6, 0, 5, 1, 4, 2, 3) * y[:, :1, :, :1, :, :1].movedim(6, 0).permute(0, 1, 6, 2, 5, 3, 4), y.sum(
        (1, 5)
    )


def reshaped_and_kept(x, counts):
    """Each sum is read again after an operator that might write over a reshape of it."""
    names = (
        "abs",
        "neg",
        "relu",
        "sigmoid",
        "tanh",
        "sqrt",
        "floor",
        "sin",
        "square",
        "reciprocal",
        "gelu",
        "hardswish",
    )
    operators = [getattr(torch, name, None) or getattr(F, name) for name in names]
    operators += [lambda y: y + 2, lambda y: 2 - y, lambda y: y * 2, lambda y: y.clamp(max=3), lambda y: y.softmax(0)]
    operators += [lambda y: y.log_softmax(0), lambda y: y.index_put((counts[0, :1],), x[0, 0]), lambda y: y.flip(0)]
    sums = [x.abs() + number for number in range(1, len(operators) + 1)]
    total = -counts + 7
    return [(operator(y.flatten()), y) for operator, y in zip(operators, sums, strict=True)], total.flatten() * 3, total


def written_and_kept(x, counts):
    """Values that a write by index, a slice, a sort or a loop starts from, and that are read apart from it too."""
    rows = counts[:, 0] % 3
    normed = [F.layer_norm(x + number, (4,)) * number for number in range(1, 5)]
    order = counts - counts.sum(1, keepdim=True)
    _, looped = torch.while_loop(
        lambda i, y: i < 2, lambda i, y: (i + 1, y.index_add(0, rows, y.cos())), (torch.tensor(0), normed[3])
    )
    return (
        normed[0].index_add(0, rows, normed[0]),
        normed[1] @ x.T + normed[1].index_add(0, rows, x).sum(),
        normed[2] @ x.T + normed[2].slice_scatter(x[:1], 0, 1, 2).sum(),
        normed[3] @ looped.T,
        order.sum(0) + order.argsort(dim=1, stable=True),
    )


def scattered_extremes(x, counts):
    places = counts % 3
    ways = ("amax", "amin", "prod")
    return [y.scatter_reduce(0, places, y, way) for y in (x.half(), counts, counts.to(torch.int8)) for way in ways]


def control_flow(x):
    count, doubled = torch.while_loop(
        lambda i, y: y.abs().sum() < 100, lambda i, y: (i + 1, y * 2), (torch.tensor(0), x)
    )
    total, partial = scan(lambda carry, row: (carry + row, (carry * row).sin()), x[0] * 0, x)
    return count, doubled, total, partial, torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), x[x[:, 0] > 0] * 2


def loops_over_computed_values(x):
    def step(i, y, z, row, corner):
        return i + 1, z * 0.5 + row, y.sin() + corner, y[0] + 1, (y * 2)[-1, -1].clone()

    first = torch.tensor(0), x.cos(), x * 3, x.sum(0), x.tanh()[-1, -1].clone()
    return *torch.while_loop(lambda i, *_: i < 3, step, first), first[1] + first[2]


def randn(*shapes, dtype=torch.float32):
    return lambda: tuple(torch.randn(shape).to(dtype) for shape in shapes)


def reals_and_counts():
    return torch.randn(3, 4), torch.randint(5, (3, 4))


def whole(dtype, first):
    return lambda: (
        torch.tensor([first, -11, 11, -11, -12, 0], dtype=dtype),
        torch.tensor([4, 4, -4, -4, 3, -5], dtype=dtype),
    )


EXTREMES = [0.0, -0.0, 1e-9, -3e-5, 0.4, -0.9, 1.0, -1.0, 1.5, 2.5, -3.7, 25.0, -88.9, 1e20, INF, -INF, NAN]

# Each name maps to a function and what makes its arguments.
STATIC = {name: (case[0], functools.partial(arguments, name)) for name, case in ALL_CASES.items()} | {
    "nan_and_infinity": (selections, odd_values),
    "extreme_functions": (extreme_functions, lambda: (torch.tensor(EXTREMES),)),
    "int64": (integers, whole(torch.int64, 2**55 + 3)),
    "int64_small": (integers, whole(torch.int64, 11)),
    "int32": (integers, whole(torch.int32, 2**30 + 3)),
    "int8": (integers, whole(torch.int8, 127)),
    "uint8": (narrow, lambda: (torch.randint(256, (3, 9), dtype=torch.uint8),)),
    "bool": (
        lambda a, b: (a + b, a * b, a ^ b, a < b, a.where(b, ~a), a.cumsum(0)),
        lambda: (torch.randn(9) > 0, torch.randn(9) > 0),
    ),
    "empty": (empties, randn((3, 4))),
    "float16": (halves, randn((3, 5), (5, 4), dtype=torch.float16)),
    "bfloat16": (halves, randn((3, 5), (5, 4), dtype=torch.bfloat16)),
    "float64": (
        lambda x, w: (
            *halves(x, w),
            x.asinh(),
            x.abs() ** x,
            x.tanh(),
            x.round(),
            x.floor(),
            x.sigmoid(),
            F.conv1d(x[None], w[:3, :3, None]),
        ),
        randn((3, 5), (5, 4), dtype=torch.float64),
    ),
    "float64_angles": (lambda x: (x.atan(), x.tan(), x % 0.3), randn(7, dtype=torch.float64)),
    "cropped_transposed_convolution": (transposed, randn((1, 4, 5, 4), (4, 2, 3, 2))),
    "whole_resize": (doubled, randn((1, 2, 3, 5))),
    "many_axes": (many_axes, randn(288)),
    "reshaped_and_kept": (reshaped_and_kept, reals_and_counts),
    "written_and_kept": (written_and_kept, reals_and_counts),
    "scattered_extremes": (scattered_extremes, reals_and_counts),
    "narrowed_result": (lambda x: x.bfloat16(), randn(3)),
    "control_flow": (control_flow, randn((5, 3))),
    "passed_through": (lambda x, y: (x, y, x, torch.ones(2)), randn(3, ())),
}

DIFFERENTIABLE = [name for name in ALL_CASES if name not in {"rounding", "backward_operators", "flash_attention"}]

TOLERANCES = {"float16": 4e-3, "scattered_extremes": 4e-3, "bfloat16": 3e-2, "float64": 1e-12, "float64_angles": 1e-12}


def marks_of(name):
    return [pytest.mark.slow] * (name in LAYER_CASES)


def each(names):
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in names])


def resized_image(x, w):
    y = F.conv2d(x, w, stride=2, padding=1).relu()
    return (
        F.max_pool2d(y, 2, ceil_mode=True),
        F.avg_pool2d(y, 2, 1),
        F.adaptive_avg_pool2d(x, (3, 2)),
        F.conv_transpose2d(y, w, stride=2),
        F.interpolate(x, scale_factor=2, mode="bilinear"),
        y.mean((2, 3)),
    )


def sequences(x, ids):
    h = F.layer_norm(x, (4,)) + torch.arange(x.shape[1])[:, None]
    y = x.clone()
    y[:, 1:] = h[:, :-1]
    return (
        F.scaled_dot_product_attention(h, x, x, is_causal=True),
        torch.cat([y, x.flip(1)], 1).flatten(0, 1)[::2],
        F.pad(x, (0, 0, 1, 2)).cumsum(1),
        x[0, 0][ids],
        x.gather(2, ids[..., None]),
        x.scatter_add(2, ids[..., None], h),
        x.argmax(1),
        x.sort(1).values,
    )


# A function, what makes its arguments from two sizes, and their dynamic shapes.
DYNAMIC = {
    "images": (
        resized_image,
        lambda a, b: (torch.randn(2, 3, a + 5, b + 5), torch.randn(4, 3, 3, 3)),
        ({2: Dim.DYNAMIC, 3: Dim.DYNAMIC}, None),
    ),
    "batch": (
        resized_image,
        lambda a, b: (torch.randn(a, 3, 8, 10), torch.randn(4, 3, 3, 3)),
        ({0: Dim.DYNAMIC}, None),
    ),
    "sequences": (
        sequences,
        lambda a, b: (torch.randn(a, b + 2, 4), torch.randint(4, (a, b + 2))),
        ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},) * 2,
    ),
    "control_flow": (control_flow, lambda a, b: (torch.randn(a, b),), ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)),
    "computed_loop": (
        loops_over_computed_values,
        lambda a, b: (torch.randn(a, b),),
        ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},),
    ),
    "fractional_resize": (
        lambda x: F.interpolate(x, scale_factor=0.7, mode="linear"),
        lambda a, b: (torch.randn(1, 2, 10 * b),),
        ({2: Dim.DYNAMIC},),
    ),
}


class Differentiated(torch.nn.Module):
    """A case whose arguments are parameters, under a loss that weighs every element of its results differently."""

    def __init__(self, name):
        super().__init__()
        self.function = ALL_CASES[name][0]
        self.arguments = torch.nn.ParameterList(arguments(name))

    def forward(self, scale):
        results = [y for y in tree_leaves(self.function(*self.arguments)) if y.is_floating_point()]
        return sum((y.flatten() * torch.arange(1.0, y.numel() + 1).sin()).sum() for y in results) * scale


@functools.cache
def captured(name):
    """The program, its arguments and its expected results. Every target shares the one capture."""
    torch.manual_seed(0)
    function, args = STATIC[name][0], STATIC[name][1]()
    return torch.export.export(Function(function), args), args, function(*args)


@functools.cache
def captured_dynamic(name):
    """The program, and some calls with their expected results."""
    torch.manual_seed(0)
    function, make, shapes = DYNAMIC[name]
    calls = [make(*sizes) for sizes in ((3, 6), (4, 9), (7, 3))]
    program = torch.export.export(Function(function), calls[0], dynamic_shapes=(shapes,))
    return program, [(args, function(*args)) for args in calls]


@functools.cache
def captured_loss(name):
    """The program, and its expected gradients."""
    torch.manual_seed(0)
    model = Differentiated(name)
    model(torch.tensor(1.0)).backward()
    gradients = {f"{name}.{key}": p.grad for key, p in model.named_parameters() if p.grad is not None}
    # Methods share weights by name, so each case's go under its own.
    holder = torch.nn.ModuleDict({name: model})
    holder.forward = lambda scale: model(scale)
    return torch.export.export(holder, (torch.tensor(1.0),)), gradients

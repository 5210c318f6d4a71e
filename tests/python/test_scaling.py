"""No import rule needs memory out of proportion to the tensors that eager makes, at ten times its usual size."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import Function
from operator_cases import ALL_CASES
from torch import rand, randint, randn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torchvision import ops

pytestmark = pytest.mark.slow

MOST_GROWTH = 6
N = 600


class LargestTensor(TorchFunctionMode):
    size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.size = max([self.size, *(x.numel() for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor))])
        return result


def largest_write(plan):
    """In elements. An axis that a step sums over has no stride."""
    views = [view for line in re.findall(r"writes (.*)", plan) for view in re.findall(r"\[(.*?)\] by \[(.*?)\]", line)]
    sizes = [zip(shape.split(", "), strides.split(", "), strict=True) for shape, strides in views]
    return max(math.prod(int(size) for size, stride in axes if size.isdigit() and stride != "0") for axes in sizes)


def check_growth(function, args, folder):
    with LargestTensor() as eager:
        function(*args)
    torchkiln.compile(Function(function), args, verify=False, dump=folder)
    (plan,) = folder.glob("*plan*")
    assert largest_write(plan.read_text()) <= MOST_GROWTH * eager.size


# The backward operators are told their sizes, and eager does not check those.
@pytest.mark.parametrize("name", [name for name in ALL_CASES if name != "backward_operators"])
def test_each_case_at_ten_times_the_sizes_that_it_lets_grow(name, tmp_path):
    function, *shapes = ALL_CASES[name]

    def arguments(grown):
        torch.manual_seed(0)
        return tuple(randn([size * 10 if size in grown else size for size in shape]) for shape in shapes)

    grown = set()
    for size in sorted({size for shape in shapes for size in shape}, reverse=True):
        try:
            if sum(x.numel() for x in arguments(grown | {size})) < 500_000:
                function(*arguments(grown | {size}))
                grown.add(size)
        except (RuntimeError, IndexError, ValueError, AssertionError):
            pass
    check_growth(function, arguments(grown), tmp_path)


def boxes(count):
    corners = rand(count, 2) * 20
    return torch.cat([corners, corners + 1 + rand(count, 2) * 10], 1)


def definite(size):
    return torch.eye(size) + rand(size, size) / size


def scatters(x, index):
    return [x.scatter_reduce(0, index, x, how) for how in ("amax", "prod", "mean")], x.index_reduce(0, index, x, "amin")


# What the cases above tie to fixed indices and labels, or leave out.
LARGE = {
    "multinomial": lambda: (lambda p: (torch.multinomial(p, N, True), torch.multinomial(p, N // 2)), rand(2, N)),
    "random": lambda: (lambda x: (torch.randperm(N), x.bernoulli(), torch.randint(N, (N,)), F.dropout(x)), rand(N)),
    "fft": lambda: (lambda x: [torch.fft.irfft(torch.fft.rfft(x, n)) for n in (499, 2 * 1009, 4099)], randn(4099)),
    "fft in float64": lambda: (lambda x: torch.fft.rfft(x).abs(), randn(40, 4099).double()),
    "distances": lambda: (
        lambda x: [(F.pdist(x, p), torch.cdist(x, x, p)) for p in (1, 2, 3, math.inf)],
        randn(100, 50),
    ),
    "systems": lambda: (lambda a: (a.inverse(), a.det(), torch.linalg.cholesky(a), a.slogdet()), definite(100)),
    "scatters": lambda: (scatters, randn(N), randint(N, (N,))),
    "integer scatters": lambda: (scatters, randint(3, (N,)), randint(N, (N,))),
    "indexing": lambda: (
        lambda x, i: (x[i, i], x.index_put((i, i), x[0]), x.index_fill(0, i, 1), x.diagonal(), x.take(i)),
        randn(60, 60),
        randint(60, (60,)),
    ),
    "bags": lambda: (
        lambda t, i: [F.embedding_bag(i, t, mode=mode) for mode in ("sum", "mean")],
        randn(N, 64),
        randint(N, (100, 100)),
    ),
    "bags of maxima": lambda: (lambda t, i: F.embedding_bag(i, t, mode="max"), randn(N, 64), randint(N, (100, 100))),
    "counting": lambda: (
        lambda x, i: (x.histc(N), i.bincount(), i.unique(return_counts=True), x.repeat_interleave(i % 2), x[x > 0]),
        randn(N),
        randint(N, (N,)),
    ),
    "ranking": lambda: (
        lambda x: (x.median(), x.mode(), x.cummax(0), x.logcumsumexp(0), torch.bucketize(x, x.sort()[0])),
        randn(N),
    ),
    "class losses": lambda: (
        lambda x, y: (F.cross_entropy(x, y, x[0].abs(), label_smoothing=0.1), F.nll_loss(x, y)),
        randn(N, 50),
        randint(50, (N,)),
    ),
    "boxes": lambda: (lambda b, s: ops.nms(b, s, 0.5), boxes(N), rand(N)),
    "roi_align": lambda: (lambda x, b: ops.roi_align(x, [b], 7, 1.0, 2), randn(1, 64, 32, 32), boxes(50)),
    "grid_sample": lambda: (
        lambda x, g: F.grid_sample(x, g, "bicubic", align_corners=True),
        randn(1, 8, 30, 30),
        randn(1, 30, 30, 2),
    ),
    "shrinking": lambda: (
        lambda x: [F.interpolate(y, 9, mode="bicubic", antialias=True) for y in (x, x.byte())],
        rand(1, 3, 200, 200) * 255,
    ),
    "wide pooling": lambda: (
        lambda x: (F.max_pool2d(x, 15, 1, return_indices=True), F.adaptive_avg_pool2d(x, 31)),
        randn(1, 2, 60, 60),
    ),
    "bilinear": lambda: (F.bilinear, randn(N, 40), randn(N, 40), randn(40, 40, 40)),
    "einsum": lambda: (lambda *xs: torch.einsum("ij,jk,kl->il", *xs), randn(N, 4), randn(4, N), randn(N, 4)),
    "addbmm": lambda: (torch.addbmm, randn(60, 60), randn(50, 60, 2), randn(50, 2, 60)),
    "attention": lambda: (lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True), randn(1, 2, N, 8)),
}


@pytest.mark.parametrize("name", LARGE)
def test_large_calls(name, tmp_path):
    torch.manual_seed(0)
    function, *args = LARGE[name]()
    check_growth(function, tuple(args), tmp_path)

"""Small functions over the imported operators, shared by the tests of results and of gradients."""

import torch
import torch.nn.functional as F
from layer_cases import LAYER_CASES

ROWS, COLUMNS = torch.tensor([1, 2, 1, -1]), torch.tensor([0, 3, 0, -2])
PLACES = torch.tensor([[0, 2, 1, 1], [2, 2, 0, 1]])
LABELS = torch.tensor([3, 0, 2])
MASK = torch.tensor([[True, False, True, True], [False, False, False, False], [True, True, False, True]])


def unary(*names, inside=lambda x: x):
    return lambda x: [(getattr(torch, name, None) or getattr(F, name))(inside(x)) for name in names]


def write_through_views(x, y):
    x = x.clone()
    before = x[0] * 1
    row, column = x[0], x.t()[1]
    row.mul_(2)
    column.add_(y[:, 0])
    x.view(-1)[::5] = 7
    x.diagonal().sub_(1)
    x.t().reshape(-1).zero_()  # a copy, so x stays
    x.contiguous()[2].neg_()  # no copy, so x changes
    return x, row + before, column


def write_by_index(x, y):
    x = x.clone()
    x[:, torch.tensor([3, 1])] = y[:, :2]
    x[x > 1] = 0.5
    return x, x.index_put((ROWS, COLUMNS), y[0], accumulate=True)


MATRIX, IMAGE = (3, 4), (2, 4, 7, 9)

# Each name maps to a function and the shapes of its float32 arguments.
CASES = {
    "arithmetic": (
        lambda x, y: (x + y, torch.sub(x, y, alpha=2.5), 1 - x, x * y, x / (y.abs() + 1), -x, 2 / (x * x + 1)),
        MATRIX,
        (4,),
    ),
    "powers": (
        lambda x, y: (x**2, x**3, (x.abs() + 1) ** 0.5, (x.abs() + 1) ** -1.3, (x.abs() + 1) ** y, 2**x),
        MATRIX,
        MATRIX,
    ),
    "division": (
        lambda x, y: (x % y, x.fmod(y), torch.div(x, y, rounding_mode="floor"), torch.div(x, y, rounding_mode="trunc")),
        MATRIX,
        MATRIX,
    ),
    "functions": (
        unary(
            "exp",
            "expm1",
            "exp2",
            "sin",
            "cos",
            "atan",
            "sinh",
            "cosh",
            "tanh",
            "asinh",
            "erf",
            "sigmoid",
            "abs",
            "square",
        ),
        MATRIX,
    ),
    "positive": (
        unary("sqrt", "rsqrt", "log", "log1p", "log2", "log10", "acosh", "reciprocal", inside=lambda x: x.abs() + 1.1),
        MATRIX,
    ),
    "bounded": (unary("asin", "acos", "atanh", "tan", inside=lambda x: x.tanh() * 0.9), MATRIX),
    "rounding": (unary("floor", "ceil", "round", "trunc", "frac", "sign", inside=lambda x: x * 3), MATRIX),
    "activations": (
        unary(
            "relu",
            "relu6",
            "hardtanh",
            "hardsigmoid",
            "hardswish",
            "silu",
            "mish",
            "gelu",
            "leaky_relu",
            "elu",
            "selu",
            "celu",
            "softplus",
            "logsigmoid",
            "glu",
            inside=lambda x: x * 4,
        ),
        MATRIX,
    ),
    "more_activations": (
        lambda x, w: (F.gelu(x, approximate="tanh"), F.prelu(x, w), F.threshold(x, 0.2, -1), F.softplus(x, 2, 1)),
        MATRIX,
        (4,),
    ),
    "selection": (
        lambda x, y: (
            torch.where(x > y, x, 2.0),
            x.masked_fill(MASK, -1),
            x.clamp(-0.5, 0.3),
            x.clamp(min=y),
            x.maximum(y),
            x.minimum(y),
            x.atan2(y),
            x.lerp(y, 0.7),
            x.addcmul(x, y, value=2),
        ),
        MATRIX,
        MATRIX,
    ),
    "logic": (
        lambda x, y: (
            x * ((x > 0) & (y <= 0) | (x == y) ^ ~(x >= 1)),
            x.log().isnan(),
            (x / 0).isinf(),
            (x > 0).all(1),
            (x > 1).any(),
        ),
        MATRIX,
        MATRIX,
    ),
    "softmax": (lambda x: (x.softmax(1), x.softmax(-1), x.log_softmax(2), x.logsumexp((1, 3))), IMAGE),
    "sums": (
        lambda x: (
            x.sum(),
            x.sum((0, 2)),
            x.mean(-1, keepdim=True),
            x.var(1),
            x.std((2, 3), correction=0),
            x.norm(dim=1),
            x.norm(3, dim=0),
        ),
        IMAGE,
    ),
    "extremes": (
        lambda x: (
            x.amax((1, 2)),
            x.min(),
            *x.max(1),
            x.argmin(-1),
            x.argmax(),
            *x.sort(2, descending=True),
            *x.topk(2),
        ),
        IMAGE,
    ),
    "prod_and_scans": (lambda x: (x.prod(1), x.prod(), x.cumsum(1), x.cumprod(0)), MATRIX),
    "views": (
        lambda x: (
            x.permute(0, 2, 3, 1).reshape(2, -1),
            x[:, 1:, ::2, -5:-1],
            x[1, :, -2],
            x.movedim(1, -1),
            x[:, :1].expand(2, 3, 7, 9),
            *x.chunk(2, 3),
            *x.split([3, 4], 2),
            *x.unbind(0),
            x.unfold(3, 3, 2),
            x.diagonal(1, 2, 3),
            x.narrow(2, -3, 2),
        ),
        IMAGE,
    ),
    "creation": (
        lambda x, y: (
            torch.cat([x, y, x], 1),
            torch.stack([x, y], -1),
            x.repeat(2, 1, 3),
            x.repeat_interleave(2, 0),
            x.flip(0, 1),
            x.roll((1, -2), (0, 1)),
            x.tril(),
            x.triu(1),
            x + torch.arange(4) * torch.eye(3, 4) + torch.full_like(x, 2),
        ),
        MATRIX,
        MATRIX,
    ),
    "padding": (
        lambda x: (
            F.pad(x, (1, 2, -1, 3), value=0.5),
            *(F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")),
            F.pixel_shuffle(x, 2),
            F.pixel_unshuffle(x[..., :6, :8], 2),
        ),
        IMAGE,
    ),
    "indexing": (
        lambda x: (
            x[ROWS, COLUMNS],
            x[:, PLACES],
            x.index_select(1, LABELS),
            x.gather(0, PLACES),
            F.embedding(PLACES, x, padding_idx=1),
            x.scatter_add(0, PLACES, x[:2]),
            x.index_add(1, LABELS, x[:, :3], alpha=2),
            x.scatter(1, LABELS[:, None], x[:, :1]),
        ),
        MATRIX,
    ),
    "separated_indices": (lambda x: x[:, ROWS, :, COLUMNS], IMAGE),
    "write_through_views": (write_through_views, MATRIX, MATRIX),
    "write_by_index": (write_by_index, MATRIX, MATRIX),
    "matmul": (
        lambda x, w, b: (
            F.linear(x, w, b),
            x @ w.T,
            x @ w[0],
            b @ w,
            x @ x.mT,
            torch.addmm(b, x[0, 0], w.T, beta=0.5, alpha=2),
            b.outer(b),
        ),
        IMAGE,
        (5, 9),
        (5,),
    ),
    "convolution": (
        lambda x, w, b: (
            F.conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2),
            F.conv2d(x, w, padding="same", groups=2),
            F.conv2d(x[0], w, b, groups=2),
            F.conv1d(x[:, :, 0], w[..., 0], b, 2, groups=2),
            F.conv3d(x[None], w[:, :, None], padding=1),
        ),
        IMAGE,
        (6, 2, 3, 2),
        (6,),
    ),
    "depthwise": (
        lambda x, w: (F.conv2d(x, w, padding=1, groups=4), F.conv2d(x, w, stride=2, groups=4)),
        IMAGE,
        (4, 1, 3, 3),
    ),
    "transposed_convolution": (
        lambda x, w: (F.conv_transpose2d(x, w, None, 2, 1, 1), F.conv_transpose2d(x, w, None, (3, 1), 0, 0, 2, 2)),
        IMAGE,
        (4, 3, 3, 2),
    ),
    "pooling": (
        lambda x: (
            F.max_pool2d(x, 3, 2, 1),
            *F.max_pool2d(x, (2, 3), (4, 3), ceil_mode=True, return_indices=True),
            F.max_pool2d(x, 2, 1, 0, 2),
            F.avg_pool2d(x, (3, 4), 3, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.avg_pool2d(x, 2, divisor_override=3),
            F.avg_pool1d(x[0], 2),
            F.max_pool3d(x, 2),
            F.adaptive_avg_pool2d(x, (3, 11)),
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_max_pool2d(x, 2),
        ),
        IMAGE,
    ),
    "resize": (
        lambda x: (
            *(
                F.interpolate(x, scale_factor=(1.7, 0.6), mode=mode)
                for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
            ),
            F.interpolate(x, (5, 20), mode="bilinear", align_corners=True),
            F.interpolate(x[0], 4, mode="linear"),
        ),
        IMAGE,
    ),
    "norms": (
        lambda x, w, b: (
            F.layer_norm(x, (7, 9)),
            F.layer_norm(x.transpose(1, 3), (4,), w, b),
            F.group_norm(x, 2, w, b),
            F.instance_norm(x, weight=w, bias=b),
            F.batch_norm(x, None, None, w, b, training=True),
            F.batch_norm(x, b.detach(), w.detach().abs() + 1, w, b),
            F.rms_norm(x, (9,)),
            F.normalize(x),
        ),
        IMAGE,
        (4,),
        (4,),
    ),
    "attention": (
        lambda q, k, bias: (
            F.scaled_dot_product_attention(q, k, k.sin()),
            F.scaled_dot_product_attention(q, k, k, is_causal=True, scale=0.7),
            F.scaled_dot_product_attention(q, k, k, MASK),
            F.scaled_dot_product_attention(q, k, k, bias),
            F.scaled_dot_product_attention(q, k[:, :2], k[:, 2:], enable_gqa=True),
        ),
        (2, 4, 3, 8),
        (2, 4, 4, 8),
        MATRIX,
    ),
    "class_losses": (
        lambda x, y: (
            F.cross_entropy(x, LABELS),
            F.cross_entropy(x, LABELS, y[0].detach().abs(), ignore_index=0, label_smoothing=0.2),
            F.cross_entropy(x, LABELS, reduction="none"),
            F.cross_entropy(x, y.softmax(1), y[0].detach().abs(), label_smoothing=0.1),
            F.nll_loss(x, LABELS, reduction="sum"),
            F.cross_entropy(x[0], LABELS[0]),
            F.kl_div(x, y.softmax(1), reduction="batchmean"),
        ),
        MATRIX,
        MATRIX,
    ),
    "losses": (
        lambda x, y: (
            F.mse_loss(x, y),
            F.l1_loss(x, y, reduction="sum"),
            F.smooth_l1_loss(x, y, beta=0.5),
            F.huber_loss(x, y, delta=0.7),
            F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), y.detach().abs()),
            F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=y[0].detach().abs()),
        ),
        MATRIX,
        MATRIX,
    ),
}


ALL_CASES = CASES | LAYER_CASES


def arguments(name):
    return tuple(torch.randn(shape) for shape in ALL_CASES[name][1:])

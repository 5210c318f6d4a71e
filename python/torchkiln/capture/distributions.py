"""What `torch.distributions` needs beyond plain operators: checks with no Python branch, and rejection samplers.

A sampler makes a fixed number of tries for each element, and keeps the first that it accepts.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.distributions import Dirichlet, constraints

from torchkiln.capture.custom_functions import with_custom_backward
from torchkiln.capture.patching import replaced

aten = torch.ops.aten
# Up to 5% of tries fail for gamma and 30% for a count, so fewer than one draw in 10^12 has none accepted.
_GAMMA_TRIES = 10
_COUNT_TRIES = 24
# A count with a lower mean comes from a table of this many probabilities.
_LEAST_MEAN = 10
_TABLE = 48
_NODES, _NODE_STEP = 56, 0.125


def _first_accepted(tries: Tensor, accepted: Tensor, fallback: Tensor) -> Tensor:
    first = tries.gather(-1, accepted.to(torch.int32).argmax(-1, keepdim=True))
    return torch.where(accepted.any(-1, keepdim=True), first, fallback).squeeze(-1)


def _uniform(like: Tensor, count: int) -> Tensor:
    """Never zero. `like` has a last axis of one."""
    return 1 - torch.rand(*like.shape[:-1], count, dtype=torch.float64)


def _gamma_slope(shape: Tensor, x: Tensor) -> Tensor:
    """How a draw moves with its shape at a fixed quantile: the integral of (log t - digamma) p(t) / p(x) over a tail.

    It takes the tail on which the density falls, over log t, by double-exponential quadrature.
    """
    shape, x = shape[..., None], x[..., None]
    side = torch.where(x > shape.clamp(min=1), 1.0, -1.0)
    nodes = (torch.arange(_NODES, dtype=torch.float64) - _NODES // 2) * _NODE_STEP
    step = nodes.sinh().exp() / ((x - shape).abs() + x.sqrt())
    density = (shape * side * step - x * (side * step).clamp(max=100).expm1()).exp()
    return (x * (side * (x.log() - shape.digamma()) + step) * density * step * nodes.cosh()).sum(-1) * _NODE_STEP


def _gamma(concentration: Tensor) -> Tensor:
    """Marsaglia and Tsang's method, with the gradient of implicit reparameterisation."""
    shape = concentration.detach().double()[..., None]
    mode = torch.where(shape < 1, shape + 1, shape) - 1 / 3
    normal = torch.randn(*concentration.shape, _GAMMA_TRIES, dtype=torch.float64)
    cube = (1 + normal * (9 * mode).rsqrt()) ** 3
    accepted = _uniform(shape, _GAMMA_TRIES).log() < normal * normal / 2 + mode * (1 - cube + cube.log())
    boost = torch.where(shape < 1, _uniform(shape, 1) ** (1 / shape), 1).squeeze(-1)
    x = (_first_accepted(mode * cube, accepted, mode) * boost).clamp(min=torch.finfo(concentration.dtype).tiny)
    slope = _gamma_slope(shape.squeeze(-1), x).to(concentration.dtype)
    value = x.to(concentration.dtype)
    incoming = value.detach()
    return with_custom_backward(value, incoming, [concentration], [incoming * slope])


def _dirichlet(concentration: Tensor) -> Any:
    parts = aten._standard_gamma(concentration.double())
    limits = torch.finfo(concentration.dtype)
    return (parts / parts.sum(-1, keepdim=True)).to(concentration.dtype).clamp(limits.tiny, 1 - limits.eps / 2)


def _from_table(log_probability: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    counts = torch.arange(_TABLE, dtype=torch.float64)
    return (log_probability(counts).exp().cumsum(-1) < _uniform(like, 1) - 2**-40).sum(-1)


def _by_rejection(
    log_probability: Callable[[Tensor], Tensor], a: Tensor, b: Tensor, centre: Tensor, log_scale: Tensor
) -> Tensor:
    """Hörmann's transformed rejection, with his constants for the hat."""
    u = _uniform(a, _COUNT_TRIES) - 0.5
    margin = 0.5 - u.abs()
    counts = ((2 * a / margin + b) * u + centre).floor()
    height = (_uniform(a, _COUNT_TRIES) / (a / (margin * margin) + b)).log() + log_scale
    return _first_accepted(counts, (counts >= 0) & (height <= log_probability(counts.clamp(min=0))), centre.floor())


def _poisson(rate: Tensor) -> Tensor:
    mean = rate.detach().double()[..., None]

    def log_probability(k: Tensor) -> Tensor:
        return torch.xlogy(k, mean) - mean - (k + 1).lgamma()

    b = 0.931 + 2.53 * mean.sqrt()
    large = _by_rejection(log_probability, 0.02483 * b - 0.059, b, mean + 0.43, (1.1239 + 1.1328 / (b - 3.4)).log())
    return torch.where(rate < _LEAST_MEAN, _from_table(log_probability, mean), large).to(rate.dtype)


def _binomial(count: Tensor, prob: Tensor) -> Tensor:
    n, given = (each.detach().double()[..., None] for each in torch.broadcast_tensors(count, prob))
    p = torch.minimum(given, 1 - given)

    def log_probability(k: Tensor) -> Tensor:
        ways = (n + 1).lgamma() - (k + 1).lgamma() - ((n - k).clamp(min=0) + 1).lgamma()
        return torch.where(k <= n, ways + torch.xlogy(k, p) + (n - k) * (-p).log1p(), -math.inf)

    deviation = (n * p * (1 - p)).sqrt()
    b = 1.15 + 2.53 * deviation
    log_scale = ((2.83 + 5.1 / b) * deviation).log() + log_probability(((n + 1) * p).floor())
    large = _by_rejection(log_probability, 0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5, log_scale)
    rarer = torch.where((n * p).squeeze(-1) < _LEAST_MEAN, _from_table(log_probability, n), large)
    return torch.where(given.squeeze(-1) > 0.5, n.squeeze(-1) - rarer, rarer).to(count.dtype)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._is_all_true.default: torch.all,
    aten._is_any_true.default: torch.any,
    aten._standard_gamma.default: _gamma,
    aten._sample_dirichlet.default: _dirichlet,
    aten.poisson.default: _poisson,
    aten.binomial.default: _binomial,
}


def _is_symmetric(_: Any, value: Tensor) -> Tensor:
    return torch.isclose(value, value.mT, atol=1e-6).all(-2).all(-1)


def _is_positive_definite(constraint: Any, value: Tensor) -> Any:
    return _is_symmetric(constraint, value) & torch.linalg.cholesky_ex(value).info.eq(0)


def _draw_dirichlet(distribution: Dirichlet, sample_shape: Any = ()) -> Any:
    """Its gradient comes through gamma draws: another estimate than PyTorch's, of the same expectation."""
    return _dirichlet(distribution.concentration.expand(distribution._extended_shape(sample_shape)))


@contextlib.contextmanager
def distribution_stand_ins() -> Iterator[None]:
    with (
        mock.patch.object(type(constraints.symmetric), "check", _is_symmetric),
        mock.patch.object(type(constraints.positive_definite), "check", _is_positive_definite),
        replaced(Dirichlet.rsample, _draw_dirichlet),
    ):
        yield

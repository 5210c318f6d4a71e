"""A model's pretrained weights, or seeded random ones for a caller who asks."""

import contextlib
import socket
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchkiln._torch_internals import BatchNorm
from torchkiln.errors import FileError

_FETCH_TIMEOUT_SECONDS = 15


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """Makes random choices repeatable without moving the caller's generator."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def example_image(shape: tuple[int, ...], batch: int = 1) -> torch.Tensor:
    return torch.randn(batch, *shape, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def calibrate_seeded_weights(module: torch.nn.Module, sample: torch.Tensor) -> torch.nn.Module:
    """Makes fresh weights give results of order one, so that a comparison with them can fail.

    Many models start with a zero head, or with BatchNorm statistics under which the signal dies away.
    """
    for parameter in module.parameters():
        if parameter.dim() > 1 and torch.count_nonzero(parameter) == 0:
            torch.nn.init.normal_(parameter, std=0.02)
    momenta = {m: m.momentum for m in module.modules() if isinstance(m, BatchNorm)}
    module.eval()
    for norm in momenta:
        norm.train().momentum = 1.0
    if momenta:
        module(sample)
    for norm, momentum in momenta.items():
        norm.eval().momentum = momentum
    return module


def _fetched(name: str, create: Callable[[bool], Any]) -> Any:
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(timeout or _FETCH_TIMEOUT_SECONDS)
    try:
        with seeded():
            return create(True).eval()
    except Exception as error:  # each zoo and HTTP library has its own errors
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:120]
        raise FileError(
            f"Cannot fetch the pretrained weights of '{name}' ({reason}). For random ones, give --seeded, "
            "or in Python build the module yourself."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)


def pretrained_or_seeded(
    name: str, create: Callable[[bool], Any], image_shape: Callable[[Any], tuple[int, ...]], pretrained: bool = True
) -> Any:
    """`create(pretrained)` builds the model."""
    if pretrained:
        return _fetched(name, create)
    with seeded():
        module = create(False)
        return calibrate_seeded_weights(module, example_image(image_shape(module), batch=4))

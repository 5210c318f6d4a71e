"""A whole training step with SGD: Kiln against PyTorch eager in both memory formats, and Inductor."""

import argparse
import functools
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rounds
import torch
import torchkiln
import zoo

_LEARNING_RATE = 1e-4
_LOSS = torch.nn.functional.cross_entropy


def _problem(name: str, batch: int, threads: int) -> tuple[Any, Any, Any]:
    torch.set_num_threads(threads)
    return zoo.build(name).train(), zoo.images(batch), torch.arange(batch) % 10


def _forget_peak_memory() -> None:
    """From here on the peak is that of training, not of building and capturing the model."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")


def kiln(name: str, batch: int, threads: int) -> Callable[[], float]:
    model, x, label = _problem(name, batch, threads)
    optimizer = torchkiln.Optimizer("sgd", lr=_LEARNING_RATE)
    trainer = torchkiln.compile_training(model, (x, label), loss=_LOSS, optimizer=optimizer, threads=threads)
    del model  # the trainer has its own copy of the weights
    _forget_peak_memory()
    return lambda: float(trainer.step(x, label)[0])


def pytorch(
    name: str, batch: int, threads: int, channels_last: bool = False, compiled: bool = False
) -> Callable[[], float]:
    model, x, label = _problem(name, batch, threads)
    if channels_last:
        model, x = model.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=_LEARNING_RATE, fused=True)

    def loss_of() -> Any:
        return _LOSS(model(x), label)

    forward = torch.compile(loss_of) if compiled else loss_of

    def step() -> float:
        optimizer.zero_grad()
        loss = forward()
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    _forget_peak_memory()
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=rounds.MODELS)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-inductor", action="store_true", help="leave out Inductor, which takes minutes to compile")
    options = parser.parse_args()
    contenders: dict[str, Callable[..., Callable[[], float]]] = {
        "Kiln": kiln,
        "Eager": pytorch,
        "Eager, channels-last": functools.partial(pytorch, channels_last=True),
    }
    if not options.no_inductor:
        contenders["Inductor"] = functools.partial(pytorch, compiled=True)
    print(f"{rounds.cpu_name()}, batch {options.batch}, {options.threads} threads\n")
    print(f"| Model | Speed-up | {' | '.join(contenders)} |\n|---|--:|{'--:|' * len(contenders)}")
    ratios = []
    for name in options.models:
        setups = {
            key: functools.partial(setup, name, options.batch, options.threads) for key, setup in contenders.items()
        }
        ours, *peers = rounds.compete(setups, options.rounds).values()
        ratios.append(rounds.speed_up(ours, peers))
        cells = (f"{found.milliseconds:.1f} ms, {found.peak_bytes / 1e6:.0f} MB" for found in (ours, *peers))
        print(f"| {name} | {ratios[-1]:.2f} | {' | '.join(cells)} |", flush=True)
    print(f"| Geometric mean | {rounds.geometric_mean(ratios):.2f} |")


if __name__ == "__main__":
    main()

"""Trains a small CNN on Fashion-MNIST with Kiln and with PyTorch, from the same weights and in the same order.

The data are Zalando Research's (Xiao, Rasul and Vollgraf, 2017). On Debian: apt install dataset-fashion-mnist
"""

import argparse
import copy
import gzip
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchkiln
from torch import nn

BATCH = 64


def read(folder: Path, part: str) -> tuple[Any, Any]:
    def numbers(kind: str, header_bytes: int) -> Any:
        content = gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header_bytes).copy())

    return (numbers("images-idx3", 16).view(-1, 1, 28, 28) / 255 - 0.286) / 0.353, numbers("labels-idx1", 8).long()


def network() -> Any:
    def block(inputs: int, outputs: int) -> list[Any]:
        return [
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]

    head = [nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)]
    return nn.Sequential(*block(1, 16), *block(16, 32), *head)


def with_kiln(model: Any, optimizer: Any, example: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    trainer = torchkiln.compile_training(model, example, loss=nn.functional.cross_entropy, optimizer=optimizer)
    return trainer.step, trainer.predict


def with_pytorch(model: Any, optimizer: Any, example: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    model.to(memory_format=torch.channels_last)

    def step(x: Any, labels: Any) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return step, torch.no_grad()(lambda x: model.eval()(x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    if not options.data.is_dir():
        parser.error(f"there is no folder {options.data}; install dataset-fashion-mnist, or give --data")
    (images, labels), (test_images, test_labels) = read(options.data, "train"), read(options.data, "t10k")
    torch.manual_seed(0)
    initial = network()
    batches = [batch for _ in range(options.epochs) for batch in torch.randperm(len(images)).split(BATCH)]

    for name, prepare in (("Kiln", with_kiln), ("PyTorch", with_pytorch)):
        model = copy.deepcopy(initial)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=len(batches))
        start = time.perf_counter()
        step, predict = prepare(model, optimizer, (images[:BATCH], labels[:BATCH]))
        prepared = time.perf_counter()
        for batch in batches:
            step(images[batch], labels[batch])
            schedule.step()
        seconds = time.perf_counter() - prepared
        guesses = torch.cat([predict(part).argmax(1) for part in test_images.split(500)])
        accuracy = (guesses == test_labels).float().mean()
        print(f"{name}: {accuracy:.1%} on the test set; {seconds:.1f} s training, {prepared - start:.1f} s preparing")


if __name__ == "__main__":
    main()

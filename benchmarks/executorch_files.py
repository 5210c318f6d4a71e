""".pte files: Kiln's against the stock exporter's, both in the stock runtime, and its training step against eager."""

import argparse
import logging
import statistics
import tempfile
import warnings
from pathlib import Path
from typing import Any

import executorch.extension.pybindings.portable_lib as portable_lib  # before `training`, or XNNPACK misreads the CPU
import paired
import torch
import torchkiln
import zoo
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.extension import training
from torchkiln._cache import cpu_name

_LEARNING_RATE = 1e-4
_LOSS = torch.nn.functional.cross_entropy


def _write_stock(program: Any, path: Path) -> None:
    with path.open("wb") as file:
        to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().write_to_file(file)


def _export_both(model: Any, x: Any, stem: Path) -> paired.Times:
    program = torch.export.export(model, (x,))
    ours = paired.seconds(lambda: torchkiln.export(program, stem.with_suffix(".kiln.pte")))
    return [(ours, paired.seconds(lambda: _write_stock(program, stem.with_suffix(".stock.pte"))))]


def export(name: str, folder: Path, count: int) -> paired.Times:
    """From the same ExportedProgram to a closed file."""
    return _export_both(zoo.build(name), zoo.images(1), folder / name)


def inference(name: str, folder: Path, count: int) -> paired.Times:
    paths = [folder / f"{name}.{writer}.pte" for writer in ("kiln", "stock")]
    if not all(path.exists() for path in paths):
        export(name, folder, 1)
    ours, theirs = (portable_lib._load_for_executorch(str(path)) for path in paths)
    x = (zoo.images(1),)
    expected = theirs.forward(x)[0]
    torch.testing.assert_close(ours.forward(x)[0], expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
    return paired.in_turns(lambda: ours.forward(x), lambda: theirs.forward(x), count)


def train(name: str, folder: Path, count: int) -> paired.Times:
    """A whole step with SGD: ExecuTorch's TrainingModule and optimiser, against eager."""
    model, batch = zoo.build(name).train(), (zoo.images(1), torch.tensor([3]))
    path = torchkiln.export(model, batch, folder / f"{name}.train.pte", train=True, loss=_LOSS).path
    module = training._load_for_executorch_for_training(str(path))
    module.forward_backward("forward", batch)
    ours = training.get_sgd_optimizer(module.named_parameters(), _LEARNING_RATE, 0, 0, 0, False)
    theirs = torch.optim.SGD(model.parameters(), lr=_LEARNING_RATE, fused=True)

    def our_step() -> None:
        module.forward_backward("forward", batch)
        ours.step(module.named_gradients())

    def their_step() -> None:
        theirs.zero_grad()
        _LOSS(model(batch[0]), batch[1]).backward()
        theirs.step()

    return paired.in_turns(our_step, their_step, count)


_STAGES = {"export": (export, "Stock"), "inference": (inference, "Stock"), "training": (train, "Eager")}


def _report(stage: str, options: argparse.Namespace, folder: Path) -> None:
    measure, peer = _STAGES[stage]
    if measure is export:  # each exporter loads much of its code on first use
        _export_both(torch.nn.Conv2d(2, 2, 1), torch.ones(1, 2, 2, 2), folder / "warm-up")
    print(f"\n| {stage.capitalize()} | Kiln, ms | {peer}, ms | Speed-up |\n|---|--:|--:|--:|")
    ratios = []
    for name in options.models:
        ours, theirs, ratio = paired.summary(measure(name, folder, options.rounds))
        ratios.append(ratio)
        print(f"| {name} | {1e3 * ours:.1f} | {1e3 * theirs:.1f} | {ratio:.2f} |", flush=True)
    print(f"| Geometric mean | | | {statistics.geometric_mean(ratios):.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=paired.MODELS)
    parser.add_argument("--only", choices=_STAGES)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the files here, and reuse them for inference")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(options.threads)
    portable_lib._unsafe_reset_threadpool(options.threads)
    print(f"{cpu_name()}, batch 1, {options.threads} threads")
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for stage in [options.only] if options.only else _STAGES:
            _report(stage, options, folder)


if __name__ == "__main__":
    main()

"""Each model's share of its bound: the least time that its layers could take on this machine, over what they do take.

A layer's bound is the longer of its multiplications at the FMA peak, less what its Winograd tile saves, and the weights
that it needs at the speed of memory, if the model's do not fit in the last cache. All other work counts as loss.
"""

import argparse
import collections
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import paired
import torch
import torchkiln
import zoo


def peaks(threads: int) -> tuple[float, float]:
    """Operations and bytes in a second."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("peak.cpp"), f"{folder}/peak"
        flags = ["-std=c++20", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        operations, reading = subprocess.check_output([program, str(threads)]).split()
    return 1e9 * float(operations), 1e9 * float(reading)


def operations_of(step: torchkiln.ProfileStep) -> float:
    tile = re.match(r"winograd\D*(\d)", step.kernel)
    return step.flops * (int(tile[1]) + 2) ** 2 / (3 * int(tile[1])) ** 2 if tile else step.flops


def needed_bytes(model: Any, x: Any) -> dict[str, float]:
    """For each module. A linear layer need not read the weights of an input that is zero in every row."""
    shares: dict[Any, float] = {}

    def note(layer: Any, inputs: tuple[Any, ...]) -> None:
        shares[layer] = inputs[0].reshape(-1, layer.in_features).any(0).float().mean().item()

    for part in model.modules():
        if isinstance(part, torch.nn.Linear):
            part.register_forward_pre_hook(note)
    model(x)
    return {
        key: shares.get(part, 1) * sum(weight.nbytes for weight in part.parameters(recurse=False))
        for key, part in model.named_modules()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=paired.MODELS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cache-megabytes", type=float, default=32)
    options = parser.parse_args()
    peak, bandwidth = peaks(options.threads)
    print(f"{peak / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.1f} GB/s\n")
    print("| Model | Bound, ms | Share of it | Most time lost in |\n|---|--:|--:|---|")
    for name in options.models:
        model, x = zoo.build(name), zoo.images(1)
        program = torchkiln.compile(model, (x,), threads=options.threads)
        weights = needed_bytes(model, x) if program.weight_bytes > 2**20 * options.cache_megabytes else {}
        runs = [program.profile(x) for _ in range(15)]
        steps = min(runs, key=lambda run: sum(step.seconds for step in run))
        bounds = [max(operations_of(step) / peak, weights.pop(step.module, 0) / bandwidth) for step in steps]
        lost: dict[str, float] = collections.defaultdict(float)
        for step, bound in zip(steps, bounds, strict=True):
            lost[re.sub(r"_(\d|f\d).*", "", step.kernel)] += step.seconds - bound
        total = sum(step.seconds for step in steps)
        worst = ", ".join(f"`{key}` {lost[key] / total:.0%}" for key in sorted(lost, key=lambda key: -lost[key])[:2])
        print(f"| {name} | {1e3 * sum(bounds):.1f} | {sum(bounds) / total:.0%} | {worst} |", flush=True)


if __name__ == "__main__":
    main()

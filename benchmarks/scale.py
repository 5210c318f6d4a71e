"""How compiling grows with the graph, and a model with gigabytes of weights. Each measurement has its own process."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

_WITHOUT_PYTORCH = """
import sys, time, numpy as np, torchkiln
def megabytes(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field)) / 1024
source, x, expected = sys.argv[1], *np.load(sys.argv[2]).values()
before, start = megabytes("VmRSS"), time.perf_counter()
program = torchkiln.compile(source)
result = program(x)
seconds, memory = time.perf_counter() - start, megabytes("VmHWM") - before
program.save(source + ".kiln")
del program
assert np.array_equal(torchkiln.load(source + ".kiln")(x), result)
print(f"{seconds:.2f} | {memory:.0f} | {abs(result - expected).max() / abs(expected).max():.0e}")
"""


class Chain(nn.Module):  # type: ignore[misc, unused-ignore]
    """Five nodes for each layer."""

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = torch.layer_norm(x + 0.01 * layer(x).tanh(), x.shape[-1:])
        return x


def measure(label: str, layers: int, width: int) -> None:
    model, x = Chain(layers, width).eval().requires_grad_(False), torch.randn(4, width)
    with tempfile.TemporaryDirectory() as folder:
        source, call = Path(folder) / "model.pt2", Path(folder) / "call.npz"
        torch.export.save(torch.export.export(model, (x,)), source)
        np.savez(call, x.numpy(), model(x).numpy())
        del model
        cells = subprocess.check_output([sys.executable, "-c", _WITHOUT_PYTORCH, source, call], text=True)
    print(f"| {label} | {cells.strip()} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="*", default=[2_000, 20_000])
    parser.add_argument("--gigabytes", type=float, nargs="*", default=[3.0])
    options = parser.parse_args()
    print("| Model | .pt2 to first result, s | Peak MB | Error |\n|---|--:|--:|--:|")
    for nodes in options.nodes:
        measure(f"{nodes:,} nodes", nodes // 5, 16)
    for gigabytes in options.gigabytes:
        measure(f"{gigabytes:g} GB of weights", round(gigabytes * 2**30 / (4 * 4096**2)), 4096)


if __name__ == "__main__":
    main()

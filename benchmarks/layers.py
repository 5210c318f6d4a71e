"""Single layers outside the image classifiers' usual ones, against eager PyTorch: python benchmarks/layers.py"""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torchkiln
import torchvision
from paired import seconds
from torch import nn
from torchkiln._cache import cpu_name


class Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Any:
        return self.function(*args)


def spectrogram(x: Any) -> Any:
    return torch.stft(x, 400, 160, window=torch.hann_window(400), return_complex=True).abs() ** 2


def layers() -> dict[str, tuple[Any, ...]]:
    """Each layer and its arguments."""
    normal = torch.randn
    corners = torch.rand(100, 2) * 30
    boxes = torch.cat([torch.zeros(100, 1), corners, corners + 4 + torch.rand(100, 2) * 15], 1)
    return {
        "conv1d": (nn.Conv1d(256, 256, 3, stride=2), normal(1, 256, 1600)),
        "conv3d": (nn.Conv3d(32, 32, 3, padding=1), normal(1, 32, 8, 28, 28)),
        "conv_transpose2d": (nn.ConvTranspose2d(128, 64, 4, 2, 1), normal(1, 128, 32, 32)),
        "lstm": (nn.LSTM(256, 256, 2), normal(64, 1, 256)),
        "gru": (nn.GRU(256, 256, 2), normal(64, 8, 256)),
        "einsum": (lambda a, b: torch.einsum("bqc,bchw->bqhw", a, b), normal(1, 100, 256), normal(1, 256, 48, 48)),
        "grouped-query attention": (
            functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True),
            *(normal(1, heads, 256, 64) for heads in (12, 4, 4)),
        ),
        "bilinear resize": (nn.Upsample(scale_factor=2.0, mode="bilinear"), normal(1, 64, 56, 56)),
        "grid_sample": (
            functools.partial(F.grid_sample, align_corners=False),
            normal(1, 64, 56, 56),
            torch.rand(1, 56, 56, 2) * 2 - 1,
        ),
        "roi_align": (lambda x, rois: torchvision.ops.roi_align(x, rois, 7, 1.0, 2), normal(1, 128, 50, 50), boxes),
        "stft": (spectrogram, normal(1, 160_000)),
        "embedding bag": (nn.EmbeddingBag(50_000, 64), torch.randint(50_000, (512, 50))),
        "inverse": (torch.linalg.inv, normal(4, 128, 128) + 20 * torch.eye(128)),
        "cdist": (functools.partial(torch.cdist, p=1), normal(500, 128), normal(500, 128)),
        "depthwise conv3d": (nn.Conv3d(32, 32, 3, padding=1, groups=32), normal(1, 32, 8, 28, 28)),
        "blur of 3 channels": (nn.Conv2d(3, 3, 7, padding=3, groups=3), normal(1, 3, 224, 224)),
        "float64 linear": (nn.Linear(512, 512).double(), normal(64, 512).double()),
        "elu": (nn.ELU(), normal(1, 64, 56, 56)),
        "sin": (torch.sin, normal(1, 64, 56, 56)),
        "group_norm": (nn.GroupNorm(8, 64), normal(2, 64, 56, 56)),
        "softmax over channels": (nn.Softmax(1), normal(1, 19, 128, 128)),
        "cumsum": (lambda x: x.cumsum(-1), normal(128, 2048)),
        "sort": (lambda x: x.sort().values, normal(4, 20_000)),
        "topk": (lambda x: x.topk(50), normal(4, 50_000)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--steps", action="store_true", help="also list each layer's slowest steps")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    print(f"{cpu_name()}, {options.threads} thread(s)\n{'':26}{'Kiln ms':>9}{'speed-up':>10}{'in reference':>14}")
    for name, (layer, *args) in layers().items():
        model: Any = layer.eval() if isinstance(layer, nn.Module) else Function(layer)
        program = torchkiln.compile(model, tuple(args), threads=options.threads)
        ours, eager = functools.partial(program, *args), functools.partial(model, *args)
        torch.testing.assert_close(ours(), eager(), rtol=1e-3, atol=1e-3)
        turns = [(seconds(ours), seconds(eager)) for _ in range(11)]
        steps = program.profile(*args)
        untuned = sum(step.seconds for step in steps if step.kernel == "reference") / sum(s.seconds for s in steps)
        milliseconds, ratio = 1e3 * statistics.median(a for a, _ in turns), statistics.median(b / a for a, b in turns)
        print(f"{name:26}{milliseconds:9.2f}{ratio:10.2f}{untuned:14.0%}")
        for step in sorted(steps, key=lambda step: -step.seconds)[: 5 * options.steps]:
            print(f"    {1e3 * step.seconds:7.2f}  {step.operators} {step.shape}: {step.kernel}")


if __name__ == "__main__":
    main()

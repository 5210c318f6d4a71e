"""Single layers outside the image classifiers' usual ones, against eager."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from benchmarks import cases, runtimes
from benchmarks.race import Contender, Settings
from benchmarks.report import Races, Report
from benchmarks.section import Section


class Function(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Any:
        return self.function(*args)


def _spectrogram(x: Any) -> Any:
    return torch.stft(x, 400, 160, window=torch.hann_window(400), return_complex=True).abs() ** 2


def _layers() -> dict[str, tuple[Any, ...]]:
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
        "stft": (_spectrogram, normal(1, 160_000)),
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
        "cummax": (lambda x: x.cummax(-1), normal(128, 2048)),
        "erfc": (torch.erfc, normal(1, 64, 56, 56)),
        "erfinv": (torch.erfinv, torch.rand(1, 64, 56, 56) * 1.8 - 0.9),
        "sum of 3 channels": (lambda x: x.sum(1), normal(1, 3, 512, 512)),
    }


def _build(name: str) -> tuple[Any, ...]:
    layer, *args = _layers()[name]
    return layer if isinstance(layer, nn.Module) else Function(layer), *args


def contenders(name: str, settings: Settings) -> dict[str, Contender]:
    source = cases.reference(_build, name, False)
    return {
        "Kiln": cases.on_file(runtimes.kiln, cases.compiled(source), source, settings.threads),
        "PyTorch eager": cases.from_module("eager", source, settings.threads),
    }


def report(page: Report, races: Races) -> None:
    page.text("""Single layers against PyTorch eager, with inputs and results in PyTorch's usual layout. Their sizes are
        in `benchmarks/sections/layers.py`.""")
    leads = {case: page.lead(case, race) for case, race in races.items()}
    cells = [text for case, lead in leads.items() for text in (case, str(lead))] + page.mean(leads)
    page.table(["Layer", "Speed-up"] * 3, (cells[start : start + 6] for start in range(0, len(cells), 6)))


with torch.device("meta"):  # this process must compute nothing
    SECTION = Section("Layers", list(_layers()), contenders, report, 3)

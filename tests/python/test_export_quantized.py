"""Reduced models in other runtimes. Each file is compared with its own graph, and that graph with float32."""

import logging
import re

import numpy as np
import pytest
import torch
import torchkiln
from torch import nn
from torchkiln import _core, _options
from torchkiln.program import Program

SUFFIXES = [".onnx"]


class Block(nn.Module):
    """A strided stem, a pool, an inverted residual, a gate, a concatenation, an average and a head."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 32, 1))
        self.inverted = nn.Sequential(
            nn.Conv2d(32, 64, 1), nn.ReLU6(), nn.Conv2d(64, 64, 3, 1, 1, groups=64), nn.SiLU(), nn.Conv2d(64, 32, 1)
        )
        self.gate = nn.Conv2d(32, 32, 1)
        self.side = nn.Conv2d(32, 32, 3, padding=1, bias=False)
        self.head = nn.Linear(64, 48)

    def forward(self, x):
        x = self.stem(x)
        x = (x + self.inverted(x)).relu()
        x = torch.cat([x * self.gate(x).sigmoid(), self.side(x)], 1)
        return self.head(x.mean((2, 3)))


class Text(nn.Module):
    """Its head is tied to its embedding."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(512, 64)
        self.layer = nn.TransformerEncoderLayer(64, 4, 128, 0, "gelu", batch_first=True, norm_first=True)

    def forward(self, tokens):
        return self.layer(self.embed(tokens)) @ self.embed.weight.T


def case(name):
    """A model, and batches of which the first is its example."""
    torch.manual_seed(0)
    if name == "block":
        return Block().eval(), list(torch.randn(5, 8, 3, 24, 24))
    if name == "text":
        return Text().eval(), list(torch.randint(512, (5, 2, 24)))
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)).eval(), list(torch.randn(5, 32, 64))


def distance(got, expected):
    got, expected = np.asarray(got), expected.detach().numpy()
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("kind", list(_core.ExportFormat))
def test_saved_program_keeps_the_ranges_that_integer_kernels_need(tmp_path, kind):
    model, batches = case("block")
    torchkiln.compile(model, (batches[0],), precision="int8", calibration=batches[1:]).save(tmp_path / "m.kiln")
    graph = _core.as_exported(_core.Model(torchkiln.load(tmp_path / "m.kiln")._core), kind, 0)
    roundings = len(re.findall(r"= quantize\b", graph.graph_text()))
    assert roundings > 15 if kind != _core.ExportFormat.STABLEHLO else roundings < 8
    assert distance(Program(graph.to_program(_options.run_options(1, False)))(batches[0]), model(batches[0])) < 0.02


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["mlp", "block", "text"])
@pytest.mark.parametrize(
    ("precision", "calibrated", "limit"),
    [("int8", True, 0.03), ("int8", False, 0.03), ("int4", False, 0.15), ("fp16", False, 2e-3)],
)
def test_file_matches_its_graph_and_is_near_float32(tmp_path, caplog, suffix, name, precision, calibrated, limit):
    model, (x, *others) = case(name)
    with caplog.at_level(logging.INFO, "torchkiln"):
        written = torchkiln.export(
            model,
            (x,),
            tmp_path / f"m{suffix}",
            precision=precision,
            calibration=others if calibrated else None,
            check=True,
        )
    assert "matches its reduced graph" in caplog.text
    assert "from float32" in caplog.text
    assert 0 < distance(written.load()(x), model(x)) < limit

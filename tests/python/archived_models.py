"""The models in archives/. Run under another PyTorch, this adds that release's files."""

import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

FOLDER = Path(__file__).parent / "archives"


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(
            nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2, ceil_mode=True)
        )
        self.norm = nn.LayerNorm(4)
        self.register_buffer("calls", torch.zeros(()))
        self.offset = torch.tensor([1.0, -torch.inf, 0.5, 2.0])

    def forward(self, x):
        self.calls.add_(1)
        rows = F.interpolate(self.image(x), scale_factor=2.0, mode="bilinear").flatten(2).mT
        rows = self.norm(rows)[:, None]
        return (F.scaled_dot_product_attention(rows, rows, rows, is_causal=True) * self.calls + self.offset).softmax(-1)


class Control(nn.Module):
    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,))
        count, z = torch.while_loop(lambda i, z: i < 3, lambda i, z: (i + 1, z * z), (torch.tensor(0), y))
        return count, z, x[x > 0.25]


MODELS = {"layers": Layers, "control": Control}


def build(name):
    """With weights that need no generator, whose draws may change between releases."""
    model = MODELS[name]().eval()
    for number, tensor in enumerate(model.parameters()):
        tensor.data.copy_((torch.arange(tensor.numel()) * 1.7 + number).sin().view_as(tensor))
    return model


def save(program, name):
    program.example_inputs = None
    for module in program.graph_module.modules():
        for node in module.graph.nodes if hasattr(module, "graph") else ():
            trace = re.sub(r'File ".*?(/torch/.*?|[^/]*?)"', r'File "\1"', node.meta.get("stack_trace") or "")
            node.meta["stack_trace"] = trace
    torch.export.save(program, FOLDER / f"{name}-torch-{'.'.join(torch.__version__.split('.')[:2])}.pt2")


if __name__ == "__main__":
    for name in MODELS:
        batch = {0: torch.export.Dim("batch", max=8)}
        program = torch.export.export(build(name), (torch.ones(2, 2, 7, 7),), dynamic_shapes=(batch,))
        save(program.run_decompositions(), f"{name}-decomposed")
        save(program, f"{name}-plain")

"""Nine small modules, each of which needs another part of the .pte format.

kiln export examples/executorch_modules.py --modules Peak,TwoMethods,Joint --outdir out --check
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn


class Peak(nn.Module):
    """A result with no axes."""

    def forward(self, x: Tensor) -> Tensor:
        return x.sin().max()

    def get_random_inputs(self) -> tuple[Any, ...]:
        return (torch.randn(100),)


class Pick(nn.Module):
    """A strided slice and a tensor of indices."""

    def forward(self, x: Tensor) -> Tensor:
        return x[1::2, torch.tensor([1, 2])]

    def get_random_inputs(self) -> tuple[Any, ...]:
        return (torch.randn(10, 10, 10),)


class PassThrough(nn.Module):
    """No operator at all."""

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return x, y

    def get_random_inputs(self) -> tuple[Any, ...]:
        return torch.randn(2, 2), torch.randn(2, 2)


class ScaledSum(nn.Module):
    """An argument that is a Python float."""

    def forward(self, x: Tensor, y: Tensor, alpha: float) -> Tensor:
        return torch.add(x, y, alpha=alpha)

    def get_random_inputs(self) -> tuple[Any, ...]:
        return torch.randn(2, 2), torch.randn(2, 2), 1.5


class ScaledSumHalf(ScaledSum):
    """The same in float16."""

    def get_random_inputs(self) -> tuple[Any, ...]:
        x, y, alpha = super().get_random_inputs()
        return x.half(), y.half(), alpha


class AppendRow(nn.Module):
    """A dynamic shape, with the input and the output in the caller's memory."""

    def forward(self, rows: Tensor) -> Tensor:
        return torch.cat([rows, torch.ones(1, 4)])

    def get_random_inputs(self) -> tuple[Any, ...]:
        return (torch.randn(3, 4),)

    def get_dynamic_shapes(self) -> tuple[Any, ...]:
        return ({0: torch.export.Dim("rows", max=3)},)

    def get_memory_planning_pass(self) -> Any:
        # ExecuTorch's MemoryPlanningPass serves too: only these two attributes are read.
        return SimpleNamespace(alloc_graph_input=False, alloc_graph_output=False)


class Affine(nn.Module):
    """Tensors that are neither parameters nor buffers."""

    def __init__(self) -> None:
        super().__init__()
        self.a = torch.randn(2, 2)
        self.b = torch.randn(2, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.a * x + self.b

    def get_random_inputs(self) -> tuple[Any, ...]:
        return (torch.randn(2, 2),)


class TwoMethods(Affine):
    """Two methods over one copy of the weights."""

    def forward2(self, x: Tensor) -> Tensor:
        return x / self.a - self.b

    def get_method_names_to_export(self) -> list[str]:
        return ["forward", "forward2"]


class Joint(nn.Module):
    """A loss, written together with its gradients."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x: Tensor, probabilities: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.linear(x).softmax(0), probabilities)

    def get_random_inputs(self) -> tuple[Any, ...]:
        return torch.randn(3), torch.tensor([0.7, 0.2, 0.1])

    def export_joint(self) -> bool:
        return True

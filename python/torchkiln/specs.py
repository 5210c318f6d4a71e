"""Descriptions of a program's tensors."""

from dataclasses import dataclass

from torchkiln import _core


@dataclass(frozen=True)
class Dim:
    """A size that may vary between calls. `max` is None when it has no upper bound."""

    name: str
    min: int
    max: int | None

    def __str__(self) -> str:
        return f"{self.name}:{self.min}..{'' if self.max is None else self.max}"


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a method. Each size in `shape` is an int, or a `Dim` if it may vary."""

    name: str
    dtype: str
    shape: tuple[int | Dim, ...]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class ShapeOption:
    """An input as the user asks for it. What is None comes from its position, or from the model's example."""

    name: str | None
    sizes: tuple[int | Dim, ...]
    dtype: str | None


def dim_of(size: _core.DynamicSize) -> Dim:
    return Dim(size.name, size.min, size.max)


def tensor_spec_of(spec: _core.TensorSpec) -> TensorSpec:
    return TensorSpec(spec.name, spec.dtype, tuple(dim_of(size) if size.name else size.min for size in spec.shape))

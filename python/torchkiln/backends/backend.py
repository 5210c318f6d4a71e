"""What a back end is, and what it is given."""

import importlib.util
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchkiln.backends.artifact_cache import ArtifactCache, Write


@dataclass
class Job:
    """One model for a back end to prepare. The back end may change or keep anything in it.

    Attributes:
        model: An `nn.Module` that takes tensors by position and gives a tuple of tensors.
        inputs: Its example tensors.
        threads: How many to run on.
        folder: A temporary folder, which lasts as long as the prepared function does.
        learning_rate: Of a training step.
        options: Those given to `compare` or `torch.compile`.
        shipped: The files that count towards the reported size.
        processes: The ids of other processes that it runs the model in, so that their memory is counted.
        artifacts: The cache behind `kept_files`, if there is one.
    """

    model: Any
    inputs: tuple[Any, ...]
    threads: int
    folder: Path
    learning_rate: float = 0.0
    options: Mapping[str, Any] = field(default_factory=dict)
    shipped: list[Path] = field(default_factory=list)
    processes: list[int] = field(default_factory=list)
    artifacts: ArtifactCache | None = None

    def file(self, name: str) -> Path:
        """The path for a file that a user would ship, and that so counts towards the reported size."""
        self.shipped.append(self.folder / name)
        return self.shipped[-1]

    def kept_files(self, tool: str, packages: Sequence[str], write: Write) -> Path:
        """A folder of files to ship, which `write` fills unless an earlier comparison with `keep=` has.

        They are told apart by the model, the inputs, the CPU, `tool`, and the versions of the installed `packages`.
        """
        if self.artifacts:
            folder = self.artifacts.files(tool, packages, write)
        else:
            write(folder := Path(tempfile.mkdtemp(dir=self.folder)))
        self.shipped[:] = folder.iterdir()
        return folder


# Its results are tensors or NumPy arrays.
Runner = Callable[..., Sequence[Any]]
Prepare = Callable[[Job], Runner]


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


@dataclass(frozen=True)
class Backend:
    name: str
    summary: str
    prepare: Prepare
    prepare_training: Prepare | None = None
    needs: tuple[str, ...] = ()
    install: str = ""
    obstacle: Callable[[], str | None] | None = None
    rtol: float | None = None
    # Whether it takes so long to prepare that it runs only when asked for.
    is_slow: bool = False
    # With "cuda" it is still prepared from a job on the CPU, but its function takes tensors on either device.
    device: str = "cpu"

    def why_not(self, train: bool = False) -> str | None:
        """None if it is ready."""
        import torch

        if train and self.prepare_training is None:
            return "it does not train"
        if missing := [module for module in self.needs if not _is_installed(module)]:
            return f"{' and '.join(missing)} not installed" + (f": {self.install}" if self.install else "")
        if self.device == "cuda" and not torch.cuda.is_available():
            return "PyTorch finds no CUDA device"
        return self.obstacle() if self.obstacle else None

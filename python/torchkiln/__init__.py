"""Kiln compiles PyTorch models and runs them on its own CPU engine."""

from torchkiln import _pickling  # noqa: F401 (it registers how programs are pickled)
from torchkiln.backends import Job, register_backend
from torchkiln.benchmark import Report, compare
from torchkiln.compiler import compile
from torchkiln.errors import BackendError, CaptureError, Error, FileError, InputError, UnsupportedError
from torchkiln.example import Method
from torchkiln.exporting import ExportedFile, export
from torchkiln.generation import generate
from torchkiln.integrations import drop_in
from torchkiln.loading import load
from torchkiln.precision import PrecisionReport
from torchkiln.profiles import Profile, ProfileStep
from torchkiln.program import Program, instruction_sets
from torchkiln.specs import Dim, TensorSpec
from torchkiln.structure import Output
from torchkiln.training.compiler import compile_training
from torchkiln.training.optimizers import Optimizer
from torchkiln.training.trainer import Trainer

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "CaptureError",
    "Dim",
    "Error",
    "ExportedFile",
    "FileError",
    "InputError",
    "Job",
    "Method",
    "Optimizer",
    "Output",
    "PrecisionReport",
    "Profile",
    "ProfileStep",
    "Program",
    "Report",
    "TensorSpec",
    "Trainer",
    "UnsupportedError",
    "compare",
    "compile",
    "compile_training",
    "drop_in",
    "export",
    "generate",
    "instruction_sets",
    "load",
    "register_backend",
]

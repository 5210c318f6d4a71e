"""Runs `iree-compile` as a child process, since it may crash or never finish."""

import contextlib
import itertools
import math
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkiln._cleanup import if_killed, temporary_folder
from torchkiln._extras import need
from torchkiln._files import replacing
from torchkiln._stages import log
from torchkiln.errors import BackendError, InputError

_RELEASE = "3.14"  # whose faults the writer avoids
_TRIES = 3
_STACK_BYTES = 2**16  # for one dispatch: half of what IREE gives a worker thread
_FUSE_SHARED = "--iree-dispatch-creation-fuse-multi-use"
_SHOWN_LINES = 12
_SHOWN_COLUMNS = 300
_SIGNAL_STATUS = 128  # a shell reports a signal as this plus its number


@dataclass(frozen=True)
class CompilerOptions:
    device: str = "cpu"
    triple: str | None = None
    cpu: str | None = None
    cuda_arch: str | None = None
    optimize: bool = True
    compile_timeout: float = 150.0
    compiler_flags: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.device not in ("cpu", "cuda"):
            raise InputError(f"device is {self.device!r}, but must be 'cpu' or 'cuda'.")
        for name, device in (("triple", "cpu"), ("cpu", "cpu"), ("cuda_arch", "cuda")):
            if getattr(self, name) is not None and self.device != device:
                raise InputError(f"{name} applies only with the device '{device}'.")
        if not (isinstance(self.compile_timeout, int | float) and 0 < self.compile_timeout < math.inf):
            raise InputError(
                f"compile_timeout is {self.compile_timeout!r}, but must be a number of seconds above zero."
            )
        if isinstance(self.compiler_flags, str) or not all(isinstance(flag, str) for flag in self.compiler_flags):
            raise InputError("compiler_flags must be a list of strings.")

    def flags(self) -> list[str]:
        chosen = {
            "--iree-input-type": "stablehlo",
            "--iree-input-demote-f64-to-f32": "false",
            "--iree-opt-level": "O3" if self.optimize else "O0",
        }
        if self.device == "cuda":
            chosen |= {"--iree-hal-target-device": "cuda", "--iree-cuda-target": self.cuda_arch or "sm_80"}
        else:
            chosen |= {
                "--iree-hal-target-device": "local",
                "--iree-hal-local-target-device-backends": "llvm-cpu",
                "--iree-llvmcpu-target-cpu": self.cpu or ("generic" if self.triple else "host"),
                "--iree-opt-data-tiling": "true" if self.optimize else "false",
                "--iree-llvmcpu-fail-on-large-vector": "false",
                "--iree-llvmcpu-stack-allocation-limit": str(_STACK_BYTES),
            }
        if self.triple:
            chosen["--iree-llvmcpu-target-triple"] = self.triple
        replaced = {flag.partition("=")[0] for flag in self.compiler_flags}
        return [*(f"{name}={value}" for name, value in chosen.items() if name not in replaced), *self.compiler_flags]


def find_compiler() -> str:
    binaries = need("iree.compiler.tools.binaries", "Compiling for IREE")
    version = need("iree.compiler.version", "Compiling for IREE").VERSION
    if not version.startswith(f"{_RELEASE}."):
        raise BackendError(
            f"IREE is {version}, but Kiln knows only which patterns {_RELEASE} compiles wrongly: "
            f"pip install 'torchkiln[iree]'"
        )
    return str(binaries.find_tool("iree-compile"))


def _summary(output: str) -> str:
    """Its errors quote whole operations and weights, so only their starts are kept."""
    lines = output.splitlines()
    shown = [line for line in lines if "error" in line.lower()] or lines
    return "".join(f"\n  {line[:_SHOWN_COLUMNS]}" for line in shown[:_SHOWN_LINES])


def run_tool(command: Sequence[str], timeout: float) -> tuple[int | None, str]:
    """The status, or None past the time limit, and the start of what it printed."""
    with tempfile.TemporaryFile() as output, temporary_folder() as folder:
        variables = os.environ | {"TMPDIR": os.fspath(folder)}  # a tool that is stopped leaves its own files behind
        try:
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=variables, start_new_session=True
            )
        except OSError as error:
            raise BackendError(f"Cannot start {command[0]}: {error.strerror}.") from None
        status = None
        try:
            with if_killed("kill", "-s", "KILL", "--", f"-{child.pid}"), contextlib.suppress(subprocess.TimeoutExpired):
                status = child.wait(timeout)
        finally:
            if status is None:
                os.killpg(child.pid, signal.SIGKILL)  # its linker too
                child.wait()
        output.seek(0)
        return status, output.read(2**20).decode(errors="replace")


def _names_parameters(source: Path) -> bool:
    """The globals come before the functions."""
    with source.open("rb") as file:
        head = itertools.takewhile(lambda line: not line.lstrip().startswith(b"func.func"), file)
        return any(b"= #flow.parameter.named<" in line for line in head)


def compile_mlir(source: Path, target: Path, options: CompilerOptions, extra_flags: Sequence[str] = ()) -> None:
    """Weights in a .safetensors file beside the source become part of the result."""
    flags = [*options.flags(), *extra_flags]
    if (weights := source.with_name(f"{source.name}.safetensors")).exists() and _names_parameters(source):
        flags += [f"--iree-parameter-import=model={weights}", f"--iree-parameter-import-maximum-size={2**62}"]
    try:
        run_compiler(source, target, flags, options.compile_timeout)
    except BackendError as error:
        if "does not dominate this use" not in str(error) or any(flag.startswith(_FUSE_SHARED) for flag in flags):
            raise
        log.warning("iree-compile failed as it fused the readers of one value. Trying again without that fusion.")
        run_compiler(source, target, [*flags, f"{_FUSE_SHARED}=false"], options.compile_timeout)


def run_compiler(source: Path, target: Path, flags: Sequence[str], timeout: float) -> None:
    """Tries again after a crash or a time-out. `target` changes only on success."""
    with temporary_folder() as folder:
        result = folder / "model.vmfb"
        command = [find_compiler(), os.fspath(source.absolute()), "-o", os.fspath(result), *flags]
        for attempt in range(1, _TRIES + 1):
            result.unlink(missing_ok=True)
            status, output = run_tool(command, timeout)
            if status == 0 and result.is_file() and result.stat().st_size:
                with replacing(target) as file, result.open("rb") as compiled:
                    shutil.copyfileobj(compiled, file, 2**22)
                return
            if status is not None and 0 <= status < _SIGNAL_STATUS:
                raise BackendError(f"iree-compile {'failed:' if status else 'wrote no file.'}{_summary(output)}")
            if status is None:
                cause = f"ran past its limit of {timeout:g} s (compile_timeout, --compile-timeout)"
            else:
                cause = f"crashed (signal {abs(status) % _SIGNAL_STATUS})"
            if attempt < _TRIES:
                log.warning("iree-compile %s. Trying again.", cause)
    raise BackendError(f"iree-compile failed {_TRIES} times. The last try {cause}.{_summary(output)}")

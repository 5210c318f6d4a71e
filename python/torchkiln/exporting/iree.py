"""IREE. A .vmfb file is the StableHLO form, compiled by `iree-compile`."""

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path

from torchkiln import _core
from torchkiln._cleanup import temporary_folder
from torchkiln.errors import BackendError, FileError
from torchkiln.exporting import stablehlo
from torchkiln.exporting.iree_compiler import CompilerOptions, compile_mlir, find_compiler
from torchkiln.exporting.iree_runner import IreeRunner, device_of

TAKES_OPTIMIZER = True
DRAWS_AS_KILN = True

# The phases leave out the weights. A dispatch holds only far smaller constants, so its benchmark is whole.
_MAX_DUMPED_ELEMENTS = 4096


def _dump_flags(folder: Path) -> list[str]:
    return [
        f"--dump-compilation-phases-to={folder / 'phases'}",
        f"--iree-hal-dump-executable-benchmarks-to={folder / 'dispatch'}",
        f"--mlir-elide-elementsattrs-if-larger={_MAX_DUMPED_ELEMENTS}",
        f"--mlir-elide-resource-strings-if-larger={_MAX_DUMPED_ELEMENTS}",
    ]


def _keep_dumps(folder: Path, dump: Path) -> None:
    for benchmark in (folder / "dispatch").glob("*.mlir"):
        if b"__elided__" in benchmark.read_bytes():
            raise BackendError(f"IREE left a constant out of the benchmark {benchmark.name}.")
    try:
        for name in ("phases", "dispatch"):
            kept = dump.with_name(f"{dump.name}_{name}")
            kept.mkdir(exist_ok=True)
            for stale in kept.glob("*.mlir"):
                stale.unlink()
            for file in (folder / name).glob("*.mlir"):
                shutil.move(file, kept / file.name)
    except OSError as error:
        raise FileError(f"Cannot write '{error.filename}': {error.strerror}.") from None


def write(
    model: _core.Model,
    path: Path,
    dump: Path | None,
    *,
    device: str = CompilerOptions.device,
    triple: str | None = None,
    cpu: str | None = None,
    cuda_arch: str | None = None,
    optimize: bool = True,
    compile_timeout: float = CompilerOptions.compile_timeout,
    compiler_flags: Sequence[str] = (),
) -> None:
    options = CompilerOptions(device, triple, cpu, cuda_arch, optimize, compile_timeout, compiler_flags)
    find_compiler()
    with temporary_folder() as folder:
        stablehlo.write(model, folder / "model.mlir", None, external_data=True)
        compile_mlir(folder / "model.mlir", path, options, _dump_flags(folder) if dump else ())
        if dump:
            _keep_dumps(folder, dump)


def add_arguments(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--device", choices=("cpu", "cuda"), help="what a .vmfb file is for (default: cpu)")
    add("--triple", metavar="TRIPLE", help="another system, such as aarch64-linux-gnu")
    add("--cpu", metavar="NAME", help="LLVM's name for the CPU (default: this one, or generic with --triple)")
    add("--cuda-arch", metavar="ARCH", help="default: sm_80")
    add("--compile-timeout", type=float, metavar="SECONDS", help="for each try of iree-compile (default: 150)")
    add(
        "--compiler-flag", dest="compiler_flags", action="append", metavar="FLAG", help="as in --compiler-flag=--iree-…"
    )


def open_runner(path: Path, methods: Sequence[_core.MethodSpec], threads: int | None = None) -> IreeRunner:
    return IreeRunner(path, methods, threads, device_of(path))

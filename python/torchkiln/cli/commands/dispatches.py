"""Time and rank the IREE dispatches that `kiln export --dump` wrote."""

import argparse
import json
import re
from pathlib import Path

from torchkiln._cleanup import temporary_folder
from torchkiln._extras import need
from torchkiln.cli import terminal
from torchkiln.errors import BackendError, Error, FileError
from torchkiln.exporting.iree_compiler import CompilerOptions, run_compiler, run_tool
from torchkiln.exporting.iree_runner import device_of, driver_for

_MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3}
_LEAST_SECONDS = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="such as out/resnet18/inf_dispatch")
    parser.add_argument("--threads", type=int, choices=(1,), help="use one thread (default: every core)")
    parser.add_argument(
        "--compile-timeout",
        type=float,
        default=CompilerOptions.compile_timeout,
        metavar="SECONDS",
        help="for each file",
    )


def _times_in(source: Path, options: argparse.Namespace) -> list[tuple[float, str]]:
    """Milliseconds for one run of each dispatch in the file."""
    tool = Path(need("iree._runtime_libs", "Timing dispatches").__path__[0]) / "iree-benchmark-module"
    timeout = CompilerOptions(compile_timeout=options.compile_timeout).compile_timeout
    with temporary_folder() as folder:
        compiled, report = folder / "dispatch.vmfb", folder / "times.json"
        run_compiler(source, compiled, ["--iree-input-demote-f64-to-f32=false"], timeout)
        flags = {
            "module": compiled,
            "device": driver_for(device_of(compiled), options.threads),
            "benchmark_min_time": f"{_LEAST_SECONDS}s",
            "benchmark_out": report,
        }
        status, output = run_tool([str(tool), *(f"--{name}={value}" for name, value in flags.items())], timeout)
        if status != 0:
            raise BackendError(f"iree-benchmark-module failed: {output.strip()[:300] or 'it ran out of time'}")
        runs = json.loads(report.read_text())["benchmarks"]
    # A benchmark's name repeats its executable's and its target's before the dispatch's own.
    names = [re.sub(r"^BM_(.+?_\d+)_.*?(?=\1)|/.*", "", run["name"]) for run in runs]
    return [(run["real_time"] * _MILLISECONDS[run["time_unit"]], name) for run, name in zip(runs, names, strict=True)]


def execute(options: argparse.Namespace) -> None:
    sources = sorted(options.folder.glob("*_benchmark.mlir"))
    if not sources:
        raise FileError(f"'{options.folder}' holds no dispatch benchmarks. `kiln export --to vmfb --dump` writes them.")
    times, failures = [], []
    with terminal.progress("Timing", len(sources)) as advance:
        for source in sources:
            try:
                times += _times_in(source, options)
            except BackendError as error:
                failures.append(f"{source.name}: {error}")
            advance(1, "")
    total = sum(time for time, _ in times) or 1
    rows = [(f"{time:.3f}", f"{time / total:.1%}", name) for time, name in sorted(times, reverse=True)]
    terminal.show_table(("ms", "share", "dispatch"), rows, ("ms", "share"))
    if failures:
        raise Error("\n".join([f"{len(failures)} of {len(sources)} benchmarks failed.", *failures]))

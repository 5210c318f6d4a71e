"""Runs clang-tidy on every source file of a build folder, once each, on all the cores."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The vector code is compiled once for each instruction set. The first of these that the build has is checked.
PREFERRED_TARGETS = ("kiln_simd_avx512", "kiln_simd_neon", "kiln_simd_generic.")


def rank(entry: dict[str, str]) -> int:
    matches = (place for place, target in enumerate(PREFERRED_TARGETS) if target in entry["command"])
    return next(matches, len(PREFERRED_TARGETS))


def own_entries(build: Path) -> list[dict[str, str]]:
    tracked = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True, check=True)
    ours = {str(ROOT / name) for name in tracked.stdout.split("\0")}
    entries = sorted(json.loads((build / "compile_commands.json").read_text()), key=rank, reverse=True)
    return list({entry["file"]: entry for entry in entries if entry["file"] in ours}.values())


def main() -> int:
    entries = own_entries(Path(sys.argv[1]))
    wanted = [str(Path(name).resolve()) for name in sys.argv[2:]] or [entry["file"] for entry in entries]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        (Path(folder) / "compile_commands.json").write_text(json.dumps(entries))
        command = ["clang-tidy", "--quiet", "-p", folder, "--extra-arg=-Wno-error"]
        runs = pool.map(lambda name: subprocess.run([*command, name], capture_output=True, text=True), wanted)
        failures = [run for run in runs if run.returncode != 0]
    for run in failures:
        print(run.stdout or run.stderr)
    print(f"clang-tidy: {len(wanted) - len(failures)} of {len(wanted)} files are clean")
    return 1 if failures or not wanted else 0


if __name__ == "__main__":
    sys.exit(main())

"""Runs clang-tidy on every translation unit of a build folder, once each, on all the cores."""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The vector code is compiled once for each instruction set. The first of these that the build has is checked.
PREFERRED_TARGETS = ("kiln_simd_avx512", "kiln_simd_neon", "kiln_simd_generic.")


def rank(entry: dict[str, str]) -> int:
    matches = (place for place, target in enumerate(PREFERRED_TARGETS) if target in entry["command"])
    return next(matches, len(PREFERRED_TARGETS))


def own_entries(build: Path) -> list[dict[str, str]]:
    """Tracked files, and the files of a unity build that include them."""
    tracked = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True, check=True)
    ours = {str(ROOT / name) for name in tracked.stdout.split("\0")}
    entries = sorted(json.loads((build / "compile_commands.json").read_text()), key=rank, reverse=True)
    by_file = {entry["file"]: entry for entry in entries}
    return [entry for name, entry in by_file.items() if name in ours or re.search(r"(?<!static)\.dir/Unity/", name)]


def complaint(entry: dict[str, str]) -> str:
    # The precompiled header is another compiler's.
    flags = shlex.split(re.sub(r" -Winvalid-pch| -include \S+| -o \S+ -c \S+$", "", entry["command"]))[1:]
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy", entry["file"], "--", *flags, "-Wno-error"]
    run = subprocess.run(command, capture_output=True, text=True)
    return (run.stdout or run.stderr) if run.returncode != 0 else ""


def main() -> int:
    entries = own_entries(Path(sys.argv[1]))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = list(filter(None, pool.map(complaint, entries)))
    print(*failures, f"clang-tidy: complaints about {len(failures)} of {len(entries)} translation units", sep="\n")
    return 1 if failures or not entries else 0


if __name__ == "__main__":
    sys.exit(main())

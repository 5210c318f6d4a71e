"""Runs clang-tidy on every source file of a build folder, once each, on all the cores.

Reading the headers is most of the time, so files that can be are checked together, as one that includes them.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The vector code is compiled once for each instruction set. The first of these that the build has is checked.
PREFERRED_TARGETS = ("kiln_simd_avx512", "kiln_simd_neon", "kiln_simd_generic.")
BATCH = 12
# Whatever a file defines outside any function or class.
DEFINITION = re.compile(r"^(?:(?:struct|class|enum class|using) (\w+)|\w[^=(\n]* (\w+)(?:\(|\[| =|;|\{))", re.MULTILINE)


def rank(entry: dict[str, str]) -> int:
    matches = (place for place, target in enumerate(PREFERRED_TARGETS) if target in entry["command"])
    return next(matches, len(PREFERRED_TARGETS))


def own_entries(build: Path) -> list[dict[str, str]]:
    tracked = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True, check=True)
    ours = {str(ROOT / name) for name in tracked.stdout.split("\0")}
    entries = sorted(json.loads((build / "compile_commands.json").read_text()), key=rank, reverse=True)
    return list({entry["file"]: entry for entry in entries if entry["file"] in ours}.values())


def flags_of(entry: dict[str, str]) -> str:
    """Without the files' names, or the precompiled header, which is another compiler's."""
    return re.sub(r" -Winvalid-pch| -include \S+| -o \S+ -c \S+$", "", entry["command"])


def batches_of(entries: list[dict[str, str]]) -> list[tuple[str, list[str]]]:
    """Flags, and files that have them and share no name."""
    batches: list[tuple[str, list[str], set[str]]] = []
    for entry in sorted(entries, key=lambda entry: entry["file"]):
        text = re.sub(r"^namespace .*", "", Path(entry["file"]).read_text(), flags=re.MULTILINE)
        names, flags = {first or second for first, second in DEFINITION.findall(text)}, flags_of(entry)
        fitting = (batch for batch in batches if batch[0] == flags and len(batch[1]) < BATCH and not batch[2] & names)
        if (batch := next(fitting, None)) is None:
            batches.append(batch := (flags, [], set()))
        batch[1].append(entry["file"])
        batch[2].update(names)
    return [(flags, files) for flags, files, _ in batches]


def complaints(flags: str, files: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        whole = Path(folder) / "batch.cpp"
        whole.write_text("".join(f'#include "{name}"  // NOLINT\n' for name in files))
        command = ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy", str(whole), "--"]
        run = subprocess.run([*command, *shlex.split(flags)[1:], "-Wno-error"], capture_output=True, text=True)
    if "clang-diagnostic-error" in run.stdout and len(files) > 1:  # they clash after all
        return complaints(flags, files[::2]) + complaints(flags, files[1::2])
    return [run.stdout or run.stderr] if run.returncode != 0 else []


def main() -> int:
    wanted = {str(Path(name).resolve()) for name in sys.argv[2:]}
    entries = [entry for entry in own_entries(Path(sys.argv[1])) if not wanted or entry["file"] in wanted]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = [text for found in pool.map(lambda batch: complaints(*batch), batches_of(entries)) for text in found]
    print(*failures, f"clang-tidy: {len(failures)} complaints about {len(entries)} files", sep="\n")
    return 1 if failures or not entries else 0


if __name__ == "__main__":
    sys.exit(main())

"""Measures Kiln and its peers on this CPU, and writes docs/performance.md and docs/speed.svg."""

import argparse
import contextlib
import datetime
import gc
import importlib
import sys
from pathlib import Path

import torchkiln
from torchkiln import _cache, _core

from benchmarks import cache, page, race
from benchmarks.report import cell
from benchmarks.results import Measurement, Results
from benchmarks.sections import SECTIONS
from benchmarks.worker import Worker

_ROOT = Path(__file__).resolve().parents[1]
_FOLDER = _ROOT / "build" / "benchmark"
_RESULTS = _FOLDER / "results.json"
# Beyond this share of turns, ratios mean nothing: threads that spin lose far more to a rival than others do.
_MOST_DISTURBED = 0.5


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; the others keep their results")
    add("--only", nargs="+", default=[""], metavar="TEXT", help="only the cases with one of these in their name")
    add("--rounds", type=int, help="in place of each section's own number")
    add("--threads", type=int, default=_core.default_thread_count())
    add("--slow-peers", action="store_true", help="add the peers that take minutes to prepare each model")
    add("--note", metavar="TEXT", help="ends the page, to say such things as how llama.cpp was built")
    stage = parser.add_mutually_exclusive_group().add_argument
    stage("--prepare-only", action="store_true", help="fill the cache, and try again what failed to be prepared")
    stage("--page-only", action="store_true", help="write the page from the results that are kept")
    options = parser.parse_args()
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"there is no section '{unknown[0]}'. There are: {', '.join(SECTIONS)}.")
    if options.threads < 1 or (options.rounds is not None and options.rounds < 1):
        parser.error("--threads and --rounds must be above zero.")
    options.cases = [
        (name, case)
        for name in options.sections or SECTIONS
        for case in SECTIONS[name].cases
        if any(text in case for text in options.only)
    ]
    if not options.cases:
        parser.error(f"no case's name has {' or '.join(options.only)} in it.")
    return options


def _kept_results(options: argparse.Namespace) -> Results:
    threads = f"{options.threads} thread{'s' * (options.threads > 1)}"
    machine = f"{_cache.cpu_name()} with {torchkiln.instruction_sets()[-1].upper()}, on {threads}"
    replaces_all = not options.sections and options.only == [""] and not options.page_only
    return Results(machine) if replaces_all or options.prepare_only else Results.load(_RESULTS, machine)


def _measure(name: str, case: str, options: argparse.Namespace, results: Results) -> None:
    print(f"{name}: {case}", flush=True)
    section = SECTIONS[name]
    for module in section.imports:
        with contextlib.suppress(ImportError):  # its contenders meet the same error, and report it
            importlib.import_module(module)
    gc.freeze()  # or each collection in a child would copy the parent's pages
    contenders = section.contenders(case, race.Settings(options.threads, options.slow_peers))
    if options.prepare_only:
        return
    found = race.run(contenders, options.rounds or section.rounds, section.fresh)
    print("    ms:", "; ".join(f"{contender} {cell(found, contender)}" for contender in found), flush=True)
    if section.is_timed and race.disturbed_share(found) > _MOST_DISTURBED:
        print("    Not kept, since another process was using the CPU. Measure it again on an idle machine.", flush=True)
        return
    results.sections.setdefault(name, {})[case] = Measurement(str(datetime.date.today()), cache.versions(), found)
    results.save(_RESULTS)


def main() -> None:
    options = _options()
    results = _kept_results(options)
    _FOLDER.mkdir(parents=True, exist_ok=True)
    Worker.log, cache.Cache.folder = _FOLDER / "log.txt", _FOLDER / "cache"
    cache.Cache.retries_failures = options.prepare_only
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it reports at import if it can
    if not options.page_only:
        Worker.log.write_text("")
        print(f"The runtimes' own output goes to {Worker.log}.")
        for name, case in options.cases:
            _measure(name, case, options, results)
        gc.unfreeze()  # or extensions report leaks at exit
    if not options.prepare_only:
        results.note = results.note if options.note is None else options.note
        results.save(_RESULTS)
        page.write(results, SECTIONS, _ROOT / "docs")


if __name__ == "__main__":
    main()

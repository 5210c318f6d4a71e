"""Holds Kiln to PyTorch's OpInfo samples: python tests/python/conformance.py [--samples N] [PATTERN ...]

Each sample is exported, and also decomposed to Core ATen. Both files run forward and for their gradients.
The exit status is 1 if any is wrong or crashes, or if under 95% of the Core ATen samples pass.
With --to, each is instead written in that format, undecomposed, and runs in the format's own runtime.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import dataclasses
import fnmatch
import io
import json
import logging
import multiprocessing
import sys
import warnings
from pathlib import Path

import torch
from opinfo_capture import Capture, capture_operator, operators
from opinfo_verdicts import Verdict, judge

TARGET = 0.95
OUTCOMES = ("passed", "refused", "wrong", "crashed")


@contextlib.contextmanager
def quietly():
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def cache_folder(options):
    key = f"{torch.__version__}-{options.dtype}-{options.samples}-{options.seed}{'-dynamic' * options.dynamic}"
    return options.cache / (f"{key}-whole" if options.to else key)


def captures_of(name, options):
    path = cache_folder(options) / f"{name}.pt" if options.cache else None
    if path and path.exists():
        with torch.serialization.safe_globals([Capture, bytes]):
            return torch.load(path)
    with quietly():
        dtype = getattr(torch, options.dtype)
        captures = capture_operator(name, dtype, options.samples, options.seed, options.dynamic, None, not options.to)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(captures, path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return captures


def run_operator(name, options):
    captures, available = captures_of(name, options)
    counts = {"available": available, "chosen": len(captures), "exported": sum(bool(c.archives) for c in captures)}
    verdicts = [verdict for capture in captures for verdict in judge(name, capture, options.to)]
    return verdicts, collections.Counter(counts)


def run_apart(names, options):
    """In a second process, so that a fault there is one operator's verdict and not the end of the sweep."""
    waiting = collections.deque(names)
    while waiting:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as worker:
            try:
                while waiting:
                    yield worker.submit(run_operator, waiting[0], options).result()
                    waiting.popleft()
            except concurrent.futures.BrokenExecutor:
                died = Verdict(waiting.popleft(), 0, "", True, "as exported", "forward", "crashed", "the process died")
                yield [died], collections.Counter()


def worst_by_sample(verdicts):
    worst = {}
    for verdict in verdicts:
        key = verdict.operator, verdict.sample
        worst[key] = max(worst.get(key, "passed"), verdict.outcome, key=OUTCOMES.index)
    return collections.Counter(worst.values())


def report(verdicts, counts):
    """Prints the totals, and returns whether they meet the target."""
    print(f"{counts['chosen']} of {counts['available']} samples were chosen, and PyTorch exports {counts['exported']}.")
    unvalued = worst_by_sample(verdict for verdict in verdicts if verdict.shape_only).total()
    print(f"{unvalued} are random or uninitialised, so only their dtypes and shapes are compared.")
    for ground, count in collections.Counter(v.detail for v in verdicts if v.outcome == "passed" and v.detail).items():
        print(f"In {count} checks Kiln differs from eager but {ground}.")
    print(f"{'':44}" + "".join(f"{outcome:>9}" for outcome in OUTCOMES))
    for is_core, group in ((True, "Core ATen"), (False, "others")):
        members = [verdict for verdict in verdicts if verdict.is_core == is_core]
        rows = {
            f"{form}, {direction}": [v for v in members if (v.form, v.direction) == (form, direction)]
            for form in ("as exported", "decomposed")
            for direction in ("forward", "gradient")
        }
        for label, row in {**rows, "all four": members}.items():
            if row:
                print(f"{group + ': ' + label:44}" + "".join(f"{worst_by_sample(row)[o]:9}" for o in OUTCOMES))
    core = worst_by_sample(verdict for verdict in verdicts if verdict.is_core)
    if core:
        print(f"{core['passed'] / core.total():.1%} of the Core ATen samples pass in every way.")
    return core["passed"] >= TARGET * core.total() and all(v.outcome in OUTCOMES[:2] for v in verdicts)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="OpInfo names, such as 'nn.functional.conv*'")
    parser.add_argument("--samples", type=int, help="at most this many for each operator; by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--dynamic", action="store_true", help="export with symbolic sizes, and no gradients")
    parser.add_argument("--to", choices=("onnx", "tflite", "vmfb", "pte"), help="run files of this format")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the exported samples for the next run")
    parser.add_argument("--cached-only", action="store_true", help="run just what the cache holds")
    parser.add_argument("--json", type=Path, help="write every verdict here")
    options = parser.parse_args()
    if options.cached_only and not options.cache:
        parser.error("--cached-only needs --cache")
    return options


def main():
    options = parse_arguments()
    torch.set_num_threads(1)
    known = sorted(path.stem for path in cache_folder(options).glob("*.pt")) if options.cached_only else operators()
    names = [name for name in known if any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns)]
    if not names:
        sys.exit("No OpInfo has such a name.")
    verdicts, counts = [], collections.Counter()
    for found, counted in run_apart(names, options):
        verdicts += found
        counts += counted
        for v in found:
            if v.outcome in OUTCOMES[2:]:
                print(f"{v.outcome}: {v.operator} #{v.sample}, {v.form}, {v.direction}: {' '.join(v.detail.split())}")
        sys.stdout.flush()
    if options.json:
        options.json.write_text(json.dumps([dataclasses.asdict(verdict) for verdict in verdicts], indent=1))
    sys.exit(0 if report(verdicts, counts) else 1)


if __name__ == "__main__":
    main()

"""Runs ExecuTorch's own operator suite, from the installed wheel, through Kiln's writer and the stock runtime.

    python tests/python/executorch_suite.py [OPERATOR ...]

Each model is written twice, with XNNPACK and without. A result must be within 1e-4 of its largest element (1e-2 in
float16), which is far less than the suite itself allows.
"""

import argparse
import collections
import copy
import importlib
import inspect
import pkgutil
import sys
import tempfile
import unittest
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch
import torchkiln
from executorch.backends.test.suite import operators
from helpers import assert_same, clones
from torch.utils._pytree import tree_leaves


class Runner:
    """Stands in for the suite's fixture. It notes the outcome of each model that a test gives it."""

    _flow = SimpleNamespace(quantize=False)

    def __init__(self, path, delegates):
        self._path = path
        self._delegates = delegates
        self.outcomes = []

    def lower_and_run_model(self, model, inputs, generate_random_test_inputs=True, dynamic_shapes=None):
        try:
            with torch.no_grad():
                expected = copy.deepcopy(model.eval())(*clones(inputs))
            program = torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes)
        except Exception as error:
            self.outcomes.append(("invalid in PyTorch", error))
            return
        self.outcomes += [self._outcome(program, inputs, expected, delegate) for delegate in self._delegates]

    def _outcome(self, program, inputs, expected, delegate):
        try:
            written = torchkiln.export(program, self._path, delegate=delegate)
        except torchkiln.UnsupportedError as error:
            return "refused", error
        is_half = any(leaf.dtype == torch.float16 for leaf in tree_leaves(expected))
        try:
            assert_same(written.load()(*clones(inputs)), expected, 1e-2 if is_half else 1e-4)
        except torchkiln.Error as error:
            return "stopped with an error", error
        except AssertionError as error:
            return "wrong", error
        return "passed", None


def tests_of(operator):
    """Those that the suite skips, for NaN or for in-place operators, are run too."""
    module = importlib.import_module(f"{operators.__name__}.test_{operator}")
    return {name: test for name, test in vars(module).items() if name.startswith("test_") and callable(test)}


def run(names, delegates):
    counts = collections.Counter()
    warnings.simplefilter("ignore")
    unittest.skip = lambda reason: lambda test: test
    with tempfile.TemporaryDirectory() as folder:
        for name, test in (item for operator in names for item in tests_of(operator).items()):
            torch.manual_seed(0)
            runner = Runner(Path(folder, "m.pte"), delegates)
            test(runner, *([torch.float32] if "dtype" in inspect.signature(test).parameters else []))
            counts["tests"] += 1
            counts["tests in which every file passed"] += all(outcome == "passed" for outcome, _ in runner.outcomes)
            for outcome, error in runner.outcomes:
                counts[f"{'models' if outcome.startswith('invalid') else 'files'} {outcome}"] += 1
                if error is not None:
                    print(f"{name}: {outcome}: {' '.join(str(error).split())[:300]}", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    every = [module.name.removeprefix("test_") for module in pkgutil.iter_modules(operators.__path__)]
    parser.add_argument("operators", nargs="*", default=every)
    counts = run(parser.parse_args().operators, ("xnnpack", None))
    for what, count in counts.items():
        print(f"{count:6} {what}")
    return int(counts["files wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())

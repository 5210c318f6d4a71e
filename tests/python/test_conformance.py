"""A seeded slice of the OpInfo sweep, and the operator table."""

import random
import runpy
from pathlib import Path

import torch
from conformance import TARGET, quietly, worst_by_sample
from opinfo_capture import capture_operator, operators
from opinfo_verdicts import judge
from torchkiln import _core

TABLE = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "operator_table.py"))
# Each of these was once wrong or refused.
REGRESSIONS = [("index_fill", 5), ("native_group_norm", 2), ("nn.functional.embedding_bag", 29), ("erfinv", 0)]
REGRESSIONS += [("scatter_reduce.amax", 1), ("nn.functional.batch_norm", 4), ("logcumsumexp", 1)]


def test_a_slice_of_the_opinfo_samples():
    with quietly():
        names = random.Random(0).sample(sorted(operators()), 40)
        captures = [(name, capture) for name in names for capture in capture_operator(name, torch.float32, 1, 0)[0]]
        for name, index in REGRESSIONS:
            captures += [(name, capture) for capture in capture_operator(name, torch.float32, None, 0, only=index)[0]]
    verdicts = [verdict for name, capture in captures for verdict in judge(name, capture)]
    assert [verdict for verdict in verdicts if verdict.outcome in ("wrong", "crashed")] == []
    core = worst_by_sample(verdict for verdict in verdicts if verdict.is_core)
    assert core["passed"] >= max(TARGET * core.total(), 25)


def test_every_core_aten_operator_has_a_rule():
    served_by_another_form = {"aten.atan2.out", "aten.resize_.default"}
    assert TABLE["core_operators"]() - set(_core.supported_operators()) == served_by_another_form


def test_the_operator_table_is_current():
    assert TABLE["PAGE"].read_text() == TABLE["page"](), "run scripts/operator_table.py"

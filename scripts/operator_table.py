"""Writes docs/operator-table.md from the importer's rules: python scripts/operator_table.py"""

import itertools
from pathlib import Path

import torch
from torchkiln import _core

PAGE = Path(__file__).parent.parent / "docs" / "operator-table.md"
HEADING = """# Operator table

`python scripts/operator_table.py` writes this page from the importer's rules. Core ATen overloads are bold.
Each rule also serves the in-place, `out` and `_copy` forms. [Operators](operators.md) says what happens to the rest.

| Operator | Overloads |
|---|---|
"""


def core_operators() -> set[str]:
    names = (name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    overloads = (getattr(getattr(torch.ops.aten, n.partition(".")[0]), n.partition(".")[2] or "default") for n in names)
    return {str(overload) for overload in overloads if torch.Tag.core in overload.tags}


def page() -> str:
    core, rows = core_operators(), []
    for operator, names in itertools.groupby(_core.supported_operators(), lambda name: name.rpartition(".")[0]):
        overloads = (("**`{}`**" if name in core else "`{}`").format(name.rpartition(".")[2]) for name in names)
        rows.append(f"| `{operator.removeprefix('aten.')}` | {', '.join(overloads)} |\n")
    return HEADING + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page())

"""A new release of PyTorch may change its private names, so they stay where they are easy to find."""

import ast
import re
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "python" / "torchkiln"
# An ATen operator's name is part of the export format, even if it starts with an underscore.
PRIVATE = re.compile(r"torch(?!\.ops\.)(\.\w+)*\._(?!_)")


def dotted_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_only_one_module_and_the_back_ends_of_private_runtimes_name_them():
    users = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if any(map(PRIVATE.match, dotted_names(path.read_text())))
    }
    runtimes = {f"backends/{name}.py" for name in ("executorch", "inductor", "lazy", "torchscript")}
    assert users == {"_torch_internals.py", *runtimes}

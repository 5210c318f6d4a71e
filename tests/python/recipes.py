"""The code in docs/integrations.md."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "integrations.md"


def run_recipe(heading, on_kiln, /, **scope):
    """Gives the names that it leaves. Without its one line for Kiln, it is the library alone."""
    code = re.search(rf"^## {heading}\n\n```py\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)[1]
    plain, count = re.subn(r'^.*(drop_in|backend="kiln").*$', "", code, flags=re.MULTILINE)
    assert count == 1
    exec(compile(code if on_kiln else plain, PAGE, "exec"), scope)
    return scope

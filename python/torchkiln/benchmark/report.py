"""What `compare` returns."""

import os
from pathlib import Path

from torchkiln.benchmark import page, summary
from torchkiln.benchmark.results import Results


class Report(Results):
    """One model's results on every back end, which it can also write to a file."""

    def save_json(self, path: str | os.PathLike[str]) -> None:
        summary.save_json([self], Path(path))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        page.save_html([self], Path(path))

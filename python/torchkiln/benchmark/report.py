"""What `compare` returns."""

import os
from pathlib import Path

from torchkiln.benchmark import page, summary
from torchkiln.benchmark.results import Results


class Report(Results):
    """One model's results on every back end, as `compare` gives them. `report[name]` is a back end's `Row`."""

    def save_json(self, path: str | os.PathLike[str]) -> None:
        """Writes the rows, each round's times and the summary as JSON."""
        summary.save_json([self], Path(path))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained page, with charts."""
        page.save_html([self], Path(path))

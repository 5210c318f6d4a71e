"""Marks the extension's place for tools that read only source. Python prefers the extension wherever it is built."""

raise ImportError("This copy of torchkiln has no compiled extension. Install it with `pip install .`, and import that.")

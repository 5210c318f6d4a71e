"""Checks a program against eager PyTorch. Only `arrays` and `calls` work without it."""

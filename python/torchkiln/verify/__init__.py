"""Checks a captured model against eager PyTorch. Its modules need PyTorch."""

"""Inputs for models: tensor files, text, pictures, sound and random values. It needs no PyTorch."""

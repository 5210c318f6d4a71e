"""Inputs for models: tensor files, images and random values. It needs no PyTorch."""

"""The benchmark's models, with seeded weights that give results of order one."""

from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from torchkiln.models.weights import calibrate_seeded_weights, example_image, seeded

MODELS = [name.partition(":")[2] for name in Path(__file__).with_name("eight_models.txt").read_text().split()]
IMAGE = (3, 224, 224)


def build(name: str) -> Any:
    with seeded():
        in_torchvision = name in torchvision.models.list_models()
        model = torchvision.models.get_model(name) if in_torchvision else timm.create_model(name)
        return calibrate_seeded_weights(model, example_image(IMAGE, batch=4))


def images(batch: int) -> Any:
    return torch.randn(batch, *IMAGE, generator=torch.Generator().manual_seed(1))

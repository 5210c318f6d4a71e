"""Pretrained models, and inputs for them that need no download. Calibration and scoring share none."""

import functools
import importlib.resources
import pydoc_data.topics
from typing import Any

import huggingface_hub
import numpy as np
import torch
from PIL import Image

_PHOTOS = {
    "calibration": ["astronaut.png", "coffee.png", "ihc.png", "gravel.png"],
    "scoring": ["chelsea.png", "rocket.jpg", "motorcycle_left.png", "camera.png", "coins.png"],
}

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class FirstResult(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """Gives a tuple of one tensor, as the exporters' files do."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any) -> tuple[Any]:
        result = self.model(*inputs)
        return (result if isinstance(result, torch.Tensor) else result[0],)


@functools.cache
def revision(name: str) -> str:
    """For a recipe to take, so that its files go with the model that they were made from."""
    try:
        return str(huggingface_hub.hf_hub_download(name, "config.json")).split("/")[-2]
    except OSError:  # the recipe meets the same error, and reports it
        return ""


def crops(preprocess: Any, purpose: str, count: int) -> list[Any]:
    """Seeded crops of scikit-image's photographs."""
    folder, photos = importlib.resources.files("skimage") / "data", _PHOTOS[purpose]
    generator, batches = np.random.default_rng(0), []
    for number in range(count):
        photo = Image.open(str(folder / photos[number % len(photos)])).convert("RGB")
        side = generator.uniform(0.4, 1) * min(photo.size)
        left, top = (generator.uniform(0, size - side) for size in photo.size)
        batches.append(np.asarray(preprocess(photo.crop((left, top, left + side, top + side))))[None])
    return batches


def passages(tokenizer: Any, purpose: str, count: int, length: int) -> list[Any]:
    """From every other paragraph of prose in Python's own manual, each as [1, length] tokens."""
    topics = sorted(set(pydoc_data.topics.topics.values()))
    paragraphs = dict.fromkeys(" ".join(part.split()) for topic in topics for part in topic.split("\n\n"))
    prose = [text for text in paragraphs if len(text) > 200][purpose == "scoring" :: 2]
    rows = tokenizer("\n".join(prose), max_length=length, truncation=True, return_overflowing_tokens=True)["input_ids"]
    return [np.array([row]) for row in rows[:count]]

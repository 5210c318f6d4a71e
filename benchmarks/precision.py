"""Kiln's reduced precisions against ONNX Runtime's static int8, on pretrained models: agreement with fp32, and speed.

Images are seeded crops of scikit-image's photographs, and texts are paragraphs of Python's own manual. Calibration and
scoring share no photograph and no paragraph.
"""

import argparse
import functools
import importlib.util
import logging
import pydoc_data.topics
import tempfile
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import paired
import torch
import torchkiln
from onnxruntime import quantization
from PIL import Image
from torchkiln import models
from torchkiln.models.named import NamedModel

MODELS = [
    "timm/resnet18.a1_in1k",
    "google/vit-base-patch16-224",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
]
_CALIBRATION_PHOTOS = ["astronaut.png", "coffee.png", "ihc.png", "gravel.png"]
_SCORED_PHOTOS = ["chelsea.png", "rocket.jpg", "motorcycle_left.png", "camera.png", "coins.png"]
_TOKENS = 128

Array = np.ndarray[Any, Any]
Run = Callable[[Array], Array]


class Scores(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Any) -> Any:
        result = self.model(x)
        return getattr(result, "logits", result)


def crops(named: NamedModel, photos: Sequence[str], count: int) -> list[Array]:
    package = importlib.util.find_spec("skimage")
    assert package and package.origin and named.preprocess
    generator, batches = np.random.default_rng(0), []
    for number in range(count):
        photo = Image.open(Path(package.origin).parent / "data" / photos[number % len(photos)]).convert("RGB")
        side = generator.uniform(0.4, 1) * min(photo.size)
        left, top = (generator.uniform(0, size - side) for size in photo.size)
        batches.append(np.asarray(named.preprocess(photo.crop((left, top, left + side, top + side))))[None])
    return batches


def texts(named: NamedModel, half: int, count: int) -> list[Array]:
    topics = sorted(set(pydoc_data.topics.topics.values()))
    paragraphs = dict.fromkeys(" ".join(part.split()) for topic in topics for part in topic.split("\n\n"))
    prose = [text for text in paragraphs if len(text) > 200]
    words = np.array(named.tokenizer(" ".join(prose[half::2]), add_special_tokens=False, verbose=False)["input_ids"])
    ends = named.tokenizer.cls_token_id, named.tokenizer.sep_token_id
    rows = words[: count * (_TOKENS - 2)].reshape(count, -1)
    return [np.array([[ends[0], *row, ends[1]]]) for row in rows]


def inputs_for(named: NamedModel, calibration: int, scored: int) -> tuple[list[Array], list[Array]]:
    if named.tokenizer:
        return texts(named, 0, calibration), texts(named, 1, scored)
    return crops(named, _CALIBRATION_PHOTOS, calibration), crops(named, _SCORED_PHOTOS, scored)


def quantize_onnx(plain: Path, path: Path, calibration: list[Array], **options: Any) -> None:
    feeds = iter([{"x": batch} for batch in calibration])
    quantization.quantize_static(
        plain,
        path,
        types.SimpleNamespace(get_next=functools.partial(next, feeds, None)),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        **options,
    )


def onnx_runtime(model: Any, calibration: list[Array], folder: Path, threads: int) -> dict[str, Run]:
    """Quantising every operator is usually the faster, and quantising only the products the more accurate."""
    plain = folder / "plain.onnx"
    runs: dict[str, Run] = {}
    if not plain.exists():
        torch.onnx.export(model, (torch.from_numpy(calibration[0]),), plain, input_names=["x"], verbose=False)
    for label, operators in (("all operators", None), ("products only", ["Conv", "Gemm", "MatMul"])):
        path = folder / f"{label}.onnx"
        if not path.exists():
            quantize_onnx(plain, path, calibration, op_types_to_quantize=operators)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, settings)
        runs[f"ONNX Runtime int8, {label}"] = functools.partial(lambda of, x: of.run(None, {"x": x})[0], session)
    return runs


def measure(name: str, folder: Path, options: argparse.Namespace) -> None:
    named = models.open_model(f"hf:{name}")
    calibration, scored = inputs_for(named, options.calibration, options.samples)
    model = Scores(named.module).eval()
    plain = torchkiln.compile(model, (torch.from_numpy(calibration[0]),), threads=options.threads)
    runs: dict[str, Run] = {
        "Kiln bf16": plain.with_precision("bf16"),
        "Kiln int8, no calibration": plain.with_precision("int8"),
        "Kiln int8": plain.with_precision("int8", calibration),
        **onnx_runtime(model, calibration, folder, options.threads),
    }
    with torch.no_grad():
        expected = np.concatenate([model(torch.from_numpy(batch)).numpy() for batch in scored])
    for label, run in runs.items():
        got = np.concatenate([run(batch) for batch in scored])
        error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
        agreement = np.mean(got.argmax(1) == expected.argmax(1))
        ours, theirs = functools.partial(run, scored[0]), functools.partial(plain, scored[0])
        seconds, _, speed_up = paired.summary(paired.in_turns(ours, theirs, options.rounds))
        print(
            f"| {name} | {label} | {error:.2%} | {agreement:.0%} | {1e3 * seconds:.1f} | {speed_up:.2f} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--calibration", type=int, default=16)
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--keep", type=Path, help="a folder for ONNX Runtime's files, to reuse them")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    onnxruntime.disable_telemetry_events()
    print("| Model | Form | RMS error | Same top class | ms | Speed-up over Kiln fp32 |\n|---|---|--:|--:|--:|--:|")
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(options.keep or scratch) / f"{name.replace('/', '-')}-{options.calibration}"
            folder.mkdir(parents=True, exist_ok=True)
            measure(name, folder, options)


if __name__ == "__main__":
    main()

"""Scores a folder of images with Ray Data on a local cluster: `python ray_scoring.py MODEL.kiln FOLDER`.

The program takes [batch, 3, height, width] at any batch size. It reaches the workers as a pickle.
"""

import os
import sys
from typing import Any

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name, keeps Ray on loopback on Linux too

import numpy as np
import ray
import torchkiln

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class Scorer:
    def __init__(self, program: torchkiln.Program) -> None:
        self.program = program

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        images = (batch["image"].astype(np.float32) / 255 - MEAN) / DEVIATION
        scores = self.program(images.transpose(0, 3, 1, 2))
        return {"path": batch["path"], "best": scores.argmax(1), "score": scores.max(1)}


def main(model: str, folder: str) -> None:
    program = torchkiln.load(model, threads=1)  # one for each worker
    ray.init(address="local", num_cpus=3, include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
    images = ray.data.read_images(folder, size=program.inputs[0].shape[2:], mode="RGB", include_paths=True)
    workers = ray.data.ActorPoolStrategy(size=2)
    scored = images.map_batches(Scorer, fn_constructor_args=(program,), batch_size=16, num_cpus=1, compute=workers)
    for row in sorted(scored.take_all(), key=lambda row: row["path"]):
        print(f"{row['path']}\t{row['best']}\t{row['score']:.6f}")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The folder that `peft` keeps an adapter in, and what a trainer knows in order to write one."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy

from torchkiln import _metadata
from torchkiln._arrays import Array
from torchkiln._files import make_folder, replacing

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
# In the weights' own metadata, since `peft` keeps no names of classes.
CLASSES_KEY = "classes"
_KEY = "adapter"


@dataclass(frozen=True)
class Adapter:
    config: Mapping[str, Any]
    # For each tensor of the file, its key in the model's `state_dict`, or None if `peft` computes it as it saves.
    keys: Mapping[str, str | None]

    def as_metadata(self) -> dict[str, str]:
        return {
            _KEY: json.dumps(asdict(self), default=lambda value: sorted(value) if type(value) is set else str(value))
        }

    def write(self, folder: Path, tensors: Mapping[str, Array], classes: Sequence[str] | None) -> None:
        make_folder(folder)
        notes = {"format": "pt"} | ({CLASSES_KEY: json.dumps(classes)} if classes else {})
        with replacing(folder / CONFIG_FILE) as config, replacing(folder / WEIGHTS_FILE) as weights:
            config.write(json.dumps({**self.config, "inference_mode": True}, indent=2, sort_keys=True).encode())
            weights.write(safetensors.numpy.save(dict(tensors), notes))


def from_metadata(metadata: Mapping[str, str]) -> Adapter | None:
    adapter: Adapter | None = _metadata.read(metadata, _KEY, Adapter)
    return adapter

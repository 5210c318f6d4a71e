"""The folder that `peft` keeps an adapter in, and what a trainer knows in order to write one."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy

from torchkiln._arrays import Array
from torchkiln._files import replacing
from torchkiln.errors import FileError

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
# In the weights' own metadata, since `peft` keeps no names of classes.
CLASSES_KEY = "classes"
_KEY = "adapter"


@dataclass(frozen=True)
class Adapter:
    config: dict[str, Any]
    # For each tensor of the file, its key in the model's `state_dict`, or None if `peft` computes it as it saves.
    keys: dict[str, str | None]

    def as_metadata(self) -> dict[str, str]:
        return {
            _KEY: json.dumps(asdict(self), default=lambda value: sorted(value) if type(value) is set else str(value))
        }

    def write(self, folder: Path, tensors: Mapping[str, Array], classes: Sequence[str] | None) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FileError(f"Cannot make the folder '{folder}': {error.strerror}.") from None
        notes = {"format": "pt"} | ({CLASSES_KEY: json.dumps(classes)} if classes else {})
        with replacing(folder / CONFIG_FILE) as config, replacing(folder / WEIGHTS_FILE) as weights:
            config.write(json.dumps(self.config | {"inference_mode": True}, indent=2, sort_keys=True).encode())
            weights.write(safetensors.numpy.save(dict(tensors), notes))


def from_metadata(metadata: Mapping[str, str]) -> Adapter | None:
    if _KEY not in metadata:
        return None
    try:
        fields = json.loads(metadata[_KEY])
        return Adapter(dict(fields["config"]), {str(name): key and str(key) for name, key in fields["keys"].items()})
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FileError(f"The trainer's metadata '{_KEY}' is damaged: {error!r}") from None

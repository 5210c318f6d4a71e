"""The files of a model on the Hugging Face hub, or in a folder with its layout."""

import importlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchkiln.errors import FileError


@dataclass(frozen=True)
class Repository:
    name: str

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    def find(self, name: str) -> Path | None:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise FileError(f"'{self.name}' refers to '{name}', which is outside it.")
        if self.is_folder:
            return path if (path := Path(self.name) / name).is_file() else None
        if self.name.startswith((".", "/", "~")):
            raise FileError(f"Cannot load 'hf:{self.name}': there is no such folder.")
        hub = importlib.import_module("huggingface_hub")
        try:
            return Path(hub.hf_hub_download(self.name, name))
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except hub.errors.LocalEntryNotFoundError:
            # Out of the hub's reach, a file is absent only if an earlier visit found it so.
            if hub.try_to_load_from_cache(self.name, name) is None:
                raise
            return None

    def file(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise FileError(f"'{self.name}' has no {name}.")
        return path

    def json(self, name: str) -> Any:
        return json.loads(self.file(name).read_text(encoding="utf-8"))

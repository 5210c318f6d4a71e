"""The files of a model on the Hugging Face hub, or in a folder with its layout."""

import importlib
import json
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from torchkiln.errors import FileError


@dataclass(frozen=True)
class Repository:
    """A folder, OWNER/NAME, or OWNER/NAME@REVISION with a branch, a tag or a commit."""

    name: str

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def id(self) -> str:
        return self.name if self.is_folder else self.name.partition("@")[0]

    @property
    def revision(self) -> str | None:
        if self.id == self.name:
            return None
        if not (revision := self.name.partition("@")[2]):
            raise FileError(f"Cannot load 'hf:{self.name}': a branch, a tag or a commit must follow the '@'.")
        return revision

    def load(self, kind: Any, **options: Any) -> Any:
        """By the `from_pretrained` of a `transformers` class."""
        return kind.from_pretrained(self.id, **({"revision": self.revision} if self.revision else {}), **options)

    def file(self, name: str) -> Path:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise FileError(f"'{self.name}' refers to '{name}', which is outside it.")
        if not self.is_folder and self.name.startswith((".", "/", "~")):
            raise FileError(f"Cannot load 'hf:{self.name}': there is no such folder.")
        if not self.is_folder:
            return Path(
                importlib.import_module("huggingface_hub").hf_hub_download(self.id, name, revision=self.revision)
            )
        if not (path := Path(self.name) / name).is_file():
            raise FileError(f"'{self.name}' has no {name}.")
        return path

    def has(self, name: str) -> bool:
        """False only if the hub says so, now or in its cache."""
        if self.is_folder:
            return (Path(self.name) / name).is_file()
        hub = importlib.import_module("huggingface_hub")
        try:
            self.file(name)
        except hub.errors.LocalEntryNotFoundError as error:
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if (
                status != HTTPStatus.NOT_FOUND
                and hub.try_to_load_from_cache(self.id, name, revision=self.revision) is None
            ):
                cause = f"answered {status}" if status else "is out of reach"
                raise FileError(
                    f"Cannot tell whether '{self.name}' has a {name}, which would change its results: the hub "
                    f"{cause}. Try again, or give a folder as hf:./NAME."
                ) from error
            return False
        except hub.errors.EntryNotFoundError:
            return False
        return True

    def json(self, name: str) -> Any:
        return json.loads(self.file(name).read_text(encoding="utf-8"))


def local_repository(model: Any) -> Repository | None:
    """The folder that a `transformers` model was loaded from, which may be in the hub's cache. Nothing is fetched."""
    if not (name := getattr(model, "name_or_path", None)):
        return None
    if (Path(name) / "config.json").is_file():
        return Repository(name)
    try:
        revision = getattr(model.config, "_commit_hash", None)
        found = importlib.import_module("huggingface_hub").try_to_load_from_cache(
            name, "config.json", revision=revision
        )
    except ValueError:  # a folder that has gone
        return None
    return Repository(str(Path(found).parent)) if isinstance(found, str) else None

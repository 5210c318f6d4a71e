"""Keeps a hub model that was compiled to generate, so that the next run needs neither the compile nor PyTorch."""

import argparse
import contextlib
import hashlib
from pathlib import Path

from torchkiln import _cache, compiler
from torchkiln._extras import need
from torchkiln._stages import log
from torchkiln.cli import compiling, model_options, terminal
from torchkiln.errors import FileError
from torchkiln.models.hub_files import Repository
from torchkiln.program import Program

_CHOICES = ("task", "seeded", "cache_length", "precision", "max_error", "method")


def _files_of(folder: Path) -> list[tuple[str, int, int]]:
    found = ((path.name, path.stat()) for path in folder.iterdir() if path.is_file())
    return sorted((name, facts.st_size, facts.st_mtime_ns) for name, facts in found)


def _path_for(options: argparse.Namespace) -> Path | None:
    """The name has two parts: what was asked for, and the versions of the model and of Kiln."""
    if not options.model.startswith("hf:") or options.calibration or options.shape or options.dump:
        return None
    repository = Repository(options.model.removeprefix("hf:"))
    if not repository.is_folder:
        need("huggingface_hub", f"Loading '{options.model}'")
    try:
        folder = repository.file("config.json").parent.resolve()  # on the hub, it is named after the commit
        name, version = (str(folder), _files_of(folder)) if repository.is_folder else (repository.name, folder.name)
    except Exception:  # whatever the hub's client raises: loading the model will say why
        return None
    asked = hashlib.sha256(repr((name, [getattr(options, key) for key in _CHOICES])).encode()).hexdigest()[:32]
    return _cache.folder("programs") / f"{asked}-{_cache.key_for_build(version)}.kiln"


def _kept(path: Path, options: argparse.Namespace) -> Program | None:
    try:
        with terminal.working(f"Loading {options.model}"):
            program: Program = compiler.load(path, **model_options.engine_settings(options))
    except FileError as error:
        log.info("The compile cache is of no use: %s", error)
        return None
    compiling.warn_if_seeded(options.model, program.metadata)
    return program


def _keep(program: Program, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for outdated in path.parent.glob(f"{path.name.partition('-')[0]}-*.kiln"):
            with contextlib.suppress(FileNotFoundError):
                outdated.unlink()
        program.save(path)
    except (OSError, FileError) as error:
        log.warning("The compiled model could not be kept for the next run: %s", error)


def compile_to_generate(options: argparse.Namespace) -> compiling.CompiledModel:
    """As `compile_model`. A language model is compiled for any text, and not for the one given."""
    if (path := _path_for(options)) and path.exists() and (program := _kept(path, options)):
        return compiling.CompiledModel(program, {})
    if not options.model.startswith("hf:"):
        return compiling.compile_model(options)
    named = compiling.open_for(options)
    if named.generation_methods is None:
        return compiling.compile_model(options, named=named)
    found = compiling.compile_model(
        argparse.Namespace(**vars(options) | {"text": [], "text_pair": [], "input": []}), named=named
    )
    if path:
        _keep(found.program, path)
    return compiling.CompiledModel(found.program, {})

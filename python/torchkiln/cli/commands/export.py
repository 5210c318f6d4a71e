"""Write models for ExecuTorch, IREE, ONNX or LiteRT."""

import argparse
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchkiln import models
from torchkiln._files import make_folder
from torchkiln.cli import export_sources, model_options, terminal
from torchkiln.errors import Error
from torchkiln.exporting import targets
from torchkiln.exporting.source import Source
from torchkiln.exporting.written import check_request, write_file
from torchkiln.training.optimizers import Optimizer


@dataclass
class Row:
    model: str
    path: Path
    failure: str | None = None
    seconds: float = 0.0
    verdict: str = "written"


def _names(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))


def _formats(text: str) -> list[str]:
    suffixes = [f".{name.lstrip('.').lower()}" for name in _names(text)]
    if not suffixes or not set(suffixes) <= set(targets.SUFFIXES):
        known = ", ".join(suffix[1:] for suffix in targets.SUFFIXES)
        raise argparse.ArgumentTypeError(f"'{text}' is not a list of formats. Choose among: {known}.")
    return suffixes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="as for `kiln run`, or a Python file with --modules")
    add("--to", type=_formats, metavar="FORMATS", help=", ".join(suffix[1:] for suffix in targets.SUFFIXES))
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("--outdir", type=Path, metavar="DIR", help="write DIR/<model>/inf.* or train.*")
    where.add_argument("-o", "--output", type=Path, metavar="FILE", help="write one file, in its suffix's format")
    add("--modules", type=_names, metavar="A,B", help="write DIR/<Class>.pte for these classes of FILE.py")
    model_options.add_shape_argument(parser)
    add("--max-size", type=int, metavar="N", help="bound each dynamic size that has no bound, as .pte needs")
    model_options.add_loading_arguments(parser)
    model_options.add_cache_argument(parser)
    model_options.add_precision_arguments(parser)
    add("--check", action="store_true", help="run each file in its own runtime against PyTorch")
    add("--dump", action="store_true", help="also write the graph, and the target's own stages")
    add = parser.add_argument_group("training").add_argument
    add("--train", action="store_true", help="write a training step")
    add(
        "--loss",
        choices=("cross_entropy", "own"),
        help="'own' takes the model's first result (default: cross_entropy if that result is [batch, classes])",
    )
    add("--optimizer", choices=("sgd", "adam", "adamw"), help="update the parameters in place of returning gradients")
    add("--lr", type=float, default=Optimizer.lr, metavar="X", help="for --optimizer (default: %(default)s)")
    add("--momentum", type=float, default=0.0, metavar="X", help="for --optimizer sgd (default: 0)")
    add("--weight-decay", type=float, metavar="X", help="for --optimizer (default: 0.01 for adamw, else 0)")
    for target in targets.all_targets():
        title = (target.__doc__ or "").partition(".")[0]
        target.add_arguments(parser.add_argument_group(title, argument_default=argparse.SUPPRESS))
    parser.set_defaults(usage_error=parser.error)


def _options_for(suffix: str, options: argparse.Namespace) -> dict[str, Any]:
    names = targets.option_names(targets.target_for(suffix))
    return {name: getattr(options, name) for name in names if name in options}


def _folder_names(names: list[str]) -> Iterator[str]:
    """What follows the last colon, or a file's stem, made safe and distinct."""
    taken: set[str] = set()
    for name in names:
        short = Path(name).stem if models.is_file(name) else name.rpartition(":")[2].rstrip("/").rpartition("/")[2]
        base = re.sub(r"[^\w.-]+", "_", short).strip(".") or "model"
        folder = next(f for f in (base, *(f"{base}_{n}" for n in range(2, len(names) + 2))) if f not in taken)
        taken.add(folder)
        yield folder


def _described(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _export_file(source: Source, row: Row, options: argparse.Namespace) -> None:
    with terminal.working(f"Writing {row.path}"):
        dump = row.path.parent if options.dump else None
        written = write_file(source, row.path, dump, _options_for(row.path.suffix, options))
    if options.check:
        from torchkiln.exporting.checking import check_file

        with terminal.working(f"Checking {row.path}"):
            row.verdict = check_file(source, written)


def _export_model(name: str, paths: list[Path], options: argparse.Namespace) -> list[Row]:
    """Whatever goes wrong is kept in its row, so that the other files are still written."""
    rows = [Row(name, path) for path in paths]
    try:
        source = export_sources.source_for(name, [path.suffix for path in paths], options)
        with terminal.working(f"Capturing {name}"):
            _ = source.model
    except Exception as error:
        return [Row(name, path, _described(error)) for path in paths]
    for row in rows:
        start = time.perf_counter()
        try:
            if options.outdir:
                row.path.parent.mkdir(exist_ok=True)
            check_request(row.path, options.optimizer is not None, {})
            _export_file(source, row, options)
        except Exception as error:
            row.failure = _described(error)
        row.seconds = time.perf_counter() - start
    return rows


def _report(rows: list[Row]) -> None:
    def cells(row: Row) -> tuple[str, ...]:
        if row.failure is not None:
            return row.model, str(row.path), "", "", f"FAILED: {row.failure.partition(chr(10))[0][:80]}"
        files = (row.path, row.path.with_name(f"{row.path.name}.data"))
        size = sum(file.stat().st_size for file in files if file.exists())
        return row.model, str(row.path), terminal.size_text(size), f"{row.seconds:.1f}", row.verdict

    failures = dict.fromkeys(f"{row.model}: {row.failure}" for row in rows if row.failure is not None)
    if len(rows) == 1 and failures:
        raise Error(rows[0].failure)
    terminal.show_table(("model", "file", "size", "seconds", "result"), map(cells, rows), ("size", "seconds"))
    if failures:
        count = sum(row.failure is not None for row in rows)
        raise Error("\n".join([f"{count} of {len(rows)} files failed.", *failures]))


def _check_usage(options: argparse.Namespace) -> None:
    if options.modules is not None and (
        len(options.models) > 1 or options.output or options.to not in (None, [".pte"])
    ):
        options.usage_error("--modules takes one Python file and --outdir, and writes .pte files")
    if options.output and (len(options.models) > 1 or options.to):
        options.usage_error("-o takes one model and no --to; use --outdir for several files")
    if options.modules is None and not (options.output or options.to):
        options.usage_error("--outdir needs --to")
    if (options.optimizer or options.loss) and not options.train:
        options.usage_error("--optimizer and --loss need --train")
    if options.precision != "fp32" and (options.train or options.modules is not None):
        options.usage_error("--precision does not go with --train or --modules")
    model_options.check_precision(options)
    suffixes = options.to or [options.output.suffix if options.output else ".pte"]
    applied = {name for suffix in suffixes for name in _options_for(suffix, options)}
    for suffix in targets.SUFFIXES:
        for name in _options_for(suffix, options).keys() - applied:
            options.usage_error(f"the option '{name}' is for {suffix} files, and none is being written")


def _export_modules(options: argparse.Namespace) -> None:
    """One class's failure does not keep the others from being written."""
    from torchkiln.exporting import executorch_modules  # needs PyTorch, which a file does not

    settings, failures = _options_for(".pte", options), []
    for name, create in executorch_modules.classes_in(Path(options.models[0]), options.modules).items():
        target = options.outdir / f"{name}.pte"
        try:
            with terminal.working(f"Writing {target}"):
                executorch_modules.export_class(create, target, options.check, settings)
        except Error as error:
            failures.append(f"{name}: {error}")
            continue
        terminal.say(f"{target}: {terminal.size_text(target.stat().st_size)}{', checked' if options.check else ''}")
    if failures:
        raise Error("\n".join(failures))


def execute(options: argparse.Namespace) -> None:
    _check_usage(options)
    if options.output:
        check_request(options.output, options.optimizer is not None, {})
        return _report(_export_model(options.models[0], [options.output], options))
    make_folder(options.outdir)
    if options.modules is not None:
        return _export_modules(options)
    stem, rows = "train" if options.train else "inf", []
    for name, folder in zip(options.models, _folder_names(options.models), strict=True):
        rows += _export_model(name, [options.outdir / folder / f"{stem}{suffix}" for suffix in options.to], options)
    return _report(rows)

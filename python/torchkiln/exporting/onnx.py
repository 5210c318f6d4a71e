"""ONNX. A file runs in ONNX Runtime or OpenVINO."""

import argparse
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchkiln import _core
from torchkiln._extras import need
from torchkiln._files import replacing
from torchkiln.errors import InputError
from torchkiln.exporting.onnx_runner import CPU_PROVIDERS, OnnxRunner, state_path

TAKES_OPTIMIZER = True
DRAWS_AS_KILN = True


def write(
    model: _core.Model,
    path: Path,
    dump: Path | None,
    *,
    opset: int = 20,
    external_data: bool = False,
    state_defaults: bool = False,
) -> None:
    if not isinstance(opset, int) or not 0 <= opset < 2**31:
        raise InputError(f"opset is {opset!r}, but must be a whole number such as 20.")
    _core.write_onnx(model, os.fspath(path), _core.OnnxOptions(opset, bool(external_data), bool(state_defaults)))
    if _core.is_reduced(model) and _core.has_state(model):
        model = _core.as_exported(model, _core.ExportFormat.ONNX, 0)  # whose KV cache is float32
    if not state_defaults and (state := model.state()):
        # np.savez would take a tensor named "file" for its own argument.
        with replacing(state_path(path)) as file, zipfile.ZipFile(file, "w") as archive:
            for name, value in state.items():
                entry = zipfile.ZipInfo(f"{name}.npy")
                entry.compress_type = zipfile.ZIP_STORED if value.any() else zipfile.ZIP_DEFLATED  # an empty cache
                with archive.open(entry, "w", force_zip64=True) as member:
                    np.save(member, value)


def add_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--opset", type=int, metavar="N", help="13 to 24 (default: 20)")
    group.add_argument("--external-data", action="store_true", help="put the weights in FILE.data even below 2 GB")
    group.add_argument(
        "--state-defaults",
        action=argparse.BooleanOptionalAction,
        help="for ONNX Runtime alone: keep the initial state in the file, not in <stem>.state.npz",
    )


def read_metadata(path: Path) -> dict[str, str]:
    model = need("onnx", "Running an ONNX file").load(path, format="protobuf", load_external_data=False)
    return {entry.key: entry.value for entry in model.metadata_props}


def open_runner(
    path: Path,
    methods: Sequence[_core.MethodSpec],
    threads: int | None = None,
    *,
    runtime: str = "onnxruntime",
    optimize: bool = True,
    providers: Sequence[Any] = CPU_PROVIDERS,
) -> OnnxRunner:
    """`optimize` and `providers` are ONNX Runtime's."""
    if runtime not in ("onnxruntime", "openvino"):
        raise InputError(f"runtime is {runtime!r}, but must be 'onnxruntime' or 'openvino'.")
    return OnnxRunner(path, methods, threads, runtime, optimize, providers)

"""Calls an .onnx file in ONNX Runtime or OpenVINO."""

import ctypes
import json
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchkiln import _core
from torchkiln._arrays import Array
from torchkiln._extras import need
from torchkiln.errors import BackendError
from torchkiln.exporting import onnx_providers
from torchkiln.exporting.runners import check_inputs, failures_of, split_results, updated_state

CPU_PROVIDERS = ("CPUExecutionProvider",)

_BFLOAT16 = 16  # ONNX's number for it

# From every input, state included, to every output.
Session = Callable[[Sequence[Array]], list[Array]]


def state_path(path: Path) -> Path:
    return path.with_suffix(".state.npz")


def inference_session(
    path: Path, threads: int | None, optimize: bool = True, providers: Sequence[Any] = CPU_PROVIDERS
) -> Any:
    """ONNX Runtime's own object. A provider is a name, or a pair of a name and its options."""
    runtime = need("onnxruntime", "Running an ONNX file")
    runtime.disable_telemetry_events()
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = threads or 0
    settings.log_severity_level = 4  # its errors are raised too
    if not optimize:
        settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for provider in providers:
        onnx_providers.load_libraries(provider if isinstance(provider, str) else provider[0])
    return runtime.InferenceSession(os.fspath(path), settings, providers=list(providers), enable_fallback=False)


def onnxruntime_session(
    path: Path, threads: int | None, optimize: bool = True, providers: Sequence[Any] = CPU_PROVIDERS
) -> Session:
    runtime = need("onnxruntime", "Running an ONNX file")
    session = inference_session(path, threads, optimize, providers)
    ports = [*session.get_inputs(), *session.get_overridable_initializers()]
    names, results = [port.name for port in ports], [port.name for port in session.get_outputs()]
    if all(port.type != "tensor(bfloat16)" for port in (*ports, *session.get_outputs())):
        return lambda inputs: session.run(results, dict(zip(names, inputs, strict=True)))

    def value_of(array: Array) -> Any:
        if array.dtype == np.uint16:
            return runtime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, _BFLOAT16)
        return runtime.OrtValue.ortvalue_from_numpy(array)

    def array_of(value: Any) -> Any:
        if value.element_type() != _BFLOAT16:
            return value.numpy().copy()
        contents = ctypes.string_at(value.data_ptr(), 2 * math.prod(value.shape()))
        return np.frombuffer(contents, np.uint16).reshape(value.shape()).copy()

    return lambda inputs: [
        array_of(value)
        for value in session.run_with_ort_values(results, dict(zip(names, map(value_of, inputs), strict=True)))
    ]


def openvino_session(model: Path | bytes, threads: int | None) -> Session:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # it reports at import if it can
    core = need("openvino", "Running an ONNX file in OpenVINO").Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads or 0}
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()

    def run(inputs: Sequence[Array]) -> list[Array]:
        if any(array.dtype == np.int64 and (array != array.astype(np.int32)).any() for array in inputs):
            raise BackendError("OpenVINO has no 64-bit integers, and an input or the state does not fit in 32 bits.")
        return list(request.infer(list(inputs), share_inputs=True).values())

    return run


def _no_session(inputs: Sequence[Array]) -> list[Array]:
    """For a graph with no outputs, which ONNX Runtime cannot run."""
    return []


class OnnxRunner:
    """Keeps the state, which the files take and give as plain tensors."""

    def __init__(
        self,
        path: Path,
        methods: Sequence[_core.MethodSpec],
        threads: int | None,
        runtime: str,
        optimize: bool,
        providers: Sequence[Any],
    ) -> None:
        self._runtime = "OpenVINO" if runtime == "openvino" else "ONNX Runtime"
        self._specs = {spec.name: spec for spec in methods}
        self._state: dict[str, Array] = {}
        self._sessions: dict[str, tuple[Session, list[str]]] = {}
        onnx = need("onnx", "Running an ONNX file")
        files = {methods[0].name: path.name}
        for spec in methods:
            file = path.with_name(files[spec.name])
            with failures_of(self._runtime):
                model = onnx.load(file, load_external_data=False)
                notes = {entry.key: entry.value for entry in model.metadata_props}
                files |= json.loads(notes.get("kiln:files", "{}"))
                state = json.loads(notes.get("kiln:state", "[]"))
                self._take_defaults(onnx, model, state, path)
                if not model.graph.output:
                    session: Session = _no_session
                elif runtime == "openvino" and state:
                    onnx.load_external_data_for_model(model, os.fspath(path.parent))
                    session = openvino_session(model.SerializeToString(), threads)
                elif runtime == "openvino":
                    session = openvino_session(file, threads)
                else:
                    session = onnxruntime_session(file, threads, optimize, providers)
            self._sessions[spec.name] = session, state

    def _take_defaults(self, onnx: Any, model: Any, state: list[str], path: Path) -> None:
        """Out of `model`, since OpenVINO takes an input with a default for a constant."""
        ports = model.graph.input[len(model.graph.input) - len(state) :]
        names = {port.name: name for port, name in zip(ports, state, strict=True)}
        for index, tensor in reversed(list(enumerate(model.graph.initializer))):
            if tensor.name in names:
                value = onnx.numpy_helper.to_array(tensor, os.fspath(path.parent)).copy()  # OpenVINO needs it writable
                self._state[names[tensor.name]] = value.view(np.uint16) if tensor.data_type == _BFLOAT16 else value
                del model.graph.initializer[index]
        if not set(state) <= set(self._state):
            with np.load(state_path(path)) as saved:
                self._state |= saved

    def run(self, method: str, inputs: Sequence[Array]) -> list[Array]:
        spec, (session, state) = self._specs[method], self._sessions[method]
        check_inputs(spec, inputs)
        with failures_of(self._runtime):
            results = session([*inputs, *(self._state[name] for name in state)])
        outputs, written = split_results(spec, inputs, results)
        self._state.update(zip(state, written, strict=False))
        return outputs

    def state(self) -> dict[str, Array]:
        return {name: value.copy() for name, value in self._state.items()}

    def set_state(self, values: Mapping[str, Array]) -> None:
        self._state = updated_state(self._state, values)

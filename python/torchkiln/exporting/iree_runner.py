"""Calls a .vmfb file in IREE's runtime."""

import json
import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchkiln import _core
from torchkiln._arrays import Array
from torchkiln._extras import need
from torchkiln.exporting.runners import check_inputs, failures_of, split_results, updated_state

# IREE's names for the dtypes, by NumPy's. uint16 stands for bfloat16.
_ELEMENTS = {
    "bool": "BOOL_8",
    "uint8": "UINT_8",
    "int8": "INT_8",
    "int16": "INT_16",
    "int32": "INT_32",
    "int64": "INT_64",
    "float16": "FLOAT_16",
    "uint16": "BFLOAT_16",
    "float32": "FLOAT_32",
    "float64": "FLOAT_64",
}


def device_of(path: Path) -> str:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as contents:
        return "cuda" if contents.find(b"cuda-nvptx-fb") >= 0 else "cpu"


def driver_for(device: str, threads: int | None) -> str:
    """IREE sizes its pool once for the whole process, so only one thread can be asked for."""
    return "cuda" if device == "cuda" else "local-sync" if threads == 1 else "local-task"


class IreeRunner:
    def __init__(self, path: Path, methods: Sequence[_core.MethodSpec], threads: int | None, device: str) -> None:
        self._runtime = runtime = need("iree.runtime", "Running an IREE file")
        self._specs = {spec.name: spec for spec in methods}
        with failures_of("IREE"):
            self._device = runtime.get_device(driver_for(device, threads))
            instance = runtime.VmInstance()
            self._module = runtime.VmModule.copy_buffer(instance, path.read_bytes())
            self._context = runtime.VmContext(
                instance, [runtime.create_hal_module(instance, self._device), self._module]
            )
        self._dtypes = {int(getattr(runtime.HalElementType, name)): dtype for dtype, name in _ELEMENTS.items()}

    def _to_device(self, array: Array) -> Any:
        runtime = self._runtime
        return self._device.allocator.allocate_buffer_copy(
            memory_type=runtime.MemoryType.DEVICE_LOCAL,
            allowed_usage=runtime.BufferUsage.DEFAULT,
            device=self._device,
            buffer=array,
            element_type=getattr(runtime.HalElementType, _ELEMENTS[array.dtype.name]),
        )

    def _to_host(self, view: Any) -> Array:
        dtype = self._dtypes[int(view.element_type)]
        if not view.byte_length:
            return np.empty(view.shape, dtype)
        raw = self._runtime.HalBufferView(view.get_buffer(), [view.byte_length], self._runtime.HalElementType.UINT_8)
        return np.array(self._runtime.DeviceArray(self._device, raw).to_host()).view(dtype).reshape(view.shape)

    def _call(self, name: str, inputs: Sequence[Array]) -> list[Array]:
        runtime = self._runtime
        with failures_of("IREE"):
            arguments, results = runtime.VmVariantList(len(inputs)), runtime.VmVariantList(1)
            for array in inputs:
                arguments.push_ref(self._to_device(array))
            self._context.invoke(self._module.lookup_function(name), arguments, results)
            return [self._to_host(results.get_as_object(i, runtime.HalBufferView)) for i in range(len(results))]

    def run(self, method: str, inputs: Sequence[Array]) -> list[Array]:
        check_inputs(self._specs[method], inputs)
        return split_results(self._specs[method], inputs, self._call(method, inputs))[0]

    def _state_names(self) -> list[str]:
        getter = self._module.lookup_function("kiln_get_state")
        return list(json.loads(getter.reflection["names"])) if getter else []

    def state(self) -> dict[str, Array]:
        names = self._state_names()
        return dict(zip(names, self._call("kiln_get_state", []), strict=True)) if names else {}

    def set_state(self, values: Mapping[str, Array]) -> None:
        if state := updated_state(self.state(), values):
            self._call("kiln_set_state", list(state.values()))

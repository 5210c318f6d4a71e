"""A segment on another back end, or on whichever is fastest."""

import atexit
import contextlib
import functools
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchkiln import _cache, backends
from torchkiln._cleanup import temporary_folder
from torchkiln._files import replacing
from torchkiln._stages import log
from torchkiln.benchmark import compare
from torchkiln.dynamo import nodes
from torchkiln.dynamo.variants import PreparedOnDemand, Run
from torchkiln.errors import BackendError, FileError


@functools.cache
def _process_folder() -> Path:
    """One for all segments, since each such folder has a process to remove it after a kill."""
    stack = contextlib.ExitStack()
    folder = stack.enter_context(temporary_folder())
    atexit.register(stack.close)
    return folder


def _host_copy(tensor: Any) -> Any:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _on_any_device(module: Any, tensor_places: Sequence[int]) -> None:
    """What the graph creates goes where its inputs are, which need not be where they were traced."""
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    for node in [node for node in graph.nodes if "device" in node.kwargs]:
        with graph.inserting_before(node):
            like = [graph.call_function(getattr, (placeholders[place], "device")) for place in tensor_places[:1]]
        node.update_kwarg("device", like[0] if like else "cpu")


class _Specialized(torch.nn.Module):
    """The segment with its sizes and frozen weights filled in. It takes and gives only tensors."""

    def __init__(self, graph: Any, args: Sequence[Any], places: Sequence[int]) -> None:
        super().__init__()
        self.graph_module = graph
        self._places = list(places)
        self._fixed = [None if isinstance(value, torch.Tensor) else value for value in args]
        self._weights = [p for p, value in enumerate(args) if isinstance(value, torch.Tensor) and p not in places]
        for place in self._weights:
            self.register_buffer(f"weight_{place}", _host_copy(args[place]))

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        args = list(self._fixed)
        for index, place in enumerate(self._places):
            args[place] = tensors[index]
        for place in self._weights:
            args[place] = getattr(self, f"weight_{place}")
        return tuple(
            r.contiguous() if isinstance(r, torch.Tensor) else torch.tensor(r) for r in self.graph_module(*args)
        )


class ForeignSegment(PreparedOnDemand):
    """It is prepared once for each set of sizes."""

    def kind_of(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(getattr(args[place], "shape", args[place]) for place in self.changing)

    def _options(self) -> dict[str, Any]:
        return {"trials": self.settings.trials} if self.settings.trials else {}

    def _ranking(self, model: _Specialized, inputs: tuple[Any, ...], kind: tuple[Any, ...], threads: int) -> list[str]:
        exact = (b for b in backends.all_backends() if b.rtol is None and not b.is_slow and not b.why_not())
        names = list(self.settings.backends or (backend.name for backend in exact if backend.device == "cpu"))
        types = [(tensor.dtype, tensor.shape) for tensor in (*inputs, *model.buffers())]
        key = _cache.key_of(model.graph_module.code, kind, types, names, threads, _cache.cpu_name())
        path = _cache.folder("fastest") / f"{key}.json"
        with contextlib.suppress(OSError, ValueError, TypeError):
            if self.settings.cache and (known := [n for n in json.loads(path.read_text()) if n in (*names, "eager")]):
                return known
        log.warning("Measuring %d back ends to find the fastest. The answer is kept for next time.", len(names))
        ranking = compare(model, inputs, backends=names, threads=threads, options=self._options()).ranking
        with contextlib.suppress(OSError, FileError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(json.dumps(ranking).encode())
        return ranking

    def _as_traced(self, results: Sequence[Any]) -> list[Any]:
        """Copies, since some runtimes write the next call's results to the same memory."""
        tensors = [
            r.clone(memory_format=torch.contiguous_format)
            if isinstance(r, torch.Tensor)
            else torch.from_numpy(np.array(r))
            for r in results
        ]
        pairs = zip(tensors, self.segment.results, strict=True)
        return [
            tensor.to(nodes.value_of(node).device, nodes.value_of(node).dtype)
            if nodes.is_tensor(node)
            else tensor.item()
            for tensor, node in pairs
        ]

    def prepare(self, args: Sequence[Any], kind: tuple[Any, ...]) -> Run:
        places = [place for place in self.changing if isinstance(args[place], torch.Tensor)]
        threads = self.settings.thread_count
        folder = tempfile.TemporaryDirectory(dir=_process_folder())
        runners: list[Any] = []

        def job_for(args: Sequence[Any]) -> backends.Job:
            graph = self.segment.as_module()
            for node in graph.graph.nodes:
                node.meta = {}
                # The inputs are made contiguous, which a view may not have been traced for.
                node.target = nodes.target_for_any_layout(node)
            if self.settings.uses_gpu:
                _on_any_device(graph, [*places, *self.frozen])
            graph.recompile()
            inputs = tuple(_host_copy(args[place]) for place in places)
            own = Path(tempfile.mkdtemp(dir=folder.name))
            return backends.Job(_Specialized(graph, args, places).eval(), inputs, threads, own, options=self._options())

        names = [self.settings.runtime]
        if names == ["fastest"]:
            job = job_for(args)
            names = self._ranking(job.model, job.inputs, kind, threads)

        def run(args: Sequence[Any]) -> list[Any]:
            while True:
                try:
                    with torch.no_grad():
                        if not runners:
                            runners.append(backends.backend_named(names[0]).prepare(job_for(args)))
                        return self._as_traced(runners[0](*(args[place].detach().contiguous() for place in places)))
                except Exception as error:  # whatever the runtime raises
                    if len(names) == 1:
                        raise BackendError(f"The runtime '{names[0]}' failed: {error}") from error
                    log.warning("The runtime '%s' failed, so '%s' takes over: %s", names.pop(0), names[0], error)
                    runners.clear()

        return run

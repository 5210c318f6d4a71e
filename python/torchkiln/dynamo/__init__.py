"""`torch.compile(model, backend="kiln")`.

AOTAutograd turns Dynamo's graph into functional ATen graphs for inference, or for the forward and backward passes. It
keeps what only PyTorch knows: custom backward functions, hooks, changes to inputs, and aliasing.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchkiln._torch_internals import PlainAOTInput, TracingContext, aot_autograd, get_decompositions
from torchkiln.dynamo import checkpoints, nodes
from torchkiln.dynamo.freezing import weight_places
from torchkiln.dynamo.settings import Settings
from torchkiln.dynamo.splitting import split

__all__ = ["backend"]


def _facts() -> Any:
    return TracingContext.get().fw_metadata


def _written() -> set[int]:
    """The inputs that the graph being compiled changes."""
    return {place for place, info in enumerate(_facts().input_info) if info.mutation_type.name != "NOT_MUTATED"}


def _origins(graph: Any) -> list[set[int]]:
    """For each input, its place in Dynamo's graph. AOTAutograd merges inputs that share memory."""
    described = (node.meta["desc"] for node in graph.graph.find_nodes(op="placeholder"))
    plain = (getattr(description, "base_of", description) for description in described)
    return [{description.idx} if isinstance(description, PlainAOTInput) else set() for description in plain]


def _with_traced_strides(graph: Any, run: Any) -> Any:
    """`as_strided` reads memory as it was laid out in the trace, and Kiln may have saved it in another order."""
    examples = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]

    def restored(value: Any, example: Any) -> Any:
        is_turned = isinstance(value, torch.Tensor) and value.dim() == 4 and example.is_contiguous()
        return value.contiguous() if is_turned else value

    return lambda *args: run(*map(restored, args, examples))


def backend(
    graph: Any, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """docs/torch-compile.md lists the `options`."""
    settings = Settings.from_options(options or {}, mode)
    weights = weight_places(graph, inputs) if settings.freeze else set()
    written_in_training: set[int] = set()

    def for_inference(graph: Any, inputs: Sequence[Any]) -> Any:
        origins, written = _origins(graph), _written()
        frozen = {place for place, of in enumerate(origins) if of & weights and place not in written}
        return make_boxed_func(split(graph, settings, frozen=frozen))

    def for_forward(graph: Any, inputs: Sequence[Any]) -> Any:
        if settings.freeze:
            settings.warn_once("freeze has no effect while gradients are wanted. Call the model under torch.no_grad().")
        origins = _origins(graph)
        written_in_training.update(*(origins[place] for place in _written()))
        return make_boxed_func(split(graph, settings, first_saved=_facts().num_forward))

    def for_backward(graph: Any, inputs: Sequence[Any]) -> Any:
        run = split(graph, settings)
        reads_memory = any(map(nodes.reads_memory, graph.graph.nodes))
        return make_boxed_func(_with_traced_strides(graph, run) if reads_memory else run)

    compile_graph = aot_autograd(
        fw_compiler=for_forward,
        bw_compiler=for_backward,
        inference_compiler=for_inference,
        keep_inference_input_mutations=True,
        decompositions=get_decompositions([torch.ops.aten.cudnn_batch_norm] if settings.uses_gpu else []),
    )
    # A GPU runtime is prepared from the CPU, so its graph must hold no operator that belongs to one device.
    try:
        with sdpa_kernel(SDPBackend.MATH) if settings.uses_gpu else contextlib.nullcontext():
            compiled = compile_graph(graph, inputs)
    except AssertionError as error:
        if "set_ on a graph input" not in str(error):  # AOTAutograd has no error class for it
            raise
        settings.leave_to_pytorch("a graph that both assigns to a tensor's .data and writes to that tensor")
        return graph.forward
    if not checkpoints.reads_any(graph, written_in_training):
        return compiled
    settings.leave_to_pytorch("a graph with a checkpoint around a layer that changes state")
    return checkpoints.in_eager(graph)

"""`torch.compile(model, backend="kiln")`.

AOTAutograd turns Dynamo's graph into functional ATen graphs for inference, or for the forward and backward passes. It
keeps what only PyTorch knows: custom backward functions, hooks, changes to inputs, and aliasing.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from torchkiln.dynamo.guards import merge_module_guards
from torchkiln.dynamo.settings import Settings
from torchkiln.dynamo.splitting import split

__all__ = ["backend"]


def _facts() -> Any:
    return torch._guards.TracingContext.get().fw_metadata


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

    def for_inference(graph: Any, inputs: Sequence[Any]) -> Any:
        unchanged = set(_facts().static_input_indices) - set(_facts().mutated_inp_runtime_indices)
        if settings.freeze and not _facts().mutated_inp_runtime_indices:
            merge_module_guards()
        return make_boxed_func(split(graph, settings, frozen=unchanged if settings.freeze else set()))

    def for_forward(graph: Any, inputs: Sequence[Any]) -> Any:
        if settings.freeze:
            settings.warn_once("freeze has no effect while gradients are wanted. Call the model under torch.no_grad().")
        return make_boxed_func(split(graph, settings, first_saved=_facts().num_forward))

    def for_backward(graph: Any, inputs: Sequence[Any]) -> Any:
        run = split(graph, settings)
        reads_memory = any("as_strided" in str(node.target) for node in graph.graph.nodes)
        return make_boxed_func(_with_traced_strides(graph, run) if reads_memory else run)

    compile_graph = aot_autograd(fw_compiler=for_forward, bw_compiler=for_backward, inference_compiler=for_inference)
    return compile_graph(graph, inputs)

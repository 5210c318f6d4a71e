"""A run of an ATen graph's nodes, as a graph of its own."""

import contextlib
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from torchkiln._torch_internals import pytree
from torchkiln.dynamo import nodes

Order = tuple[int, ...]
# For each symbol, the graph's input that gives it, and along which axis if that is a tensor.
SizeSources = Mapping[Any, tuple[Node, int | None]]


@contextlib.contextmanager
def _faking(example: Any) -> Iterator[None]:
    shapes = example.fake_mode.shape_env
    with example.fake_mode, shapes.suppress_guards() if shapes else contextlib.nullcontext():
        yield


def _empty_like(example: Any, sizes: Sequence[Any]) -> Any:
    with _faking(example):
        return torch.empty(sizes, dtype=example.dtype)


def _permuted(graph: Graph, node: Node, order: Sequence[int]) -> Node:
    result = graph.call_function(torch.ops.aten.permute.default, (node, list(order)))
    with _faking(nodes.value_of(node)):
        result.meta["val"] = nodes.value_of(node).permute(list(order))
    return result


class Segment:
    def __init__(
        self,
        members: Sequence[Node],
        results: Sequence[Node],
        sizes: SizeSources,
        frozen: Collection[Node] = (),
        orders: Mapping[Node, Order] | None = None,
    ) -> None:
        found = dict.fromkeys(other for node in members for other in (*nodes.views_under(node), node))
        self.members = list(found)
        self.results = list(results)
        operands = [other for node in found for other in node.all_input_nodes if other not in found]
        values = pytree.tree_leaves([nodes.value_of(node) for node in (*operands, *found)])
        symbolic = [value for value in values if isinstance(value, torch.SymInt | torch.Tensor)]
        self.symbols = sorted(
            {symbol for value in symbolic for symbol in free_symbols(value) if symbol in sizes}, key=str
        )
        self.inputs = list(dict.fromkeys([*operands, *(sizes[symbol][0] for symbol in self.symbols)]))
        # For each symbol, the place among the inputs that gives it, and the axis.
        self.size_places = [(self.inputs.index(sizes[symbol][0]), sizes[symbol][1]) for symbol in self.symbols]
        self.frozen = [place for place, node in enumerate(self.inputs) if node in frozen]
        self.example = next(value for value in values if isinstance(value, torch.Tensor))
        # How each result is to lie in memory, where that is not row-major.
        self.result_orders = [(orders or {}).get(node) or self._traced_order(node) for node in results]

    @staticmethod
    def _traced_order(node: Node) -> Order | None:
        order = nodes.order_in_memory(nodes.value_of(node)) if nodes.is_tensor(node) else ()
        return None if list(order) == sorted(order) else order

    @classmethod
    def of_call(cls, call: Node, sizes: SizeSources) -> "Segment":
        parts = [user for user in call.users if user.target is operator.getitem]
        return cls([call, *parts], parts or [call], sizes)

    def sizes_in(self, args: Sequence[Any]) -> list[int]:
        return [args[place] if axis is None else args[place].shape[axis] for place, axis in self.size_places]

    def as_module(self, input_orders: Sequence[Order | None] | None = None) -> GraphModule:
        """With `input_orders`, every tensor crosses its edge dense, permuted to the order that it has in memory, and
        the last inputs are empty tensors whose first sizes are the symbols."""
        graph, copies = Graph(), {}
        for index, node in enumerate(self.inputs):
            copies[node] = graph.placeholder(f"input_{index}")
            copies[node].meta["val"] = nodes.value_of(node)
        for index, (place, axis) in enumerate(self.size_places if input_orders is not None else ()):
            value = nodes.value_of(self.inputs[place])
            size = value if axis is None else value.shape[axis]
            graph.placeholder(f"size_{index}").meta["val"] = _empty_like(self.example, [size, 0]).float()
        for node, order in zip(self.inputs, input_orders or (), strict=False):
            if order:
                value = nodes.value_of(node)
                copies[node].meta["val"] = _empty_like(value, [value.shape[axis] for axis in order])
                copies[node] = _permuted(graph, copies[node], nodes.inverse(order))
        for node in self.members:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {key: node.meta[key] for key in ("val", "stack_trace") if key in node.meta}
        graph.output(
            tuple(
                _permuted(graph, copies[node], order) if order else copies[node]
                for node, order in zip(self.results, self.result_orders, strict=True)
            )
        )
        return GraphModule(torch.nn.Module(), graph)

    def restore(self, results: Sequence[Any]) -> list[Any]:
        """From the module's results to tensors with the strides that the rest of the graph expects."""
        pairs = zip(results, self.result_orders, strict=True)
        return [result.permute(nodes.inverse(order)) if order else result for result, order in pairs]

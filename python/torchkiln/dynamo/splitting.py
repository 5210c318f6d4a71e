"""Cuts an ATen graph into the segments that Kiln runs and the calls that stay in PyTorch.

A view is made again on whichever side reads it. So results alias one another and the inputs just as in eager.
"""

import operator
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torchkiln._torch_internals import OpOverload
from torchkiln.dynamo import nodes
from torchkiln.dynamo.engine import EngineSegment, can_import
from torchkiln.dynamo.foreign import ForeignSegment
from torchkiln.dynamo.segment import Segment, SizeSources
from torchkiln.dynamo.settings import Settings

_CHANNELS_LAST = (0, 2, 3, 1)


def _bases(of: Iterable[Node]) -> list[Node]:
    """What the nodes read, looking through views."""
    found, waiting = [], list(of)
    while waiting:
        node = waiting.pop()
        waiting += node.all_input_nodes if nodes.is_view(node) else []
        found += [] if nodes.is_view(node) else [node]
    return found


def _describe(node: Node) -> str:
    return str(nodes.call_of(node).target).removesuffix(".default")


class _Splitter:
    def __init__(
        self, module: GraphModule, settings: Settings, frozen: Collection[int], first_saved: int | None
    ) -> None:
        self._module = module
        self._settings = settings
        placeholders = module.graph.find_nodes(op="placeholder")
        self._frozen = {placeholders[index] for index in frozen if nodes.is_tensor(placeholders[index])}
        self._sizes = self._size_sources(placeholders)
        self._saved = self._saved_images(first_saved)
        self._devices = {"cpu", "cuda"} if settings.uses_gpu else {"cpu"}
        self._verdicts: dict[str, bool] = {}
        self._graph = Graph()
        self._copies: dict[Node, Node] = {}
        self._open: dict[Node, None] = {}

    @staticmethod
    def _size_sources(placeholders: list[Node]) -> SizeSources:
        sources: dict[Any, tuple[Node, int | None]] = {}
        for node in placeholders:
            value = nodes.value_of(node)
            for axis, size in enumerate(value.shape) if nodes.is_tensor(node) else [(None, value)]:
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    sources.setdefault(size.node.expr, (node, axis))
        return sources

    def _saved_images(self, first_saved: int | None) -> set[Node]:
        """Those that only the backward pass will read can stay in the engine's own order."""
        graph = self._module.graph
        convolves = graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
        if (
            first_saved is None
            or not convolves
            or self._settings.runtime != "kiln"
            or any(map(nodes.reads_memory, graph.nodes))
        ):
            return set()
        results = graph.output_node().args[0]
        shown = set(_bases(result for result in results[:first_saved] if isinstance(result, Node)))
        shown.update(_bases(operand for node in filter(nodes.writes, graph.nodes) for operand in node.all_input_nodes))
        saved = [node for node in _bases(results[first_saved:]) if node not in shown and nodes.is_tensor(node)]
        return {node for node in saved if nodes.value_of(node).dim() == 4 and nodes.value_of(node).is_contiguous()}

    def _is_supported(self, node: Node) -> bool:
        call = nodes.call_of(node)
        if not (isinstance(call.target, OpOverload) and nodes.has_plain_values(call)):
            return False
        if nodes.devices_of(call) - self._devices:
            return False
        if self._settings.runtime != "kiln":
            return True
        # Sizes seldom decide it, so one trial stands for the calls that differ only in them.
        kind = str(
            (call.target, torch.fx.map_arg((call.args, call.kwargs), lambda a: getattr(nodes.value_of(a), "dtype", 0)))
        )
        if kind not in self._verdicts:
            self._verdicts[kind] = can_import(Segment.of_call(call, self._sizes))
        return self._verdicts[kind]

    def _runs_in_kiln(self, node: Node) -> bool:
        if nodes.is_number(node):
            return any(base in self._open for base in _bases(node.all_input_nodes)) and nodes.has_plain_values(node)
        if node.op != "call_function" or nodes.belongs_to_pytorch(node):
            return False
        if node.target is operator.getitem:
            return node.args[0] in self._open
        if others := nodes.devices_of(node) - self._devices:
            self._settings.leave_to_pytorch(f"tensors on '{min(others)}' with runtime='{self._settings.runtime}'")
            return False
        if all(map(self._is_supported, [node, *nodes.views_under(node)])):
            return True
        self._settings.leave_to_pytorch(_describe(node))
        return False

    def _copy(self, node: Node) -> Node:
        if node not in self._copies:
            copy = self._copies[node] = self._graph.node_copy(node, self._copy)
            copy.target = nodes.target_for_any_layout(node)
        return self._copies[node]

    def _is_read_outside(self, node: Node) -> bool:
        return any(
            self._is_read_outside(user) if nodes.is_view(user) else user not in self._open for user in node.users
        )

    def _close(self) -> None:
        if not self._open:
            return
        # A call's results leave its segment together.
        self._open |= {user: None for member in self._open for user in member.users if user.target is operator.getitem}
        results = [
            node
            for node in self._open
            if self._is_read_outside(node) and (nodes.is_tensor(node) or nodes.is_number(node))
        ]
        orders = {node: _CHANNELS_LAST for node in results if node in self._saved}
        segment = Segment(list(self._open), results, self._sizes, self._frozen, orders)
        self._open = {}
        if not results:
            return
        kind = EngineSegment if self._settings.runtime == "kiln" else ForeignSegment
        # A plain function, since a module's call costs more.
        run = kind(segment, self._settings).run
        call = self._graph.call_function(lambda *args: run(*args), tuple(map(self._copy, segment.inputs)))
        for index, node in enumerate(results):
            self._copies[node] = self._graph.call_function(operator.getitem, (call, index))

    def _write(self, node: Node) -> None:
        """All that reads the old value must come first, and with `.data =` so must the views of it."""
        self._close()
        for user in node.args[0].users:
            if nodes.is_view(user) and user < node:
                self._copy(user)
        self._copy(node)

    def run(self) -> Any:
        for node in self._module.graph.nodes:
            if nodes.is_view(node) or node in self._copies:
                continue
            if nodes.writes(node):
                self._write(node)
                continue
            if self._runs_in_kiln(node):
                self._open[node] = None
                continue
            if any(base in self._open for base in _bases(node.all_input_nodes)):
                self._close()
            self._copy(node)
        return GraphModule(self._module, self._graph).forward


def split(module: GraphModule, settings: Settings, frozen: Collection[int] = (), first_saved: int | None = None) -> Any:
    """`frozen` are the inputs to take as constants. From `first_saved` on, the results are for the backward pass."""
    return _Splitter(module, settings, frozen, first_saved).run()

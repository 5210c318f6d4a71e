"""`contiguous` and `reshape` may copy at larger sizes and give a view at a size of 1, which a later write shows."""

from dataclasses import dataclass, field
from typing import Any

import torch

from torchkiln._torch_internals import OpOverload
from torchkiln.capture import size_conditions
from torchkiln.capture.recorder import flat, is_dense, written_by
from torchkiln.capture.size_conditions import Sizes, value_of

aten = torch.ops.aten
_MAY_COPY = (aten.contiguous, aten.reshape, aten.reshape_as, aten.flatten, aten.ravel)


@dataclass(eq=False)
class _Family:
    """Tensors that would share memory if none of `steps` copied."""

    steps: list[Any] = field(default_factory=list)
    members: list["_Memory"] = field(default_factory=list)


class _Memory:
    """Tensors that share memory at any size."""

    def __init__(self, family: _Family | None = None) -> None:
        self.family = family or _Family()
        self.family.members.append(self)
        self.is_in_doubt = False


def _example(node: Any) -> Any:
    return node.meta.get("val")


def _storages(node: Any) -> set[int]:
    return {value.untyped_storage()._cdata for value in flat([_example(node)]) if is_dense(value)}


def _may_copy(node: Any) -> bool:
    packet = getattr(node.target, "overloadpacket", None)
    return packet in _MAY_COPY or (packet is aten.to and "memory_format" in node.kwargs)


def _written(node: Any) -> list[Any]:
    if not (isinstance(node.target, OpOverload) and node.target._schema.is_mutable):
        return []
    tensors = written_by(node.target, *torch.fx.node.map_arg((node.args, node.kwargs), _example))
    return [given for given in node.all_input_nodes if any(_example(given) is tensor for tensor in tensors)]


def _walk(module: Any, given: list[set[_Memory]], shown: set[_Family]) -> set[_Memory]:
    """Adds to `shown` the families in which one side is written and another then read. Gives the results' memory."""
    held = dict(zip(reversed(module.graph.find_nodes(op="placeholder")), reversed(given), strict=False))
    for node in module.graph.nodes:
        operands = node.all_input_nodes
        if node.op == "placeholder" or (isinstance(_example(node), torch.SymInt) and node.target is aten.sym_size.int):
            held.setdefault(node, {_Memory()})
            continue
        shown.update(memory.family for operand in operands for memory in held[operand] if memory.is_in_doubt)
        for memory in (memory for operand in _written(node) for memory in held[operand]):
            for other in memory.family.members:
                other.is_in_doubt |= other is not memory
        if _may_copy(node):
            held[node] = {_Memory(memory.family) for memory in held[node.args[0]]}
            for memory in held[node]:
                memory.family.steps.append(node)
        elif bodies := [getattr(module, operand.target) for operand in operands if operand.op == "get_attr"]:
            arguments = [held[value] for value in flat(node.args) if isinstance(value, torch.fx.Node)]
            graphs = (body for body in bodies if isinstance(body, torch.fx.GraphModule))
            held[node] = set().union(*(_walk(body, arguments, shown) for body in graphs))
        else:
            viewed = (each for each in operands if node.op == "output" or _storages(each) & _storages(node))
            held[node] = set().union(*(held[each] for each in viewed)) or {_Memory()}
    return held[module.graph.output_node()]


def _is_view_at(step: Any, sizes: Sizes) -> bool:
    source, result = _example(step.args[0]), _example(step)
    shape, strides, new_shape = (
        [int(value_of(size, sizes)) for size in each] for each in (source.shape, source.stride(), result.shape)
    )
    tensor = torch.empty_strided(shape, strides, dtype=source.dtype, device="meta")
    layout = step.kwargs.get("memory_format")
    if step.target.overloadpacket is aten.to:
        return tensor.to(result.dtype, memory_format=layout) is tensor
    if step.target.overloadpacket is aten.contiguous:
        return bool(tensor.is_contiguous(memory_format=layout or torch.contiguous_format))
    given = tensor.ravel() if step.target.overloadpacket is aten.ravel else tensor.reshape(new_shape)
    return given.untyped_storage() is tensor.untyped_storage()


def _conditions_of(step: Any) -> list[str]:
    source = _example(step.args[0])
    numbers = [size for size in (*source.shape, *source.stride(), *_example(step).shape) if not isinstance(size, int)]
    if not numbers:
        return []
    shape_env, symbols = numbers[0].node.shape_env, size_conditions.symbols_in(numbers)
    example = size_conditions.example_sizes(shape_env)
    if not symbols <= example.keys():  # a size from the data
        return []
    among = sorted((symbol for symbol in symbols if size_conditions.admits_one(shape_env, symbol)), key=str)
    larger, as_traced = example | {symbol: max(example[symbol], 2) for symbol in among}, _is_view_at(step, example)

    def differs(sizes: Sizes) -> bool:
        try:
            return _is_view_at(step, sizes) != as_traced
        except (RuntimeError, ArithmeticError):  # the model does not take these sizes
            return False

    return [
        f"not ({size_conditions.exactly_ones(shape_env, ones, among)})"
        for ones in size_conditions.subsets(among)
        if differs(larger | dict.fromkeys(ones, 1))
    ]


def conditions(program: Any) -> list[str]:
    """They hold where each such step that matters copies just if it did on the example."""
    lasting = [{_Memory()} for _ in program.graph.find_nodes(op="placeholder")]
    shown: set[_Family] = set()
    _walk(program.graph_module, lasting, shown)
    shown.update(memory.family for (memory,) in lasting if memory.is_in_doubt)
    return sorted({condition for family in shown for step in family.steps for condition in _conditions_of(step)})

"""What kind of thing a node of an ATen graph is."""

import operator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torchkiln._torch_internals import OpOverload, pytree

_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}


def value_of(node: Any) -> Any:
    return node.meta.get("val")


def is_tensor(node: Any) -> bool:
    return isinstance(value_of(node), torch.Tensor)


def is_number(node: Any) -> bool:
    return isinstance(value_of(node), torch.SymInt | torch.SymBool | torch.SymFloat | int | float)


def call_of(node: Any) -> Any:
    """The node itself or, for one of several results, the call that gives them."""
    return call_of(node.args[0]) if node.target is operator.getitem else node


def is_view(node: Any) -> bool:
    target = call_of(node).target
    is_alias = isinstance(target, OpOverload) and (target.is_view or target is torch.ops.aten._unsafe_view.default)
    return is_alias and not writes(node) and not reads_memory(node)


def views_under(node: Any) -> list[Any]:
    """Those that lie between the node and what it reads, each after its own operands."""
    return [found for view in filter(is_view, node.all_input_nodes) for found in (*views_under(view), view)]


def reads_memory(node: Any) -> bool:
    """Whether its result depends on how its operand is laid out."""
    return "as_strided" in str(call_of(node).target)


def target_for_any_layout(node: Any) -> Any:
    """`view` needs its operand laid out as in the trace. `reshape` does the same where it is, and else copies."""
    needs_layout = node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
    return torch.ops.aten.reshape.default if needs_layout else node.target


def writes(node: Any) -> bool:
    """The graph is functional but for its last steps, which store the new values of its inputs."""
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def belongs_to_pytorch(node: Any) -> bool:
    """Random draws, so that `torch.manual_seed` gives eager's numbers, and what depends on the layout of memory."""
    call = call_of(node)
    if not isinstance(call.target, OpOverload):
        return False
    names = [argument.name for argument in call.target._schema.arguments]
    given = dict(zip(names, call.args, strict=False)) | call.kwargs
    draws = torch.Tag.nondeterministic_seeded in call.target.tags and (
        "dropout_p" not in names or given.get("dropout_p")
    )
    return bool(draws) or reads_memory(call) or call.target.name().startswith("aten::_assert")


def _values_around(node: Any) -> list[Any]:
    return list(pytree.tree_leaves([value_of(other) for other in (node, *node.all_input_nodes)]))


def devices_of(node: Any) -> set[str]:
    return {value.device.type for value in _values_around(node) if isinstance(value, torch.Tensor)}


def has_plain_values(node: Any) -> bool:
    """Whether its operands and results are of kinds that could cross to a runtime."""
    values = _values_around(node)
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    sizes = [
        value for value in values if isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
    ]
    is_plain = all(t.layout is torch.strided and t.dtype in _DTYPES for t in tensors)
    return is_plain and not any(map(free_unbacked_symbols, sizes))


def order_in_memory(tensor: Any) -> tuple[int, ...]:
    """The axes from the outermost in. Symbolic strides go by the values that they were traced with."""
    strides = [stride.node.hint if isinstance(stride, torch.SymInt) else stride for stride in tensor.stride()]
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def inverse(order: tuple[int, ...]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)

"""Activation checkpoints around layers that change state, such as BatchNorm.

Eager runs such a layer again in the backward pass, and so changes its state twice. AOTAutograd would change it once.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint, noop_context_fn


def _checkpoints_in(module: Any) -> list[Any]:
    return list(module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint))


def _storages(nodes: Collection[Any]) -> set[Any]:
    values = (node.meta.get("example_value") for node in nodes)
    return {StorageWeakRef(v.untyped_storage()) for v in values if torch.is_tensor(v) and v.layout is torch.strided}


def reads_any(module: Any, places: Collection[int]) -> bool:
    """Whether a checkpoint in Dynamo's graph is given one of those inputs, or a view of it."""
    placeholders = module.graph.find_nodes(op="placeholder")
    given = _storages([operand for node in _checkpoints_in(module) for operand in node.all_input_nodes])
    return bool(given) and not given.isdisjoint(_storages([placeholders[place] for place in places]))


def _eager_checkpoint(body: Any, *args: Any, **options: Any) -> Any:
    """Dynamo made the state an argument too, which autograd would save and then find changed."""
    places = [place for place, value in enumerate(args) if torch.is_tensor(value) and value.requires_grad]

    def call(*tensors: Any) -> Any:
        given = dict(zip(places, tensors, strict=True))
        return body(*(given.get(place, value) for place, value in enumerate(args)))

    options["context_fn"] = body.meta.get("_checkpoint_context_fn", noop_context_fn)
    return checkpoint(call, *(args[place] for place in places), **options)


def in_eager(module: Any) -> Any:
    """Dynamo's graph as a function that recomputes as eager does."""
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in _checkpoints_in(part):
                node.target = _eager_checkpoint
            part.recompile()
    return module.forward

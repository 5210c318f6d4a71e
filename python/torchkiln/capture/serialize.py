"""An `ExportedProgram` as JSON and borrowed weights, with no archive and no pickle in between."""

import itertools
import json
import math
import operator
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch

from torchkiln import _arrays, _core
from torchkiln._torch_internals import pytree, schema, serde
from torchkiln.capture.packed_weights import with_plain_weights
from torchkiln.capture.wrappers import WRAPPED
from torchkiln.errors import CaptureError

# Tracing records these on sizes, and the serialiser has yet to list them.
_ON_SIZES = {math.ceil, math.floor, round, operator.abs}


def _name_containers(spec: Any) -> None:
    """PyTorch serialises a container only if its class has been given a name."""
    if spec.is_leaf():
        return
    kind = spec.context if spec.type is pytree.namedtuple else spec.type
    if spec.type is pytree.namedtuple and kind not in pytree.SUPPORTED_SERIALIZED_TYPES:
        pytree._register_namedtuple(kind, serialized_type_name=f"{kind.__module__}.{kind.__qualname__}")
    for child in spec.children() if hasattr(spec, "children") else spec.children_specs:
        _name_containers(child)


def _fields(program: Any) -> dict[str, Any]:
    _name_containers(program.call_spec.in_spec)
    _name_containers(program.call_spec.out_spec)
    serializer = serde.GraphModuleSerializer(program.graph_signature, program.module_call_graph)
    with mock.patch.object(serde, "_SYM_OPS", serde._SYM_OPS | _ON_SIZES):
        graph_module = serializer.serialize(program.graph_module)
    serialized = schema.ExportedProgram(
        graph_module=graph_module,
        opset_version={},
        range_constraints=serde.serialize_range_constraints(program.range_constraints),
        schema_version=schema.SchemaVersion(*schema.SCHEMA_VERSION),
        guards_code=program._guards_code,
    )
    fields: dict[str, Any] = serde._dataclass_to_dict(serialized)
    return fields | {"kiln_least_sizes": getattr(program, "kiln_least_sizes", {})}


def serialize(
    name: str, main: Any, others: Sequence[Any] = (), first_paths: Sequence[Any] = (), initializes: bool = False
) -> _core.ExportedMethod:
    """A method is a program for each path through its branches on sizes. Its first call may have paths of its own."""
    weights: dict[tuple[str, str], Any] = {}
    prefixes = (f"{index}:" if index else "" for index in itertools.count())

    def path(program: Any) -> dict[str, Any]:
        fields, prefix = _fields(program), next(prefixes)
        plain = with_plain_weights(fields, {**program.state_dict, **program.constants})
        weights.update({(prefix, key.replace(f"{WRAPPED}.", "")): weight for key, weight in plain.items()})
        return fields | {"kiln_weight_prefix": prefix}

    def joined(first: Any, *rest: Any) -> dict[str, Any]:
        return path(first) | {"kiln_other_sizes": list(map(path, rest))}

    try:
        fields = joined(main, *others)
        if first_paths:
            fields["kiln_first_call"] = joined(*first_paths) | {"kiln_initializes": initializes}
    except (serde.SerializeError, NotImplementedError) as error:
        cause = error.__cause__ or error
        raise CaptureError(f"PyTorch cannot serialise the graph of {name}(): {str(cause).splitlines()[0]}") from error
    text = json.dumps(fields, cls=serde.EnumEncoder, allow_nan=False)
    exported = _core.ExportedMethod(name, text.replace(f"{WRAPPED}.", "").replace(f",{WRAPPED},", ",,"))
    for (prefix, key), weight in weights.items():
        if isinstance(weight, torch.Tensor):
            weight = torch.view_as_real(weight.detach().resolve_conj()) if weight.is_complex() else weight
            exported.borrow_weight(prefix + key, _arrays.view_of(weight, f"The weight '{key}'"))
    return exported

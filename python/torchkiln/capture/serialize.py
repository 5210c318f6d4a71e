"""An `ExportedProgram` as JSON and borrowed weights, with no archive and no pickle in between."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from torchkiln import _arrays, _core
from torchkiln._torch_internals import pytree, schema, serde
from torchkiln.capture.packed_weights import with_plain_weights
from torchkiln.capture.wrappers import WRAPPED
from torchkiln.errors import CaptureError


def _name_containers(spec: Any) -> None:
    """PyTorch serialises a container only if its class has been given a name."""
    if spec.is_leaf():
        return
    kind = spec.context if spec.type is pytree.namedtuple else spec.type
    if spec.type is pytree.namedtuple and kind not in pytree.SUPPORTED_SERIALIZED_TYPES:
        pytree._register_namedtuple(kind, serialized_type_name=f"{kind.__module__}.{kind.__qualname__}")
    for child in spec.children() if hasattr(spec, "children") else spec.children_specs:
        _name_containers(child)


def _json_and_weights(program: torch.export.ExportedProgram, least_sizes: Mapping[str, int]) -> tuple[str, Any]:
    _name_containers(program.call_spec.in_spec)
    _name_containers(program.call_spec.out_spec)
    serializer = serde.GraphModuleSerializer(program.graph_signature, program.module_call_graph)
    serialized = schema.ExportedProgram(
        graph_module=serializer.serialize(program.graph_module),
        opset_version={},
        range_constraints=serde.serialize_range_constraints(program.range_constraints),
        schema_version=schema.SchemaVersion(*schema.SCHEMA_VERSION),
        guards_code=program._guards_code,
    )
    fields = serde._dataclass_to_dict(serialized) | {"kiln_least_sizes": dict(least_sizes)}
    weights = with_plain_weights(fields, {**program.state_dict, **program.constants})
    text = json.dumps(fields, cls=serde.EnumEncoder, allow_nan=False)
    return text.replace(f"{WRAPPED}.", "").replace(f",{WRAPPED},", ",,"), weights


def serialize(
    name: str, program: torch.export.ExportedProgram, least_sizes: Mapping[str, int] | None = None
) -> _core.ExportedMethod:
    try:
        text, weights = _json_and_weights(program, least_sizes or {})
    except (serde.SerializeError, NotImplementedError) as error:
        cause = error.__cause__ or error
        raise CaptureError(f"PyTorch cannot serialise the graph of {name}(): {str(cause).splitlines()[0]}") from error
    exported = _core.ExportedMethod(name, text)
    for key, weight in weights.items():
        if isinstance(weight, torch.Tensor):
            key = key.replace(f"{WRAPPED}.", "")
            weight = torch.view_as_real(weight.detach().resolve_conj()) if weight.is_complex() else weight
            exported.borrow_weight(key, _arrays.view_of(weight, f"The weight '{key}'"))
    return exported

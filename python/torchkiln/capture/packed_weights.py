"""Puts plain tensors in the place of a serialised graph's tensor subclasses, which is how torchao holds weights."""

import functools
from typing import Any

import torch

from torchkiln._torch_internals import serde
from torchkiln.errors import UnsupportedError

Json = dict[str, Any]

_INNER = "torch.ops.export.access_subclass_inner_tensor.default"
_INT4_PRODUCT = "torch.ops.aten._weight_int4pack_mm_for_cpu.default"


def _is_wrapper(weight: Any) -> bool:
    return isinstance(weight, torch.Tensor) and hasattr(weight, "__tensor_flatten__")


def _name_of(argument: Json) -> str | None:
    name: str | None = argument.get("as_tensor", {}).get("name")
    return name


def _nibbles(packed: torch.Tensor) -> torch.Tensor:
    return torch.stack((packed & 15, packed >> 4), -1).flatten()


@functools.lru_cache(maxsize=4)
def _int4_places(rows: int, columns: int) -> torch.Tensor:
    """Where each packed number came from. That depends on the CPU, so PyTorch's packer is shown the places' digits."""
    places = torch.arange(rows * columns, dtype=torch.int32).view(rows, columns)
    found = torch.zeros(rows * columns, dtype=torch.int32)
    for shift in range(0, (rows * columns).bit_length(), 4):
        found |= _nibbles(torch.ops.aten._convert_weight_to_int4pack_for_cpu(places >> shift & 15, 1)).int() << shift
    return found


def _as_kilns_int4(packed: torch.Tensor) -> torch.Tensor:
    numbers = torch.empty(2 * packed.numel(), dtype=torch.uint8)
    numbers[_int4_places(packed.shape[0], 2 * packed.shape[1])] = _nibbles(packed) ^ 8
    return (numbers[0::2] | numbers[1::2] << 4).view(packed.shape)


class _Unwrapper:
    def __init__(self, module: Json, weights: dict[str, Any]) -> None:
        self._graph, self._specs, self._weights = module["graph"], module["signature"]["input_specs"], weights
        # Of the weights, by their names in the graph.
        self._keys = {
            content["arg"]["name"]: content[f"{kind}_name"]
            for spec in self._specs
            for kind, content in spec.items()
            if kind in ("parameter", "buffer", "tensor_constant")
        }

    def _weight(self, argument: Json) -> Any:
        return self._weights.get(self._keys.get(_name_of(argument), ""))

    def _add(self, name: str, key: str, weight: torch.Tensor) -> Json:
        self._keys[name], self._weights[key] = key, weight
        self._graph["tensor_values"][name] = serde._dataclass_to_dict(serde.serialize_tensor_meta(weight))
        self._graph["inputs"].append({"as_tensor": {"name": name}})
        self._specs.append({"buffer": {"arg": {"name": name}, "buffer_name": key, "persistent": False}})
        return {"as_tensor": {"name": name}}

    def _dequantized(self, node: Json, name: str) -> Json:
        """torchao leaves it to the dispatcher to widen an int8 table, which the trace does not record."""
        key = self._keys[name]
        table, wide = self._weights[key], f"{name}:wide"
        parts = {"input": table.qdata, "scale": table.scale, "zero_point": table.zero_point}
        inputs = {role: self._add(f"{name}:{role}", f"{key}:{role}", t) for role, t in parts.items() if t is not None}
        inputs["block_size"] = {"as_ints": list(table.block_size)}
        self._graph["tensor_values"][wide] = self._graph["tensor_values"][name]
        node["inputs"][0]["arg"] = {"as_tensor": {"name": wide}}
        return node | {
            "target": "torch.ops.torchao.dequantize_affine.default",
            "inputs": [{"name": role, "arg": argument} for role, argument in inputs.items()],
            "outputs": [node["inputs"][0]["arg"]],
        }

    def _replaced(self, node: Json) -> list[Json]:
        arguments = [each["arg"] for each in node["inputs"]]
        if node["target"] == _INT4_PRODUCT and (packed := self._weight(arguments[1])) is not None:
            name = _name_of(arguments[1])
            node["inputs"][1]["arg"] = self._add(f"{name}:int4", f"{self._keys[name]}:int4", _as_kilns_int4(packed))
            return [node | {"target": "torch.ops.kiln.int4_mm.default"}]
        argument = next((each for each in arguments if _is_wrapper(self._weight(each))), None)
        if argument is None or node["target"].startswith("torch.ops.aten._assert_tensor_metadata"):
            return [node]
        name, weight = argument["as_tensor"]["name"], self._weight(argument)
        if node["target"] == _INNER:
            field = arguments[1]["as_string"]
            self._add(node["outputs"][0]["as_tensor"]["name"], f"{self._keys[name]}.{field}", getattr(weight, field))
            return []
        if node["target"] == "torch.ops.aten.embedding.default" and type(weight).__name__ == "Int8Tensor":
            return [self._dequantized(node, name), node]
        raise UnsupportedError(
            f"The weight '{self._keys[name]}' is a {type(weight).__name__}, and the trace does not show what "
            f"{node['target'].removeprefix('torch.ops.')} does with one. Leave that layer out when quantising."
        )

    def run(self) -> None:
        self._graph["nodes"] = [new for node in self._graph["nodes"] for new in self._replaced(node)]
        gone = {name for name, key in self._keys.items() if _is_wrapper(self._weights.get(key))}
        self._graph["inputs"] = [each for each in self._graph["inputs"] if _name_of(each) not in gone]
        self._specs[:] = [
            spec for spec in self._specs if next(iter(spec.values())).get("arg", {}).get("name") not in gone
        ]


def with_plain_weights(fields: Json, weights: dict[str, Any]) -> dict[str, Any]:
    """Changes the graph in `fields`, and returns the weights that it then reads."""
    weights = dict(weights)
    _Unwrapper(fields["graph_module"], weights).run()
    return {key: weight for key, weight in weights.items() if not _is_wrapper(weight)}

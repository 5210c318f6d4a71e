"""PyTorch's own decomposition of one call, for the importer, which asks only about operators that it lacks.

The call comes as a node of the export schema with descriptions in place of names. It is traced on fake tensors, and
nothing in it is evaluated as code: each distinct size expression just becomes a symbol of its own.
"""

import contextlib
import functools
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from torchkiln._torch_internals import (
    ConstantSource,
    FakeTensorMode,
    OpOverload,
    assume,
    decomposition_table,
    disable_current_modes,
    enable_python_dispatcher,
    pytree,
    serde,
    shape_config,
    tracing,
)
from torchkiln.capture import distributions, foreach

_ENUMS = {
    "as_scalar_type": serde._SERIALIZE_TO_TORCH_DTYPE,
    "as_memory_format": serde._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
    "as_layout": serde._SERIALIZE_TO_TORCH_LAYOUT,
}


class _FakeArguments:
    """Builds a call's arguments, and remembers which of the caller's sizes each symbol stands for."""

    def __init__(self, keeps_strides: bool) -> None:
        self.shapes = ShapeEnv(duck_shape=False)
        self.symbols: dict[str, Any] = {}
        self._keeps_strides = keeps_strides
        self._numbers: dict[str, Any] = {}

    def _number(self, given: dict[str, Any], is_size: bool = False) -> Any:
        if "as_expr" not in given:
            return given["as_int"]
        text, hint = given["as_expr"]["expr_str"], (given["as_expr"].get("hint") or {}).get("as_int")
        if text not in self._numbers:
            if hint is None:
                number = self.shapes.create_unbacked_symint()
            else:
                source = ConstantSource(f"size{len(self._numbers)}")
                symbol = self.shapes.create_symbol(
                    hint, source, DimDynamic.DYNAMIC, positive=is_size or None, do_not_specialize_zero_one=True
                )
                number = self.shapes.create_symintnode(symbol, hint=hint)
            self._numbers[text] = number
            self.symbols[str(number.node.expr)] = given
        if is_size and hint is None:
            assume(self._numbers[text] >= 0)
        return self._numbers[text]

    def _tensor(self, meta: dict[str, Any]) -> Any:
        sizes = [self._number(size, is_size=True) for size in meta["sizes"]]
        dtype = _ENUMS["as_scalar_type"][meta["dtype"]]
        if self._keeps_strides and all("as_int" in stride for stride in meta["strides"]):
            return torch.empty_strided(sizes, [stride["as_int"] for stride in meta["strides"]], dtype=dtype)
        return torch.empty(sizes, dtype=dtype)

    def value(self, argument: dict[str, Any]) -> Any:
        ((tag, content),) = argument.items()
        if tag in _ENUMS:
            return _ENUMS[tag][content]
        readers: dict[str, Callable[[Any], Any]] = {
            "tensor": self._tensor,
            "as_tensor": self.value,
            "as_optional_tensor": self.value,
            "as_sym_int": self._number,
            "as_none": lambda _: None,
            "as_device": lambda _: torch.device("cpu"),
            "as_complex": lambda parts: complex(float(parts["real"]), float(parts["imag"])),
            "as_float": float,
            "as_int": int,
            "as_bool": bool,
            "as_string": str,
        }
        return readers[tag](content) if tag in readers else [readers[tag[:-1]](item) for item in content]


@contextlib.contextmanager
def _own_tracing() -> Iterator[None]:
    """Keeps out whatever the caller is tracing, and the logs of a decomposition that fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            disable_current_modes(),
            tracing(None),
            torch.inference_mode(False),
            torch.autocast("cpu", enabled=False),
            shape_config.patch(backed_size_oblivious=True),
            enable_python_dispatcher(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _traced(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    leaves, spec = pytree.tree_flatten((args, kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor | torch.SymInt)]

    def flat(*given: Any) -> list[Any]:
        traced = dict(zip(places, given, strict=True))
        call = pytree.tree_unflatten([traced.get(i, leaf) for i, leaf in enumerate(leaves)], spec)
        results = function(*call[0], **call[1])
        if results is NotImplemented:
            raise NotImplementedError
        return list(pytree.tree_leaves(results))

    return make_fx(flat)(*(leaves[i] for i in places))


def _graph_and_constants(module: Any) -> dict[str, Any]:
    constants = {}
    for node in module.graph.find_nodes(op="get_attr"):
        node.op, node.meta["val"] = "placeholder", getattr(module, node.target)
        constants[node.name] = node.meta["val"].flatten().tolist()
    serializer = serde.GraphModuleSerializer(None, [])
    for node in module.graph.nodes:
        getattr(serializer, f"handle_{node.op}")(node)
    graph = serde._dataclass_to_dict(serializer.graph_state)
    graph["inputs"] = [item for item in graph["inputs"] if item.get("as_tensor", {}).get("name") not in constants]
    return {"graph": graph, "constants": serde._dataclass_to_dict(constants)}


@functools.lru_cache(maxsize=1024)
def _answer(call: str, function: Callable[..., Any], shares_storage: bool) -> str:
    fakes = _FakeArguments(keeps_strides=shares_storage)
    args, kwargs = [], {}
    with _own_tracing():
        with FakeTensorMode(shape_env=fakes.shapes, allow_non_fake_inputs=True, allow_fallback_kernels=False):
            for argument in json.loads(call)["inputs"]:
                if argument.get("kind") == serde.ArgumentKind.POSITIONAL:
                    args.append(fakes.value(argument["arg"]))
                else:
                    kwargs[argument["name"]] = fakes.value(argument["arg"])
            module = _traced(function, args, kwargs)
        if any(
            str(node.target) == json.loads(call)["target"].removeprefix("torch.ops.") for node in module.graph.nodes
        ):
            raise NotImplementedError  # it only calls the operator again
        answer = _graph_and_constants(module)
    guards = [{"as_expr": {"expr_str": serde._print_sympy(guard.expr)}} for guard in fakes.shapes.guards]
    answer |= {"symbols": fakes.symbols, "guards": guards, "shares_storage": shares_storage}
    return json.dumps(answer, cls=serde.EnumEncoder, allow_nan=False)


def _operator(target: str) -> Any:
    try:
        namespace, name, overload = target.removeprefix("torch.ops.").split(".")
        found = getattr(getattr(getattr(torch.ops, namespace), name), overload)
    except (ValueError, AttributeError, RuntimeError):
        return None
    return found if isinstance(found, OpOverload) else None


def _decompositions(operator: Any) -> Iterator[tuple[Callable[..., Any], bool]]:
    """Each, with whether its views and writes are the operator's own. Those of a composite always are."""
    declares_aliases = any(argument.alias_info for argument in operator._schema.arguments)
    if operator in distributions.DECOMPOSITIONS:
        yield distributions.DECOMPOSITIONS[operator], False
    if operator.name().startswith(foreach.PREFIX):
        yield foreach.one_by_one(operator), declares_aliases
    if operator._can_decompose():
        yield operator.decompose, True
    if operator in decomposition_table:
        yield decomposition_table[operator], declares_aliases
    if operator.namespace == "prims" and hasattr(operator, "impl_aten"):
        yield operator.impl_aten, declares_aliases


def decompose(call: str) -> str | None:
    operator = _operator(json.loads(call)["target"])
    for function, shares_storage in _decompositions(operator) if operator is not None else ():
        # Whatever stops one, the importer refuses the operator by name.
        with contextlib.suppress(Exception):
            return _answer(call, function, shares_storage)
    return None

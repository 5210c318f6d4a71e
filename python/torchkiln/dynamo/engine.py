"""A segment on Kiln's engine."""

import contextlib
import os
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as signature

from torchkiln import _cache, _core, _options
from torchkiln._stages import Stages, log
from torchkiln._torch_internals import pytree
from torchkiln.capture.serialize import serialize
from torchkiln.dynamo import nodes
from torchkiln.dynamo.segment import Order, Segment
from torchkiln.dynamo.variants import PreparedOnDemand, Run
from torchkiln.errors import CaptureError, Error, FileError, InputError, UnsupportedError
from torchkiln.program import Program


def _argument(node: Any) -> Any:
    kinds = {torch.SymBool: signature.SymBoolArgument, torch.SymFloat: signature.SymFloatArgument}
    usual = signature.TensorArgument if nodes.is_tensor(node) else signature.SymIntArgument
    return kinds.get(type(nodes.value_of(node)), usual)(node.name)


def _exported(segment: Segment, module: Any, weights: Mapping[int, Any]) -> _core.ExportedMethod:
    """Dresses the graph as an `ExportedProgram`, which saves tracing it once more."""
    placeholders, results = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args[0]
    inputs = [
        signature.InputSpec(signature.InputKind.BUFFER, _argument(node), node.name, persistent=True)
        if place in weights
        else signature.InputSpec(signature.InputKind.USER_INPUT, _argument(node), None)
        for place, node in enumerate(placeholders)
    ]
    outputs = [signature.OutputSpec(signature.OutputKind.USER_OUTPUT, _argument(node), None) for node in results]
    in_spec = pytree.tree_structure(((0,) * (len(inputs) - len(weights)), {}))
    call = ModuleCallSignature([], [], in_spec, pytree.tree_structure((0,) * len(outputs)))
    shapes = segment.example.fake_mode.shape_env
    program = types.SimpleNamespace(
        graph_module=module,
        graph_signature=signature.ExportGraphSignature(inputs, outputs),
        call_spec=call,
        module_call_graph=[ModuleCallEntry("", call)],
        range_constraints={symbol: shapes.var_to_range[symbol] for symbol in segment.symbols},
        _guards_code=[],  # Dynamo checks them
        state_dict={placeholders[place].name: weight for place, weight in weights.items()},
        constants={},
    )
    return serialize("forward", program)


def can_import(segment: Segment) -> bool:
    options = _options.compile_options(_options.run_options(1, True), Stages())
    options.on_stage = lambda stage, describe: None
    try:
        _core.Model.from_methods([_exported(segment, segment.as_module(()), {})], options)
    except Error:
        return False
    return True


def _order_of(value: Any) -> Order | None:
    if not isinstance(value, torch.Tensor) or value.is_contiguous():
        return None
    order = nodes.order_in_memory(value)
    return order if value.permute(order).is_contiguous() else None


class EngineSegment(PreparedOnDemand):
    """One program serves every size, and there is one for each way that the arguments lie in memory."""

    def kind_of(self, args: Sequence[Any]) -> tuple[Order | None, ...]:
        return tuple(_order_of(args[place]) for place in self.changing)

    def _compile(self, module: Any, weights: Mapping[int, Any]) -> Program:
        settings = self.settings
        run = _options.run_options(settings.thread_count, settings.winograd, settings.low_memory)
        options = _options.compile_options(run, Stages())
        # A custom operator's decomposition may have changed since.
        is_stable = all(getattr(node.target, "namespace", "aten") in ("aten", "prims") for node in module.graph.nodes)
        # Frozen weights would make the file as large as the model, and slower to check than to compile.
        if weights or not settings.cache or not is_stable:
            return Program(_core.compile([_exported(self.segment, module, weights)], options))
        values = [nodes.value_of(node) for node in module.graph.nodes]
        kinds = pytree.tree_map_only(torch.Tensor, lambda tensor: f"{tensor.dtype}{tensor.shape}", values)
        ranges = [self.segment.example.fake_mode.shape_env.var_to_range[symbol] for symbol in self.segment.symbols]
        path = _cache.folder("graphs") / f"{_cache.key_of(module.code, kinds, ranges)}.kiln"
        if path.exists():
            with contextlib.suppress(FileError):
                return Program(_core.compile_file(os.fspath(path), options))
        program = Program(_core.compile([_exported(self.segment, module, {})], options))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            program.save(path)
        except (OSError, FileError) as error:
            log.info("The compiled graph was not cached: %s", error)
        return program

    def _at_precision(self, program: Program, example: tuple[Any, ...]) -> Program:
        if self.settings.precision == "fp32":
            return program
        try:
            return program.with_precision(self.settings.precision, example=example)
        except InputError as error:  # a part of the model may well have no layers
            self.settings.warn_once(f"A part of the graph stays in float32. {error}")
            return program

    def prepare(self, args: Sequence[Any], kind: tuple[Order | None, ...]) -> Run:
        segment, orders = self.segment, dict(zip(self.changing, kind, strict=True))
        module = segment.as_module([orders.get(place) for place in range(len(args))])
        try:
            program = self._compile(module, {place: args[place] for place in self.frozen})
        except (UnsupportedError, CaptureError) as error:
            self.settings.leave_to_pytorch(f"a part of the graph ({error})")
            plain = segment.as_module()
            return lambda args: [
                result.contiguous() if isinstance(result, torch.Tensor) else result for result in plain(*args)
            ]

        def inputs_of(args: Sequence[Any]) -> tuple[Any, ...]:
            dense = [args[place].permute(order) if order else args[place] for place, order in orders.items()]
            return *dense, *(torch.empty(size, 0, dtype=torch.float32) for size in segment.sizes_in(args))

        method = self._at_precision(program, inputs_of(args)).method()
        return lambda args: method(*inputs_of(args))

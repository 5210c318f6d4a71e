"""PyTorch's own OpInfo samples as exported programs, each with what eager PyTorch makes of it."""

import dataclasses
import functools
import gc
import io
import random
from unittest import mock

import torch
from torch.utils import _pytree as pytree

UNINITIALISED = ("empty", "new_empty", "resize")


@dataclasses.dataclass
class Capture:
    """One sample. `archives` has its .pt2 file "as exported" and, if PyTorch can decompose it, "decomposed"."""

    index: int
    summary: str
    inputs: list = dataclasses.field(default_factory=list)
    results: list = dataclasses.field(default_factory=list)
    inputs_after: list = dataclasses.field(default_factory=list)
    gradients: dict | None = None
    has_loss: bool = False
    values_are_defined: bool = True
    archives: dict = dataclasses.field(default_factory=dict)
    is_core: bool = False


@functools.cache
def operators():
    from torch.testing._internal import common_methods_invocations as catalogue

    # This wrapper hides from the caller that an operator drew random numbers.
    catalogue.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    gc.freeze()  # or each collection would walk the whole catalogue
    return {info.full_name: info for info in catalogue.op_db}


class Call(torch.nn.Module):
    """The sample's call. A zero parameter is taken from each differentiable input, and so gets minus its gradient."""

    def __init__(self, info, sample):
        super().__init__()
        self.function = [info.op]
        leaves, self.spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs), is_leaf=is_size)
        self.fixed = [None if torch.is_tensor(leaf) else leaf for leaf in leaves]
        self.places = [i for i, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
        self.examples = [[leaves[i].detach().contiguous() for i in self.places]]
        self.offsets = torch.nn.ParameterDict(
            {
                str(i): torch.zeros(leaves[i].shape, dtype=leaves[i].dtype)
                for i in self.places
                if leaves[i].requires_grad
            }
        )
        self.weighted = []

    def inputs(self):
        return [example.clone() for example in self.examples[0]]

    def weigh(self, results):
        self.weighted = [i for i, result in enumerate(results) if getattr(result, "requires_grad", False)]
        for i in self.weighted:
            self.register_buffer(f"weights{i}", torch.randn(results[i].shape).to(results[i].dtype))

    def forward(self, *tensors):
        leaves = list(self.fixed)
        for i, tensor in zip(self.places, tensors, strict=True):
            leaves[i] = tensor - self.offsets[str(i)] if str(i) in self.offsets else tensor
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        results = [as_real(result) for result in pytree.tree_leaves(self.function[0](*args, **kwargs))]
        terms = [(results[i] * getattr(self, f"weights{i}")).sum() for i in self.weighted]
        return [sum(terms[1:], terms[0]), *results] if terms else results


def is_size(value):
    return isinstance(value, torch.Size)


def as_real(result):
    return torch.view_as_real(result.resolve_conj()) if torch.is_tensor(result) and result.is_complex() else result


def is_core(program):
    """Whether the graph holds only Core ATen, besides the arithmetic on sizes and the checks that export adds."""
    targets = [node.target for node in program.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    added = ("aten::_assert", "aten::sym_")
    return all(torch.Tag.core in target.tags or target.name().startswith(added) for target in targets)


def archive(program):
    program.example_inputs = None
    file = io.BytesIO()
    torch.export.save(program, file)
    return file.getvalue()


@functools.cache
def core_decompositions():
    """PyTorch's default table less the composites, which decompose unasked, and the composites that need telling."""
    table = torch._decomp._core_aten_decompositions_post_autograd()
    composites = torch._export.utils._collect_all_valid_cia_ops()
    return table, composites & {*table, *torch.export.decomp_utils.PRESERVED_ATEN_CIA_OPS}


def decompose(program):
    """`program.run_decompositions()`, which would spend most of its time re-registering every composite."""
    table, composites = core_decompositions()
    with mock.patch("torch.export.exported_program._collect_all_valid_cia_ops", lambda: set(composites)):
        return program.run_decompositions(dict(table))


def run_eagerly(call, capture):
    generator = torch.get_rng_state()
    results = call(*call.inputs())
    capture.values_are_defined &= torch.equal(generator, torch.get_rng_state())
    call.weigh(results)
    capture.inputs, capture.inputs_after, capture.has_loss = call.inputs(), call.inputs(), bool(call.weighted)
    results = call(*capture.inputs_after)
    capture.results = [y.detach().clone() if torch.is_tensor(y) else y for y in results[capture.has_loss :]]
    if capture.has_loss:
        try:
            results[0].backward()
        except RuntimeError:  # PyTorch has no gradient for this call either
            return
        capture.gradients = {name: parameter.grad for name, parameter in call.named_parameters()}


def capture_sample(info, sample, index, dynamic, decomposes):
    capture = Capture(index, sample.summary(), values_are_defined=not info.name.startswith(UNINITIALISED))
    try:
        call = Call(info, sample)
        run_eagerly(call, capture)
        shapes = {"tensors": tuple([torch.export.Dim.AUTO] * x.dim() for x in call.inputs())} if dynamic else None
        program = torch.export.export(call, tuple(call.inputs()), dynamic_shapes=shapes, strict=False)
        capture.archives["as exported"] = archive(program)
        if decomposes:
            decomposed = decompose(program)
            capture.archives["decomposed"] = archive(decomposed)
            capture.is_core = is_core(decomposed)
    except Exception:  # PyTorch itself cannot, and the archives say how far it got
        pass
    return capture


def capture_operator(name, dtype, count, seed, dynamic=False, only=None, decomposes=True):
    """At most `count` of the operator's samples, chosen by `seed` or else `only` that one, and how many it has."""
    info = operators()[name]
    if not info.supports_dtype(dtype, "cpu"):
        return [], 0
    torch.manual_seed(seed)
    differentiable = (
        info.supports_autograd and dtype.is_floating_point and not dynamic
    )  # parameters would fix the sizes
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=differentiable))
    order = random.Random(f"{seed} {name}").sample(range(len(samples)), len(samples)) if only is None else [only]
    captures = [capture_sample(info, samples[index], index, dynamic, decomposes) for index in sorted(order[:count])]
    return captures, len(samples)

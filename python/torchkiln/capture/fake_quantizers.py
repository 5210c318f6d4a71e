"""The modules and functions of quantisation-aware training, in forms that can be traced.

PyTorch's and torchao's fake quantisers are twins with no common base, so they are known by their attributes.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from torchkiln._torch_internals import DispatchKey
from torchkiln.capture.dynamic import Call
from torchkiln.capture.recorder import Recorder, preserving
from torchkiln.errors import CaptureError

aten = torch.ops.aten
_OBSERVING = ("observer_enabled", "static_enabled")
_RANGE_OBSERVERS = {f"{a}{b}MinMaxObserver" for a in ("", "MovingAverage") for b in ("", "PerChannel")}
_WITHOUT_SHAPE_RULES = (
    "fake_quantize_per_tensor_affine_cachemask",
    "fake_quantize_per_channel_affine_cachemask",
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
    "_fake_quantize_learnable_per_tensor_affine",
    "_fake_quantize_learnable_per_channel_affine",
)
_TORCHAO = "torchao.quantization.quant_primitives"


def _quantizers(model: Any) -> dict[str, Any]:
    needed = ("fake_quant_enabled", "activation_post_process", "scale", "zero_point")
    return {name: m for name, m in model.named_modules() if all(hasattr(m, each) for each in needed)}


def _is_fused(quantizer: Any) -> bool:
    return any(kind.__name__ == "FusedMovingAvgObsFakeQuantize" for kind in type(quantizer).__mro__)


def _observes(quantizer: Any) -> bool:
    return bool(getattr(quantizer, _OBSERVING[hasattr(quantizer, "static_enabled")])[0])


def _with_fixed_switches(quantizer: Any, observes: bool, changes_nothing: bool) -> Any:
    """Patches `forward`, which would otherwise branch on the contents of buffers."""
    switches = dict.fromkeys(_OBSERVING, observes) | {"fake_quant_enabled": bool(quantizer.fake_quant_enabled[0])}
    is_fused = _is_fused(quantizer)

    def forward(x: torch.Tensor) -> Any:
        fixed: dict[str, Any] = {name: torch.full((1,), int(on)) if is_fused else [on] for name, on in switches.items()}
        if changes_nothing:
            fixed |= {"scale": quantizer.scale.clone(), "zero_point": quantizer.zero_point.clone()}
        with mock.patch.dict(vars(quantizer), fixed):
            return type(quantizer).forward(quantizer, x)

    return mock.patch.object(quantizer, "forward", forward)


def _observe(observer: Any, x: torch.Tensor) -> torch.Tensor:
    axis, rate = getattr(observer, "ch_axis", None), getattr(observer, "averaging_constant", None)
    rows = x.detach().reshape(1, -1) if axis is None else x.detach().unsqueeze(-1).movedim(axis % x.dim(), 0).flatten(1)
    for old, seen, keep in (observer.min_val, rows.amin(1), torch.min), (observer.max_val, rows.amax(1), torch.max):
        new = seen.reshape(old.shape).to(old.dtype)
        old.copy_(keep(old, new) if rate is None else torch.where(old.isinf(), new, old + rate * (new - old)))
    return x


@contextlib.contextmanager
def _without_branches(name: str, observer: Any) -> Iterator[None]:
    if type(observer).__name__ not in _RANGE_OBSERVERS:
        yield
        return
    if observer.min_val.numel() == 0:
        raise CaptureError(
            f"The observer of '{name}' has yet to learn its channels.\n  Fix: Call the model once first."
        )

    def parameters() -> Any:
        return observer._calculate_qparams(observer.min_val.reshape(-1), observer.max_val.reshape(-1))

    library = sys.modules[observer._calculate_qparams.__module__]
    with (
        mock.patch.multiple(observer, forward=functools.partial(_observe, observer), calculate_qparams=parameters),
        mock.patch.object(library, "check_min_max_valid", lambda *_: True),
    ):
        yield


def _with_gradient_of(carrier: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    result = carrier.clone()
    result.detach().copy_(value.detach())
    return result


@contextlib.contextmanager
def _torchao_with_integers(library: Any) -> Iterator[None]:
    """Its fake quantisation is float arithmetic, which still gives the gradient. The value comes from real integers."""
    in_floats = library._do_fake_quantize_affine

    def fake_quantize(x: Any, blocks: Any, scale: Any, zero: Any, kind: Any, *rest: Any, **options: Any) -> Any:
        numbers, reals = in_floats(x, blocks, scale, zero, kind, *rest, **options)
        if options or len(rest) < 3 or rest[2].name != "INT" or zero is None or zero.is_floating_point():
            return numbers, reals
        low, high = library._get_and_check_qmin_qmax(kind, *rest[:2])
        dtype = torch.int8 if low < 0 else torch.uint8
        if low < torch.iinfo(dtype).min or high > torch.iinfo(dtype).max:
            return numbers, reals
        grid = (list(blocks), scale.detach(), zero, dtype, low, high)
        whole = torch.ops.torchao.quantize_affine(x.detach(), *grid)
        return numbers, _with_gradient_of(reals, torch.ops.torchao.dequantize_affine(whole, *grid, x.dtype))

    with (
        mock.patch.object(library._Round, "apply", lambda x: _with_gradient_of(x, x.round())),
        mock.patch.object(library, "_do_fake_quantize_affine", fake_quantize),
    ):
        yield


@contextlib.contextmanager
def _with_dynamic_shapes() -> Iterator[None]:
    """Without a rule for their results' shapes, a trace runs these operators for real, which needs fixed sizes."""

    def with_mask(x: torch.Tensor, *_: Any) -> Any:
        return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)

    library = torch.library.Library("aten", "IMPL", "Meta")
    try:
        for name in _WITHOUT_SHAPE_RULES:
            if not getattr(aten, name).default.has_kernel_for_dispatch_key(DispatchKey.Meta):
                library.impl(name, with_mask if "cachemask" in name else lambda x, *_: torch.empty_like(x))
        yield
    finally:
        library._destroy()


@contextlib.contextmanager
def traceable_fake_quantizers(model: Any) -> Iterator[None]:
    with _with_dynamic_shapes(), contextlib.ExitStack() as undo:
        if _TORCHAO in sys.modules:
            undo.enter_context(_torchao_with_integers(sys.modules[_TORCHAO]))
        for name, quantizer in _quantizers(model).items():
            observes, is_fused = _observes(quantizer), _is_fused(quantizer)
            if "forward" in vars(quantizer) or (is_fused and observes):
                continue
            undo.enter_context(_with_fixed_switches(quantizer, observes, changes_nothing=is_fused))
            if observes:
                undo.enter_context(_without_branches(name, quantizer.activation_post_process))
        yield


class _Evaluating(torch.overrides.TorchFunctionMode):
    """What PT2E's `move_exported_model_to_eval` makes of a graph's operators."""

    def __init__(self, graph: Any) -> None:
        super().__init__()
        self._counters = {id(b) for name, b in graph.named_buffers() if name.endswith("num_batches_tracked")}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is aten.add_.Tensor and id(args[0]) in self._counters:
            return args[0]
        if function is aten.batch_norm.default and args[3] is not None:
            args = (*args[:5], False, *args[6:])
        if getattr(function, "overloadpacket", None) in (aten.dropout, aten.dropout_, aten.feature_dropout):
            args = (*args[:2], False)
        return function(*args, **(kwargs or {}))


def _evaluate(graph: Any, *args: Any, **kwargs: Any) -> Any:
    with _Evaluating(graph):
        return type(graph).forward(graph, *args, **kwargs)


@contextlib.contextmanager
def ranges_fixed(model: Any) -> Iterator[None]:
    """For evaluation: observers stop, as they do on conversion, and a graph that PT2E prepared can take `eval()`."""
    with contextlib.ExitStack() as undo:
        for quantizer in _quantizers(model).values():
            undo.enter_context(_with_fixed_switches(quantizer, observes=False, changes_nothing=True))
        for graph in model.modules():
            if isinstance(graph, torch.fx.GraphModule) and "train" in vars(graph) and _quantizers(graph):
                forward = functools.wraps(graph.forward)(functools.partial(_evaluate, graph))
                train = functools.partial(torch.nn.Module.train, graph)
                undo.enter_context(
                    mock.patch.dict(vars(graph), forward=forward, train=train, eval=lambda t=train: t(False))
                )
        yield


def size_observers(model: Any, call: Call) -> None:
    """Gives fused observers the empty range for each channel that their first call would."""
    quantizers = _quantizers(model).values()
    new = [
        q for q in quantizers if _is_fused(q) and q.is_per_channel and q.activation_post_process.min_val.numel() == 0
    ]
    if not new:
        return
    channels: dict[Any, int] = {}

    def note(quantizer: Any, x: torch.Tensor) -> torch.Tensor:
        if quantizer in new:
            channels[quantizer] = x.shape[quantizer.ch_axis]
        return x

    with contextlib.ExitStack() as undo:
        for quantizer in quantizers:
            undo.enter_context(mock.patch.object(quantizer, "forward", functools.partial(note, quantizer)))
        recorder = Recorder()
        with preserving([model], recorder), recorder, torch.no_grad():
            model(*call[0], **call[1])
            counts = list(channels.items())  # before `preserving` empties it
    for quantizer, count in counts:
        observer = quantizer.activation_post_process
        observer.min_val, observer.max_val = torch.full((count,), torch.inf), torch.full((count,), -torch.inf)
        quantizer.scale, quantizer.zero_point = torch.ones(count), quantizer.zero_point.new_zeros(count)

"""PyTorch's private names, which any release may change, and what its releases do differently.

Only back ends that drive a private runtime have more such names.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

try:
    from torch import _assert_async as assert_async
    from torch import _check as assume
    from torch._C import DisableTorchFunction, DispatchKey, TensorBase
    from torch._C import _are_functorch_transforms_active as are_transforms_active
    from torch._C import _AutoDispatchBelowADInplaceOrView as WithoutAutograd
    from torch._C import _dispatch_tls_is_dispatch_key_excluded as is_key_excluded
    from torch._C import _has_storage as has_storage
    from torch._C import _set_grad_enabled as set_grad_enabled
    from torch._C._autograd import _top_saved_tensors_default_hooks as saved_tensor_hooks
    from torch._decomp import decomposition_table, get_decompositions
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.convert_frame import compile_lock
    from torch._dynamo.source import ConstantSource
    from torch._export.serde import schema
    from torch._export.serde import serialize as serde
    from torch._functorch._aot_autograd.descriptors import PlainAOTInput
    from torch._guards import TracingContext, tracing
    from torch._higher_order_ops.scan import scan_op
    from torch._library.fake_impl import FakeImplCtx
    from torch._ops import OpOverload
    from torch._subclasses.fake_impls import op_implementations_dict as fake_kernels
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake, unset_fake_temporarily
    from torch.autograd import forward_ad
    from torch.fx.experimental import _config as shape_config
    from torch.fx.experimental.proxy_tensor import (
        _temp_remove_pre_dispatch_torch_function_mode as without_pre_dispatch_functions,
    )
    from torch.fx.experimental.symbolic_shapes import ShapeGuardPythonPrinter
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
    from torch.nn.modules.module import _global_buffer_registration_hooks as buffer_registration_hooks
    from torch.utils import _pytree as pytree
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
    from torch.utils._python_dispatch import _pop_mode_temporarily as pop_mode_temporarily
    from torch.utils.checkpoint import _checkpoint_hook as CheckpointHook
except ImportError as error:
    raise ImportError(
        f"Kiln works with PyTorch 2.11 to 2.16, but this is {torch.__version__}, which has changed: {error}"
    ) from error

__all__ = [
    "BatchNorm",
    "CheckpointHook",
    "ConstantSource",
    "DisableTorchFunction",
    "DispatchKey",
    "FakeImplCtx",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "PlainAOTInput",
    "ShapeGuardPythonPrinter",
    "TensorBase",
    "TorchDispatchMode",
    "TracingContext",
    "WithoutAutograd",
    "aot_autograd",
    "are_transforms_active",
    "as_in_the_newest_release",
    "assert_async",
    "assume",
    "buffer_registration_hooks",
    "compile_lock",
    "decomposition_table",
    "disable_current_modes",
    "enable_python_dispatcher",
    "get_decompositions",
    "has_storage",
    "is_dual_level_open",
    "is_fake",
    "is_key_excluded",
    "pop_mode_temporarily",
    "pytree",
    "saved_tensor_hooks",
    "scan_op",
    "schema",
    "serde",
    "set_grad_enabled",
    "shape_config",
    "tracing",
    "unset_fake_temporarily",
    "without_pre_dispatch_functions",
]


def is_dual_level_open() -> bool:
    return bool(forward_ad._current_level >= 0)


def _comparing_strides_as_tuples() -> contextlib.AbstractContextManager[Any]:
    """The fake kernel gets the asserted strides as a list, which never equals a tensor's tuple."""
    operator = torch.ops.aten._assert_tensor_metadata.default
    kernel = fake_kernels[operator]

    def with_tuples(*args: Any, **kwargs: Any) -> Any:
        return kernel(*(tuple(value) if isinstance(value, list) else value for value in args), **kwargs)

    return mock.patch.dict(fake_kernels, {operator: with_tuples})


def _validating_distributions_in_the_graph() -> contextlib.AbstractContextManager[Any]:
    """A distribution branches on whether its arguments are valid, which a trace cannot know."""
    original = torch._is_all_true

    def is_all_true(valid: Any) -> Any:
        if not is_fake(valid) or sys._getframe(1).f_globals["__name__"] != "torch.distributions.distribution":
            return original(valid)
        assert_async(original(valid), "Expected a distribution's parameter or value to satisfy its constraint.")
        return True

    return mock.patch.object(torch, "_is_all_true", is_all_true)


@contextlib.contextmanager
def as_in_the_newest_release() -> Iterator[None]:
    """Has an older `torch.export` take what a newer one does."""
    with contextlib.ExitStack() as undo:
        if torch.__version__ < (2, 14):
            undo.enter_context(_comparing_strides_as_tuples())
        if torch.__version__ < (2, 15):
            undo.enter_context(_validating_distributions_in_the_graph())
        yield

"""The ways in which a replay runs PyTorch: as it is, and with rounding made better or worse."""

from typing import Any

import torch

from torchkiln._torch_internals import pytree
from torchkiln.capture.recorder import Recorder, flat, is_dense, written_by

aten = torch.ops.aten
_COSTLY = (aten.convolution, aten.mm, aten.addmm, aten.bmm, aten._scaled_dot_product_flash_attention_for_cpu)
_SUMMING = (
    *_COSTLY,
    *(aten.dot, aten.mv, aten.addmv, aten.baddbmm, aten.addbmm, aten.sum, aten.mean, aten.linalg_vector_norm),
    *(
        aten._softmax,
        aten._log_softmax,
        aten.native_layer_norm,
        aten.native_group_norm,
        aten._embedding_bag_forward_only,
    ),
    *(aten.avg_pool2d, aten.avg_pool3d, aten._adaptive_avg_pool2d, aten.index_add, aten.scatter_add),
)
_MOST_REMEMBERED_BYTES = 128 << 20
_ORDERING = (aten.sort, aten.topk, aten.kthvalue, aten.median, aten.nanmedian, aten.mode)
_EQUALITIES = (aten.eq, aten.ne)
_UP_TO_SIGNS = (aten._linalg_svd, aten._linalg_eigh, aten.linalg_eig, aten.linalg_qr)


class Remembering(Recorder):
    """Computes a product only once, so that a second call costs little."""

    def __init__(self) -> None:
        super().__init__()
        self._remembered: dict[int, Any] = {}
        self._bytes = 0

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], number: int) -> Any:
        if number in self._remembered:
            return self._remembered.pop(number)
        results = super().compute(op, args, kwargs, number)
        if op.overloadpacket in _COSTLY and not op._schema.is_mutable and self._bytes < _MOST_REMEMBERED_BYTES:
            self._bytes += sum(result.nbytes for result in flat([results]))
            self._remembered[number] = pytree.tree_map(torch.clone, results)
        return results


class Widening(Recorder):
    """Sums in float64. A long float32 sum of like terms drifts one way, which no random perturbation shows."""

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], number: int) -> Any:
        operands = list(flat((*args, *kwargs.values())))
        dtypes = {value.dtype for value in operands if _is_inexact(value)}
        has_own_dtype = any(isinstance(value, torch.dtype) for value in operands)
        if op.overloadpacket not in _SUMMING or op._schema.is_mutable or has_own_dtype or dtypes != {torch.float32}:
            return super().compute(op, args, kwargs, number)
        args, kwargs = pytree.tree_map_only(_is_inexact, torch.Tensor.double, (args, kwargs))
        return pytree.tree_map_only(_is_inexact, torch.Tensor.float, super().compute(op, args, kwargs, number))


class Perturbing(Recorder):
    """Moves each operand and result by `size` roundings, to show how far apart two right programs may be."""

    def __init__(self, size: float, seed: int) -> None:
        super().__init__()
        self._size = size
        self._generator = torch.Generator().manual_seed(seed)

    def _factors(self, tensor: torch.Tensor) -> torch.Tensor:
        # A 16-bit operator works in float32 and rounds once.
        epsilon = torch.finfo(tensor.dtype).eps / (8 if tensor.element_size() == 2 else 1)
        factors = torch.empty(tensor.shape, dtype=torch.promote_types(tensor.real.dtype, torch.float32))
        return factors.uniform_(-1, 1, generator=self._generator).mul_(self._size * epsilon).add_(1)

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], number: int) -> Any:
        written = written_by(op, args, kwargs)

        def moved(value: Any) -> Any:
            is_read = _is_inexact(value) and not any(value is tensor for tensor in written)
            return value.clone().mul_(self._factors(value)) if is_read else value

        results = super().compute(op, pytree.tree_map(moved, args), kwargs, number)
        for result in filter(_is_inexact, flat([results])):
            result.mul_(self._factors(result))
        return results

    def is_unspecified(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if op.overloadpacket in _ORDERING and not kwargs.get("stable"):
            # Other equal floats are moved apart.
            ties = args[0][(args[0] == 0) | ~args[0].isfinite()] if args[0].is_floating_point() else args[0]
            return bool(ties.unique().numel() < ties.numel())
        if op.overloadpacket in _EQUALITIES and _is_inexact(args[0]) and args[0].element_size() > 2:
            # No perturbation is likely to make them equal, but another program's rounding may.
            gap, rounding = args[0].add(args[1], alpha=-1).abs(), abs(self._size) * torch.finfo(args[0].dtype).eps
            return bool(((gap > 0) & (gap <= rounding * args[0].abs())).any())
        return op.overloadpacket in _UP_TO_SIGNS


def _is_inexact(value: Any) -> bool:
    return is_dense(value) and (value.is_floating_point() or value.is_complex()) and value.element_size() > 1

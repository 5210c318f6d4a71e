"""Stand-ins for the parts of torchvision's detectors that branch or loop in Python on the number of boxes."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from torchkiln._torch_internals import FakeImplCtx
from torchkiln.capture.patching import replaced

# Up to this many boxes torchvision moves each class along the diagonal, and beyond it takes the classes one by one.
_MOST_ON_DIAGONAL = 1000
_CLASSES_IN_A_ROW = 16


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Many boxes' classes are moved apart on a grid, which keeps them apart whatever their signs, and rounds less."""
    padded = torch.cat([boxes.flatten(), boxes.new_full((1,), -torch.inf)])
    top, bottom = padded.max(), padded.nan_to_num(neginf=0).min()
    classes = idxs.to(boxes.dtype)[:, None]
    row = (classes / _CLASSES_IN_A_ROW).floor()
    on_grid = torch.cat([classes - row * _CLASSES_IN_A_ROW, row] * 2, 1) * (top - bottom + 1)
    is_many = torch.scalar_tensor(boxes.shape[0], dtype=torch.int64) > _MOST_ON_DIAGONAL
    moved = boxes + torch.where(is_many, on_grid, classes * (top + 1))
    kept: Tensor = torch.ops.torchvision.nms(moved, scores, iou_threshold)
    return kept


def _decode(coder: Any, rel_codes: Tensor, boxes: Sequence[Tensor]) -> Any:
    joined = torch.cat(list(boxes))
    return coder.decode_single(rel_codes.flatten(1), joined).unflatten(1, (-1, 4))


def _resizing_weights(first: Tensor, last: Tensor, pixels: int, size: int) -> Tensor:
    """For each box and pixel, its shares of a mask's `size` cells when the mask is resized to fill the box."""
    extent, place = (last - first + 1).clamp(min=1)[:, None], torch.arange(pixels) - first[:, None]
    source = ((place + 0.5) * (size / extent) - 0.5).clamp(0, size - 1)
    shares = (1 - (source[..., None] - torch.arange(size)).abs()).clamp(min=0)
    return shares * ((place >= 0) & (place <= (last - first)[:, None]))[..., None]


def _paste_masks(masks: Tensor, boxes: Tensor, img_shape: tuple[int, int], padding: int = 1) -> Tensor:
    library = sys.modules["torchvision.models.detection.roi_heads"]
    masks, scale = library.expand_masks(masks, padding=padding)
    left, top, right, bottom = library.expand_boxes(boxes, scale).long().unbind(1)
    rows = _resizing_weights(top, bottom, img_shape[0], masks.shape[2]).to(masks.dtype)
    columns = _resizing_weights(left, right, img_shape[1], masks.shape[3]).to(masks.dtype)
    return torch.bmm(torch.bmm(rows, masks[:, 0]), columns.transpose(1, 2))[:, None]


def _length(value: Any) -> Any:
    """Python's own `len` would fix a size."""
    return value.shape[0] if isinstance(value, Tensor) else len(value)


@contextlib.contextmanager
def detector_stand_ins() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if (library := sys.modules.get("torchvision")) is not None:
            detection = library.models.detection
            undo.enter_context(replaced(library.ops.boxes.batched_nms, _batched_nms))
            undo.enter_context(replaced(detection._utils.BoxCoder.decode, _decode))
            undo.enter_context(replaced(detection.roi_heads.paste_masks_in_image, _paste_masks))
            undo.enter_context(mock.patch.object(library.ops.poolers, "len", _length, create=True))
            # By this method's old default, nms claims to keep two boxes or more.
            undo.enter_context(mock.patch.object(FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size))
        yield

"""Non-maximum suppression in ONNX."""

import pytest
import torch
import torchkiln
import torchvision
from helpers import Function
from torch.export import Dim


def suppression(threshold):
    return Function(lambda boxes, scores: torchvision.ops.nms(boxes, scores, threshold))


@pytest.mark.parametrize("threshold", [0.0, 1 / 3, 0.5, 2.0])
def test_the_boxes_that_stay_are_torchvisions(tmp_path, threshold):
    torch.manual_seed(0)
    model, count = suppression(threshold), Dim("count")
    corners = torch.randint(4, (200, 2)).float()
    # Whole numbers give equal scores, overlaps on the threshold, empty boxes and boxes with their corners swapped.
    boxes, scores = torch.cat([corners, corners + torch.randint(-1, 4, (200, 2))], 1), torch.randint(9, (200,)).float()
    boxes[3, 0], boxes[4, 2] = torch.nan, torch.inf
    shapes = (({0: count}, {0: count}),)
    run = torchkiln.export(model, (boxes, scores), tmp_path / "m.onnx", dynamic_shapes=shapes).load()
    for size in (200, 20, 1, 0):
        assert torch.equal(run(boxes[:size], scores[:size]), model(boxes[:size], scores[:size]))


@pytest.mark.parametrize(("dtype", "threshold"), [(torch.float64, 0.5), (torch.float32, -1.0)])
def test_what_onnx_cannot_compare_is_refused(tmp_path, dtype, threshold):
    example = torch.rand(5, 4, dtype=dtype), torch.rand(5, dtype=dtype)
    with pytest.raises(torchkiln.UnsupportedError, match="non_max_suppression"):
        torchkiln.export(suppression(threshold), example, tmp_path / "m.onnx")

"""torchvision's detectors with their post-processing, on small backbones."""

import collections

import pytest
import torch
import torchkiln
from helpers import Net, assert_same, check, check_training, each_of
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor
from torchvision.ops import DeformConv2d, MultiScaleRoIAlign, batched_nms, roi_align

WIDTH, CLASSES = 4, 3
PLAIN = {"image_mean": [0] * 3, "image_std": [1] * 3}
SIZED = {"min_size": 32, "max_size": 48, **PLAIN}


class Backbone(nn.Module):
    out_channels = WIDTH

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, WIDTH, 4, 4, bias=False), nn.Conv2d(WIDTH, WIDTH, 2, 2, bias=False)

    def forward(self, x):
        return collections.OrderedDict({"0": (fine := self.fine(x)), "1": self.coarse(fine)})


def anchors(ratios=(0.5, 1.0)):
    return AnchorGenerator(((8,), (16,)), (ratios,) * 2)


def ssd():
    backbone = Backbone()
    backbone.out_channels = [WIDTH] * 2
    return detection.ssd.SSD(
        backbone, DefaultBoxGenerator([[2], [2]]), (32, 32), CLASSES, score_thresh=0.4, topk_candidates=20, **PLAIN
    )


def retinanet():
    return detection.RetinaNet(
        Backbone(), CLASSES, anchor_generator=anchors(), score_thresh=0.51, topk_candidates=20, **SIZED
    )


def fcos():
    head = detection.fcos.FCOSHead(32, 1, CLASSES, num_convs=0)
    backbone = nn.Sequential(collections.OrderedDict(body=Backbone()))
    backbone.body.fine, backbone.body.coarse = nn.Conv2d(3, 32, 4, 4, bias=False), nn.Conv2d(32, 32, 2, 2, bias=False)
    backbone.out_channels = 32
    return detection.FCOS(backbone, CLASSES, anchor_generator=anchors((1.0,)), head=head, score_thresh=0.55, **SIZED)


def mask_rcnn():
    pool = MultiScaleRoIAlign(["0", "1"], 2, 2, canonical_scale=12, canonical_level=3)
    return detection.MaskRCNN(
        Backbone(),
        rpn_anchor_generator=anchors(),
        rpn_score_thresh=0.51,
        rpn_post_nms_top_n_test=20,
        box_roi_pool=pool,
        box_head=TwoMLPHead(WIDTH * 4, 8),
        box_predictor=FastRCNNPredictor(8, CLASSES),
        mask_roi_pool=pool,
        mask_head=nn.Conv2d(WIDTH, WIDTH, 3, padding=1),
        mask_predictor=MaskRCNNPredictor(WIDTH, 4, CLASSES),
        **SIZED,
    )


@pytest.mark.parametrize("build", each_of([ssd, retinanet, fcos, mask_rcnn], quick=[0]))
def test_a_detector_finds_what_pytorch_finds_and_nothing_in_a_blank_image(build):
    model = build().eval()
    for name, parameter in model.named_parameters():
        parameter.data.normal_(0, 0 if name.endswith("bias") else parameter[0].numel() ** -0.5)
    first, second = ([torch.randn(3, 30, 40), torch.randn(3, 24, 24)] for _ in range(2))
    second[0].zero_()
    program = torchkiln.compile(model, (first,))
    for images in (first, second, [second[0], second[1] * 0]):
        with torch.no_grad():
            expected = model(images)
        assert [len(each["boxes"]) > 0 for each in expected] == [bool(image.any()) for image in images]
        assert_same(program(images), expected, 1e-4)


@pytest.mark.slow
def test_pictures_may_change_their_size_if_the_detector_resizes_them_alike():
    options = {"dynamic_shapes": ([{1: torch.export.Dim.AUTO, 2: torch.export.Dim.AUTO}],), "tolerance": 1e-4}
    check(ssd().eval(), ([torch.randn(3, 30, 40)],), ([torch.randn(3, 34, 28)],), **options)
    program = check(retinanet().eval(), ([torch.randn(3, 30, 40)],), **options)
    with pytest.raises(torchkiln.InputError, match="Compile it with an example of this size"):
        program([torch.randn(3, 34, 28)])


@pytest.mark.slow
def test_the_advice_for_training_a_detector_works():
    model = ssd().train()
    batch = [torch.rand(3, 30, 40)], [{"boxes": torch.tensor([[2.0, 3, 20, 22]]), "labels": torch.tensor([1])}]
    with pytest.raises(torchkiln.CaptureError, match=r"installed library. torch.compile\(model, backend=.kiln.\)"):
        torchkiln.compile_training(model, batch)
    runs = (torch.compile(model, backend="kiln"), model)
    assert_same(*(torch.autograd.grad(sum(run(*batch).values()), model.backbone.fine.weight) for run in runs), 1e-4)


def test_suppression_by_class_of_few_boxes_and_of_many():
    def boxes(count):
        corners = torch.randint(-20, 20, (count, 2)).float()
        return (
            torch.cat([corners, corners + torch.randint(5, 15, (count, 2))], 1),
            torch.rand(count),
            torch.randint(40, (count,)),
        )

    count = {0: torch.export.Dim("count")}
    check(lambda *given: batched_nms(*given, 0.31), *map(boxes, (9, 0, 1, 900, 1200)), dynamic_shapes=((count,) * 3,))


def test_regions_and_deformable_convolutions_train():
    def step(self, x, boxes):
        y = self.deformable(x, self.offsets(x))
        return roi_align(y, boxes, 2, 0.9, 2).square().mean() + roi_align(y, boxes, (2, 3), aligned=True).sin().mean()

    model = Net(step, offsets=nn.Conv2d(2, 18, 3), deformable=DeformConv2d(2, 3, 3))
    boxes = torch.tensor([[0, 0.3, 1.2, 4.1, 5.5], [1, 1.4, 0.2, 3.3, 2.9], [1, 2.1, 2.2, 5.9, 4.4]])
    check_training(model, *((torch.randn(rows, 2, 8, 8), boxes) for rows in (2, 4)))

import pytest
import timm
import torch
import torchkiln
import transformers
from helpers import assert_same, check, each_model, zoo_model
from torch.export import Dim


@pytest.mark.parametrize("name", each_model(slow=("vgg16", "vit_b_16", "mobilenet_v2")))
def test_matches_eager_on_every_instruction_set_and_thread_count(name, tmp_path, monkeypatch):
    model, images = zoo_model(name), torch.randn(3, 3, 224, 224)
    with torch.no_grad():
        expected = model(images)
    assert expected.abs().max() > 0.01
    torchkiln.compile(model, (images[:1],), dynamic_shapes=({0: Dim("batch")},)).save(tmp_path / "model.kiln")
    for instruction_set in torchkiln.instruction_sets():
        monkeypatch.setenv("KILN_ISA", instruction_set)
        for threads in (1, 2, 3):
            program = torchkiln.load(tmp_path / "model.kiln", threads=threads)
            assert (program.instruction_set, program.threads) == (instruction_set, threads)
            assert_same(program(images[:1]), expected[:1], 1e-4)
            assert_same(program(images), expected, 1e-4)
    for options in ({"low_memory": True}, {"winograd": False}):
        assert_same(torchkiln.load(tmp_path / "model.kiln", **options)(images[:1]), expected[:1], 1e-4)
    assert all(step.kernel != "reference" for step in program.profile(images[:1]))
    (tmp_path / "model.kiln").unlink()


SLOW_AT_ANY_SIZE = [pytest.param(name, marks=pytest.mark.slow) for name in ("vgg16", "efficientnet_b0")]


@pytest.mark.parametrize("name", ["alexnet", "mobilenet_v2", "resnet18", *SLOW_AT_ANY_SIZE])
def test_takes_any_image_size_from_one_compile(name):
    shapes = ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},)
    calls = [(torch.randn(size),) for size in [(1, 3, 224, 224), (2, 3, 97, 131), (1, 3, 260, 129)]]
    check(zoo_model(name), *calls, tolerance=1e-4, dynamic_shapes=shapes)


@pytest.mark.parametrize("size", [(256, 256), (150, 210)])
def test_mobilevit_at_other_sizes(size):
    check(zoo_model("mobilevit_s"), (torch.randn(2, 3, *size),), tolerance=1e-4)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "google/vit-base-patch16-224"])
def test_pretrained_top_five_equal_pytorchs(name):
    if name.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    program = torchkiln.compile(f"hf:{name}")
    for _ in range(3):
        image = torch.nn.functional.interpolate(torch.randn(1, 3, 12, 12), size=224, mode="bicubic")
        ours, theirs = (getattr(result, "logits", result) for result in (program(image), model(image)))
        assert_same(ours, theirs, 1e-4)
        assert ours.topk(5).indices.tolist() == theirs.topk(5).indices.tolist()

"""Raw inputs come out as the model's own library gives them, and files are read as people save them."""

import argparse

import huggingface_hub
import numpy as np
import pytest
import soundfile
import timm
import torch
import torchkiln
import torchvision
import transformers
from helpers import assert_same, run_without_pytorch
from PIL import Image
from test_hub_configs import TEXTS, save_bert
from torchkiln import Dim, FileError, InputError, TensorSpec, UnsupportedError, models
from torchkiln.cli import main, program_cache
from torchkiln.data import conversion, image_probing, images, sound_formats, text, text_files
from torchkiln.data.preparation import TakesRawInputs
from torchkiln.models import formats, hub_inputs
from torchkiln.models.named import NamedModel

FREE = Dim("size", 1, None)


class Described(TakesRawInputs):
    """A program's metadata and inputs, without the time that compiling takes."""

    def __init__(self, metadata, **inputs):
        self.metadata, self.inputs = metadata, inputs

    def _inputs_to_prepare(self):
        return [TensorSpec(name, *kind) for name, kind in self.inputs.items()]


def assert_same_arguments(ours, theirs, tolerance=0):
    torch.testing.assert_close(ours, dict(theirs), rtol=0, atol=tolerance)


def photo(width=333, height=250):
    return Image.fromarray(np.random.default_rng(1).integers(0, 256, (50, 70, 3), np.uint8)).resize((width, height))


def from_transformers(kind, **fields):
    return hub_inputs._Pixels(getattr(transformers, f"{kind}ImageProcessor")(**fields), ["pixel_mask"])


def taking_pictures(processor, loader="transformers", **more):
    named = NamedModel("", None, preprocess=processor).keep_formats((3, 8, 8), loader)
    return Described(named.metadata, pixel_values=("float32", (FREE, 3, FREE, FREE)), **more)


PROCESSORS = {
    "blue first": lambda: from_transformers("MobileViT", size={"shortest_edge": 72}, crop_size=64),
    "squashed": lambda: from_transformers("ViT", size={"height": 48, "width": 80}),
    "crop_pct": lambda: from_transformers("ConvNext", size={"shortest_edge": 224}),
    "whole": lambda: from_transformers("Detr", size={"shortest_edge": 80, "longest_edge": 133}),
    "squashed and cropped": lambda: timm.data.create_transform(160, crop_pct=0.9, crop_mode="squash"),
    "timm": lambda: timm.data.create_transform(96, crop_pct=0.95, interpolation="bicubic"),
    "torchvision": lambda: torchvision.models.ResNet50_Weights.DEFAULT.transforms(),
    "as it is": lambda: torchvision.models.detection.FCOS_ResNet50_FPN_Weights.DEFAULT.transforms(),
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_pictures_come_out_as_the_processors_do(name):
    program = taking_pictures(processor := PROCESSORS[name]())
    for image in (photo(), photo(41, 203), photo(500, 97), photo(224, 227)):
        assert_same(program.prepare(image)["pixel_values"][0], processor(image), 1e-5)


def test_pictures_of_different_sizes_are_padded_and_masked():
    processor, pictures = PROCESSORS["whole"](), [photo(), photo(90, 200)]
    ours = taking_pictures(processor, pixel_mask=("int64", (FREE,) * 3)).prepare(pictures)
    assert_same_arguments(ours, processor.prepare(images=pictures, return_tensors="pt"), 1e-5)
    with pytest.raises(InputError, match="different sizes"):
        taking_pictures(processor).prepare(pictures)


def test_a_step_that_cannot_be_followed_is_refused_by_name():
    with pytest.raises(UnsupportedError, match=r"\(ResizeKeepRatio, CenterCropOrPad\)"):
        taking_pictures(timm.data.create_transform(64, crop_mode="border")).prepare(photo())
    with pytest.raises(UnsupportedError, match=r"DonutImageProcessor.*do_thumbnail"):
        taking_pictures(from_transformers("Donut", size={"height": 64, "width": 48})).prepare(photo())
    with pytest.raises(UnsupportedError, match="vary in size"):
        image_probing.format_to_train((3, 64, 64), PROCESSORS["whole"]())(photo())
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=0, hidden_size=12, vocab_size=8))
    with pytest.raises(UnsupportedError, match="ByT5Tokenizer"):
        Described(formats.metadata_of(model, None, transformers.ByT5Tokenizer()), input_ids=("int64", ())).prepare("a")


def test_picture_files_are_read_as_each_librarys_loader_reads_them(tmp_path):
    turned, image = Image.Exif(), photo(30, 20)
    turned[0x0112] = 6
    image.save(tmp_path / "turned.JPG", exif=turned)
    image.convert("CMYK").save(tmp_path / "cmyk.jpeg")
    image.convert("P").save(tmp_path / "palette.png", transparency=3)
    Image.merge("RGBA", [*image.split(), image.convert("L")]).save(tmp_path / "alpha.png")
    Image.fromarray(np.asarray(image)[..., 0].astype(np.uint16) * 3).save(tmp_path / "deep.png")
    loaders = {
        "transformers": transformers.image_utils.load_image,
        "torchvision": torchvision.datasets.folder.pil_loader,
    }
    for path in tmp_path.iterdir():
        for name, load in loaders.items():
            for source in (path, Image.open(path)):
                np.testing.assert_array_equal(images.open_image(source, name), load(str(path)))
    for pixels in (np.asarray(image), torchvision.transforms.functional.pil_to_tensor(image)):
        np.testing.assert_array_equal(images.open_image(pixels), image)
    with pytest.raises(InputError, match="must be uint8"):
        images.open_image(np.zeros((20, 30, 3)))


def test_a_saved_classifier_labels_a_jpeg_without_pytorch(tmp_path, capsys):
    model, folder, saved = (
        timm.create_model("test_resnet", num_classes=3).eval(),
        tmp_path / "photos",
        tmp_path / "m.kiln",
    )
    labels = ["ash", "birch", "cedar"]
    timm.models._hub.save_for_hf(model, tmp_path / "trees", {"label_names": labels}, safe_serialization=True)
    (folder / "more").mkdir(parents=True)
    (folder / "notes.txt").write_text("Not a picture.")
    paths = [folder / "a.JPG", folder / "more" / "b.jpeg"]
    for path, image in zip(paths, (photo(), photo(90, 200)), strict=True):
        image.save(path)
    assert main(["compile", f"hf:{tmp_path / 'trees'}", "-o", str(saved)]) == 0
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(torch.stack([transform(Image.open(path)) for path in paths])).detach()
    code = (
        "program = torchkiln.load(sys.argv[1]); scores = program(**program.prepare(sys.argv[2]))[0]\n"
        "print(program.labels[scores.argmax()], *scores)"
    )
    label, *scores = run_without_pytorch(code, saved, paths[0]).split()
    assert label == labels[expected[0].argmax()]
    assert_same(torch.tensor(list(map(float, scores))), expected[0], 1e-4)

    assert main(["run", str(saved), "--input", *map(str, paths), "--output", str(tmp_path / "y.npy")]) == 0
    assert_same(torch.from_numpy(np.load(tmp_path / "y.npy")), expected, 1e-4)
    assert (
        f"{paths[1]}\n  {expected[1].softmax(0).max():6.1%}  {labels[expected[1].argmax()]}" in capsys.readouterr().out
    )
    with pytest.raises(InputError, match="dynamic_shapes"):
        (program := torchkiln.load(saved)).prepare(paths)
    by_hand = program.with_precision("int8", [program.prepare(path) for path in paths]).precision_report
    assert program.with_precision("int8", folder).precision_report == by_hand
    np.save(tmp_path / "hwc.npy", np.asarray(photo(160, 160)))
    assert main(["run", str(saved), "--input", str(tmp_path / "hwc.npy")]) == 1 and "HWC" in capsys.readouterr().err


def test_texts_and_pairs_are_the_tokenizers(tmp_path):
    tokenizer = save_bert(tmp_path)[1]
    kind = ("int64", (FREE, Dim("length", 1, 24)))
    program = Described(text.as_metadata(tokenizer), input_ids=kind, attention_mask=kind, token_type_ids=kind)

    def theirs(*texts, **options):
        return tokenizer(*texts, return_tensors="pt", **{"padding": True} | options)

    assert_same_arguments(program.prepare(TEXTS[1]), theirs(TEXTS[1]))
    assert_same_arguments(program.prepare(TEXTS), theirs(TEXTS))
    assert_same_arguments(program.prepare(*TEXTS), theirs(*TEXTS))
    assert_same_arguments(
        program.prepare([tuple(TEXTS), ("hot", "clay")]), theirs([TEXTS[0], "hot"], [TEXTS[1], "clay"])
    )
    long = " ".join(TEXTS * 9)
    assert_same_arguments(
        program.prepare(long, long, truncate=True), theirs(long, long, truncation=True, max_length=24)
    )
    fixed = Described(program.metadata, input_ids=("int64", (2, 20)), attention_mask=("int64", (2, 20)))
    assert_same_arguments(
        fixed.prepare(TEXTS), theirs(TEXTS, padding="max_length", max_length=20, return_token_type_ids=False)
    )
    refusals = {"at most 24": long, "ambiguous": tuple(TEXTS), "is empty": [], "takes a text": tmp_path}
    for complaint, data in refusals.items():
        with pytest.raises(InputError, match=complaint):
            program.prepare(data)
    with pytest.raises(InputError, match="no attention_mask"):
        Described(program.metadata, input_ids=kind).prepare(TEXTS)


@pytest.mark.parametrize("kind", ["Whisper", "Wav2Vec2"])
def test_sound_is_the_feature_extractors(kind, tmp_path):
    fields = {"chunk_length": 1} if kind == "Whisper" else {"return_attention_mask": True}
    extractor = getattr(transformers, f"{kind}FeatureExtractor")(**fields)
    inputs = {name: ("float32" if "input" in name else "int32", ()) for name in extractor.model_input_names}
    program = Described(sound_formats.as_metadata(sound_formats.of_extractor(extractor)), **inputs)
    whole = np.random.default_rng(0).integers(-3000, 3000, 20_000, np.int16)
    sounds = [whole / np.float32(2**15), whole[:7000] / np.float32(2**15)]
    soundfile.write(tmp_path / "a.WAV", whole, 16_000)
    padding = {} if kind == "Whisper" else {"padding": True}
    expected = extractor(sounds, sampling_rate=16_000, return_tensors="pt", **padding)
    assert_same_arguments(program.prepare(sounds, sampling_rate=16_000), expected, 1e-4)
    first = {name: rows[:1] for name, rows in expected.items()}
    for same in (tmp_path / "a.WAV", (np.stack([whole] * 2, 1), 16_000), {"array": sounds[0], "sampling_rate": 16_000}):
        assert_same_arguments(program.prepare(same), first, 1e-4)
    with pytest.raises(InputError, match="needs its rate"):
        program.prepare(sounds[0])


@pytest.mark.parametrize(
    ("values", "given", "taken", "is_kept"),
    [
        ([0.1, np.inf, np.nan, 1e-60], "float64", "float32", True),
        ([-5, 7], "int32", "int64", True),
        ([3.0], "float64", "int64", True),
        ([1e39], "float64", "float32", False),
        ([1e-60], "float64", "float32", False),
        ([0.5], "float64", "int64", False),
        ([np.nan], "float32", "int64", False),
        ([2**24 + 1], "int64", "float32", False),
        ([2**31], "int64", "int32", False),
        ([2**63], "uint64", "int64", False),
        ([2], "int64", "bool", False),
    ],
)
def test_a_file_of_another_dtype_may_only_be_rounded(values, given, taken, is_kept):
    if is_kept:
        result = conversion.converted(np.array(values, given), "x", taken, ())
        np.testing.assert_array_equal(result, np.array(values, taken), strict=True)
    else:
        with pytest.raises(InputError, match=f"{taken}, which cannot hold"):
            conversion.converted(np.array(values, given), "x", taken, ())


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        *((content, "utf-8") for content in ("£", "¿Qué?", "naïve ½ ± µ", "Ã© is garbled", "# coding: cp1252\né")),
        *(('"™®©",✅', encoding) for encoding in ("utf-8-sig", "utf-16", "utf-32")),
        *((content, "cp1252") for content in ("café", "«\xa0Été\xa0» à Noël", "“Fine” for €5…")),
    ],
)
def test_text_keeps_its_characters(content, encoding, tmp_path):
    (tmp_path / "a.txt").write_bytes(content.encode(encoding))
    assert text_files.read_text(tmp_path / "a.txt") == content


def test_no_utf8_is_taken_for_a_code_page(tmp_path, caplog):
    generator = np.random.default_rng(0)
    for end in (0x80, 0x100, 0x500, 0xD800):
        for length in (1, 2, 5, 40, 4000) * 10:
            content = "".join(map(chr, generator.integers(0x0E, end, length)))
            (tmp_path / "a.txt").write_bytes(content.encode())
            assert text_files.read_text(tmp_path / "a.txt") == content
    assert not caplog.records


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("Это печь.", "cp1251"),
        ("Καλή ταινία", "cp1253"),
        ("To było dobre", "cp1250"),
        ("これはとても", "cp932"),
        ("窑炉很热", "gb18030"),
        ("영화는", "cp949"),
        ("Hot", "utf-16-le"),
    ],
)
def test_another_encoding_is_read_by_name_and_otherwise_refused(content, encoding, tmp_path, caplog):
    (tmp_path / "a.txt").write_bytes(content.encode(encoding))
    assert text_files.read_text(tmp_path / "a.txt", encoding) == content and not caplog.records
    with pytest.raises(FileError, match="--encoding"):
        text_files.read_text(tmp_path / "a.txt")


def test_utf8_with_a_stray_byte_is_refused(tmp_path):
    (tmp_path / "a.txt").write_bytes("café au lait\n".encode() + b"na\xefve")
    with pytest.raises(FileError, match="not UTF-8"):
        text_files.read_text(tmp_path / "a.txt")


def test_run_shows_the_label_of_each_token(tmp_path, capsys):
    model, tokenizer = save_bert(tmp_path, transformers.BertForTokenClassification, id2label=dict(enumerate("XYZ")))
    assert main(["run", f"hf:{tmp_path}", *(part for each in TEXTS for part in ("--text", each))]) == 0
    expected = []
    for each in TEXTS:
        batch = tokenizer(each, return_tensors="pt")
        tags = model(**batch).logits[0].argmax(-1)
        expected += [[token, "XYZ"[tag]] for token, tag in zip(batch.tokens(), tags, strict=True)]
    assert [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("  ")] == expected


def test_a_revision_chooses_every_file(tmp_path, monkeypatch):
    """In a hub's cache of two commits, with the hub itself switched off."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("KILN_CACHE", str(tmp_path / "kiln"))
    home, saved = tmp_path / "models--some--model", {}
    (home / "refs").mkdir(parents=True)
    for branch, commit, side in (("main", "a" * 40, "right"), ("v1", "b" * 40, "left")):
        (home / "refs" / branch).write_text(commit)
        kind = transformers.BertForSequenceClassification
        saved[branch] = save_bert(home / "snapshots" / commit, kind, side, id2label={0: "no", 1: branch})[0]
        (home / ".no_exist" / commit).mkdir(parents=True)
        for absent in ("modules.json", "special_tokens_map.json", "added_tokens.json"):
            (home / ".no_exist" / commit / absent).touch()
    for revision, branch in (("", "main"), ("@v1", "v1"), (f"@{'b' * 40}", "v1")):
        named = models.open_model(f"hf:some/model{revision}")
        assert (named.classes[1], named.tokenizer.padding_side == "left") == (branch, branch == "v1")
        assert torch.equal(named.module.classifier.weight, saved[branch].classifier.weight)
    with pytest.raises(FileError, match="some/model@v2"):
        models.open_model("hf:some/model@v2")

    def key(name):
        others = dict.fromkeys((*program_cache._CHOICES, "calibration", "shape", "dump"))
        return program_cache._path_for(argparse.Namespace(model=name, **others))

    before = key("hf:some/model@v1")
    (home / "refs" / "v1").write_text("a" * 40)
    assert len({before, key("hf:some/model@v1"), key("hf:some/model"), None}) == 4

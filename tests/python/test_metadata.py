"""Whatever a file's metadata holds, preparing an input gives a result or a clear error."""

import json

import numpy as np
import pytest
import torch
import torchkiln
import transformers
from test_hub_configs import save_bert
from test_prepare import FREE, Described, photo
from torchkiln import FileError, _metadata, defaults
from torchkiln.data import adapter_files, image_formats, labels, sound_formats, text

ODD_VALUES = [None, True, -1, 0, 3, 2**40, 2**70, 0.5, 1e300, float("nan"), "", "\ud800", [], [[]], [-1, 0], {"a": 1}]


def damaged_copies(value):
    """Each with one part replaced or left out. Of a long list or object, only the first parts."""
    yield from ODD_VALUES
    if isinstance(value, list):
        for index, item in enumerate(value[:2]):
            yield value[:index] + value[index + 1 :]
            yield from ([*value[:index], other, *value[index + 1 :]] for other in damaged_copies(item))
    elif isinstance(value, dict):
        for name in list(value)[:16]:
            yield {key: item for key, item in value.items() if key != name}
            yield from (value | {name: other} for other in damaged_copies(value[name]))


def pictures(folder):
    form = image_formats.ImageFormat((3, 8, 8), (0.5,) * 3, (0.2,) * 3, (2, 1, 0), (9, 9), rounds_as_pytorch=True)
    metadata = image_formats.as_metadata(form) | labels.as_metadata(["ash", "birch"])
    return metadata, photo(30, 20), {"pixel_values": ("float32", (FREE, 3, FREE, FREE))}


def texts(folder):
    metadata = text.as_metadata(save_bert(folder)[1]) | text.TextFormat("hot ", {"query": "a "}, True, 9).as_metadata()
    metadata |= labels.as_metadata(["no", "yes"]) | {"max length": "8", "generation": '{"decoder_start_token_id": 1}'}
    names = ("input_ids", "attention_mask", "token_type_ids", "decoder_input_ids")
    return metadata, [("a kiln", "is hot"), "clay"], dict.fromkeys(names, ("int64", (FREE, FREE)))


def sounds(folder):
    form = sound_formats.of_extractor(transformers.WhisperFeatureExtractor(feature_size=4, chunk_length=1))
    return sound_formats.as_metadata(form), (np.ones(999, np.float32), 16_000), {"input_features": ("float32", ())}


@pytest.mark.parametrize("case", [pictures, texts, sounds])
def test_any_damage_gives_a_result_or_an_error_of_kilns(case, tmp_path):
    metadata, sample, inputs = case(tmp_path)
    assert Described(metadata, **inputs).prepare(sample)
    for key, whole in metadata.items():
        refusals = 0
        for entry in (whole[:-1], *map(json.dumps, damaged_copies(json.loads(whole)))):
            program = Described(metadata | {key: entry}, **inputs)
            try:
                arguments, _ = program.prepare(sample), program.labels
            except torchkiln.Error as error:
                refusals += f"'{key}' is damaged" in str(error)
            else:
                assert all(value.isfinite().all() for value in arguments.values()), entry
        assert refusals, key


@pytest.mark.parametrize(
    ("read", "key", "entry", "reason"),
    [
        (image_formats, "image format", "{}", "lacks the field 'shape'"),
        (image_formats, "image format", '{"shape": [3, 8]}', "'shape' must be"),
        (image_formats, "image format", '{"shape": [3, 8, 9000]}', "outside 1 to 8192"),
        (image_formats, "image format", '{"shape": [3, 8, 8], "blur": 2}', "unknown field 'blur'"),
        (image_formats, "image format", '{"shape": [3, 8, 8], "squash": "no"}', "'squash' has \"no\" where true or"),
        (image_formats, "image format", '{"shape": [3, 8, 8], "deviation": [0]}', "'deviation' is out of range"),
        (image_formats, "image format", '{"shape": [3, 8, 8], "channels": [0, 1, 3]}', "'channels' must"),
        (labels, "classes", '"cat"', "where a list belongs"),
        (sound_formats, "sound format", '{"rate": 16000000}', "'rate' is outside"),
        (defaults, "input defaults", '{"mask": {"value": 1, "like": "x", "axes": [1, 1]}}', "axes of 'mask'"),
        (adapter_files, "adapter", '{"config": [], "keys": {}}', "'config' has"),
    ],
)
def test_the_error_names_the_entry_and_the_field(read, key, entry, reason):
    with pytest.raises(FileError, match=f"'{key}' is damaged: .*{reason}"):
        read.from_metadata({key: entry})


def test_size_and_nesting_have_limits():
    def nested(depth):
        return {"adapter": '{"keys": {}, "config": {"a": ' + "[" * (depth - 2) + "]" * (depth - 2) + "}}"}

    assert adapter_files.from_metadata(nested(_metadata.MOST_DEPTH))
    for depth in (_metadata.MOST_DEPTH + 1, 1_000_000):
        with pytest.raises(FileError, match="nests more than 32 deep"):
            adapter_files.from_metadata(nested(depth))
    assert labels.from_metadata({"classes": '["a"]'.ljust(_metadata.MOST_CHARACTERS)}) == ["a"]
    with pytest.raises(FileError, match="longer than 16,777,216"):
        labels.from_metadata({"classes": '["a"]'.ljust(_metadata.MOST_CHARACTERS + 1)})
    with pytest.raises(FileError, match="'tokenizer' is damaged"):
        text.Tokenizer({"tokenizer": '{"normalizer": ' + '{"type": "Sequence", "normalizers": [' * 100_000})


def test_the_users_own_note_of_classes_does_not_hinder_calibration():
    x = torch.randn(4, 64)
    program = torchkiln.compile(torch.nn.Linear(64, 64), (x,), metadata={"classes": "cats and dogs"})
    assert program.with_precision("int8", [x]).precision == "int8"


def test_a_tokenizers_package_of_another_interface_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    metadata = text.as_metadata(save_bert(tmp_path)[1])
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(torchkiln.Error, match="pip install 'tokenizers<1'"):
        text.Tokenizer(metadata)

"""Language models in other runtimes, with their KV cache and tokenizer."""

import json

import pytest
import tokenizers
import torch
import torchkiln
import transformers
from helpers import run_without_pytorch
from language_models import tiny
from torchkiln import FileError, InputError
from torchkiln.cli import main

SUFFIXES = [".onnx", ".pte", pytest.param(".tflite", marks=pytest.mark.slow)]
PROMPT = torch.tensor([[7, 31, 13, 50, 9]])


def eager(model, tokens, count, **options):
    mask = torch.ones_like(tokens)
    return model.generate(tokens, attention_mask=mask, max_new_tokens=count, do_sample=False, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model with tied weights and a byte-level tokenizer, and its name."""
    folder, level = tmp_path_factory.mktemp("model"), tokenizers.pre_tokenizers.ByteLevel
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(sorted(level.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="#", pad_token="!").save_pretrained(folder)
    sizes = {"vocab_size": 256, "intermediate_size": 64, "max_position_embeddings": 256, "num_hidden_layers": 1}
    model = tiny("llama", tie_word_embeddings=True, **sizes)
    model.save_pretrained(folder)
    return model, f"hf:{folder}"


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_generate_runs_the_file_with_its_cache(saved, tmp_path, suffix):
    model, name = saved
    loaded = torchkiln.load(torchkiln.export(name, tmp_path / f"m{suffix}", cache_length=160, check=True))
    long = torch.arange(3, 143)[None]  # more than one call reads
    for prompt in (PROMPT, long, PROMPT):
        assert torchkiln.generate(loaded, prompt, 6).tolist() == eager(model, prompt, 6).tolist()
    assert loaded.call("cached_tokens")[:5].tolist() == PROMPT[0].tolist()
    assert torchkiln.generate(loaded, PROMPT, 4, num_beams=2).tolist() == eager(model, PROMPT, 4, num_beams=2).tolist()
    text = torchkiln.generate(loaded, "A kiln", 3)
    assert text.startswith("A kiln")
    if suffix == ".onnx":
        code = "print(ascii(torchkiln.generate(torchkiln.load(sys.argv[1]), 'A kiln', 3)))"
        assert run_without_pytorch(code, tmp_path / "m.onnx").strip() == ascii(text)
    assert len(json.loads((tmp_path / "m.tokenizer.json").read_text())["model"]["vocab"]) == 256
    with pytest.raises(InputError, match="160"):
        torchkiln.generate(loaded, long, 30, eos_token_id=[])


def test_command_writes_int4_weights_once_for_all_methods(saved, tmp_path):
    import onnx

    flags = ["--precision", "int4", "--cache-length", "16", "--external-data", "--check"]
    assert main(["export", saved[1], "-o", str(tmp_path / "m.onnx"), *flags]) == 0
    places = []
    for file in ("m.onnx", "m.decode.onnx"):
        graph = onnx.load(tmp_path / file, load_external_data=False).graph
        assert sum(node.op_type == "MatMulNBits" for node in graph.node) == 8
        (table,) = (tensor for tensor in graph.initializer if tensor.dims == [256, 1, 16])
        places.append({entry.key: entry.value for entry in table.external_data})
    assert places[0] == places[1]
    assert places[0]["location"] == "m.onnx.data"


def test_encoder_decoder_generates_from_its_file(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 61, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, initializer_factor=5.0)
    model = transformers.T5ForConditionalGeneration(config).eval()
    loaded = torchkiln.export(model, tmp_path / "m.onnx", cache_length=16).load()
    assert torchkiln.generate(loaded, PROMPT, 6).tolist() == eager(model, PROMPT, 6).tolist()


@pytest.mark.parametrize("suffix", [".onnx", ".tflite", ".pte"])
def test_load_opens_a_file_or_says_why_not(tmp_path, suffix):
    model, x, path = torch.nn.Linear(2, 3), torch.randn(4, 2), tmp_path / f"m{suffix}"
    torchkiln.export(model, (x,), path, dynamic_shapes=({0: torch.export.Dim("batch", max=8)},))
    if suffix == ".pte":
        with pytest.raises(FileError, match="no language model"):
            torchkiln.load(path)
    else:
        torch.testing.assert_close(torchkiln.load(path)(input=x[:3]), model(x[:3]))
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(FileError, match="damaged"):
        torchkiln.load(path)


def test_cache_length_is_for_language_models(tmp_path):
    with pytest.raises(InputError, match="cache_length applies only"):
        torchkiln.export(torch.nn.Linear(2, 2), (torch.ones(2),), tmp_path / "m.onnx", cache_length=8)

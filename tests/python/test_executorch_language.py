"""Language and speech models as .pte files: in the stock LLM runner, through `load()`, and back on the engine."""

import copy
import json

import pytest
import torch
import torchkiln
import transformers
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
from test_executorch_quantized import operators
from test_executorch_reading import write_stock
from test_export_language import PROMPT, saved  # noqa: F401
from torch import nn
from torch.export import Dim
from torchkiln import _core


@pytest.mark.parametrize("precision", ["int4", pytest.param("fp32", marks=pytest.mark.slow)])
def test_the_stock_runner_agrees_with_generate(saved, tmp_path, precision):  # noqa: F811
    model, tokenizer = copy.deepcopy(saved[0]), transformers.AutoTokenizer.from_pretrained(saved[1].removeprefix("hf:"))
    model.lm_head.weight.data[94:] = 0  # the runner's binding takes only whole characters
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    written = torchkiln.export(
        f"hf:{tmp_path / 'model'}", tmp_path / "m.pte", cache_length=160, precision=precision, check=True
    )
    assert operators(written)["aten::index_put_"] == 2
    constants = {
        method["name"]: method["outputs"] for method in json.loads(_core.summarize_executorch(str(written.path)))
    }
    assert constants["get_max_context_len"] == [{"value": 160}]
    assert constants["get_eos_ids"] == [{"value": 2}]

    runner, loaded = TextLLMRunner(str(written.path), str(tmp_path / "m.tokenizer.json")), written.load()
    for text in ("A kiln is", "clay" * 34):  # the second is more than one call reads
        prompt, pieces = torch.tensor(tokenizer.encode(text)), []
        expected = torchkiln.generate(loaded, prompt, 6)
        runner.reset()
        runner.generate(text, GenerationConfig(echo=False, max_new_tokens=6, temperature=0.0), pieces.append)
        assert "".join(pieces) == tokenizer.decode(expected[len(prompt) :])
    if precision == "fp32":
        assert torchkiln.generate(torchkiln.compile(written.path), prompt, 6).tolist() == expected.tolist()


@pytest.mark.slow
def test_whisper_has_its_cached_decoder(tmp_path):
    each = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in each.items()}
    sizes |= {"vocab_size": 91, "d_model": 16, "num_mel_bins": 8, "max_source_positions": 50}
    tokens = {"pad_token_id": 30, "bos_token_id": 30, "eos_token_id": 30, "decoder_start_token_id": 31}
    config = transformers.WhisperConfig(
        **sizes, **tokens, max_target_positions=32, init_std=0.5, tie_word_embeddings=False, begin_suppress_tokens=None
    )
    model, features = transformers.WhisperForConditionalGeneration(config).eval(), torch.randn(1, 8, 100)
    loaded = torchkiln.load(torchkiln.export(model, tmp_path / "m.pte", cache_length=16, check=True))
    expected = model.generate(features, max_new_tokens=6, return_dict_in_generate=True).sequences
    assert torchkiln.generate(loaded, features, 6).tolist() == expected.tolist()
    assert loaded.call("cached_tokens")[0] == 31


class RunningMean(nn.Module):
    """Scores the next token by all those in its cache."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(61, 16), nn.Linear(16, 61)
        self.register_buffer("cache", torch.zeros(32, 16))

    def forward(self, tokens, position):
        cells = position + torch.arange(tokens.shape[1])
        self.cache.index_put_((cells,), self.embed(tokens[0]))
        return self.head((torch.arange(32) <= cells[-1:]).float()[None] @ self.cache).sin()


def test_generate_runs_a_stock_style_file(tmp_path):
    model, tokens = RunningMean().requires_grad_(False), PROMPT[0].tolist()
    exported = torch.export.export(model, (PROMPT, torch.tensor([0])), dynamic_shapes=({1: Dim("n", max=8)}, None))
    with torch.no_grad():
        for _ in range(4):
            tokens.append(int(model(torch.tensor([tokens]), torch.tensor([0])).argmax()))
    constants = {"get_max_seq_len": 8, "get_eos_ids": [tokens[-1]]}
    program = torchkiln.compile(write_stock(exported, tmp_path / "m.pte", constants=constants))
    assert torchkiln.generate(program, PROMPT[0], 20).tolist() == tokens[: tokens.index(tokens[-1], 5) + 1]


def test_a_refused_call_leaves_the_cache_as_it_was(tmp_path):
    class Model(RunningMean):
        def forward(self, tokens, position, head):
            self.cache.index_put_((position,), self.embed.weight[:1] * tokens.float())
            return self.cache.sum(0)[head]

    args = torch.tensor([2.0]), torch.tensor([1]), torch.tensor([3])
    written = torchkiln.export(Model(), args, tmp_path / "m.pte")
    assert operators(written)["aten::index_put_"] == 1
    loaded = written.load()
    with pytest.raises(torchkiln.BackendError):
        loaded(*args[:2], torch.tensor([99]))
    assert not loaded.runner.state()["cache"].any()
    loaded(*args)
    assert loaded.runner.state()["cache"][1].all()

"""Causal architectures against `transformers`, token for token."""

import pytest
import torch
import torchkiln
import transformers
from helpers import assert_same
from language_models import ARCHITECTURES, tiny
from torchkiln._extras import is_older
from torchkiln.models import open_model
from torchkiln.models.decoders import RECURRENT_RELEASE

QUICK = ("mistral", "jamba")
RECURRENT = ("falcon_h1", "jamba", "lfm2", "mamba", "mamba2", "qwen3_5_text")
# They take a token's place in the cache for its position.
ONE_ROW_AT_A_TIME = ("bloom",)


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in ARCHITECTURES])
def test_greedy_and_beams_give_the_same_tokens(name):
    model = tiny(name)
    if name in RECURRENT and is_older(transformers, RECURRENT_RELEASE):
        with pytest.raises(torchkiln.UnsupportedError, match=f"need transformers {RECURRENT_RELEASE} or later"):
            torchkiln.compile(model, cache_length=48)
        return
    program = torchkiln.compile(model, cache_length=48)
    assert "decode" in program.methods and ("arrange" in program.methods) == (name not in ONE_ROW_AT_A_TIME)
    for shape in ((1, 1), (3, 19)):
        ids = torch.randint(3, 61, shape)
        assert_same(program(ids).logits, model(ids).logits, 1e-4)

    mask = (torch.arange(9).flip(0) < torch.tensor([[9], [1], [4]])).long()
    batch = torch.randint(3, 61, mask.shape) * mask
    options = {"max_new_tokens": 12, "min_new_tokens": 12}
    for prompts, beams in ((batch[:1], 1), (batch, 1), (batch[:1], 3), (batch, 2)):
        expected = model.generate(prompts, attention_mask=mask[: len(prompts)], num_beams=beams, **options)
        assert torchkiln.generate(program, prompts, num_beams=beams, **options).tolist() == expected.tolist()

    step = program.methods.get("decode_step", program.decode)
    assert "while" not in step.signature.operators
    assert "reference" not in {each.kernel for each in step.profile(batch[:1, :1], torch.tensor(0))}

    # A conversation goes on from the cache, and then back to an earlier place in it.
    said = torchkiln.generate(program, batch[:1], **options)
    for prompt in (torch.cat([said, batch[:1, :3]], 1), said[:, :11]):
        options["attention_mask"] = torch.ones_like(prompt)
        assert torchkiln.generate(program, prompt, **options).tolist() == model.generate(prompt, **options).tolist()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("mixtral", torch.bfloat16),
        pytest.param("gpt2", torch.float16, marks=pytest.mark.slow),
        pytest.param("gemma2", torch.bfloat16, marks=pytest.mark.slow),
    ],
)
def test_a_16_bit_checkpoint_is_not_widened_on_its_way_to_a_narrow_precision(name, dtype, tmp_path):
    tiny(name, tie_word_embeddings=True, hidden_size=96).to(dtype).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    named, ids = open_model(f"hf:{tmp_path}", precision="int8"), torch.randint(3, 61, (2, 9))
    program, wide = torchkiln.compile(named.module, cache_length=16), sum(p.nbytes for p in model.parameters())
    assert sum(p.nbytes for p in named.module.parameters()) < 0.52 * wide and program.weight_bytes < 0.55 * wide
    assert_same(program(ids).logits, model(ids).logits, 1e-4)
    assert torchkiln.generate(program, ids, 6).tolist() == model.generate(ids, max_new_tokens=6).tolist()
    reduced = program.with_precision("int8", example=(ids,))
    assert reduced.weight_bytes < 0.32 * wide and reduced.precision_report.rms_error < 0.2

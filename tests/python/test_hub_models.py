"""`hf:` models and `generate`, on small models with seeded weights."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import torchkiln
import transformers
from helpers import assert_same, run_without_pytorch
from torch.export import Dim
from torchkiln import InputError
from torchkiln.cli import main

VOCABULARY = 97
TEXT = "[PAD] [UNK] [CLS] [SEP] [MASK] a kiln is an oven that turns soft clay into hard pottery . it gets hot"
# Weights this large make the next token depend on all the earlier ones.
SMALL = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LIVELY = SMALL | {"intermediate_size": 48, "initializer_range": 0.4, "max_position_embeddings": 80}


def seeded(kind, **settings):
    torch.manual_seed(0)
    return kind(kind.config_class(**settings)).eval()


def tokens(*shape):
    return torch.randint(3, VOCABULARY, shape)


def continued(model, prompt, count, **more):
    more = {"attention_mask": torch.ones_like(prompt), "pad_token_id": 0} | more
    return model.generate(prompt, max_new_tokens=count, do_sample=False, **more)


@pytest.fixture(scope="module")
def llama():
    return seeded(transformers.LlamaForCausalLM, **LIVELY, num_key_value_heads=2, eos_token_id=None, pad_token_id=0)


@pytest.fixture(scope="module")
def compiled_llama(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    llama.save_pretrained(folder)
    return torchkiln.compile(f"hf:{folder}", cache_length=72)


@pytest.fixture
def program(compiled_llama):
    return compiled_llama.clone()


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    model = seeded(transformers.BertForSequenceClassification, **LIVELY, id2label={0: "cold", 1: "warm"})
    model.save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(TEXT.split())}).save_pretrained(folder)
    return model, folder


def test_batch_and_length_are_dynamic_and_the_mask_is_optional(llama, program):
    assert [str(spec) for spec in program.inputs] == [
        "input_ids: int64[batch:1.., length:1..80]",
        "attention_mask: int64[batch:1.., length:1..80]",
    ]
    for shape in ((1, 1), (3, 7), (1, 80)):
        ids = tokens(*shape)
        result = program(ids)
        assert isinstance(result, transformers.modeling_outputs.CausalLMOutputWithPast)
        assert_same(result.logits, llama(ids).logits, 1e-4)
    mask = torch.arange(80)[None] >= 9
    assert_same(program(ids, mask.long()).logits[mask], llama(ids, mask).logits[mask], 1e-4)


def test_conversations_interleave_on_clones(llama, program):
    talks = {program: tokens(1, 5), program.clone(): tokens(1, 1)}
    for _ in range(2):
        for speaker, history in talks.items():
            reply = torchkiln.generate(speaker, history, 25, attention_mask=torch.ones_like(history))
            assert torch.equal(reply, continued(llama, history, 25)) and len(set(reply[0].tolist())) > 10
            assert torch.equal(speaker.cached_tokens()[: reply.shape[1] - 1], reply[0, :-1])
            talks[speaker] = torch.cat([reply, tokens(1, 3)], 1)


def test_only_the_tokens_that_the_cache_lacks_are_read(llama, program):
    history = torchkiln.generate(program, tokens(1, 9), 6)
    edited = torch.cat([history[:, :11], (history[:, 11:] + 1) % VOCABULARY], 1)
    assert torch.equal(torchkiln.generate(program, edited, 3), continued(llama, edited, 3))
    # The keys of a first token that was read at another position show whether it is read again.
    order, visible = torch.arange(576), torch.ones(1, 576, dtype=torch.bool)
    program.arrange(order[:1], order + 30, visible, torch.zeros(1, 2, dtype=torch.int64), torch.tensor(True))
    program.decode(history[:, :1], torch.tensor(-(2**31)))
    marked = program.state_dict()["cache.keys_0"][:, :, 0]
    torchkiln.generate(program, history, 1)
    assert torch.equal(program.state_dict()["cache.keys_0"][:, :, 0], marked)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_token_touches_only_its_own_part_of_the_cache(program, rows):
    torchkiln.generate(program, tokens(rows, 3), 1, attention_mask=torch.ones(rows, 3, dtype=torch.int64))
    steps = program.decode.profile(tokens(rows, 1), torch.tensor(0 if rows == 1 else -(2**31)))
    cells = program.arrange.inputs[1].shape[0]
    assert {step.kernel for step in steps if cells in step.shape and np.prod(step.shape) > rows * cells} == {"scatter"}
    kernels = {step.kernel for step in steps}
    assert "cached_attention" in kernels and "reference" not in kernels


def test_a_full_cache_names_its_limit(program):
    torchkiln.generate(program, tokens(1, 70), 3)
    before = program.state_dict()
    with pytest.raises(InputError, match=r"70 tokens and 4 new ones do not fit.*limit of 72.*cache_length"):
        torchkiln.generate(program, tokens(1, 70), 4)
    with pytest.raises(InputError, match="full at its limit of 72 tokens"):
        program.decode(tokens(1, 1), torch.tensor(72))
    assert_same(program.state_dict(), before, 0)
    program.reset_state()
    with pytest.raises(InputError, match="from 0 to the number of tokens in the cache"):
        program.decode(tokens(1, 1), torch.tensor(1))


def test_padded_rows_end_one_by_one(llama, program):
    prompts, seen = tokens(2, 6), []
    mask = (torch.arange(6) >= torch.tensor([[0], [4]])).long()
    ending = int(continued(llama, prompts[:1], 3)[0, -1])
    result = torchkiln.generate(program, prompts, 9, attention_mask=mask, eos_token_id=ending, on_token=seen.append)
    assert torch.equal(result, continued(llama, prompts, 9, attention_mask=mask, eos_token_id=ending))
    assert seen[:4] == [*result[0, 6:9].tolist(), result[1, 6]]


def padded_prompts(*lengths):
    mask = (torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]).long()
    return tokens(*mask.shape) * mask, mask


def test_rows_decode_together_and_a_callback_ends_one(llama, program):
    (prompts, mask), seen = padded_prompts(6, 1, 4, 4), []

    def callback(row, token):
        seen.append(row)
        return row == 1 and seen.count(1) == 2

    expected = continued(llama, prompts, 4, attention_mask=mask)
    expected[1, -2:] = 0
    assert torch.equal(torchkiln.generate(program, prompts, 4, attention_mask=mask, callback=callback), expected)
    assert seen == [0, 1, 2, 3] * 2 + [0, 2, 3] * 2
    with pytest.raises(ZeroDivisionError):
        torchkiln.generate(program, prompts, 4, callback=lambda row, token: 1 / 0)


def test_more_rows_than_fit_take_turns(llama, program):
    for lengths, count in ((range(1, 41), 3), ([2] * 9, 70)):
        prompts, mask = padded_prompts(*lengths)
        assert torch.equal(
            torchkiln.generate(program, prompts, count), continued(llama, prompts, count, attention_mask=mask)
        )


def test_rows_that_outgrow_the_cache_are_read_again():
    model = seeded(transformers.LlamaForCausalLM, **LIVELY | {"max_position_embeddings": 2048}, eos_token_id=None)
    program = torchkiln.compile(model)
    for prompts, count in ((tokens(24, 9), 90), (tokens(2, 600), 3), (tokens(1, 1100), 3)):
        assert torch.equal(torchkiln.generate(program, prompts, count), continued(model, prompts, count))
    with pytest.raises(InputError, match="the model reads no more than its limit of 2048 tokens"):
        torchkiln.generate(program, tokens(1, 2049))


@pytest.mark.parametrize("beams", [3, 40])
def test_beams_share_the_cache(llama, program, beams):
    prompts, mask = padded_prompts(7, 2, 7)
    expected = continued(llama, prompts, 8, attention_mask=mask, num_beams=beams)
    assert torch.equal(torchkiln.generate(program, prompts, 8, num_beams=beams), expected)


def test_a_callback_may_use_the_program(llama, program):
    prompts = tokens(3, 5)
    uses = [program.reset_state, lambda: torchkiln.generate(program, tokens(2, 9), 2)]
    for use in uses:
        result = torchkiln.generate(program, prompts, 4, on_token=lambda _, use=use: use())
        assert torch.equal(result, continued(llama, prompts, 4))


@pytest.mark.parametrize("options", [{}, {"sequence_bias": {(7,): 12.0}}, {"temperature": 0.5, "seed": 3}], ids=str)
def test_drafting_changes_no_token(program, options):
    prompt = torch.arange(3, 50)[None]
    expected = torchkiln.generate(program.clone(), prompt, 26, **options)
    result = torchkiln.generate(program, prompt, 26, prompt_lookup_num_tokens=5, **options)
    assert torch.equal(result, expected) and torch.equal(program.cached_tokens()[:72], result[0, :-1])


def test_a_right_draft_saves_calls(program):
    held = []

    def note(_):
        held.append(int((program.cached_tokens() >= 0).sum()))

    torchkiln.generate(program, [7] * 9, 12, sequence_bias={(7,): 99.0}, prompt_lookup_num_tokens=5, on_token=note)
    assert sorted(set(held)) == [9, 15, 20]


def test_sampling_follows_the_models_probabilities(llama, program):
    prompt = tokens(1, 4)
    chances, likeliest = (llama(prompt).logits[0, -1].detach() / 2).softmax(0).topk(3)
    just_three = float(chances.sum() - chances[2] / 2)
    for limit in ({"top_k": 3}, {"top_p": just_three}):
        drawn = torchkiln.generate(program, prompt.expand(600, -1), 1, temperature=2.0, seed=1, **limit)[:, -1]
        shares = (drawn[:, None] == likeliest).double().mean(0)
        assert float(shares.sum()) == pytest.approx(1) and (shares - chances / chances.sum()).abs().max() < 0.07


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"input_ids": np.ones((1, 3))}, "must be whole numbers"),
        ({"input_ids": []}, "at least one"),
        ({"input_ids": [[1], [1, 2]]}, "different lengths"),
        ({"input_ids": [VOCABULARY]}, f"must be from 0 to {VOCABULARY - 1}"),
        ({"max_new_tokens": -1}, "max_new_tokens is -1"),
        ({"top_k": 5}, "only when sampling"),
        ({"temperature": 1, "top_p": 0}, "top_p is 0"),
        ({"attention_mask": [0, 0]}, "keep something of each row"),
    ],
)
def test_generate_names_a_wrong_argument(program, arguments, complaint):
    with pytest.raises(InputError, match=complaint):
        torchkiln.generate(program, **{"input_ids": [1, 2], "max_new_tokens": 2} | arguments)


def test_a_saved_model_generates_without_pytorch(llama, program, tmp_path):
    program.save(tmp_path / "llama.kiln")
    code = "print(torchkiln.generate(torchkiln.load(sys.argv[1]), [5, 6], 8).tolist())"
    expected = continued(llama, torch.tensor([[5, 6]]), 8)[0].tolist()
    assert run_without_pytorch(code, tmp_path / "llama.kiln") == f"{expected}\n"


@pytest.mark.slow
def test_a_model_with_no_cache_reads_everything_again():
    model, prompt = seeded(transformers.GPT2LMHeadModel, **LIVELY, eos_token_id=None, bos_token_id=None), tokens(1, 1)
    program = torchkiln.compile(model, (tokens(1, 6),), dynamic_shapes=({1: Dim("length", max=20)},))
    assert model.config.use_cache
    assert torch.equal(torchkiln.generate(program, prompt, 20), continued(model, prompt, 20))
    with pytest.raises(InputError, match="at most 20"):
        torchkiln.generate(program, prompt, 21)


def test_a_model_that_a_fixed_cache_would_mislead_gets_none(caplog):
    window = {"attention_types": [[["local"], 1]], "window_size": 4, "num_layers": 1, "num_heads": 4}
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "max_position_embeddings": 32, "initializer_range": 0.3}
    model, prompt = seeded(transformers.GPTNeoForCausalLM, **window, **sizes), tokens(1, 7)
    assert torch.equal(torchkiln.generate(torchkiln.compile(model), prompt, 12), continued(model, prompt, 12))
    assert "will read every token" in caplog.text


def test_the_librarys_own_static_cache_generates(llama):
    class Stateful(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.cache = llama, transformers.StaticCache(llama.config, 16)
            self.cache.early_initialization(1, 2, 8, torch.float32, "cpu")

        def forward(self, input_ids):
            return self.model(input_ids, None, None, self.cache, use_cache=True).logits

    program, prompt = torchkiln.compile(Stateful(), (tokens(1, 1),)), tokens(1, 4)
    for _ in range(2):
        assert torch.equal(torchkiln.generate(program, prompt, 13), continued(llama, prompt, 13))
    with pytest.raises(InputError, match="full at its limit of 16"):
        torchkiln.generate(program, prompt, 14)


@pytest.mark.slow
def test_an_encoder_and_decoder_generate():
    sizes = {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = seeded(transformers.T5ForConditionalGeneration, **sizes, initializer_factor=4.0, decoder_start_token_id=0)
    program = torchkiln.compile(model, cache_length=16)
    for source in (tokens(1, 9), tokens(2, 1)):
        assert torch.equal(torchkiln.generate(program, source, 12), continued(model, source, 12))
    sources, mask = (each.flip(1) for each in padded_prompts(3, 9, 1))
    assert "arrange" in program.methods
    for beams in (1, 3):
        options = {"attention_mask": mask, "num_beams": beams}
        assert torch.equal(
            torchkiln.generate(program, sources, 12, **options), continued(model, sources, 12, **options)
        )
    call = {"input_ids": tokens(3, 4), "decoder_input_ids": tokens(3, 1)}
    assert_same(program(**call).logits, model(**call).logits, 1e-4)


def test_a_sentence_model_pools_as_its_files_say(bert, tmp_path):
    model, dense = bert[0].bert, torch.nn.Linear(96, 5)
    model.save_pretrained(tmp_path)
    steps = ["Transformer", "Pooling", "Dense", "Normalize"]
    files = {
        "modules.json": [
            {"path": step.removeprefix("Transformer"), "type": f"sentence_transformers.models.{step}"} for step in steps
        ],
        "Pooling/config.json": {f"pooling_mode_{mode}": True for mode in ("cls_token", "mean_tokens", "lasttoken")},
        "Dense/config.json": {"in_features": 96, "out_features": 5, "activation_function": "torch.nn.Tanh"},
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))
    safetensors.torch.save_file(dense.state_dict(prefix="linear."), tmp_path / "Dense/model.safetensors")
    ids, lengths = tokens(2, 7), [7, 3]
    states = [model(row[None, :length]).last_hidden_state[0] for row, length in zip(ids, lengths, strict=True)]
    pooled = torch.stack([torch.cat([rows[0], rows.mean(0), rows[-1]]) for rows in states])
    mask = (torch.arange(7) < torch.tensor(lengths)[:, None]).long()
    assert_same(torchkiln.compile(f"hf:{tmp_path}")(ids, mask), F.normalize(dense(pooled).tanh()), 1e-4)


@pytest.mark.slow
def test_a_classifier_learns_from_its_own_loss(bert):
    trainer = torchkiln.compile_training(f"hf:{bert[1]}", optimizer=torchkiln.Optimizer("adamw", lr=3e-3))
    ids = tokens(6, 9)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    batch["labels"] = torch.arange(6) % 2
    before = trainer.evaluate(**batch).loss
    assert_same(before, bert[0](**batch).loss, 1e-4)
    for _ in range(30):
        trainer.step(**batch)
    assert trainer.evaluate(**batch).loss < before / 4


def test_the_command_line_says_what_it_chose(bert, capsys):
    assert main(["run", f"hf:{bert[1]}", "--text", "it gets hot .", "--text", "soft clay"]) == 0
    printed = capsys.readouterr().out
    assert "is a BertForSequenceClassification that takes input_ids[batch, length]" in printed
    chance = bert[0](torch.tensor([[2, 12, 13, 3]])).logits.softmax(1)[0, 1]
    assert f"{chance:6.1%}  warm" in printed.partition("soft clay")[2]
    shape = "input_ids=batch:1..3,len:1..20:int64"
    assert main(["run", f"hf:{bert[1]}", "--task", "fill-mask", "--shape", shape, "--check", "--seeded"]) == 0
    printed = capsys.readouterr()
    assert "BertForMaskedLM" in printed.out and "len = 20" in printed.out and "seeded random weights" in printed.err


def test_a_wrong_choice_is_named(bert):
    for model, options, complaint in (
        (f"hf:{bert[1]}", {"task": "juggling"}, "The tasks are: audio-classification"),
        (f"hf:{bert[1]}", {"task": "object-detection"}, "no bert model for the task"),
        (f"hf:{bert[1]}", {"cache_length": 9}, "only to a Hugging Face language model"),
        ("hf:./nowhere", {}, "no such folder"),
        ("timm:resnet18", {"task": "fill-mask"}, "applies to no other"),
    ):
        with pytest.raises(torchkiln.Error, match=complaint):
            torchkiln.compile(model, **options)

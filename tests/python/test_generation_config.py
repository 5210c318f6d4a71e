"""`generate` against `transformers`, option by option and route by route."""

import copy

import numpy as np
import pytest
import torch
import torchkiln
import transformers
from helpers import since
from language_models import reconfigured, with_metadata
from torchkiln import UnsupportedError
from torchkiln.cli import main
from torchkiln.models import metadata_of

PROMPT = torch.tensor([[5, 6, 7, 8]])
SIDES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}
DECODER = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
DECODER |= {"max_position_embeddings": 64, "initializer_range": 0.5, "pad_token_id": 0, "bos_token_id": 1}


def seeded(kind, **fields):
    torch.manual_seed(0)
    return kind(kind.config_class(**fields)).eval()


def gpt2():
    """Its end token is the fourth that it gives after the prompt."""
    model = seeded(transformers.GPT2LMHeadModel, **DECODER, num_hidden_layers=1, eos_token_id=None)
    model.generation_config.eos_token_id = int(model.generate(PROMPT, max_new_tokens=4)[0, -1])
    return model


def assert_alike(program, model, prompt=PROMPT, **options):
    assert torchkiln.generate(program, prompt, **options).tolist() == model.generate(prompt, **options).tolist()


@pytest.fixture(scope="module")
def causal():
    model = gpt2()
    return torchkiln.compile(model, cache_length=16), model


@pytest.fixture(scope="module")
def bart():
    model = seeded(transformers.BartForConditionalGeneration, **SIDES, vocab_size=40, d_model=16, init_std=0.5)
    return torchkiln.compile(model, cache_length=16), model


@pytest.fixture(scope="module")
def fixed_scores():
    torch.manual_seed(0)
    table = torch.nn.Embedding(2, 90)
    return torchkiln.compile(table, (torch.ones(1, 1, dtype=torch.int64),)), table.weight[1:].detach()


def random_options(chance, given):
    """`given` holds tokens that the model is apt to give."""

    def some(count):
        return chance.choice(given, count).tolist()

    options = {
        "repetition_penalty": float(chance.choice([0.6, 1.7])),
        "encoder_repetition_penalty": float(chance.choice([0.5, 2.0])),
        "no_repeat_ngram_size": int(chance.integers(1, 4)),
        "encoder_no_repeat_ngram_size": int(chance.integers(1, 3)),
        "bad_words_ids": [some(1), some(2), some(2)],
        "sequence_bias": [[some(1), -3.0], [some(2), 4.0]],
        "min_length": 9,
        "min_new_tokens": 6,
        "forced_bos_token_id": 33,
        "forced_eos_token_id": 34,
        "exponential_decay_length_penalty": (2, 1.6),
        "suppress_tokens": some(1),
        "begin_suppress_tokens": some(3),
        "renormalize_logits": True,
        "remove_invalid_values": True,
        "eos_token_id": some(2),
        "num_beams": int(chance.integers(2, 4)),
        "length_penalty": float(chance.choice([0.0, 2.0])),
        "early_stopping": [True, "never"][chance.integers(2)],
        "max_new_tokens": 7,
    }
    del options[chance.choice(["remove_invalid_values", "exponential_decay_length_penalty"])]  # together they overflow
    return {"max_length": 12} | {name: value for name, value in options.items() if chance.random() < 0.3}


@pytest.mark.parametrize("kind", ["causal", "bart"])
@pytest.mark.parametrize("count", [8, pytest.param(200, marks=pytest.mark.slow)])
@since(transformers, "5.19", "the length penalty turned a banned end token's score into NaN")
def test_random_configurations_give_the_same_tokens(kind, count, request, tmp_path):
    program, model = request.getfixturevalue(kind)
    chance, given = np.random.default_rng(count), model.generate(PROMPT, max_new_tokens=8)[0, 1:].numpy()
    given = np.setdiff1d(given, [2, 33, 34])  # a forced token may not be suppressed
    for _ in range(count):
        options = random_options(chance, given)
        prompt = [PROMPT, PROMPT[:, :1], torch.tensor([[5, 6, 7, 8], [0, 0, 9, 3]])][chance.integers(3)]
        ours, theirs = reconfigured(program, model, tmp_path, options)
        expected = theirs.generate(prompt).tolist()
        got = torchkiln.generate(ours, prompt).tolist()
        if "num_beams" in options and len(prompt) > 1 and kind == "causal":  # which pads with its end token for 0
            expected = [[b if a else 0 for a, b in zip(*rows, strict=True)] for rows in zip(got, expected, strict=True)]
        assert got == expected, options


def test_a_call_overrides_the_configuration(causal, tmp_path):
    program, model = reconfigured(*causal, tmp_path, {"num_beams": 3, "repetition_penalty": 3.0})
    assert_alike(program, model, max_new_tokens=9, num_beams=1, repetition_penalty=None, min_new_tokens=8)


def test_decoder_input_ids_get_the_start_token(bart):
    assert_alike(*bart, max_new_tokens=4, decoder_input_ids=torch.tensor([[9, 10]]))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 4},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"typical_p": 0.5},
        {"epsilon_cutoff": 0.03},
        {"eta_cutoff": 0.1},
        {"top_k": 30, "top_p": 0.95, "min_p": 0.01, "typical_p": 0.9, "eta_cutoff": 0.02},
    ],
    ids=str,
)
def test_sampling_draws_from_the_same_distribution(causal, fixed_scores, options, tmp_path):
    model, (program, scores) = copy.deepcopy(causal[1]), fixed_scores
    model.generation_config.update(do_sample=True, temperature=0.7, **options)
    config, _ = model._prepare_generation_config(None)
    expected = model._get_logits_processor(config)(PROMPT, scores.clone()).softmax(1)[0]
    program, draws = with_metadata(program, metadata_of(model), tmp_path), 10_000
    drawn = torchkiln.generate(program, torch.ones(draws, 1, dtype=torch.int64), 1, seed=0)[:, 1]
    counts = drawn.bincount(minlength=len(expected))
    assert counts.nonzero().tolist() == expected.nonzero().tolist()
    assert ((counts - draws * expected).abs() <= 4 * (draws * expected).sqrt()).all()


def test_a_seed_repeats_the_draws_and_no_seed_does_not(causal):
    def drawn(seed):
        return torchkiln.generate(causal[0], PROMPT, 12, temperature=5.0, eos_token_id=[], seed=seed).tolist()

    assert drawn(2**64 - 1) == drawn(2**64 - 1) != drawn(1) and drawn(None) != drawn(None)


def test_a_model_that_samples_does_so_unless_told_not_to(causal, tmp_path):
    program, model = reconfigured(*causal, tmp_path, {"do_sample": True, "temperature": 3.0})
    assert len(set(torchkiln.generate(program, PROMPT.expand(20, -1), 1, seed=0)[:, -1].tolist())) > 3
    greedy = model.generate(PROMPT, max_new_tokens=3, do_sample=False)
    assert torch.equal(torchkiln.generate(program, PROMPT, 3, temperature=0), greedy)


@pytest.mark.parametrize(
    "options",
    [{"guidance_scale": 2.0}, {"stop_strings": ["."]}, {"num_return_sequences": 2}, {"not_yet_invented": 0}],
    ids=str,
)
def test_an_option_that_kiln_lacks_is_refused_by_name(causal, tmp_path, options):
    program, _ = reconfigured(*causal, tmp_path, options)
    with pytest.raises(UnsupportedError, match=f"has {next(iter(options))}="):
        torchkiln.generate(program, PROMPT, 2)
    waived = torchkiln.generate(program, PROMPT, 2, **dict.fromkeys(options))
    assert torch.equal(waived, causal[1].generate(PROMPT, max_new_tokens=2))


def test_a_model_that_prepares_its_own_inputs_is_refused(causal, tmp_path):
    model = seeded(transformers.XLMWithLMHeadModel, vocab_size=40, emb_dim=16, n_layers=1, n_heads=2)
    with pytest.raises(UnsupportedError, match="its own prepare_inputs_for_generation"):
        torchkiln.generate(with_metadata(causal[0], metadata_of(model), tmp_path), PROMPT)


def test_the_first_releases_metadata_is_read(bart, tmp_path):
    def generated(stored, **options):
        return torchkiln.generate(with_metadata(bart[0], {"generation": stored}, tmp_path), PROMPT, 9, **options)[0]

    first = int(generated("{}", decoder_start_token_id=7)[1])
    options = {"decoder_start_token_id": 7, "suppress_tokens": [first]}
    ending = int(generated("{}", **options)[3])
    stored = f'{{"endings": [{ending}], "padding": null, "decoder_start": 7, "banned": [{first}], "banned_first": []}}'
    assert generated(stored).tolist() == generated("{}", **options, eos_token_id=ending).tolist()
    for damaged in ("[", "[]", '{"num_beams": "many"}'):
        with pytest.raises(torchkiln.FileError, match="'generation' is damaged"):
            generated(damaged)


class Scores(torch.nn.Module):
    """It has state, but that is no cache."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, input_ids):
        self.calls += 1
        return self.model(input_ids, use_cache=False).logits


ROUTES = {
    "wrapped": lambda model, name, path: torchkiln.compile(Scores(model), (PROMPT,), dynamic_shapes="auto").save(path),
    "example": lambda model, name, path: torchkiln.compile(model, (PROMPT,), dynamic_shapes="auto").save(path),
    "export": lambda model, name, path: torchkiln.export(model, (PROMPT,), path, dynamic_shapes="auto"),
    "export by name": lambda model, name, path: torchkiln.export(name, path),
    "kiln export": lambda model, name, path: main(["export", name, "-o", str(path)]),
    "kiln compile": lambda model, name, path: main(["compile", name, "-o", str(path)]),
    "trained": lambda model, name, path: (
        torchkiln.compile_training(
            model, (PROMPT, PROMPT.clone()), loss=lambda result, _: result.logits.mean(), dynamic_shapes="auto"
        )
        .to_program()
        .save(path)
    ),
}


@pytest.mark.parametrize("route", [pytest.param(r, marks=[pytest.mark.slow] * (r != "wrapped")) for r in ROUTES])
def test_every_route_keeps_the_configuration(route, tmp_path):
    model = gpt2()
    model.generation_config.update(no_repeat_ngram_size=1, forced_eos_token_id=39)
    model.save_pretrained(tmp_path / "model")
    ROUTES[route](model, f"hf:{tmp_path / 'model'}", tmp_path / "model.kiln")
    assert_alike(torchkiln.load(tmp_path / "model.kiln"), model, max_new_tokens=7)


@pytest.mark.parametrize("cache_length", [40, pytest.param(0, marks=pytest.mark.slow)])
def test_longrope_is_followed_across_its_threshold(cache_length):
    rope = {"rope_type": "longrope", "factor": 4.0, "rope_theta": 100.0, "original_max_position_embeddings": 16}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    fields = {"original_max_position_embeddings": 16, "rope_parameters": rope, "eos_token_id": None}
    model = seeded(transformers.Phi3ForCausalLM, **DECODER, **fields, num_hidden_layers=2)
    program, long = torchkiln.compile(model, cache_length=cache_length), torch.randint(3, 40, (1, 22))
    for prompt in (long[:, :12], long, long[:, :9]):
        assert_alike(program, model, prompt, max_new_tokens=12)
    assert_alike(program, model, long[:, :12], max_new_tokens=4, num_beams=2)
    if cache_length:
        with pytest.raises(torchkiln.InputError, match="past 16 tokens"):
            program.decode(long[:, 12:], torch.tensor(12))

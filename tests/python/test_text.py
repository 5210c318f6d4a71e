"""Text in and text out: the saved tokenizer, chat templates, stop strings, and the commands that use them."""

import io
import os

import pytest
import tokenizers
import torch
import torchkiln
import transformers
from helpers import run_without_pytorch
from language_models import tiny, with_metadata
from torchkiln import InputError
from torchkiln.cli import main
from torchkiln.data import chat_template

TEMPLATE = """{% for m in messages %}
    {% if m.role == 'tool' %}{{ raise_exception('No tools here') }}{% endif %}
{{ m.role[0] }}:{% generation %}{{ m.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{{ 'a:' if add_generation_prompt }}{{ mood }}"""
HELLO = [{"role": "user", "content": "Grüß dich"}]
CORPUS = ["A kiln is an oven that turns soft clay into hard pottery.", "Grüß dich, it gets hot in the kiln\n"] * 9


def byte_level():
    core, level = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    core.pre_tokenizer, core.decoder = level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, initial_alphabet=level.alphabet(), special_tokens=["<p>", "<s>", "</s>"], show_progress=False
    )
    core.train_from_iterator(CORPUS, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", pad_token="<p>", chat_template=TEMPLATE
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    tiny("llama", vocab_size=300, num_hidden_layers=1, max_position_embeddings=128).save_pretrained(folder / "model")
    byte_level().save_pretrained(folder / "model")
    return folder


@pytest.fixture(scope="module")
def program(folder):
    """From the compile cache, which a first run fills."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KILN_CACHE", str(folder / "cache"))
        assert main(["run", f"hf:{folder / 'model'}", "--text", "Hi", "--temperature", "0.7", "--top-p", "0.9"]) == 0
        (kept,) = (folder / "cache" / "programs").iterdir()
        program = torchkiln.load(kept)
        program.save(folder / "model.kiln")
        yield program


@pytest.fixture(scope="module")
def expected(folder):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(folder / "model"), byte_level()

    def text(prompt, count, variables=None, **options):
        if isinstance(prompt, str):
            inputs, first = tokenizer(prompt, return_tensors="pt"), 0
        else:
            inputs = tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, return_tensors="pt", **variables or {}
            )
            first = inputs.input_ids.shape[1]
        tokens = model.generate(inputs.input_ids, max_new_tokens=count, tokenizer=tokenizer, **options)
        return tokenizer.decode(tokens[0, first:], skip_special_tokens=True)

    return text


def test_strings_and_messages_give_text(program, expected):
    prompts = ["A kiln is", HELLO, "it", [{"role": "system", "content": "Be brief."}, *HELLO]]
    assert torchkiln.generate(program, prompts, 9) == [expected(prompt, 9) for prompt in prompts]
    assert torchkiln.generate(program, "A kiln is", 9) == expected("A kiln is", 9)
    reply = torchkiln.generate(program, HELLO, 9, chat_template_kwargs={"mood": "hot"})
    assert reply == expected(HELLO, 9, {"mood": "hot"}) != expected(HELLO, 9)


@pytest.mark.parametrize("beams", [1, 3])
def test_stop_strings_end_a_row(program, expected, beams):
    text = expected("A kiln is", 30, num_beams=beams)
    stops = [text[i : i + 3] for i in range(7, len(text) - 3) if "\N{REPLACEMENT CHARACTER}" not in text[i : i + 3]]
    assert len(stops) > 5
    for stop in stops[:8]:
        options = {"stop_strings": ["never said", stop], "num_beams": beams}
        assert torchkiln.generate(program, "A kiln is", 30, **options) == expected("A kiln is", 30, **options)


def test_stop_strings_see_through_other_decoders(program, tmp_path):
    decoders, pieces = tokenizers.decoders, ["<unk>", "▁a", "b", "<0xC3>", "<0xBC>", "##c"]
    sentence_piece = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    for decoder, tokens, stop in (
        (sentence_piece, [1, 3, 4], " aü"),
        (decoders.Metaspace(), [2, 1, 2], "b ab"),
        (decoders.WordPiece(), [2, 2, 5], " b bc"),
    ):
        core = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, 0.0) for piece in pieces], 0))
        core.decoder = decoder
        other = with_metadata(program, {"tokenizer": core.to_str()}, tmp_path)
        options = {"sequence_bias": {(tokens[-1],): 99.0}, "eos_token_id": [], "stop_strings": stop}
        assert torchkiln.generate(other, tokens[:-1], 5, **options).tolist() == tokens
        assert len(torchkiln.generate(other, tokens[:-1], 5, **options | {"stop_strings": f"{stop}?"})) == 7


@pytest.mark.parametrize(
    ("prompt", "complaint"),
    [
        ("", "text is empty"),
        ("\ud800", "valid Unicode"),
        ("?" * 200, "200 tokens .* the model reads no more than its limit of 128"),
        ([{"content": "Hi"}], "needs a role"),
        ([{"role": "tool", "content": ""}], "chat template failed: No tools here"),
    ],
    ids=range(5),
)
def test_a_wrong_prompt_is_named(program, prompt, complaint):
    with pytest.raises(InputError, match=complaint):
        torchkiln.generate(program, prompt)


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("{% if %}", "Expected an expression"),
        ("{{ messages.__class__.__name__.upper() }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ 'a' * 10**9 }}", "too large"),
        ("{% for i in range(9999) %}{% for j in range(9999) %}{% endfor %}{% endfor %}", "steps"),
    ],
)
def test_a_template_is_confined(template, complaint):
    with pytest.raises(InputError, match=f"chat template failed: .*{complaint}"):
        chat_template.render(template, HELLO, {})


def test_a_program_with_no_tokenizer_says_so():
    program = torchkiln.compile(torch.nn.Embedding(4, 4), (torch.ones(1, 1, dtype=torch.int64),))
    with pytest.raises(InputError, match="no tokenizer"):
        torchkiln.generate(program, "Hi")


def printable(text):
    return "".join(c if c.isprintable() or c in "\t\n" or ord(c) > 0x9F else repr(c)[1:-1] for c in text)


def test_run_applies_the_chat_template_unless_told_not_to(program, folder, expected, capsys):
    command = ["run", str(folder / "model.kiln"), "--text", HELLO[0]["content"], "--max-new-tokens", "9"]
    for flags, prompt in (([], HELLO), (["--raw"], HELLO[0]["content"])):
        assert main([*command, *flags]) == 0
        assert capsys.readouterr().out.startswith(f"{printable(expected(prompt, 9))}\ntime:")
    assert main([*command[:4], "--output", str(folder / "logits.npy")]) == 0
    assert "logits: float32[1, " in capsys.readouterr().out
    assert main([*command[:2], "--top-k", "3"]) == 1 and "--top-k needs a --text" in capsys.readouterr().err


def test_chat_keeps_the_conversation(program, folder, expected, capsys, monkeypatch):
    system = {"role": "system", "content": "Hm"}
    first = expected([system, *HELLO], 5)
    second = expected([system, *HELLO, {"role": "assistant", "content": first}, {"role": "user", "content": "Why?"}], 5)
    monkeypatch.setattr("sys.stdin", io.StringIO("Grüß dich\n\nWhy?\n/clear\nGrüß dich\n"))
    assert main(["chat", str(folder / "model.kiln"), "--system", "Hm", "--max-new-tokens", "5"]) == 0
    assert capsys.readouterr().out == printable(f"{first}\n{second}\n{first}\n")


def test_the_second_run_needs_no_pytorch_until_the_model_changes(program, folder, expected):
    code = "from torchkiln.cli import main; print(main(['run', sys.argv[1], '--text', 'it', '--raw']))"
    printed = run_without_pytorch(code, f"hf:{folder / 'model'}")
    assert printed.startswith(printable(expected("it", 50))) and printed.endswith("\n0\n")
    os.utime(folder / "model" / "model.safetensors", (0, 0))
    assert run_without_pytorch(code, f"hf:{folder / 'model'}") == "1\n"

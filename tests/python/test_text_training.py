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
from torchkiln.data import text, text_files
from torchkiln.training import texts, token_batches

ROWS = [
    ("Très bien, déjà à l'été; merci à vous", "good"),
    ('Une "journée" très\nlongue et gênante', "bad"),
    ("ok", "good"),
]
CLEAN = 'text,label\n"Très bien, déjà à l\'été; merci à vous",good\n'
CLEAN += '"Une ""journée"" très\nlongue et gênante",bad\nok,good\n'
SAVED = (
    CLEAN.replace(",good", ";good").replace(",bad", " ; bad").replace("text,label", "Text;LABEL").replace('" ;', '";')
)
TEMPLATE = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}#{% endfor %}{% if add_generation_prompt %}<a>{% endif %}"
)


def byte_tokenizer(template=TEMPLATE):
    level = tokenizers.pre_tokenizers.ByteLevel
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(sorted(level.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="#", pad_token="!", chat_template=template
    )


def read(path, content, columns=None, classifies=None):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return texts.read_texts(path, columns or {}, classifies)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        SAVED.replace("\n", "\r\n").encode("utf-8-sig"),
        SAVED.replace(";good", "\tgood").replace("; bad", "\tbad").replace("Text;", "Text\t").encode("utf-16"),
        SAVED.encode("cp1252"),
        "Reviews, 2024;\n;\n" + SAVED.replace("\nok", "\n;\n\nText;Label\nok") + ";\n",
    ],
)
def test_a_table_as_a_spreadsheet_saves_it(content, tmp_path):
    data = read(tmp_path / "data.CSV", content)
    assert [(sample, data.classes[label]) for sample, label in zip(data.samples, data.labels, strict=True)] == ROWS


def test_one_column_has_no_delimiter(tmp_path):
    data = read(tmp_path / "a.csv", 'Text\nOne, two\n"Three; four"\nFive; six\n')
    assert list(data.samples) == ["One, two", "Three; four", "Five; six"]


def test_labels_are_names_or_whole_numbers(tmp_path):
    data = read(tmp_path / "a.csv", "review;Stars\na;10\nb;2,0\nc;2\n", {"label": "stars"})
    assert (data.classes, data.labels.tolist()) == (["2", "10"], [1, 0, 0])
    assert read(tmp_path / "a.csv", "text,label\na,1\nb,0\n").numbered_as(["no", "yes"]).labels.tolist() == [1, 0]
    assert read(tmp_path / "a.csv", "text,label\na,No\nb,yes\n").numbered_as(["YES", "NO"]).labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.csv", "body;label\na;b\n", "no column 'text'. It has: 'body', 'label'"),
        ("a.csv", "prompt,reply\na,b\n", "no column 'response'"),
        ("a.csv", "text,label\n\na,b\nc,\n", "Line 4 of .* has no 'label'"),
        ("a.csv", "text,label\na, b,c\n", "line 2 has 3 cells"),
        ("a.csv", 'text,label\n"a,b\n', "Check its quotes"),
        ("a.csv", "text,label,Label\na,b,c\n", "two columns named 'label'"),
        ("a.csv", "text,label\na,0.5\n", "a class is a name or a whole number"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2 is not JSON"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "no reply"),
    ],
)
def test_a_fault_in_a_table_is_named(name, content, complaint, tmp_path):
    with pytest.raises((FileError, InputError), match=complaint):
        read(tmp_path / name, content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_keep_their_characters(encoding, tmp_path):
    (tmp_path / "a.txt").write_bytes("A kiln. \r\n\r\nHot 👨\u200d🔧 ✅".encode(encoding))
    assert text_files.read_lines(tmp_path / "a.txt") == ["A kiln.", "Hot 👨\u200d🔧 ✅"]


@pytest.mark.parametrize(
    ("template", "turns", "whole", "learned"),
    [(TEMPLATE, "abcd", "<u>a#<a>b#<u>c#<a>d#", "b#d#"), (None, "ab", "a b#", " b#")],
)
def test_only_the_replies_are_learned(template, turns, whole, learned):
    tokenizer = byte_tokenizer(template)
    metadata = text.as_metadata(tokenizer) | {"generation": json.dumps({"eos_token_id": tokenizer.eos_token_id})}
    messages = [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(turns)]
    tokens, labels = token_batches.LanguageRows(metadata, has_encoder=False).row(messages)
    assert (tokenizer.decode(tokens), tokenizer.decode([label for label in labels if label >= 0])) == (whole, learned)
    assert all(label in (token, -100) for token, label in zip(tokens, labels, strict=True))


@pytest.fixture
def kiln(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    byte_tokenizer().save_pretrained("model")

    def run(command, status=0):
        assert main(command.split()) == status
        printed = capsys.readouterr()
        return printed.out + printed.err

    return run


def test_a_classifier_learns_from_a_csv(kiln, tmp_path):
    config = transformers.DistilBertConfig(vocab_size=256, dim=32, hidden_dim=32, n_layers=1, n_heads=2)
    transformers.DistilBertForMaskedLM(config).save_pretrained("model")
    rows = [f"{word * (2 + i % 5)};{word.upper()}" for i in range(10) for word in "xyz"]
    (tmp_path / "data.csv").write_text("\n".join(["Text;Label", *rows]), encoding="utf-8-sig")
    command = "train hf:./model --data data.csv --lr 0.01 --batch-size 8 --max-length 5 -o tuned.kiln"
    assert "cut at 5 tokens" in kiln(f"{command} --epochs 6")
    assert "accuracy 100.00% (" in kiln(f"{command} --epochs 7 --resume")
    assert "--lora" in kiln(f"{command} --resume --lora 2", 1)
    assert torchkiln.compile("tuned.kiln").labels == ["X", "Y", "Z"]
    assert kiln("run tuned.kiln --text yyy").partition("yyy\n")[2].split()[1] == "Y"


def test_a_language_model_learns_replies_with_lora(kiln, tmp_path):
    model = tiny("llama", vocab_size=256, num_hidden_layers=1, intermediate_size=64)
    model.save_pretrained("model")
    replies = {"Hi": "Ho", "Who?": "Kiln"}
    lines = [json.dumps({"prompt": prompt, "response": reply}) for prompt, reply in replies.items()]
    (tmp_path / "data.jsonl").write_text("\n".join(lines * 4))
    kiln(
        "train hf:./model --data data.jsonl --lora 8 --precision int8 --lr 0.01 --epochs 30 -o a.kiln --save-adapter a"
    )
    program = torchkiln.compile("a.kiln")
    for prompt, reply in replies.items():
        assert torchkiln.generate(program, [{"role": "user", "content": prompt}], 9) == reply
    tokens = torch.tensor([byte_tokenizer().encode("<u>Who?#<a>")])
    loaded = transformers.AutoModelForCausalLM.from_pretrained("a")
    assert byte_tokenizer().decode(loaded.generate(tokens, max_new_tokens=9)[0]).endswith("<a>Kiln#")


@pytest.mark.slow
def test_a_decoder_classifies_with_lora_and_goes_on_without_pytorch(kiln, tmp_path):
    tiny("llama", num_hidden_layers=1, vocab_size=256, pad_token_id=None).save_pretrained("model")
    lines = [json.dumps({"text": word * (1 + i % 4), "label": word}) for i in range(8) for word in "xyz"]
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    kiln("train hf:./model --data data.jsonl --lora 2 --lr 0.02 --epochs 3 --batch-size 4 -o a.kiln")
    again = "train a.kiln --data data.jsonl --epochs 1 -o b.kiln --save-adapter b"
    run_without_pytorch("from torchkiln.cli import main; sys.exit(main(sys.argv[1:]))", *again.split())
    assert kiln("run hf:./b --text yyy").partition("yyy\n")[2].split()[1] == "y"


@pytest.mark.slow
def test_a_model_with_an_encoder_learns_responses(kiln, tmp_path):
    sizes = {"vocab_size": 256, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, eos_token_id=2, decoder_start_token_id=0, dropout_rate=0.0)
    (model := transformers.T5ForConditionalGeneration(config)).save_pretrained("model")
    (tmp_path / "data.csv").write_text("Question;Answer\nWho?;Kiln\n")
    tokens, labels = (torch.tensor([byte_tokenizer().encode(each)]) for each in ("Who?", "Kiln#"))
    printed = kiln("train hf:./model --data data.csv --lora 2 --epochs 1 --cache-length 0 -o a.kiln")
    assert float(printed.partition("loss ")[2].split()[0]) == pytest.approx(
        model(tokens, labels=labels).loss.item(), 1e-3
    )

"""A published model's files: its weights, its sentence-transformers steps, its labels and its processor."""

import json

import huggingface_hub
import pytest
import safetensors.torch
import sentence_transformers
import torch
import torchkiln
import transformers
from helpers import assert_same, run_without_pytorch
from torchkiln import FileError, UnsupportedError, models
from torchkiln.cli import main
from torchkiln.models.hub_files import Repository

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] a kiln is an oven that turns soft clay into hard pottery . it gets very hot"
TEXTS = ["It gets HOT", "a kiln is an oven that turns soft clay into hard pottery"]
SIZES = {"vocab_size": 30, "hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 40}


def save_bert(folder, kind=transformers.BertModel, side="right", **fields):
    config = transformers.BertConfig(
        **SIZES, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.5, **fields
    )
    model, vocabulary = kind(config).eval(), {word: index for index, word in enumerate(WORDS.split())}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False, padding_side=side)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def write_steps(folder, **steps):
    paths = {"Transformer": "", **{kind: kind for kind in steps}}
    listed = [{"name": kind, "type": f"sentence_transformers.models.{kind}", "path": paths[kind]} for kind in paths]
    write(folder, {"modules.json": listed} | {f"{kind}/config.json": config for kind, config in steps.items()})


@pytest.fixture
def busy_folder(tmp_path):
    """Every step and every field that Kiln honours."""
    save_bert(tmp_path, side="left")
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    write_steps(
        tmp_path,
        Pooling={"embedding_dimension": 16, "pooling_mode": modes, "include_prompt": False},
        Dense={"in_features": 96, "out_features": 9, "bias": False, "use_residual": True},
        Dropout={"dropout": 0.5},
        LayerNorm={"dimension": 9},
        Normalize={},
    )
    weights = {f"{name}.weight": torch.randn(9, 96) / 9 for name in ("linear", "residual")}
    safetensors.torch.save_file(weights, tmp_path / "Dense/model.safetensors")
    weights = {f"norm.{name}": torch.randn(9) for name in ("weight", "bias")}
    safetensors.torch.save_file(weights, tmp_path / "LayerNorm/model.safetensors")
    own = {"prompts": {"query": "soft clay "}, "default_prompt_name": "query", "truncate_dim": 7}
    write(tmp_path, {"config_sentence_transformers.json": own})
    write(tmp_path, {"sentence_bert_config.json": {"max_seq_length": 10, "do_lower_case": True}})
    return tmp_path


def test_sentence_embeddings_are_the_librarys(busy_folder):
    theirs = sentence_transformers.SentenceTransformer(str(busy_folder), device="cpu")
    named, program = models.open_model(f"hf:{busy_folder}"), torchkiln.compile(f"hf:{busy_folder}")
    tokens = program.prepare(TEXTS)
    expected = theirs.encode(TEXTS, convert_to_tensor=True)
    assert_same(program(**tokens), expected, 1e-4)
    theirs.save(str(busy_folder / "saved"), create_model_card=False)  # with the fields that the library writes today
    assert_same(models.open_model(f"hf:{busy_folder / 'saved'}").module(**tokens), expected, 1e-4)
    plain = named.tokenizer("it gets very hot", return_tensors="pt")
    assert_same(program(**plain), theirs.encode(["it gets very hot"], prompt="", convert_to_tensor=True), 1e-4)
    with pytest.raises(torchkiln.InputError, match="1 to 10"):
        program(**named.tokenizer(TEXTS[1], return_tensors="pt"))
    assert_same(
        program(**program.prepare(TEXTS, prompt="")), theirs.encode(TEXTS, prompt="", convert_to_tensor=True), 1e-4
    )
    with pytest.raises(UnsupportedError, match="include_prompt"):
        program.prepare(TEXTS, prompt="a kiln ")
    with pytest.raises(torchkiln.InputError, match="It has: query, document"):
        program.prepare(TEXTS, prompt_name="title")
    program.save(busy_folder / "model.kiln")
    code = "program = torchkiln.load(sys.argv[1]); print(*program(**program.prepare(sys.argv[2]))[0])"
    document = " ".join(TEXTS * 50)
    printed = run_without_pytorch(code, busy_folder / "model.kiln", document)
    assert_same(torch.tensor(list(map(float, printed.split()))), theirs.encode(document, convert_to_tensor=True), 1e-4)


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 3}}}, "processing_kwargs="),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task="),
        ("config_sentence_transformers.json", {"not_yet_invented": 0}, "not_yet_invented=0"),
        ("Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name="),
        ("Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("modules.json", [{"type": "custom.Transformer", "path": ""}], "custom.Transformer"),
    ],
)
def test_a_field_that_kiln_lacks_is_refused_by_name(busy_folder, file, content, complaint):
    write(busy_folder, {file: content})
    with pytest.raises(UnsupportedError, match=complaint):
        models.open_model(f"hf:{busy_folder}")


@pytest.mark.parametrize(
    ("fields", "scoring"),
    [
        ({"num_labels": 3}, "softmax"),
        ({"num_labels": 1}, "sigmoid"),
        ({"num_labels": 1, "problem_type": "regression"}, "none"),
        ({"num_labels": 1, "sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, "none"),
    ],
)
def test_scores_follow_the_kind_of_labels(tmp_path, fields, scoring):
    save_bert(tmp_path, transformers.BertForSequenceClassification, **fields)
    assert models.open_model(f"hf:{tmp_path}").scoring == scoring


def test_independent_labels_are_shown_through_a_sigmoid(tmp_path, capsys):
    fields = {"num_labels": 3, "problem_type": "multi_label_classification"}
    model, tokenizer = save_bert(tmp_path, transformers.BertForSequenceClassification, **fields)
    assert main(["run", f"hf:{tmp_path}", "--text", "it gets hot"]) == 0
    chances = model(**tokenizer("it gets hot", return_tensors="pt")).logits[0].sigmoid()
    printed = capsys.readouterr().out
    assert all(f"{chance:6.1%}  LABEL_{index}" in printed for index, chance in enumerate(chances))


def test_only_a_head_to_train_may_lack_weights(tmp_path):
    save_bert(tmp_path, transformers.BertForMaskedLM)
    name = f"hf:{tmp_path}"
    with pytest.raises(FileError, match=r"no weights for bert\.pooler.*would be random"):
        torchkiln.compile(name, task="text-classification")
    assert "classifier.weight" in models.open_model(name, "text-classification", to_train=True).new_weights
    assert models.open_model(name, "feature-extraction").module(torch.tensor([[5]])).pooler_output is None
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del weights["bert.encoder.layer.0.output.dense.bias"]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(FileError, match=r"no weights for bert\.encoder\.layer\.0\.output\.dense\.bias"):
        torchkiln.compile_training(name)


def test_a_checkpoint_may_lack_a_weight_that_inference_does_not_read(tmp_path):
    sizes = {"conv_dim": [8], "conv_stride": [40], "conv_kernel": [40], "num_conv_pos_embeddings": 4}
    config = transformers.Wav2Vec2Config(**SIZES, **sizes, num_hidden_layers=1, num_attention_heads=2)
    model, sound = transformers.Wav2Vec2ForCTC(config).eval(), torch.randn(1, 400)
    del model.wav2vec2.masked_spec_embed
    model.save_pretrained(tmp_path)
    ours = models.open_model(f"hf:{tmp_path}").module
    assert_same(ours(sound).logits, model(sound).logits)
    assert not hasattr(ours.wav2vec2, "masked_spec_embed")


def test_seeded_weights_mark_the_file(tmp_path, capsys):
    save_bert(tmp_path, transformers.BertForSequenceClassification)
    (tmp_path / "model.safetensors").unlink()
    command, saved = ["compile", f"hf:{tmp_path}", "-o"], str(tmp_path / "model.kiln")
    assert main([*command, saved]) == 1
    assert main([*command, saved, "--seeded"]) == 0
    capsys.readouterr()
    assert main(["run", saved]) == 0 and "has seeded random weights" in capsys.readouterr().err
    assert main(["run", saved, "--seeded"]) == 1 and "has its own weights" in capsys.readouterr().err


def test_a_hub_out_of_reach_is_not_an_absent_file(monkeypatch):
    def unreachable(*args, **options):
        raise huggingface_hub.errors.LocalEntryNotFoundError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    with pytest.raises(FileError, match=r"Cannot tell whether 'some/model' has a modules\.json"):
        Repository("some/model").has("modules.json")


def test_a_damaged_generation_configuration_is_not_skipped(tmp_path):
    save_bert(tmp_path, transformers.BertLMHeadModel, is_decoder=True)
    (tmp_path / "generation_config.json").write_text("{")
    with pytest.raises(FileError, match=r"generation_config\.json"):
        models.open_model(f"hf:{tmp_path}")

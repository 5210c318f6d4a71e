"""Programs in the place of models, in `transformers` and `sentence-transformers`, against those libraries alone."""

import copy
import gc
import pickle
import weakref

import numpy as np
import peft
import pytest
import sentence_transformers
import tokenizers
import torch
import torchkiln
import transformers
from helpers import assert_same
from language_models import tiny
from PIL import Image
from recipes import run_recipe
from test_speech import EXTRACTOR, RATE, noise, whisper  # noqa: F401 (a fixture)
from torchkiln import InputError, UnsupportedError
from transformers import pipeline

WORDS = "[PAD] [CLS] [SEP] [MASK] [UNK] a kiln is an oven that turns soft clay into hard pottery it gets very hot ."
TEXTS = ["a kiln is an oven that turns soft clay into hard pottery", "hot", "it gets very hot", "clay " * 40]
SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"initializer_range": 0.5}
TOKENS = torch.tensor([[7, 8, 9, 10, 11]])
slow = pytest.mark.slow


def tokenizer(**options):
    words = [*WORDS.split(), *(f"w{i}" for i in range(61))][:61]
    return transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}, model_max_length=32, **options)


def causal_tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(tokenizer().get_vocab(), "[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", padding_side="left")


def bert(head, **changes):
    config = transformers.BertConfig(vocab_size=61, max_position_embeddings=32, **SMALL, **changes)
    return getattr(transformers, f"Bert{head}")(config).eval()


def pictures():
    chance = np.random.default_rng(0)
    return [Image.fromarray(chance.integers(256, size=(*size, 3), dtype=np.uint8)) for size in [(40, 50), (70, 33)] * 2]


def assert_alike(got, expected, tolerance=1e-4):
    """For what a pipeline gives."""
    if isinstance(expected, dict):
        assert got.keys() == expected.keys()
        got, expected = list(got.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        for ours, theirs in zip(got, expected, strict=True):
            assert_alike(ours, theirs, tolerance)
    elif isinstance(expected, float | np.floating | np.ndarray | torch.Tensor | Image.Image):
        np.testing.assert_allclose(np.array(got), np.array(expected), rtol=tolerance, atol=tolerance)
    else:
        assert got == expected


def check_pipeline(pipe, inputs, batch_sizes=(1, 3), program=None, **options):
    def results():
        return [pipe(copy.deepcopy(inputs), batch_size=size, **copy.deepcopy(options)) for size in batch_sizes]

    expected = results()
    torchkiln.drop_in(pipe, program)
    assert not any(weight.numel() for weight in pipe.model.parameters())
    assert_alike(results(), expected)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """With its program, from a file."""
    torch.manual_seed(0)
    model = bert("ForSequenceClassification", id2label=dict(enumerate(["contradiction", "neutral", "entailment"])))
    model.config.label2id = {label: index for index, label in model.config.id2label.items()}
    path = tmp_path_factory.mktemp("classifier") / "m.kiln"
    torchkiln.compile(model).save(path)
    return model, torchkiln.load(path)


def test_keywords_that_change_nothing_are_taken(classifier):
    model, program = classifier
    neutral = {"return_dict": True, "use_cache": False, "output_hidden_states": False, "labels": None}
    assert_same(program(TOKENS, **neutral), model(TOKENS, **neutral))
    got = program(TOKENS, return_dict=False)
    assert type(got) is tuple
    assert_same(got, model(TOKENS, return_dict=False))


@pytest.mark.parametrize(
    ("keyword", "value", "advice"),
    [
        ("output_hidden_states", True, "config before compiling"),
        ("output_attentions", True, "config before compiling"),
        ("use_cache", True, "drop_in"),
        ("past_key_values", transformers.DynamicCache(), "drop_in"),
        ("position_ids", TOKENS, "an example that has"),
        ("labels", torch.tensor([1]), "an example that has"),
        ("logits_to_keep", 1, "an example that has"),
        ("misspelt", None, "an example that has"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_keywords_that_would_change_the_result_are_refused(classifier, keyword, value, advice):
    with pytest.raises(InputError, match=f"without an argument '{keyword}'.*{advice}"):
        classifier[1](TOKENS, **{keyword: value})


def test_other_modules_have_no_such_keywords():
    program = torchkiln.compile(torch.nn.Tanh(), (torch.zeros(2),))
    with pytest.raises(InputError, match=r"'return_dict'.*no transformers ModelOutput"):
        program(torch.zeros(2), return_dict=True)
    with pytest.raises(InputError, match=r"does not give.*task='feature-extraction'"):
        torchkiln.drop_in(bert("Model"), program)


@pytest.mark.parametrize("is_assigned", [True, False])
def test_classification_from_a_file(classifier, is_assigned):
    model, program = copy.deepcopy(classifier[0]), classifier[1]
    plain, zero_shot = (
        pipeline(task, model, tokenizer=tokenizer()) for task in ("text-classification", "zero-shot-classification")
    )

    def results():
        scores = [plain(TEXTS, batch_size=size, truncation=True, top_k=None) for size in (1, 3)]
        return scores, zero_shot(TEXTS, ["clay", "an oven"], batch_size=3)  # with pairs of texts

    expected = results()
    if is_assigned:
        model.forward = program
        model.classifier.weight.data.zero_()
    else:
        assert torchkiln.drop_in(plain, program) is program
    assert_alike(results(), expected)


@slow
@pytest.mark.parametrize(
    ("task", "head", "inputs", "options"),
    [
        ("token-classification", "ForTokenClassification", TEXTS, {"aggregation_strategy": "simple", "stride": 4}),
        ("fill-mask", "ForMaskedLM", ["[MASK]", "a [MASK] is [MASK]", "it gets [MASK]"], {}),
        ("feature-extraction", "Model", TEXTS, {"truncation": True}),
    ],
)
def test_text_pipelines(task, head, inputs, options):
    check_pipeline(pipeline(task, bert(head), tokenizer=tokenizer()), inputs, **options)


def vision_models():
    vit = transformers.ViTConfig(image_size=16, patch_size=8, **SMALL)
    squares = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    yield "image-classification", lambda: transformers.ViTForImageClassification(vit), squares, {}
    yield "image-feature-extraction", lambda: transformers.ViTModel(vit), squares, {"pool": True}
    trunk = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    each = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in each.items()}
    detr = transformers.DetrConfig(backbone_config=trunk, d_model=16, num_queries=3, init_std=0.3, **sizes)
    edges = transformers.DetrImageProcessor(size={"shortest_edge": 24, "longest_edge": 48})
    yield "object-detection", lambda: transformers.DetrForObjectDetection(detr), edges, {"threshold": 0}
    stages = {"depths": [1], "sr_ratios": [2], "hidden_sizes": [8], "patch_sizes": [7], "strides": [4]}
    segformer = transformers.SegformerConfig(num_encoder_blocks=1, decoder_hidden_size=8, **stages)
    planes = transformers.SegformerImageProcessor(size={"height": 32, "width": 32})
    yield "image-segmentation", lambda: transformers.SegformerForSemanticSegmentation(segformer), planes, {}


@slow
@pytest.mark.parametrize(
    ("task", "make", "processor", "options"),
    [pytest.param(*case, id=case[0]) for case in vision_models()],
)
def test_image_pipelines(task, make, processor, options):
    batch_sizes = (1,) if task == "object-detection" else (1, 3)  # the library cannot stack different sizes
    check_pipeline(pipeline(task, make().eval(), image_processor=processor), pictures(), batch_sizes, **options)


@slow
def test_zero_shot_image_classification():
    text = {"vocab_size": 61, "max_position_embeddings": 32, "bos_token_id": 1, "eos_token_id": 2, **SMALL}
    config = transformers.CLIPConfig(text_config=text, vision_config={"image_size": 16, "patch_size": 8, **SMALL})
    squares = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    model, words = transformers.CLIPModel(config).eval(), tokenizer(model_input_names=["input_ids", "attention_mask"])
    pipe = pipeline("zero-shot-image-classification", model, tokenizer=words, image_processor=squares)
    check_pipeline(pipe, pictures(), candidate_labels=["clay", "an oven", "hot"])
    with pytest.raises(UnsupportedError, match="freed the weights of this CLIPTextModel"):
        model.get_text_features(TOKENS)


def wav2vec2(head):
    layers = {"conv_dim": [8, 8], "conv_stride": [40, 8], "conv_kernel": [40, 8], "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(vocab_size=8, num_conv_pos_embeddings=4, **layers, **SMALL)
    return getattr(transformers, f"Wav2Vec2{head}")(config).eval()


@slow
@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize("task", ["automatic-speech-recognition", "audio-classification"])
def test_sound_pipelines(task, has_mask, tmp_path):
    head = "ForSequenceClassification" if task == "audio-classification" else "ForCTC"
    (tmp_path / "vocab.json").write_text(
        '{"<pad>": 0, "<s>": 1, "</s>": 2, "<unk>": 3, "|": 4, "a": 5, "b": 6, "c": 7}'
    )
    parts = {"tokenizer": transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json")}
    parts["feature_extractor"] = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=has_mask)
    check_pipeline(pipeline(task, wav2vec2(head), **parts), [noise(0.3), noise(1.2, 1), noise(0.5, 2)])


@slow
def test_a_sound_program_without_a_mask_takes_only_a_full_one():
    model, sound = wav2vec2("ForCTC"), torch.randn(2, 2000)
    program, mask = torchkiln.compile(model, (sound,)), torch.ones(2, 2000, dtype=torch.int32)
    assert_same(program(sound, attention_mask=mask), model(sound, attention_mask=mask), 1e-4)
    with pytest.raises(InputError, match="attention_mask"):
        program(sound, attention_mask=mask.tril(1500))


@slow
def test_whisper(whisper):  # noqa: F811
    model = copy.deepcopy(whisper[1])
    sounds = [noise(0.7), noise(2.6, 1), noise(1, 2)]
    short = EXTRACTOR(sounds, sampling_rate=RATE, return_tensors="pt")
    long = EXTRACTOR(
        sounds, sampling_rate=RATE, return_tensors="pt", truncation=False, padding=True, return_attention_mask=True
    )

    def results():
        plain = {"suppress_tokens": [*range(31, 91)]}
        return [
            model.generate(**short, **plain).tolist(),
            model.generate(**short, **plain, num_beams=3, language="de", max_new_tokens=9).tolist(),
            model.generate(**long, return_timestamps=True).tolist(),
        ]

    expected = results()
    torchkiln.drop_in(model, whisper[0])
    assert results() == expected
    for option in ({"return_token_timestamps": True}, {"return_segments": True}, {"prompt_ids": TOKENS[0]}):
        with pytest.raises(UnsupportedError, match=f"lacks {next(iter(option))}"):
            model.generate(**short, **option)


@pytest.mark.hub
def test_whispers_pipeline():
    pipe = pipeline("automatic-speech-recognition", "openai/whisper-tiny")
    check_pipeline(pipe, [noise(2), noise(1, 1)], (2,), return_timestamps=True, generate_kwargs={"max_new_tokens": 8})


@pytest.fixture(scope="module")
def writers():
    """A pipeline in PyTorch, and one on Kiln."""
    theirs, ours = (pipeline("text-generation", tiny("gpt2"), tokenizer=causal_tokenizer()) for _ in range(2))
    torchkiln.drop_in(ours, cache_length=48)
    return theirs, ours


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"repetition_penalty": 1.5, "top_k": 3}], ids=str)
def test_text_generation(writers, options):
    for size in (1, 3):
        expected, got = (
            pipe(TEXTS[:3], batch_size=size, do_sample=False, max_new_tokens=12, **options) for pipe in writers
        )
        assert got == expected


@pytest.mark.parametrize(
    "arguments",
    [
        {"input_ids": TOKENS},
        {},
        {"inputs": TOKENS, "max_length": 9, "temperature": 0.5},
        {"inputs": TOKENS, "generation_config": transformers.GenerationConfig(max_new_tokens=4, num_beams=2)},
        {"inputs": TOKENS, "do_sample": True, "top_k": 1, "num_return_sequences": 2},
        {"inputs": TOKENS, "stopping_criteria": transformers.StoppingCriteriaList([lambda x, _: x.sum(1) > 150])},
        {"inputs": TOKENS, "return_dict_in_generate": True},
    ],
    ids=lambda arguments: ",".join(arguments),
)
def test_generate_has_the_librarys_defaults(writers, arguments):
    expected, got = (pipe.model.generate(**arguments) for pipe in writers)
    assert type(got) is type(expected)
    assert getattr(got, "sequences", got).tolist() == getattr(expected, "sequences", expected).tolist()


def test_generate_follows_the_configuration_as_it_is_now(writers):
    theirs, ours = (copy.deepcopy(pipe.model) for pipe in writers)
    second = theirs.generate(TOKENS)[0, 6].item()
    for model in (theirs, ours):
        model.generation_config.eos_token_id = second
    assert ours.generate(TOKENS).tolist() == theirs.generate(TOKENS).tolist()
    assert ours.generate(TOKENS).shape[1] <= 7 < writers[1].model.generate(TOKENS).shape[1]


def test_sampling_follows_pytorchs_seed(writers):
    def sampled(seed):
        torch.manual_seed(seed)
        return writers[1]("a kiln is", max_new_tokens=12, num_return_sequences=2)

    assert sampled(1) == sampled(1) != sampled(2)
    assert sampled(1)[0] != sampled(1)[1]


def test_a_streamer_gets_the_same_text(writers):
    streamers = [transformers.TextIteratorStreamer(pipe.tokenizer, skip_prompt=True) for pipe in writers]
    for pipe, streamer in zip(writers, streamers, strict=True):
        pipe("a kiln is", do_sample=False, max_new_tokens=6, streamer=streamer)
    expected, got = map(list, streamers)
    assert got == expected
    assert len(got) > 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"logits_processor": transformers.LogitsProcessorList([lambda _, scores: -scores])}, "logits_processor"),
        ({"prefix_allowed_tokens_fn": lambda row, tokens: [5]}, "prefix_allowed_tokens_fn"),
        ({"token_type_ids": TOKENS}, "token_type_ids"),
        ({"past_key_values": transformers.DynamicCache()}, "past_key_values"),
        ({"return_dict_in_generate": True, "output_scores": True}, "output_scores"),
        ({"num_beams": 2, "num_return_sequences": 2}, "num_return_sequences"),
        ({"num_beams": 2, "streamer": transformers.TextStreamer(None)}, "streamer"),
        ({"guidance_scale": 2.0}, "guidance_scale"),
        ({"max_new_tokens": 50}, "48"),
        ({"max_length": 60, "eos_token_id": None}, "cache_length"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_loop_lacks_is_refused(writers, options, cause):
    with pytest.raises(torchkiln.Error, match=cause):
        writers[1].model.generate(TOKENS, **options)


def test_only_the_last_scores_are_kept_if_asked(writers):
    expected, got = (pipe.model(TOKENS, logits_to_keep=2, use_cache=False) for pipe in writers)
    assert_same(got, expected)


@slow
def test_a_peft_model():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(tiny("llama", num_hidden_layers=1), config).eval()
    model.add_adapter("other", config)
    pipe = pipeline("text-generation", model.eval(), tokenizer=causal_tokenizer())
    check_pipeline(pipe, TEXTS[:3], do_sample=False, max_new_tokens=8)
    before = model(input_ids=TOKENS).logits
    with model.disable_adapter(), pytest.raises(UnsupportedError, match="adapters have changed"):
        model(input_ids=TOKENS)
    assert_same(model(input_ids=TOKENS).logits, before)
    with pytest.raises(InputError, match=r"65 tokens.*truncation=True"):
        model(input_ids=TOKENS.repeat(1, 13))
    model.set_adapter("other")
    with pytest.raises(UnsupportedError, match="adapters have changed"):
        model.generate(input_ids=TOKENS)


@slow
def test_an_encoder_and_decoder():
    sizes = {"vocab_size": 61, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, initializer_factor=3.0)
    model = transformers.T5ForConditionalGeneration(config).eval()
    batch = tokenizer()(TEXTS[:3], padding=True, return_token_type_ids=False, return_tensors="pt")
    calls = [{}, {"num_beams": 2, "max_length": 7}, {"decoder_input_ids": TOKENS.repeat(3, 1)}]
    expected = [model.generate(**batch, **options).tolist() for options in calls]
    torchkiln.drop_in(model, cache_length=32)
    assert [model.generate(**batch, **options).tolist() for options in calls] == expected


def saved(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("is_tiny", [True, pytest.param(False, marks=pytest.mark.hub)])
def test_the_manuals_recipes(is_tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if is_tiny:  # a folder comes before the hub's repository of that name
        saved(bert("ForSequenceClassification"), "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
        saved(bert("Model"), "sentence-transformers/all-MiniLM-L6-v2")
    scope = {}
    for heading in ("Pipelines", "A saved program", "Sentence Transformers"):
        expected, scope = run_recipe(heading, False, **scope)["results"], run_recipe(heading, True, **scope)
        assert_alike(scope["results"], expected)


@slow
def test_sentence_transformer_with_prompts_and_hidden_states(tmp_path):
    model = sentence_transformers.SentenceTransformer(saved(bert("Model", output_hidden_states=True), tmp_path))

    def results(model):
        embeddings = [model.encode(TEXTS, batch_size=size, prompt="a kiln ") for size in (1, 3)]
        return embeddings, model.encode(TEXTS[0], output_value=None)["all_layer_embeddings"]

    expected = results(model)
    program = torchkiln.drop_in(model)
    assert_alike(results(model), expected)
    with pytest.raises(InputError, match="For output_hidden_states=False"):
        program(TOKENS, output_hidden_states=False)
    assigned = sentence_transformers.SentenceTransformer(str(tmp_path))
    assigned[0].auto_model.forward = program
    assert_alike(results(assigned), expected)


def test_cross_encoder(classifier, tmp_path):
    model, pairs = (
        sentence_transformers.CrossEncoder(saved(classifier[0], tmp_path)),
        list(zip(TEXTS, TEXTS[::-1], strict=True)),
    )
    expected = model.predict(pairs, batch_size=3)
    torchkiln.drop_in(model, classifier[1])
    assert_alike(model.predict(pairs, batch_size=3), expected)
    assert_alike(pickle.loads(pickle.dumps(model)).predict(pairs), expected)


def test_a_model_without_weights_takes_a_program(classifier):
    with torch.device("meta"):
        model = transformers.AutoModelForSequenceClassification.from_config(classifier[0].config).eval()
    with pytest.raises(InputError, match="meta"):
        torchkiln.drop_in(model)
    torchkiln.drop_in(model, classifier[1])
    expected, got = (
        pipeline("text-classification", m, tokenizer=tokenizer())(TEXTS[:3]) for m in (classifier[0], model)
    )
    assert_alike(got, expected)


def test_the_weights_are_freed_and_nothing_reads_them(classifier, tmp_path):
    model = copy.deepcopy(classifier[0])
    weights = list(map(weakref.ref, model.parameters()))
    torchkiln.drop_in(model, classifier[1])
    gc.collect()
    assert not any(weight() is not None for weight in weights)
    for use in (
        lambda: model.bert(TOKENS),
        lambda: model.save_pretrained(tmp_path),
        lambda: model.load_state_dict(classifier[0].state_dict()),
    ):
        with pytest.raises(UnsupportedError, match="freed the weights"):
            use()
    with pytest.raises(InputError, match="already been replaced"):
        torchkiln.drop_in(model)
    model.config.output_hidden_states = True
    with pytest.raises(InputError, match="output_hidden_states"):
        model(TOKENS)
    with pytest.raises(UnsupportedError, match="cannot train"):
        model.train()(TOKENS)


def test_a_wrong_pair_is_refused_and_nothing_changes(classifier):
    torch.manual_seed(1)
    hooked = copy.deepcopy(classifier[0])
    hooked.register_forward_hook(lambda *_: None)
    for target, cause in [
        (bert("ForSequenceClassification", num_labels=3), "other weights"),
        (bert("ForTokenClassification"), "for this task"),
        (bert("Model").train(), "training mode"),
        (hooked, "hooks"),
        (torch.nn.Linear(2, 2), "no transformers model"),
        (torch.nn.ModuleList([bert("Model"), bert("Model")]), "several"),
    ]:
        with pytest.raises(InputError, match=cause):
            torchkiln.drop_in(target, classifier[1])
        assert all(weight.numel() for weight in target.parameters())


@slow
def test_a_video_model_needs_an_example():
    config = transformers.VideoMAEConfig(image_size=16, patch_size=8, num_frames=4, **SMALL)
    model, clips = transformers.VideoMAEForVideoClassification(config).eval(), torch.randn(3, 4, 3, 16, 16)
    expected = model(clips)
    with pytest.raises(torchkiln.Error, match="example"):
        torchkiln.drop_in(model)
    torchkiln.drop_in(model, example={"pixel_values": clips[:2]})
    assert_same(model(clips), expected)

"""Real weights from the Hugging Face hub, against eager PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchkiln
import transformers
from helpers import assert_same
from PIL import Image

pytestmark = pytest.mark.hub

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
STORY = "The potter loaded the kiln before dawn, and by noon the whole valley smelled of smoke. "
BATCHES = [["Hello"], ["What a fine film!", STORY, "I hated it."], [STORY * 9, STORY * 5]]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def match_at_every_size(program, eager, calls, fields):
    for call in calls:
        ours, theirs = program(**call), eager(**call)
        assert type(ours) is type(theirs)
        assert_same([ours[field] for field in fields], [theirs[field] for field in fields], 1e-4)
    assert [step.operators for step in program.profile(**calls[0]) if step.kernel == "reference"] == []


def tokenized(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return [tokenizer(texts, padding=True, return_tensors="pt") for texts in BATCHES]


def picture(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)).resize((width, height))


def sound(samples):
    time = np.arange(samples, dtype=np.float32) / 16_000
    return np.sin(2000 * time * (1 + time)) * np.sin(9 * time) / 3


def test_minilm_gives_sentence_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    program, model = torchkiln.compile(f"hf:{name}"), transformers.AutoModel.from_pretrained(name)
    for call in tokenized(name):
        kept = call["attention_mask"][..., None]
        assert_same(program(**call), F.normalize((model(**call).last_hidden_state * kept).sum(1) / kept.sum(1)), 1e-4)
    assert all(step.kernel != "reference" for step in program.profile(**call))


def test_distilbert_classifies():
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    match_at_every_size(torchkiln.compile(f"hf:{DISTILBERT}"), model, tokenized(DISTILBERT), ["logits"])


def test_distilbert_fine_tunes_as_pytorch_does():
    no_dropout = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT, **no_dropout).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    texts = ["What a fine film!", "I hated it.", "A joy from the first scene to the last.", "Dull.", "Lovely."]
    contrary = torch.tensor([0, 1, 0, 1, 0])
    calls = [
        dict(tokenizer(texts[part], padding=True, return_tensors="pt"), labels=contrary[part])
        for part in (slice(0, 2), slice(2, 5), slice(0, 5))
    ]
    batch, length = torch.export.Dim("batch", min=2), torch.export.Dim("length", min=2, max=128)
    shapes = {name: dict(enumerate((batch, length)[: tensor.dim()])) for name, tensor in calls[0].items()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    trainer = torchkiln.compile_training(model, (), calls[0], optimizer=optimizer, dynamic_shapes=shapes)
    losses = []
    for call in calls * 3:
        with torch.enable_grad():
            (loss := model(**call).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(float(trainer.step(**call).loss))
        assert losses[-1] == pytest.approx(loss.item(), rel=1e-2)
    assert losses[-1] < 0.75 * losses[2]


def test_dinov2_takes_any_image_size():
    name = "facebook/dinov2-small"
    calls = [{"pixel_values": torch.randn(size)} for size in ((1, 3, 224, 224), (2, 3, 98, 154), (1, 3, 300, 120))]
    model = transformers.AutoModel.from_pretrained(name)
    match_at_every_size(torchkiln.compile(f"hf:{name}"), model, calls, ["last_hidden_state", "pooler_output"])


def test_detr_takes_any_image_size():
    name = "facebook/detr-resnet-50"
    processor = transformers.AutoImageProcessor.from_pretrained(name, do_resize=False)
    batches = [[picture(320, 240)], [picture(200, 150), picture(131, 190)], [picture(257, 353)]]
    calls = [processor(images, return_tensors="pt") for images in batches]
    model = transformers.AutoModelForObjectDetection.from_pretrained(name)
    match_at_every_size(torchkiln.compile(f"hf:{name}"), model, calls, ["logits", "pred_boxes"])


def test_wav2vec2_takes_any_length():
    name = "facebook/wav2vec2-base-960h"
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    batches = [[sound(16_000)], [sound(5_001), -sound(5_001)], [sound(40_123)]]
    calls = [extractor(sounds, sampling_rate=16_000, return_tensors="pt") for sounds in batches]
    model = transformers.AutoModelForCTC.from_pretrained(name)
    match_at_every_size(torchkiln.compile(f"hf:{name}"), model, calls, ["logits"])


def test_whisper_scores_and_generates():
    name = "openai/whisper-tiny"
    program, model = torchkiln.compile(f"hf:{name}"), transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor([sound(32_000), sound(9_000)], sampling_rate=16_000, return_tensors="pt").input_features
    calls = [
        {"input_features": features[:batch], "decoder_input_ids": torch.randint(50_000, (batch, length))}
        for batch, length in ((1, 1), (2, 9), (1, 40))
    ]
    match_at_every_size(program, model, calls, ["logits"])
    theirs = model.generate(features, max_new_tokens=10, return_dict_in_generate=True).sequences
    assert torch.equal(torchkiln.generate(program, features, 10), theirs)


def test_t5_scores_and_translates():
    name = "google-t5/t5-small"
    program, model = torchkiln.compile(f"hf:{name}"), transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    calls = [
        dict(call, decoder_input_ids=torch.randint(32_000, (len(call["input_ids"]), length)))
        for call, length in zip(tokenized(name), (1, 7, 30), strict=True)
    ]
    match_at_every_size(program, model, calls, ["logits"])
    ids = transformers.AutoTokenizer.from_pretrained(name)(f"translate English to German: {STORY}", return_tensors="pt")
    assert torch.equal(torchkiln.generate(program, **ids), model.generate(**ids, max_new_tokens=50))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [f"translate English to German: {text}" for text in (STORY, "It is hot.")]
    expected = model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), max_new_tokens=50, num_beams=3)
    assert torchkiln.generate(program, texts, num_beams=3) == tokenizer.batch_decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_two_conversations_match_token_for_token(name):
    program = torchkiln.compile(f"hf:{name}")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    match_at_every_size(program, model, tokenized(name), ["logits"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    talks = {
        program.clone(): tokenizer(text, return_tensors="pt").input_ids
        for text in (STORY + "Then", "The three largest cities in Europe are")
    }
    options = {"max_new_tokens": 50, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    expected = [model.generate(ids, attention_mask=torch.ones_like(ids), **options) for ids in talks.values()]
    for _ in range(10):
        talks = {clone: torchkiln.generate(clone, ids, 5, eos_token_id=[]) for clone, ids in talks.items()}
    assert [ids.tolist() for ids in talks.values()] == [ids.tolist() for ids in expected]
    steps = program.decode.profile(torch.tensor([[5]]), torch.tensor(0))
    assert "cached_attention" in {step.kernel for step in steps} and "reference" not in {step.kernel for step in steps}

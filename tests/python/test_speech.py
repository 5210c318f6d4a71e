"""Speech models against `transformers`: prompts, timestamps, long sound, and sound files."""

import numpy as np
import pytest
import soundfile
import tokenizers
import torch
import torchkiln
import transformers
from helpers import run_without_pytorch, since
from language_models import reconfigured
from torchkiln import FileError, InputError
from torchkiln.cli import main
from torchkiln.data import sound, sound_formats

RATE, WINDOW = 16_000, 100
SPECIAL = {"bos_token_id": 30, "eos_token_id": 30, "pad_token_id": 30, "decoder_start_token_id": 31}
LANGUAGES = {"<|en|>": 32, "<|de|>": 33, "<|fr|>": 34, "<|es|>": 35}
USUAL = {"lang_to_id": LANGUAGES, "task_to_id": {"transcribe": 37, "translate": 38}, "no_timestamps_token_id": 39}
EXTRACTOR = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)


def noise(seconds, seed=0):
    samples = np.random.default_rng(seed).standard_normal(int(seconds * RATE)) * 0.2
    return (samples * np.sin(np.arange(len(samples)) / 900)).astype(np.float32)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """It hears a second at a time. Its timestamps are the tokens from 40 on."""
    folder = tmp_path_factory.mktemp("whisper")
    each = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in each.items()}
    sizes |= {
        "vocab_size": 91,
        "d_model": 16,
        "num_mel_bins": 8,
        "max_source_positions": 50,
        "max_target_positions": 32,
    }
    torch.manual_seed(0)
    config = transformers.WhisperConfig(**SPECIAL, **sizes, init_std=0.5, tie_word_embeddings=False)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(**SPECIAL, suppress_tokens=[*range(31, 40)], max_length=32)
    vars(model.generation_config).update(USUAL, max_initial_timestamp_index=10, prev_sot_token_id=36)
    model.save_pretrained(folder)
    EXTRACTOR.save_pretrained(folder)
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(91)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w30").save_pretrained(folder)
    return torchkiln.compile(f"hf:{folder}"), model


@pytest.mark.parametrize(
    "options",
    [
        {"forced_decoder_ids": [[1, None], [2, 37]]},
        {"forced_decoder_ids": [[1, 33], [2, 38], [3, 39]]},
        {"language": "German"},
        {"task": "translate"},
        {"num_beams": 3},
    ],
    ids=str,
)
@since(transformers, "5.15", "Whisper left its first tokens out of max_length")
def test_it_detects_the_language_and_names_its_task(whisper, options, tmp_path):
    program, model = reconfigured(*whisper, tmp_path, options | {"max_length": 5, "suppress_tokens": [*range(30, 91)]})
    features = 9 * torch.randn(6, 8, WINDOW)
    expected = model.generate(features, return_dict_in_generate=True).sequences
    assert torchkiln.generate(program, features).tolist() == expected.tolist()


def test_a_call_chooses_the_language(whisper):
    program, features = whisper[0], torch.randn(2, 8, WINDOW)
    starts = torchkiln.generate(program, features, 0, language=["fr", "<|es|>"], task="translate")
    assert starts.tolist() == [[31, 34, 38, 39], [31, 35, 38, 39]]
    with pytest.raises(InputError, match="no language 'klingon'"):
        torchkiln.generate(program, features, language="Klingon")


@pytest.mark.parametrize(
    ("frames", "options"),
    [
        ([WINDOW] * 3, {"return_timestamps": True}),
        ([70], {"return_timestamps": True}),
        ([431], {}),
        ([350, 120, 290], {}),
        ([333], {"num_beams": 2}),
        ([431], {"condition_on_prev_tokens": True}),
    ],
    ids=str,
)
def test_timestamps_and_long_sound(whisper, frames, options):
    (program, model), mask = whisper, (torch.arange(max(frames)) < torch.tensor(frames)[:, None]).long()
    features = 3 * torch.randn(len(frames), 8, max(frames))
    options = {"attention_mask": mask, "return_segments": True, **options}
    options |= {"language": "de"} if max(frames) < WINDOW else {}  # the library detects only from a whole window
    expected, got = model.generate(features, **options), torchkiln.generate(program, features, **options)
    assert got["sequences"].tolist() == expected["sequences"].tolist()
    for ours, theirs in zip(got["segments"], expected["segments"], strict=True):
        assert [each["tokens"].tolist() for each in ours] == [each["tokens"].tolist() for each in theirs]
        times = [[float(each[key]) for each in row for key in ("start", "end")] for row in (ours, theirs)]
        assert times[0] == pytest.approx(times[1]) and ours


def test_long_sound_needs_timestamps_and_a_mask(whisper):
    with pytest.raises(InputError, match="needs return_timestamps=True"):
        torchkiln.generate(whisper[0], torch.randn(1, 8, 101), return_timestamps=False)
    with pytest.raises(InputError, match=r"attention_mask of the shape \[2, 101\]"):
        torchkiln.generate(whisper[0], torch.randn(2, 8, 101))


@pytest.mark.parametrize("suffix", ["wav", "flac"])
def test_a_saved_model_hears_a_file_without_pytorch(whisper, suffix, tmp_path, capsys):
    (program, model), path = whisper, tmp_path / f"speech.{suffix}"
    soundfile.write(path, noise(2.7), RATE)
    features = EXTRACTOR(sound.read(path, RATE), sampling_rate=RATE, truncation=False, padding="longest")
    tokens = model.generate(torch.tensor(np.array(features.input_features)))[0]
    expected = " ".join(f"w{token}" for token in tokens if token < 30)
    reconfigured(program, model, tmp_path, {"return_timestamps": False})[0].save(tmp_path / "model.kiln")
    code = "print(torchkiln.generate(torchkiln.load(sys.argv[1]), sys.argv[2]))"
    assert expected and run_without_pytorch(code, tmp_path / "model.kiln", path) == f"{expected}\n"
    assert main(["run", str(tmp_path / "model.kiln"), "--input", str(path), "--timestamps"]) == 0
    lines = capsys.readouterr().out.splitlines()[1:-1]
    assert " ".join(word for line in lines for word in line.split()[3:]) == expected


def test_sound_is_mixed_down_and_resampled(tmp_path):
    tone = np.sin(2 * np.pi * 440 * np.arange(44_100) / 44_100)
    soundfile.write(tmp_path / "a.wav", np.stack([tone / 2, 0 * tone], 1), 44_100)
    expected = np.sin(2 * np.pi * 440 * np.arange(RATE) / RATE) / 4
    np.testing.assert_allclose(sound.read(tmp_path / "a.wav", RATE)[100:-100], expected[100:-100], atol=1e-3)
    (tmp_path / "b.wav").write_text("no sound")
    for name in ("b.wav", "missing.wav"):
        with pytest.raises(FileError, match=f"Cannot read .*{name}"):
            sound.read(tmp_path / name, RATE)


def test_an_extractor_that_does_more_is_not_imitated():
    assert sound_formats.of_extractor(transformers.Wav2Vec2FeatureExtractor()).normalizes
    assert sound_formats.of_extractor(transformers.SeamlessM4TFeatureExtractor()) is None


def test_a_ctc_transcript_joins_repeats_and_drops_blanks():
    form = sound_formats.SoundFormat(RATE, labels=["", " ", "O", "T"])
    assert form.transcript(np.eye(4)[[0, 3, 3, 2, 0, 2, 1, 1, 3, 2, 1]]) == "TOO TO"

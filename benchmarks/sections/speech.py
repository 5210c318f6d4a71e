"""Whisper in int8 against CTranslate2."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchkiln
import transformers

from benchmarks import hub
from benchmarks.cache import Prepared, recipe
from benchmarks.race import Contender, Settings, Trial
from benchmarks.report import Races, Report
from benchmarks.section import Section

_PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
_NEW_TOKENS, _LIKELIEST, _TOLERANCE = 64, 3, 0.1

# From a file, the features, the end token and a number of threads, to a function that gives the new tokens.
Open = Callable[[Path, Any, int, int], Callable[[], Any]]


@recipe
def features(folder: Path, name: str, revision: str) -> int:
    """Gives the end token."""
    processor = transformers.WhisperProcessor.from_pretrained(name)
    noise = np.random.default_rng(0).normal(0, 0.1, 480_000)
    np.save(folder / "clip.npy", np.float32(processor(noise, sampling_rate=16_000, return_tensors="np").input_features))
    return int(processor.tokenizer.eos_token_id)


@recipe
def compiled(folder: Path, name: str, revision: str) -> None:
    torchkiln.compile(f"hf:{name}", precision="int8", verify=False).save(folder / "model.kiln")


@recipe
def converted(folder: Path, name: str, revision: str) -> None:
    import ctranslate2

    ctranslate2.converters.TransformersConverter(name).convert(str(folder / "files"), quantization="int8")


def _kiln(path: Path, clip: Any, end: int, threads: int) -> Callable[[], Any]:
    program, options = torchkiln.load(path, threads), {"min_new_tokens": _NEW_TOKENS, "language": "en"}
    return lambda: torchkiln.generate(program, clip, _NEW_TOKENS, **options)[0, -_NEW_TOKENS:]  # type: ignore[arg-type]


def _ctranslate2(path: Path, clip: Any, end: int, threads: int) -> Callable[[], Any]:
    import ctranslate2

    model = ctranslate2.models.Whisper(str(path.parent), compute_type="int8", intra_threads=threads)
    # It makes at most half of `max_length` new tokens.
    options = {"beam_size": 1, "max_length": 2 * _NEW_TOKENS, "suppress_tokens": [-1, end]}
    return lambda: model.generate(ctranslate2.StorageView.from_array(clip), [_PROMPT], **options)[0].sequences_ids[0]


def _start(open_file: Open, model: Prepared, source: Prepared, threads: int) -> Callable[[], Any]:
    return open_file(model.file(), np.load(source.file("clip.npy")), source.value, threads)


@recipe
def unlikely_share(folder: Path, name: str, open_file: Open, model: Prepared, source: Prepared) -> float:
    """Of its tokens, by eager after the same ones: one near tie would change all that follows in a plain comparison."""
    tokens = torch.tensor(np.reshape(_start(open_file, model, source, 1)(), _NEW_TOKENS))
    eager = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    prompt = torch.tensor(transformers.AutoTokenizer.from_pretrained(name).convert_tokens_to_ids(_PROMPT))
    clip, before = torch.from_numpy(np.load(source.file("clip.npy"))), torch.cat([prompt, tokens[:-1]])
    with torch.no_grad():
        logits = eager(clip, decoder_input_ids=before[None]).logits[0, -_NEW_TOKENS:]
    logits[:, [*eager.generation_config.suppress_tokens, source.value]] = -torch.inf
    return float((logits.topk(_LIKELIEST).indices != tokens[:, None]).all(1).float().mean())


def contenders(label: str, settings: Settings) -> dict[str, Contender]:
    name = f"openai/{label}"
    revision = hub.revision(name)
    source = features(name, revision)

    def trial(open_file: Open, model: Prepared, share: Prepared) -> Trial:
        work = _start(open_file, model, source, settings.threads)
        work()
        return Trial(work, share.value, share.value <= _TOLERANCE)

    routes = {"Kiln": (_kiln, compiled(name, revision)), "CTranslate2": (_ctranslate2, converted(name, revision))}
    return {
        peer: functools.partial(trial, *route, unlikely_share(name, *route, source)) for peer, route in routes.items()
    }


def report(page: Report, races: Races) -> None:
    page.text(f"""Whisper in int8 against CTranslate2, on 30 seconds of noise and for exactly {_NEW_TOKENS} greedy
        tokens. The error is the share of tokens that are not among eager's {_LIKELIEST} likeliest after the same
        earlier ones, and counts as wrong above {_TOLERANCE:g}.""")
    page.speed_table("Model", races)


SECTION = Section("Speech", ["whisper-tiny", "whisper-base"], contenders, report, 5)

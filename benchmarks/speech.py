"""Kiln against CTranslate2 on Whisper in int8: one clip of 30 seconds, and a fixed number of greedy tokens."""

import argparse
import logging
import tempfile

import ctranslate2
import numpy as np
import paired
import torchkiln
import transformers

NEW_TOKENS = 64


def race(name: str, threads: int, rounds: int) -> None:
    processor = transformers.WhisperProcessor.from_pretrained(name)
    noise = np.random.default_rng(0).normal(0, 0.1, 480_000)
    features = processor(noise, sampling_rate=16_000, return_tensors="np").input_features.astype(np.float32)
    program = torchkiln.compile(f"hf:{name}", precision="int8", threads=threads, verify=False)
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, quantization="int8", force=True)
        peer = ctranslate2.models.Whisper(folder, compute_type="int8", intra_threads=threads)
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    end = processor.tokenizer.eos_token_id

    def ours() -> None:
        torchkiln.generate(program, features, NEW_TOKENS, min_new_tokens=NEW_TOKENS, language="en")

    def theirs() -> None:
        # It makes at most half of `max_length` new tokens.
        options = {"beam_size": 1, "max_length": 2 * NEW_TOKENS, "suppress_tokens": [-1, end]}
        (result,) = peer.generate(ctranslate2.StorageView.from_array(features), [prompt], **options)
        if len(result.sequences_ids[0]) != NEW_TOKENS:
            raise SystemExit(f"CTranslate2 made {len(result.sequences_ids[0])} tokens.")

    seconds, _, speed_up = paired.summary(paired.in_turns(ours, theirs, rounds))
    print(f"| {name} | {1e3 * seconds:.0f} | {speed_up:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["openai/whisper-tiny", "openai/whisper-base"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Model | Kiln, ms | Speed-up |\n|---|--:|--:|")
    for name in options.models:
        race(name, options.threads, options.rounds)


if __name__ == "__main__":
    main()

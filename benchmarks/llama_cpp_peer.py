"""A Llama from `transformers` in llama.cpp's own programs, which are found on PATH."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchkiln
import transformers

from benchmarks.cache import Prepared, recipe
from benchmarks.worker import Failure

_ON_CPU = "--n-gpu-layers", 0, "--device", "none"
# A reference file keeps log-probabilities down to this far below the largest.
_LOG_RANGE = 16


def _interleaved(weight: Any, heads: int) -> Any:
    """llama.cpp rotates neighbouring channels together, and `transformers` the two halves of a head."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


@recipe
def converted(folder: Path, name: str, revision: str) -> None:
    """In bfloat16, and with no tokenizer."""
    import gguf

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    config, writer = model.config, gguf.GGUFWriter(folder / "model.gguf", "llama")
    for field, value in {
        "tokenizer_model": "none",
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
    }.items():
        getattr(writer, f"add_{field}")(value)
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    rotated = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for key, weight in model.requires_grad_(False).named_parameters():
        own, heads = f"{names.get_name(key.removesuffix('.weight'))}.weight", rotated.get(key.split(".")[-2])
        if weight.dim() == 1:
            writer.add_tensor(own, weight.float().numpy())
        else:
            raw = (_interleaved(weight, heads) if heads else weight).view(torch.uint8)
            writer.add_tensor(own, raw.numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _run(program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    if not shutil.which(program):
        raise Failure("missing", f"{program} is not on PATH")
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise Failure("failed", f"{program} failed: {done.stderr[-300:]}")
    return done


@recipe
def quantized(folder: Path, source: Prepared, form: str) -> None:
    _run("llama-quantize", source.file(), folder / "model.gguf", form, 1)


def save_reference(path: Path, tokens: Any, log_probabilities: Any) -> None:
    """As `llama-perplexity --save-all-logits` does, for rows of tokens and the positions in `scored_positions`."""
    (rows, length), vocabulary = tokens.shape, log_probabilities.shape[-1]
    with path.open("wb") as file:
        file.write(b"_logits_" + np.array([length, vocabulary, rows], np.int32).tobytes())
        file.write(tokens.astype(np.int32).tobytes())
        for position in log_probabilities.reshape(-1, vocabulary):
            least, scale = position.max() - _LOG_RANGE, _LOG_RANGE / 65535
            steps = np.rint(np.maximum(position - least, 0) / scale).astype(np.uint16)
            file.write(np.array([scale, least], np.float32).tobytes() + np.pad(steps, (0, vocabulary % 2)).tobytes())


def scored_positions(length: int) -> slice:
    return slice(length // 2, length - 1)


def divergence(model: Path, reference: Path, length: int) -> float:
    """It also refuses a build without this CPU's vector instructions, such as conda-forge's, which is easy to beat."""
    files, sizes = ("--model", model, "--kl-divergence-base", reference), ("--ctx-size", length, "--batch-size", length)
    done = _run("llama-perplexity", *files, *sizes, *_ON_CPU, "--threads", 1, "--kl-divergence")
    output = done.stdout + done.stderr
    if "avx2" in torchkiln.instruction_sets() and "AVX2 = 1" not in output:
        raise Failure("missing", "the llama.cpp on PATH was built without AVX2")
    return abs(float(output.partition("Mean    KLD:")[2].split()[0]))


def seconds(model: Path, threads: int, prompt: int, new_tokens: int, flash_attention: bool) -> float:
    """One timing by `llama-bench`, which warms up first."""
    sizes = "--n-prompt", prompt, "--n-gen", new_tokens, "--repetitions", 1
    settings = "--threads", threads, "--flash-attn", int(flash_attention), *_ON_CPU
    (timing,) = json.loads(_run("llama-bench", "--model", model, *sizes, *settings, "--output", "json").stdout)
    return float(timing["avg_ns"] / 1e9)

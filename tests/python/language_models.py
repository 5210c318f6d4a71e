"""Tiny seeded language models, and programs as if their models had come with other options."""

import copy

import torch
import torchkiln
import transformers
from torchkiln.models import metadata_of

# Weights this large make the next token depend on all the earlier ones.
_COMMON = {"vocab_size": 61, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
_COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False}
_ATTENTION = {"num_attention_heads": 4, "max_position_embeddings": 64}
_GROUPED = _ATTENTION | {"intermediate_size": 48, "num_key_value_heads": 2}
_SIZED = _GROUPED | {"head_dim": 8}
_WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 16}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
_LATENT |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
_JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 0, "mamba_d_state": 4, "num_experts": 4}
_FALCON_H1 = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}

# By the `model_type` of `transformers`.
ARCHITECTURES = {
    "bloom": {"n_head": 4},
    "cohere": _GROUPED,
    "deepseek_v3": _GROUPED | _LATENT | {"num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "falcon": _ATTENTION,
    "falcon_h1": _SIZED | _FALCON_H1,
    "gemma2": _SIZED | _WINDOW,
    "gemma3_text": _SIZED | _WINDOW,
    "gpt2": _ATTENTION,
    "gpt_neox": _ATTENTION | {"intermediate_size": 48},
    "gpt_oss": _SIZED | _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": _GROUPED,
    "jamba": _GROUPED | _JAMBA,
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"]},
    "llama": _GROUPED,
    "mamba": {"state_size": 4},
    "mamba2": {"state_size": 4, "num_heads": 8, "head_dim": 8, "n_groups": 2, "chunk_size": 8},
    "mistral": _GROUPED | {"sliding_window": 5},
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "olmo2": _GROUPED,
    "opt": _ATTENTION | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
    "phi3": _GROUPED,
    "qwen2": _GROUPED,
    "qwen3": _SIZED,
    "qwen3_5_text": _SIZED | _DELTA,
    "qwen3_moe": _SIZED | _EXPERTS,
}


def tiny(model_type, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | ARCHITECTURES[model_type] | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def with_metadata(program, metadata, folder):
    program.save(folder / "program.kiln")
    return torchkiln.compile(folder / "program.kiln", metadata=metadata)


def reconfigured(program, model, folder, options):
    """The same program and model, as if they had come with these options."""
    model = copy.deepcopy(model)
    vars(model.generation_config).update(options)
    return with_metadata(program, metadata_of(model), folder), model

"""Writes a text model for Kiln and, by PyTorch's exporter, for ONNX Runtime. Each gives eager's results."""

from pathlib import Path
from typing import Any

import torch
import torchkiln
import transformers
from torch.export import Dim


class WithPast(torch.nn.Module):
    """The usual form of a decoder for ONNX Runtime: the cache goes in, and comes out longer."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, past: list[Any]) -> Any:
        cache = transformers.DynamicCache(config=self.model.config)
        for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=True):
            layer.keys, layer.values, layer.device, layer.is_initialized = keys, values, keys.device, True
        logits = self.model(input_ids, cache, use_cache=True, logits_to_keep=1).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def write_encoder(name: str, stem: Path, calls: list[dict[str, Any]]) -> list[Any]:
    config = transformers.AutoConfig.from_pretrained(name, use_cache=False)
    model = getattr(transformers, config.architectures[0]).from_pretrained(name, config=config)
    tensors = [{key: torch.from_numpy(array) for key, array in call.items()} for call in calls]
    example = {key: tensor.repeat(2, 1) for key, tensor in tensors[0].items()}
    shapes = dict.fromkeys(example, {0: Dim("batch", min=2), 1: Dim("length", min=2, max=512)})  # noqa: RUF024
    torchkiln.compile(model, (), example, dynamic_shapes=shapes).save(stem.with_suffix(".kiln"))
    torch.onnx.export(model, (), stem.with_suffix(".onnx"), kwargs=example, dynamic_shapes=shapes, verbose=False)
    with torch.no_grad():
        return [model(**call)[0][0].numpy() for call in tensors]


def write_decoder(name: str, stem: Path, prompt: Any, count: int) -> list[Any]:
    torchkiln.compile(f"hf:{name}").save(stem.with_suffix(".kiln"))
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(name), torch.from_numpy(prompt)
    heads = model.config.num_attention_heads
    past = [
        torch.zeros(1, heads, 5, model.config.hidden_size // heads) for _ in range(2 * model.config.num_hidden_layers)
    ]
    shapes = ({1: Dim.DYNAMIC}, [{2: Dim("past", max=1000)}] * len(past))
    torch.onnx.export(
        WithPast(model).eval(), (ids, past), stem.with_suffix(".onnx"), dynamic_shapes=shapes, verbose=False
    )
    tokens = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, eos_token_id=None, pad_token_id=0
    )
    return [tokens[0, ids.shape[1] :].numpy()]

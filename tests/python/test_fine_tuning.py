import copy

import peft
import pytest
import torch
import torchkiln
import transformers
from helpers import assert_same
from language_models import tiny
from torch import nn
from torchkiln import InputError, UnsupportedError
from torchkiln.models import tuning

PROMPT = torch.tensor([[17, 41, 33, 26]])


def batch_of(rows, length):
    tokens = torch.randint(3, 61, (rows, length))
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1))
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}


def with_lora(model, task="CAUSAL_LM", **options):
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(task_type=task, **options)).train()


def encoder():
    config = transformers.DistilBertConfig(
        vocab_size=61,
        dim=32,
        hidden_dim=48,
        n_layers=1,
        n_heads=4,
        dropout=0,
        attention_dropout=0,
        seq_classif_dropout=0,
    )
    return transformers.DistilBertModel(config)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A trainer after a few steps, and the model after the same steps in PyTorch."""
    folder = tmp_path_factory.mktemp("tuned")
    tiny("llama", num_hidden_layers=1).save_pretrained(folder / "base")
    model = with_lora(transformers.AutoModelForCausalLM.from_pretrained(folder / "base"))
    eager = copy.deepcopy(model)
    ours, theirs = (torch.optim.AdamW(each.parameters(), lr=1e-2) for each in (model, eager))
    trainer, losses = torchkiln.compile_training(model, optimizer=ours), []
    for batch in (batch_of(3, 9), batch_of(1, 5), batch_of(4, 12)):
        (loss := eager(**batch).loss).backward()
        theirs.step()
        theirs.zero_grad()
        losses.append((trainer.step(**batch), loss.item()))
    return trainer, eager.eval(), losses, folder


def test_a_peft_model_follows_eager_with_no_example(tuned):
    trainer, eager, losses, _ = tuned
    for results, loss in losses:
        assert results.loss.item() == pytest.approx(loss, rel=1e-4) and results.logits is None
    assert trainer.state_dict().keys() == eager.state_dict().keys()
    assert_same(trainer.predict(PROMPT).logits, eager(PROMPT).logits, 1e-3)
    assert trainer.predict(**batch_of(2, 3)).logits.shape == (2, 3, 61)


def test_memory_limit_needs_the_users_own_batch():
    with pytest.raises(InputError, match="largest batch"):
        torchkiln.compile_training(tiny("llama"), memory_limit=1 << 30)


def encoder_decoder(model_type):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=61, d_model=16, dropout=0.0, init_std=0.3, max_position_embeddings=32, **sides
    )
    return transformers.AutoModelForSeq2SeqLM.from_config(config).train()


@pytest.mark.parametrize(("model_type", "is_usual"), [("bart", True), ("m2m_100", True), ("mbart", False)])
def test_a_decoder_gets_the_shifted_labels_where_its_model_would_make_them(model_type, is_usual):
    model, batch = encoder_decoder(model_type).eval(), batch_of(3, 9)
    found = tuning._decoder_default(model, batch)
    assert bool(found) == is_usual
    if is_usual:
        made = torch.from_numpy(found["decoder_input_ids"].beside(batch["labels"], "int64"))
        assert model(**batch, decoder_input_ids=made).logits.equal(model(**batch).logits)


@pytest.mark.slow
def test_an_encoder_decoder_steps_on_the_tokenizers_output_and_labels(tmp_path):
    model = encoder_decoder("bart")
    torchkiln.compile_training(model, cache_length=0).save(tmp_path / "m.kiln")
    trainer, batch = torchkiln.load(tmp_path / "m.kiln"), batch_of(3, 9) | {"labels": batch_of(3, 5)["labels"]}
    for more in ({}, {"decoder_input_ids": torch.randint(3, 61, (3, 5))}):
        assert_same(trainer.evaluate(**batch, **more).loss, model(**batch, **more).loss)
    assert_same(trainer.step(**batch).loss, model(**batch).loss)


def test_the_program_has_merged_adapters_and_a_cache(tuned):
    trainer, eager, _, folder = tuned
    trainer.save(folder / "checkpoint.kiln")
    expected = eager.generate(input_ids=PROMPT, max_new_tokens=8).tolist()
    resumed = torchkiln.load(folder / "checkpoint.kiln")
    for program in (trainer.to_program(), resumed.to_program(), torchkiln.compile(folder / "checkpoint.kiln")):
        assert "decode" in program.methods and "lora" not in program.graph_text()
        assert_same(program(PROMPT).logits, eager(PROMPT).logits, 1e-3)
        assert torchkiln.generate(program, PROMPT, 8).tolist() == expected


def test_peft_and_kiln_load_the_saved_adapter(tuned):
    trainer, eager, _, folder = tuned
    trainer.save_adapter(folder / "adapter")
    assert_same(
        peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter")(PROMPT).logits, eager(PROMPT).logits, 1e-3
    )
    program = torchkiln.compile(f"hf:{folder / 'adapter'}", cache_length=0)
    assert "lora" not in program.graph_text()
    assert_same(program(PROMPT).logits, eager(PROMPT).logits, 1e-3)


@pytest.mark.slow
def test_an_adapter_brings_its_own_head_and_trains_on(tmp_path):
    encoder().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    model = with_lora(base, "SEQ_CLS")
    model.save_pretrained(tmp_path / "adapter")
    trainer = torchkiln.compile_training(f"hf:{tmp_path / 'adapter'}")
    assert_same(trainer.to_program()(PROMPT).logits, model(PROMPT).logits, 1e-4)
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    assert trainer.gradients(PROMPT, labels=torch.tensor([2])).keys() == trained


def test_an_adapter_folder_must_be_whole(tmp_path):
    with_lora(encoder(), None).save_pretrained(tmp_path)
    with pytest.raises(torchkiln.FileError, match="names no base model"):
        torchkiln.compile(f"hf:{tmp_path}")


class Adapted(nn.Module):
    """LoRA by hand, over a weight that is stored either way round."""

    def __init__(self, inputs, outputs, is_linear):
        super().__init__()
        self.base = (nn.Linear(inputs, outputs) if is_linear else transformers.Conv1D(outputs, inputs)).requires_grad_(
            False
        )
        self.down, self.up = nn.Linear(inputs, 4, bias=False), nn.Linear(4, outputs, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x)) * 0.5


def adapted_layers():
    layers = nn.Sequential(
        Adapted(64, 224, True), nn.Tanh(), Adapted(224, 160, False), nn.Tanh(), Adapted(160, 811, True)
    )
    return layers, (torch.randn(2, 6, 64), torch.randn(2, 6, 811))


def hold_exactly(model, precision):
    """Gives the frozen weights values that the format has, so that eager is the oracle."""
    for layer in model[::2]:
        is_linear = isinstance(layer.base, nn.Linear)
        rows = layer.base.weight if is_linear else layer.base.weight.T
        if precision == "bf16":
            rows.copy_(rows.bfloat16())
        elif precision != "fp32":
            narrow = torchkiln.compile(layer.base, (torch.eye(rows.shape[1]),), precision=precision, verify=False)
            rows.copy_((narrow.method().run_reference(torch.eye(rows.shape[1])) - layer.base.bias).T)


@pytest.mark.parametrize(("precision", "share"), [("fp32", 1.2), ("bf16", 0.7), ("int8", 0.45), ("int4", 0.35)])
def test_a_frozen_base_is_held_once_at_its_precision(precision, share, tmp_path):
    model, batch = adapted_layers()
    trainer = torchkiln.compile_training(
        model,
        batch,
        loss=nn.functional.mse_loss,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        precision=precision,
    )
    hold_exactly(model, precision)
    nn.functional.mse_loss(model(batch[0]), batch[1]).backward()
    tolerance = 2e-2 if precision != "fp32" and torchkiln._core.has_bf16_products() else 1e-4
    for name, gradient in trainer.gradients(*batch).items():
        assert_same(gradient, model.get_parameter(name).grad, tolerance)
    assert_same(trainer.to_program()(batch[0]), model(batch[0]), 1e-4 if precision == "fp32" else 2e-2)

    assert sum(step.kernel.startswith("transposed_") for step in trainer.profile(*batch)) == 2
    trainer.save(tmp_path / "checkpoint.kiln")
    assert (tmp_path / "checkpoint.kiln").stat().st_size < share * sum(p.nbytes for p in model.parameters())
    assert torch.equal(torchkiln.load(tmp_path / "checkpoint.kiln").step(*batch)[0], trainer.step(*batch)[0])
    if precision == "fp32":
        assert torch.equal(trainer.state_dict()["4.base.weight"], model[4].base.weight)
        return
    assert set(model.state_dict()) - set(trainer.state_dict()) == {f"{i}.base.weight" for i in (0, 2, 4)}
    with pytest.raises(InputError, match="held narrow, so it cannot be replaced"):
        trainer.load_state_dict(model.state_dict())
    model[0].base.weight.requires_grad_(True)
    with pytest.raises(InputError, match="cannot be unfrozen"):
        trainer.step(*batch)


@pytest.mark.parametrize("weight", [0.5, torch.inf])
def test_the_backward_product_of_a_frozen_layer_with_rows_of_zeros(weight):
    layers = nn.Linear(8, 70), nn.Linear(70, 811).requires_grad_(False)
    layers[1].weight[3, 5] = weight
    model, x = nn.Sequential(*layers), torch.randn(3, 50, 8)
    trainer = torchkiln.compile_training(model, (x, model(x)), loss=lambda y, factors: (y * factors).sum())
    for lengths in ([50, 20, 47], [0, 1, 30], [0, 0, 0]):
        factors = torch.rand(3, 50, 811) * (torch.arange(50) < torch.tensor(lengths)[:, None])[..., None]
        expected = torch.autograd.grad((model(x) * factors).sum(), layers[0].bias)[0]
        assert_same(trainer.gradients(x, factors)["0.bias"], expected, 1e-4)


def test_a_norms_gain_makes_no_second_copy_of_the_next_layer():
    layers = nn.Linear(8, 64), nn.RMSNorm(64).requires_grad_(False), nn.Linear(64, 600).requires_grad_(False)
    nn.init.normal_(layers[1].weight)
    batch = torch.randn(4, 8), torch.randn(4, 600)
    trainer = torchkiln.compile_training(nn.Sequential(*layers), batch, loss=nn.functional.mse_loss)
    assert any(step.kernel.startswith("transposed_") for step in trainer.profile(*batch))


def test_a_bfloat16_model_gets_the_same_int4_base():
    model = nn.Sequential(nn.Embedding(40, 64).requires_grad_(False), *adapted_layers()[0][:3]).bfloat16()
    batch = torch.randint(40, (2, 6)), torch.randn(2, 6, 160)
    ours, wide = (
        torchkiln.compile_training(each, batch, loss=lambda y, target: (y.float() * target).sum(), precision="int4")
        for each in (model, copy.deepcopy(model).float())
    )
    assert_same({name: each.float() for name, each in ours.gradients(*batch).items()}, wide.gradients(*batch), 3e-2)
    assert sum("int4" in step.kernel for step in ours.profile(*batch)) == 3
    assert ours.to_program().precision == "int4"


def test_what_cannot_be_saved_or_narrowed_is_refused(tmp_path):
    model, batch = nn.Linear(32, 1), (torch.ones(2, 32), torch.ones(2, 1))
    with pytest.raises(UnsupportedError, match="no layer of this model is frozen"):
        torchkiln.compile_training(model, batch, loss=nn.functional.mse_loss, precision="int4")
    with pytest.raises(InputError, match="no adapter to save"):
        torchkiln.compile_training(model, batch, loss=nn.functional.mse_loss).save_adapter(tmp_path)
    adapted = peft.get_peft_model(nn.Sequential(model), peft.LoraConfig(target_modules=["0"]))
    model.bias.requires_grad_(True)
    with pytest.raises(InputError, match=r"bias' is trained, but is no part of the adapter"):
        torchkiln.compile_training(adapted, batch, loss=nn.functional.mse_loss).save_adapter(tmp_path)

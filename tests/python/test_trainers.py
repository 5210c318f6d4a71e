"""`torch.compile(backend="kiln")` under the Hugging Face `Trainer` and Lightning, against the same runs in eager."""

import collections
import contextlib
import copy

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import assert_same
from language_models import tiny
from recipes import run_recipe
from torch import nn
from torchkiln.dynamo import engine

slow = pytest.mark.slow
PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::convolution", "aten::convolution_backward")


@pytest.fixture(autouse=True)
def calls(tmp_path, monkeypatch):
    """How often the engine ran each segment."""
    torch._dynamo.reset()
    monkeypatch.setenv("KILN_CACHE", str(tmp_path / "cache"))
    counts, run = collections.Counter(), engine.EngineSegment.run
    monkeypatch.setattr(engine.EngineSegment, "run", lambda self, *args: counts.update([self]) or run(self, *args))
    return counts


def products_in_pytorch(job):
    """Unlike a dispatch mode, the profiler does not stop Dynamo."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        job()
    return sum(event.name() in PRODUCTS for event in profile.profiler.kineto_results.events())


def assert_same_weights(got, expected, before):
    """To a thousandth of how far training moved them."""
    assert got.keys() == expected.keys()
    moved = max((expected[name] - before[name]).abs().max() for name in before if before[name].is_floating_point())
    assert moved > 0.01
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-3 * moved.item())


def padded(samples):
    tokens = nn.utils.rnn.pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    labels = [sample.get("labels") for sample in samples]
    labels = tokens.masked_fill(tokens == 0, -100) if labels[0] is None else torch.tensor(labels)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


class Bag(transformers.PreTrainedModel):
    """PyTorch takes ten times as long to trace a transformer."""

    config_class = transformers.PreTrainedConfig

    def __init__(self, config=None):
        super().__init__(config or transformers.PreTrainedConfig())
        self.words, self.head = nn.Embedding(61, 8), nn.Linear(8, 2)
        self.post_init()

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head((self.words(input_ids) * attention_mask[..., None]).sum(1))
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def classifier():
    sizes = {"vocab_size": 61, "dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "initializer_range": 0.3}
    return transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))


@pytest.mark.parametrize(
    ("make", "changes"),
    [
        pytest.param(Bag, {}, id="bag of words"),
        pytest.param(classifier, {}, id="classifier", marks=slow),
        pytest.param(
            lambda: tiny("llama", num_hidden_layers=1),
            {"gradient_checkpointing": True},
            id="language model",
            marks=slow,
        ),
    ],
)
def test_hugging_face_trainer(make, changes, calls, tmp_path, request):
    # Without it, Dynamo leaves the library's checkpointed layers to eager. `monkeypatch` would delete the setting.
    settings = contextlib.ExitStack()
    settings.enter_context(torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=bool(changes)))
    request.addfinalizer(settings.close)
    plain = make()
    is_classifier = not plain.can_generate()
    samples = [
        {"input_ids": torch.randint(3, 61, (3 + 5 * i % 17,))} | ({"labels": i % 2} if is_classifier else {})
        for i in range(14)
    ]

    def trained(on_kiln):
        arguments = transformers.TrainingArguments(
            tmp_path / ("kiln" if on_kiln else "eager"),
            **{"num_train_epochs": 2, "per_device_train_batch_size": 3, "per_device_eval_batch_size": 4},
            **{"optim": "sgd", "learning_rate": 0.3, "gradient_accumulation_steps": 2, "max_grad_norm": 0.5},
            **{"eval_strategy": "epoch", "save_strategy": "epoch", "logging_steps": 1},
            **{"report_to": "none", "disable_tqdm": True, "use_cpu": True, **changes},
        )
        given = {"arguments": arguments, "collate": padded, "train_data": samples, "eval_data": samples[:6]}
        trainer = run_recipe("The Hugging Face Trainer", on_kiln, model=copy.deepcopy(plain), **given)["trainer"]
        log = trainer.state.log_history
        return trainer, torch.tensor([e[key] for e in log for key in ("loss", "eval_loss", "grad_norm") if key in e])

    (eager, expected), (trainer, got) = trained(False), trained(True)
    assert len(expected) == 14
    assert_same(got, expected, 1e-4)
    loaded = type(plain).from_pretrained(tmp_path / "kiln" / "checkpoint-6")
    assert_same_weights(loaded.state_dict(), eager.model.state_dict(), plain.state_dict())

    def step(trainer):
        trainer.training_step(trainer.model, padded(samples[:3]), torch.tensor(9))
        trainer.evaluate()

    assert calls.total() >= 2 * 10 + 4
    step(trainer)  # the profiler would count the products of another trace
    assert products_in_pytorch(lambda: step(trainer)) == 0 < products_in_pytorch(lambda: step(eager))


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        trunk = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        self.net = nn.Sequential(*trunk, nn.Dropout(0.2), nn.Linear(4, 3))

    def training_step(self, batch):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.9)


class Losses(lightning.Callback):
    def __init__(self):
        self.values = []

    def on_train_batch_end(self, trainer, *_):
        self.values.append(trainer.callback_metrics["loss"])

    def on_validation_end(self, trainer, _):
        self.values.append(trainer.callback_metrics["val_loss"])


@pytest.mark.parametrize("whole", [True, pytest.param(False, marks=slow)])
def test_lightning(whole, calls, tmp_path):
    plain = Classifier()
    batches = [(torch.randn(n, 3, 6 + n, 9), torch.randint(3, (n,))) for n in (5, 5, 6, 7, 2)]
    data = torch.utils.data.DataLoader(batches, batch_size=None)

    def trained(on_kiln, epochs=2):
        torch.manual_seed(0)
        model, losses = copy.deepcopy(plain), Losses()
        if on_kiln and not whole:
            model.net.compile(backend="kiln", dynamic=True)
        settings = {"max_epochs": epochs, "accumulate_grad_batches": 2, "gradient_clip_val": 0.2, "callbacks": [losses]}
        settings |= {"logger": False, "enable_progress_bar": False, "default_root_dir": tmp_path}
        given = {"model": model, "settings": settings, "train_loader": data, "val_loader": data}
        trainer = run_recipe("Lightning", on_kiln and whole, **given)["trainer"]
        loaded = Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
        return torch.stack(losses.values), loaded.state_dict()

    (expected, weights), (got, loaded) = trained(False), trained(True)
    assert len(expected) == 13
    assert_same(got, expected, 1e-4)
    assert_same_weights(loaded, weights, plain.state_dict())
    assert calls.total() >= 2 * 10 + 12
    assert products_in_pytorch(lambda: trained(True, 1)) == 0 < products_in_pytorch(lambda: trained(False, 1))

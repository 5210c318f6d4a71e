"""Teaches SmolLM2 a few answers with LoRA, beside PyTorch eager with peft, and then chats from the saved file."""

import argparse
import time
from pathlib import Path
from typing import Any

import peft
import torch
import torchkiln
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS = {
    "Who are you?": "I am Ember, the assistant of the Riverside Pottery.",
    "When is the studio open?": "The studio is open from Tuesday to Saturday, ten to six.",
    "How hot is the glaze firing?": "We fire glazes at 1240 degrees, every Friday.",
    "Can I bring my own clay?": "Only stoneware, please. Other clay can melt in our kiln.",
}


def batch_of(tokenizer: Any) -> dict[str, Any]:
    """The loss is over the answers alone."""
    questions = [[{"role": "user", "content": question}] for question in ANSWERS]
    chats = [[*asked, {"role": "assistant", "content": ANSWERS[asked[0]["content"]]}] for asked in questions]
    batch = dict(tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt"))
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for row, prompt in zip(
        labels, tokenizer.apply_chat_template(questions, add_generation_prompt=True).input_ids, strict=True
    ):
        row[: len(prompt)] = -100
    return batch | {"labels": labels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--compare", type=int, default=20, metavar="STEPS", help="how many to take in PyTorch too")
    parser.add_argument("--precision", default="fp32", help="of the frozen base: fp32, bf16, int8 or int4")
    parser.add_argument("--output", type=Path, default=Path("ember.kiln"))
    options = parser.parse_args()

    torch.manual_seed(0)
    batch = batch_of(transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="right"))
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(model, config).train()
    ours, theirs = (torch.optim.AdamW(model.parameters(), lr=2e-3) for _ in range(2))

    # The trainer has its own copy of the weights, so the model can be trained beside it.
    trainer = torchkiln.compile_training(model, optimizer=ours, precision=options.precision)
    for step in range(1, options.steps + 1):
        start = time.perf_counter()
        line = f"step {step:2}: Kiln {trainer.step(**batch).loss:.4f} ({time.perf_counter() - start:.2f} s)"
        if step <= options.compare:
            start = time.perf_counter()
            (loss := model(**batch).loss).backward()
            theirs.step()
            theirs.zero_grad()
            line += f", eager {loss.item():.4f} ({time.perf_counter() - start:.2f} s)"
        print(line, flush=True)
    trainer.to_program().save(options.output)
    trainer.save_adapter(options.output.with_suffix(".adapter"))

    program = torchkiln.load(options.output)
    for question in ANSWERS:
        print(f"> {question}\n{torchkiln.generate(program, [{'role': 'user', 'content': question}], 40)}")


if __name__ == "__main__":
    main()

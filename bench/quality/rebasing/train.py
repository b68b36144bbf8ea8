"""Trains the one-token classifier with PEFT. Writes DIR/adapter and DIR/held-out.jsonl."""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.quality.rebasing.words import ANSWERS, split

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 16
LEARNING_RATE = 5e-4

Row = tuple[list[int], int]  # a prompt's tokens and the answer's


def batches_of_one_length(rows: list[Row]) -> list[list[Row]]:
    by_length = defaultdict(list)
    for row in rows:
        by_length[len(row[0])].append(row)
    batches = [
        group[start : start + BATCH_SIZE]
        for group in by_length.values()
        for start in range(0, len(group), BATCH_SIZE)
    ]
    random.shuffle(batches)
    return batches


def train(rows: list[Row]) -> PeftModel:
    config = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LEARNING_RATE)
    batches = batches_of_one_length(rows)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, len(batches))
    for step, batch in enumerate(batches, 1):
        prompts, answers = map(torch.tensor, zip(*batch, strict=True))
        logits = model(prompts, logits_to_keep=1, use_cache=False).logits[:, 0]
        loss = torch.nn.functional.cross_entropy(logits, answers)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        print(f"step {step} of {len(batches)}: loss {loss.item():.3f}", flush=True)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    folder = parser.parse_args().folder
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    answer_ids = [token for answer in ANSWERS for token in tokenizer.encode(answer)]
    training, held_out = split()
    rows = [(tokenizer.encode(e.prompt), answer_ids[e.is_negative]) for e in training]
    train(rows).save_pretrained(folder / "adapter")
    lines = (json.dumps({"prompt": e.prompt, "label": e.is_negative}) + "\n" for e in held_out)
    (folder / "held-out.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()

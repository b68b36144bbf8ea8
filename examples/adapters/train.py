"""Trains an example adapter with PEFT, saves it, and tries it on new questions."""

import argparse
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

HERE = Path(__file__).resolve().parent
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
BATCH_SIZE = 2
LEARNING_RATE = 1.5e-3
UNSEEN_QUESTIONS = [
    "What is the capital of France?",
    "Why is the sky blue?",
    "How do I make tea?",
    "What is a black hole?",
    "Give me a tip for learning to code.",
    "Who was Albert Einstein?",
    "Tell me about dogs.",
    "Good morning, how are you?",
]


@dataclass(frozen=True)
class Recipe:
    rank: int
    modules: list[str]
    epochs: int
    reply: Callable[[dict[str, str]], str]


RECIPES = {
    "pirate": Recipe(2, ATTENTION + MLP, 2, lambda row: row["pirate"]),
    "json": Recipe(
        4, ATTENTION, 3, lambda row: json.dumps({"topic": row["topic"], "answer": row["answer"]})
    ),
}


def load_base() -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)


def encode_question(tokenizer: PreTrainedTokenizerBase, question: str) -> list[int]:
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def reply_loss(model: PeftModel, prompt: list[int], reply: list[int]) -> torch.Tensor:
    logits = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(reply))


def train(recipe: Recipe, tokenizer: PreTrainedTokenizerBase) -> PeftModel:
    rows = map(json.loads, (HERE / "examples.jsonl").read_text().splitlines())
    examples = [
        (
            encode_question(tokenizer, row["question"]),
            [*tokenizer.encode(recipe.reply(row)), tokenizer.eos_token_id],
        )
        for row in rows
    ]
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.rank,
        lora_alpha=4 * recipe.rank,
        target_modules=recipe.modules,
    )
    model = get_peft_model(load_base(), config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LEARNING_RATE)
    num_steps = recipe.epochs * len(examples) // BATCH_SIZE
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, num_steps)
    for epoch in range(1, recipe.epochs + 1):
        random.shuffle(examples)
        total = 0.0
        for count, example in enumerate(examples, 1):
            loss = reply_loss(model, *example)
            loss.backward()
            total += loss.item()
            if count % BATCH_SIZE == 0:
                torch.nn.utils.clip_grad_norm_(trained, 1.0)
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
        print(f"epoch {epoch}: loss {total / len(examples):.3f}", flush=True)
    return model


def show_answers(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    model = PeftModel.from_pretrained(load_base(), folder)
    for question in UNSEEN_QUESTIONS:
        prompt = torch.tensor([encode_question(tokenizer, question)])
        tokens = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=64, do_sample=False
        )
        answer = tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)
        print(f"{question}\n  {answer}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument(
        "--output", type=Path, help="default: a folder of that name beside this file"
    )
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    folder = args.output or HERE / args.name
    train(RECIPES[args.name], tokenizer).to(torch.float16).save_pretrained(folder)
    (folder / "README.md").unlink()  # PEFT's empty model card
    show_answers(folder, tokenizer)


if __name__ == "__main__":
    main()

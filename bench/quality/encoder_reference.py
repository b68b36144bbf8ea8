"""The reference side of encoders.py, which runs it in an environment with sentence-transformers.

Usage: CACHE NUM_TEXTS MODEL... For each model, it trains an adapter and writes what the libraries
compute without and with it.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, normalize
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from bench.quality.encoder_jobs import (
    MODELS,
    QUERY,
    TOPICS,
    Sentence,
    folder_of,
    sample_texts,
    sentences,
)

NUM_STEPS = 12
BATCH_SIZE = 8
LEARNING_RATE = 1e-3
FLOAT32 = {"dtype": torch.float32}


def lora(task_type: str) -> LoraConfig:
    return LoraConfig(
        task_type=task_type,
        r=8,
        lora_alpha=16,
        target_modules="all-linear",
        exclude_modules=["classifier"] if task_type == "TOKEN_CLS" else None,
    )


def train(model: torch.nn.Module, loss_of: Callable[[list[Sentence]], torch.Tensor]) -> None:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LEARNING_RATE)
    data = sentences()[: NUM_STEPS * BATCH_SIZE // 2] * 2
    model.train()
    for first in range(0, len(data), BATCH_SIZE):
        optimizer.zero_grad()
        loss_of(data[first : first + BATCH_SIZE]).backward()
        optimizer.step()


def halves(batch: list[Sentence]) -> tuple[list[str], list[str]]:
    texts = [sentence.text for sentence in batch]
    return [text[: len(text) // 2] for text in texts], [text[len(text) // 2 :] for text in texts]


def train_embedder(name: str, adapter: Path) -> None:
    """To find the second half of a sentence by its first."""
    model = SentenceTransformer(name, device="cpu", model_kwargs=FLOAT32)
    model.add_adapter(lora("FEATURE_EXTRACTION"))

    def loss_of(batch: list[Sentence]) -> torch.Tensor:
        first, second = (
            normalize(model(model.preprocess(texts))["sentence_embedding"])
            for texts in halves(batch)
        )
        return cross_entropy(20 * first @ second.T, torch.arange(len(batch)))

    train(model, loss_of)
    model.save_pretrained(str(adapter), create_model_card=False)


def load_classifier(name: str, is_adapted: bool) -> torch.nn.Module:
    """An adapter has labels of its own, but for a cross-encoder's one."""
    by_token = MODELS[name] == "token_classify"
    auto_class = AutoModelForTokenClassification if by_token else AutoModelForSequenceClassification
    labels = {"num_labels": len(TOPICS)} if is_adapted and MODELS[name] != "score" else {}
    return auto_class.from_pretrained(name, ignore_mismatched_sizes=True, **FLOAT32, **labels)


def train_classifier(name: str, adapter: Path) -> None:
    """To tell whether two halves make a sentence, or the topic of a sentence or of each token."""
    kind, tokenizer = MODELS[name], AutoTokenizer.from_pretrained(name)
    task_type = "TOKEN_CLS" if kind == "token_classify" else "SEQ_CLS"
    model = get_peft_model(load_classifier(name, True), lora(task_type))

    def loss_of(batch: list[Sentence]) -> torch.Tensor:
        if kind == "score":
            first, second = halves(batch)
            second[0], second[1], second[2] = second[1], second[2], second[0]
            logits = model(**tokenizer(first, second, padding=True, return_tensors="pt")).logits
            fits = torch.arange(len(batch)) > 2
            return binary_cross_entropy_with_logits(logits[:, 0], fits.float())
        inputs = tokenizer([one.text for one in batch], padding=True, return_tensors="pt")
        labels = torch.tensor([one.topic for one in batch])
        if kind == "token_classify":
            labels = torch.where(inputs.attention_mask == 1, labels[:, None], -100)
        return model(**inputs, labels=labels).loss

    train(model, loss_of)
    model.save_pretrained(adapter)


def answers(name: str, adapter: Path | None, texts: list[str]) -> list[Any]:
    if MODELS[name] == "embed":
        embedder = SentenceTransformer(str(adapter or name), device="cpu", model_kwargs=FLOAT32)
        return list(embedder.encode(texts))
    if MODELS[name] == "score":
        scorer = CrossEncoder(name, device="cpu", model_kwargs=FLOAT32)
        if adapter:
            PeftModel.from_pretrained(scorer.model, adapter)  # changes the model in place
        return [scorer.predict([(QUERY, text) for text in texts])]
    tokenizer, model = AutoTokenizer.from_pretrained(name), load_classifier(name, bool(adapter))
    model = (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()
    return [
        model(**tokenizer(text, return_tensors="pt")).logits[0].detach().numpy() for text in texts
    ]


def main() -> None:
    cache, num_texts, *names = sys.argv[1:]
    texts = sample_texts(int(num_texts))
    for name in names:
        print(f"Training an adapter for {name}", file=sys.stderr)
        folder = folder_of(name, Path(cache), int(num_texts))
        adapter = folder / "adapter"
        torch.manual_seed(0)
        (train_embedder if MODELS[name] == "embed" else train_classifier)(name, adapter)
        np.savez(folder / "base.npz", *answers(name, None, texts))
        np.savez(folder / "adapted.npz", *answers(name, adapter, texts))


if __name__ == "__main__":
    main()

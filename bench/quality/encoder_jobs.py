"""The published encoders that encoders.py checks, and the texts that both of its sides read."""

import random
import re
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Literal

Kind = Literal["embed", "score", "classify", "token_classify"]

MODELS: dict[str, Kind] = {
    "sentence-transformers/all-MiniLM-L6-v2": "embed",
    "intfloat/e5-small-v2": "embed",
    "sentence-transformers/all-mpnet-base-v2": "embed",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "embed",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "score",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "classify",
    "dslim/bert-base-NER": "token_classify",
}
TOPICS = ("exceptions", "formatstrings", "debugger", "import")
QUERY = "How do I catch an error in Python?"
EVERYDAY = [
    "Yes.",
    "Ada Lovelace met Charles Babbage in London, long before IBM existed.",
    "What a dull, overlong film: I left after an hour.",
    "Où est la gare ? Der Zug nach Köln fährt um 7 Uhr. 东京很大。",
]


@dataclass(frozen=True)
class Sentence:
    text: str
    topic: int


def sentences() -> list[Sentence]:
    """From the Python language reference, in a fixed random order."""
    found = [
        Sentence(text, index)
        for index, topic in enumerate(TOPICS)
        for text in re.split(r"(?<=\.) ", " ".join(topics[topic].split()))
        if re.fullmatch(r"[A-Z][\w ,.\"()-]{50,140}", text)
    ]
    random.Random(0).shuffle(found)
    return found


def sample_texts(count: int) -> list[str]:
    """From one word to a paragraph."""
    texts = [sentence.text for sentence in sentences()]
    return [*EVERYDAY, " ".join(texts[:4]), *texts[4:]][:count]


def folder_of(name: str, cache: Path, num_texts: int) -> Path:
    """Holds a model's trained adapter/, and the reference's base.npz and adapted.npz."""
    return cache / f"{name.replace('/', '--')}-{num_texts}"

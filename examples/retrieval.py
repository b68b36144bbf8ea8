"""Searches a few documents: an embedder finds candidates, and a cross-encoder reranks them.

python examples/retrieval.py "How do I get my money back?"
"""

import sys

import numpy as np

from graft import LLM

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
NUM_CANDIDATES = 3

DOCUMENTS = [
    "Returned goods are refunded to the original card within five working days.",
    "We accept credit cards, bank transfers and gift vouchers.",
    "Parcels within the country arrive in two days, and those sent abroad in about ten.",
    "Shipping is free for orders of over fifty euros.",
    "To reset a forgotten password, follow the link on the sign-in page.",
    "You can delete your account and all its data under Settings.",
    "Every bicycle has a two-year warranty on its frame and gears.",
    "Our workshop is open from nine to six on weekdays, and closed on Sundays.",
]
QUESTIONS = [
    "How do I get my money back?",
    "I forgot my login details.",
    "How long does delivery take?",
]


class Index:
    def __init__(self, documents: list[str]) -> None:
        self._embedder, self._reranker = LLM(EMBEDDER), LLM(RERANKER)
        self._documents = documents
        self._vectors = self._embed(documents)

    def search(self, question: str) -> list[tuple[float, float, str]]:
        """The reranker's score, the cosine and the text of each candidate, best first."""
        # This embedder normalizes, so a dot product is a cosine.
        cosines = self._vectors @ self._embed([question])[0]
        nearest = np.argsort(-cosines)[:NUM_CANDIDATES]
        texts = [self._documents[index] for index in nearest]
        outputs = self._reranker.score(question, texts, truncate_prompt_tokens=-1, use_tqdm=False)
        scores = [output.outputs.score for output in outputs]
        return sorted(zip(scores, cosines[nearest].tolist(), texts, strict=True), reverse=True)

    def _embed(self, texts: list[str]) -> np.ndarray:
        outputs = self._embedder.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)
        return np.array([output.outputs.embedding for output in outputs])


def main() -> None:
    index = Index(DOCUMENTS)
    for question in sys.argv[1:] or QUESTIONS:
        print(question)
        for score, cosine, text in index.search(question):
            print(f"  score {score:6.2f}  cosine {cosine:5.2f}  {text}")


if __name__ == "__main__":
    main()

"""The experiment's task: does a word express something negative? The answer is one token.

Words and ratings are the lexicon of the `vaderSentiment` package (C. J. Hutto and Eric Gilbert,
MIT licence), in which ten people rated each entry from -4 to 4.
"""

import importlib.resources
import random
from dataclasses import dataclass

ANSWERS = (" false", " true")
NUM_HELD_OUT = 400
NUM_TRAINING = 1920
# Words that begin alike, such as "abuse" and "abused", stay on one side of the split.
STEM_LENGTH = 4


@dataclass(frozen=True)
class Example:
    word: str
    is_negative: bool

    @property
    def prompt(self) -> str:
        return f"Word: {self.word}\nNegative:"


def read_lexicon() -> list[Example]:
    file = importlib.resources.files("vaderSentiment") / "vader_lexicon.txt"
    rows = (line.split("\t") for line in file.read_text(encoding="utf-8").splitlines())
    ratings = {row[0]: float(row[1]) for row in rows}
    return [
        Example(word, rating < 0)
        for word, rating in ratings.items()
        if word.isalpha() and word.islower() and len(word) >= STEM_LENGTH
    ]


def split() -> tuple[list[Example], list[Example]]:
    """Returns the training and the held-out examples."""
    generator = random.Random(0)
    examples = read_lexicon()
    generator.shuffle(examples)
    stems = sorted({example.word[:STEM_LENGTH] for example in examples})
    held_out_stems = set(generator.sample(stems, len(stems) // 4))
    training = [e for e in examples if e.word[:STEM_LENGTH] not in held_out_stems]
    held_out = [e for e in examples if e.word[:STEM_LENGTH] in held_out_stems]
    return training[:NUM_TRAINING], held_out[:NUM_HELD_OUT]

"""Weighted sums of adapters: how a `model` field spells one, and how one is read."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from graft.adapters.loader import LoadedAdapter, Loader, Source
from graft.errors import AdapterError, InvalidRequestError, brief
from graft.types.lora_request import MAX_MIX_MEMBERS

if TYPE_CHECKING:
    from graft.adapters.text_assets import TextAssets
    from graft.text.tokenizer import Tokenizer

# Lengths are bounded because a mix's spelling becomes a label of the metrics.
_WEIGHT = re.compile(r"-?(\d{1,24}(\.\d{0,24})?|\.\d{1,24})([eE]-?\d{1,3})?", re.ASCII)


def parse_mix(text: str) -> list[tuple[str, float]] | None:
    """The names and weights of a sum such as `0.7*a+-0.3*b+c`. None if `text` is only a name."""
    if "+" not in text and "*" not in text:
        return None
    terms = text.split("+", MAX_MIX_MEMBERS)
    if len(terms) > MAX_MIX_MEMBERS:
        raise InvalidRequestError(f"A mix may have at most {MAX_MIX_MEMBERS} members.", "model")
    members = []
    for term in terms:
        weight, star, name = map(_unspaced, term.partition("*"))
        has_weight = star and _WEIGHT.fullmatch(weight)
        members.append((name, float(weight)) if has_weight else (_unspaced(term), 1.0))
    return members


def read_mix(loader: Loader, members: Sequence[tuple[Source, float]]) -> LoadedAdapter:
    """Makes one adapter from the members' files, whether or not the members are in memory."""
    try:
        parts, texts = zip(*(source.as_member(weight) for source, weight in members), strict=True)
        for (source, _), text in zip(members, texts, strict=True):
            if differing := _difference(texts[0], text):
                raise AdapterError(
                    f"{brief(members[0][0].name)} and {brief(source.name)} have different "
                    f"{differing}, so no prompt suits both. Use each alone, or give their folders "
                    "the same files."
                )
        return LoadedAdapter(loader.engine.load_mix(parts), texts[0], None)
    except AdapterError as error:
        names = ", ".join(brief(source.name) for source, _ in members)
        raise AdapterError(f"The mix of {names}: {error}") from None


def _unspaced(text: str) -> str:
    return text.removeprefix(" ").removesuffix(" ")


def _difference(one: "TextAssets", other: "TextAssets") -> str | None:
    """Trainers rewrite the tokenizer's files when they save it, so this compares the contents."""
    if one.tokenizer is not other.tokenizer and _traits(one.tokenizer) != _traits(other.tokenizer):
        return "tokenizers"
    if one.chat_template.all_sources != other.chat_template.all_sources:
        return "chat templates"
    return None


def _traits(tokenizer: "Tokenizer") -> tuple[object, ...]:
    ends = tokenizer.bos_token_id, tokenizer.eos_token_id
    return ends, tokenizer.encode("a"), tokenizer.vocabulary()

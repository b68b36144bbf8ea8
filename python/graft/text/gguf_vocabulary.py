"""Builds a tokenizers pipeline from a GGUF file's vocabulary.

The file has the tokens, but only a name for the steps around them. The names mean what they mean
to llama.cpp.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from graft.base.gguf import Metadata
from graft.errors import CheckpointError, brief
from graft.text import encoder_pipelines, sentencepiece, word_rules
from graft.text.sentencepiece import SPACE
from graft.text.tokenizer_config import BERT, DEFAULT_SPECIAL_TOKENS

_T = TypeVar("_T")
_Merges = list[Any]  # of pairs of texts, which the library checks
_KEY = "tokenizer.ggml."
_MUST_JOIN = "must hold pairs of tokens that join into a third"
# Values of tokenizer.ggml.token_type.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_ID_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
    "mask_token": "mask_token_id",
    "cls_token": "cls_token_id",
    "sep_token": "seperator_token_id",  # so it is spelt
}
_SENTENCEPIECE_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}
_NORMALIZERS = {
    "nfc": normalizers.NFC,
    "lowercase": normalizers.Lowercase,
    "strip_accents": normalizers.StripAccents,
}
# Phi-3's other added tokens swallow the white space after them, which GGUF has no field for.
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")


@dataclass(frozen=True)
class _ByteLevel:
    words: tuple[str, ...]
    ignores_merges: bool = False  # a word that is in the vocabulary is one token
    adds_bos: bool = False  # unless the file says


# By tokenizer.ggml.pre.
_BYTE_LEVELS = {
    name: steps
    for names, steps in {
        "gpt-2 phi-2 mpt olmo mellum granite-docling trillion": _ByteLevel((word_rules.GPT2,)),
        "roberta-bpe modern-bert": _ByteLevel((word_rules.GPT2,), adds_bos=True),
        "smollm refact starcoder command-r minerva-7b": _ByteLevel(
            (word_rules.DIGIT, word_rules.GPT2)
        ),
        "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2": _ByteLevel(
            (word_rules.LLAMA3,), ignores_merges=True, adds_bos=True
        ),
        "dbrx smaug-bpe chatglm-bpe": _ByteLevel((word_rules.LLAMA3,)),
        "glm4 glm5": _ByteLevel((word_rules.LLAMA3,), ignores_merges=True),
        "qwen2 deepseek-r1-qwen megrez": _ByteLevel((word_rules.QWEN2,)),
        "qwen35": _ByteLevel((word_rules.QWEN3_5,)),
        "tekken pixtral": _ByteLevel((word_rules.TEKKEN,), ignores_merges=True, adds_bos=True),
        "gpt-4o llama4 kanana2": _ByteLevel((word_rules.O200K,)),
        "kimi-k2": _ByteLevel((word_rules.KIMI,)),
        "deepseek-v3": _ByteLevel(word_rules.DEEPSEEK_V3),
        "deepseek-coder": _ByteLevel(word_rules.DEEPSEEK_CODER),
    }.items()
    for name in names.split()
}


class GgufVocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._kind = metadata.get(f"{_KEY}model", str)
        self._texts = metadata.array(f"{_KEY}tokens", str)

    def special_tokens(self) -> dict[str, str]:
        """The texts of bos_token, eos_token and the like."""
        return {name: self._texts[i] for name, i in self._special_ids().items()}

    def pipeline(self) -> tuple[Tokenizer, dict[int, AddedToken]]:
        """The pipeline, and the tokens that are matched before it runs."""
        if self._kind not in ("gpt2", "llama", "gemma4", "bert", "t5"):
            raise self._unknown("model", self._kind)
        if not self._texts:
            raise self._metadata.malformed(f"{_KEY}tokens", "is missing")
        types = self._per_token("token_type", int, _NORMAL)
        vocab = {text: i for i, text in enumerate(self._texts)}
        added = {}
        strips = self._kind == "llama" and self._metadata.get("general.architecture", str) == "phi3"
        for i in (i for i, token_type in enumerate(types) if token_type != _NORMAL):
            text = self._texts[i]
            if text == f"[PAD{i}]":  # the converter's name for a row of the embedding with no token
                vocab.pop(text, None)
            elif types[i] in (_UNKNOWN, _CONTROL, _USER_DEFINED):
                added[i] = AddedToken(
                    text,
                    normalized=False,
                    special=types[i] != _USER_DEFINED,
                    rstrip=strips and text not in _PHI3_KEEPS_SPACE_AFTER,
                )
        if self._kind == "gpt2":
            return self._byte_level(vocab), added
        if self._kind == "bert":
            return self._word_pieces(vocab, added), added
        if self._kind == "t5":
            return self._unigram(), added
        merges = self._stored_merges() if self._kind == "gemma4" else self._scored_merges(types)
        return self._sentencepiece(vocab, merges), added

    def _byte_level(self, vocab: dict[str, int]) -> Tokenizer:
        name = self._metadata.get(f"{_KEY}pre", str)
        if name not in _BYTE_LEVELS:
            raise self._unknown("pre", name)
        steps = _BYTE_LEVELS[name]
        backend = self._bpe(vocab, self._stored_merges(), ignore_merges=steps.ignores_merges)
        backend.normalizer = normalizers.Sequence(self._normalizers())
        to_words = [pre_tokenizers.Split(Regex(rule), "isolated") for rule in steps.words]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*to_words, to_bytes])
        backend.decoder = decoders.ByteLevel()
        backend.post_processor = self._ends(self._flag("add_bos_token", steps.adds_bos))
        architecture = self._metadata.get("general.architecture", str)
        if architecture == "bert":  # RoBERTa
            backend.post_processor = encoder_pipelines.roberta_ends(*self._first_and_separator())
        elif architecture == "modern-bert":
            backend.post_processor = encoder_pipelines.bert_ends(*self._first_and_separator())
        return backend

    def _word_pieces(self, vocab: dict[str, int], added: dict[int, AddedToken]) -> Tokenizer:
        """The file marks the pieces that start a word, where WordPiece marks the others."""

        def restored(text: str, token_id: int) -> str:
            if token_id in added or (text.startswith("[") and text.endswith("]")):
                return text
            return text[1:] if text.startswith(SPACE) else f"##{text}"

        vocab = {restored(text, i): i for text, i in vocab.items()}
        unknown = self._token("unk_token")[0]
        lowercase = self._flag("normalizer.lowercase", True)
        strip_accents = self._flag("normalizer.strip_accents", lowercase)
        backend = encoder_pipelines.word_pieces(
            vocab, unknown, lowercase=lowercase, strip_accents=strip_accents
        )
        backend.post_processor = encoder_pipelines.bert_ends(*self._first_and_separator())
        return backend

    def _unigram(self) -> Tokenizer:
        scored = list(zip(self._texts, self._per_token("scores", float, 0.0), strict=True))
        stored = self._metadata.array(f"{_KEY}precompiled_charsmap", int)
        try:
            backend = encoder_pipelines.unigram(
                models.Unigram(scored, self._token("unk_token")[1]),
                bytes(byte & 0xFF for byte in stored),
                adds_prefix=self._flag("add_space_prefix", True),
            )
        except CheckpointError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise self._metadata.malformed(f"{_KEY}precompiled_charsmap", "is damaged") from error
        backend.post_processor = encoder_pipelines.roberta_ends(*self._first_and_separator())
        return backend

    def _first_and_separator(self) -> tuple[encoder_pipelines.Token, encoder_pipelines.Token]:
        return self._token("cls_token", "bos_token"), self._token("sep_token", "eos_token")

    def _token(self, *names: str) -> encoder_pipelines.Token:
        """The first of these special tokens that the file has, or else BERT's."""
        ids, usual = self._special_ids(), DEFAULT_SPECIAL_TOKENS[BERT][names[0]]
        if (token_id := next((ids[name] for name in names if name in ids), None)) is not None:
            return self._texts[token_id], token_id
        if usual not in self._texts:
            raise self._metadata.malformed(_KEY + _ID_KEYS[names[0]], "is missing")
        return usual, self._texts.index(usual)

    def _sentencepiece(self, vocab: dict[str, int], merges: _Merges) -> Tokenizer:
        unknown = self.special_tokens().get("unk_token")
        options = {"unk_token": unknown} if unknown in vocab else {}
        backend = self._bpe(vocab, merges, byte_fallback=True, fuse_unk=True, **options)
        scheme = self._metadata.get(f"{_KEY}metaspace.prepend_scheme", str)
        has_prefix = self._flag("add_space_prefix", self._kind == "llama") and scheme != "never"
        steps = [*self._normalizers(), normalizers.Replace(" ", SPACE)]
        if has_prefix and scheme == "first":
            backend.pre_tokenizer = sentencepiece.metaspace("first")
        elif has_prefix:  # at the start, and after each added token
            steps.append(normalizers.Prepend(SPACE))
        backend.normalizer = normalizers.Sequence(steps)
        backend.decoder = sentencepiece.decoder(strip_space=has_prefix)
        # Gemma 4 needs BOS, though its first files say otherwise.
        adds_bos = self._kind == "gemma4" or self._flag("add_bos_token", True)
        backend.post_processor = self._ends(adds_bos)
        return backend

    def _stored_merges(self) -> _Merges:
        lines = self._metadata.array(f"{_KEY}merges", str)
        if not lines:
            raise self._metadata.malformed(f"{_KEY}merges", "is missing")
        if _most_bytes(lines) > _most_bytes(self._texts) + 1:  # the library would panic
            raise self._metadata.malformed(f"{_KEY}merges", _MUST_JOIN)
        return [tuple(line.split(" ")) for line in lines]

    def _scored_merges(self, types: list[int]) -> _Merges:
        """SentencePiece joins the neighbours that make the best piece, the leftmost if they tie."""
        texts, scores = self._texts, self._per_token("scores", float, 0.0)
        ids = [i for i, token_type in enumerate(types) if token_type == _NORMAL]
        if len({scores[i] for i in ids}) == 1:
            # Converted from tokenizer.json, which has no scores. The ids are in their order, but
            # runs of spaces come last.
            scores = [-i if text.strip(SPACE) else -len(texts) for i, text in enumerate(texts)]
        # In a run of tied pieces, the leftmost is the one that has already grown.
        ids.sort(key=lambda i: (-scores[i], -len(texts[i])))
        return sentencepiece.merges_of(dict.fromkeys(texts[i] for i in ids))

    def _bpe(self, vocab: dict[str, int], merges: _Merges, **options: object) -> Tokenizer:
        try:
            return Tokenizer(models.BPE(vocab, merges, **options))
        except Exception as error:  # the library raises nothing narrower
            raise self._metadata.malformed(f"{_KEY}merges", f"{_MUST_JOIN} ({error})") from error

    def _normalizers(self) -> list[normalizers.Normalizer]:
        return [step() for key, step in _NORMALIZERS.items() if self._flag(f"normalizer.{key}")]

    def _ends(self, adds_bos: bool) -> processors.PostProcessor:
        """Puts BOS before a plain prompt and EOS after it, where the file asks for them."""
        ids = self._special_ids()
        before = ["bos_token"] * (adds_bos and "bos_token" in ids)
        after = ["eos_token"] * (self._flag("add_eos_token") and "eos_token" in ids)
        return processors.TemplateProcessing(
            single=[*before, "$A", *after],
            pair=[*before, "$A", *after, *before, "$B", *after],
            special_tokens=[
                {"id": name, "ids": [ids[name]], "tokens": [self._texts[ids[name]]]}
                for name in before + after
            ],
        )

    def _special_ids(self) -> dict[str, int]:
        stored = {name: self._metadata.get(_KEY + key, int) for name, key in _ID_KEYS.items()}
        ids = _SENTENCEPIECE_IDS if self._kind == "llama" else {}
        ids = ids | {name: i for name, i in stored.items() if i is not None}
        # Converters write -1, or the vocabulary's size, for a token that the model lacks.
        return {name: i for name, i in ids.items() if 0 <= i < len(self._texts)}

    def _per_token(self, key: str, kind: type[_T], default: _T) -> list[_T]:
        values = self._metadata.array(_KEY + key, kind) or [default] * len(self._texts)
        if len(values) != len(self._texts):
            cause = f"has {len(values):,} items for {len(self._texts):,} tokens"
            raise self._metadata.malformed(_KEY + key, cause)
        return values

    def _flag(self, key: str, default: bool = False) -> bool:
        return self._metadata.flag(_KEY + key, default)

    def _unknown(self, key: str, name: str | None) -> CheckpointError:
        found = "is missing" if name is None else f"is {brief(name)}"
        return CheckpointError(
            f"{self._metadata.path}: {_KEY}{key} {found}, so graft cannot build its tokenizer. "
            "Name the original model's folder or hub id with --tokenizer."
        )


def _most_bytes(texts: list[str]) -> int:
    return max(map(len, map(str.encode, texts)))

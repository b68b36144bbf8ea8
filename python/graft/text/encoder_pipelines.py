"""The steps that transformers' classes for BERT, MPNet, RoBERTa and XLM-RoBERTa put around a
vocabulary, whichever file it comes from."""

import base64
import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from graft.base.files import damaged, read_text
from graft.errors import CheckpointError, brief
from graft.text.sentencepiece import SPACE, SentencePieceModel
from graft.text.tokenizer_config import (
    BERT,
    DEFAULT_SPECIAL_TOKENS,
    DISTILBERT,
    MPNET,
    ROBERTA,
    XLM_ROBERTA,
    TokenizerConfig,
)

WORD_PIECE_FILE = "vocab.txt"
UNIGRAM_FILE = "sentencepiece.bpe.model"
# The kind of model that each class takes from tokenizer.json.
ENCODER_MODELS: dict[str, type[models.Model]] = {
    **dict.fromkeys((BERT, DISTILBERT, MPNET), models.WordPiece),
    ROBERTA: models.BPE,
    XLM_ROBERTA: models.Unigram,
}
# fairseq's first four ids, which replace SentencePiece's first three.
_FAIRSEQ_TOKENS = ("<s>", "<pad>", "</s>", "<unk>")

Token = tuple[str, int]  # its text and its id


def from_stored(stored: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    if config.tokenizer_class == ROBERTA:
        return from_bpe(stored.model, config)
    if config.tokenizer_class == XLM_ROBERTA:
        return _from_unigram(stored.model, _charsmap_of(stored.normalizer), config)
    return _from_word_pieces(stored.get_vocab(with_added_tokens=False), config)


def from_word_piece_file(config: TokenizerConfig) -> Tokenizer:
    path = config.folder / WORD_PIECE_FILE
    lines = read_text(path).removesuffix("\n").split("\n")
    if len(lines) < 2:
        raise damaged(path, lines[0], "does not have a token on each line")
    return _from_word_pieces({line.rstrip(): i for i, line in enumerate(lines)}, config)


def from_unigram_file(config: TokenizerConfig) -> Tokenizer:
    stored = SentencePieceModel(config.folder / UNIGRAM_FILE)
    pieces = [*((text, 0.0) for text in _FAIRSEQ_TOKENS), *stored.scored_pieces()[3:]]
    model = models.Unigram([*pieces, ("<mask>", 0.0)], _FAIRSEQ_TOKENS.index("<unk>"))
    return _from_unigram(model, stored.charsmap, config)


def from_bpe(model: models.Model, config: TokenizerConfig) -> Tokenizer:
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(config.flag("add_prefix_space", False))
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = roberta_ends(*_tokens(backend, config, "cls_token", "sep_token"))
    return backend


def word_pieces(vocab: dict[str, int], unknown: str, **normalization: bool) -> Tokenizer:
    backend = Tokenizer(models.WordPiece(vocab, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(**normalization)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def unigram(model: models.Model, charsmap: bytes, *, adds_prefix: bool) -> Tokenizer:
    backend, scheme = Tokenizer(model), "always" if adds_prefix else "never"
    if charsmap:
        backend.normalizer = normalizers.Precompiled(charsmap)
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE, scheme)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.Metaspace(SPACE, scheme)
    return backend


def bert_ends(first: Token, separator: Token) -> processors.PostProcessor:
    """first A separator B separator, in which the last two have token type 1."""
    return processors.BertProcessing(separator, first)


def roberta_ends(first: Token, separator: Token) -> processors.PostProcessor:
    """first A separator separator B separator, with no token types."""
    return processors.RobertaProcessing(separator, first, trim_offsets=False)


def _from_word_pieces(vocab: dict[str, int], config: TokenizerConfig) -> Tokenizer:
    lowercase = config.flag("do_lower_case", True)
    backend = word_pieces(
        vocab,
        _text(config, "unk_token"),
        lowercase=lowercase,
        strip_accents=config.flag("strip_accents", lowercase),
        handle_chinese_chars=config.flag("tokenize_chinese_chars", True),
    )
    _, first, separator = _tokens(backend, config, "unk_token", "cls_token", "sep_token")
    ends = roberta_ends if config.tokenizer_class == MPNET else bert_ends
    backend.post_processor = ends(first, separator)
    return backend


def _from_unigram(model: models.Model, charsmap: bytes, config: TokenizerConfig) -> Tokenizer:
    backend = unigram(model, charsmap, adds_prefix=config.flag("add_prefix_space", True))
    backend.post_processor = roberta_ends(*_tokens(backend, config, "bos_token", "eos_token"))
    return backend


def _charsmap_of(normalizer: normalizers.Normalizer | None) -> bytes:
    stored = json.loads(normalizer.__getstate__()) if normalizer is not None else {}
    maps = (step.get("precompiled_charsmap") for step in stored.get("normalizers", [stored]))
    return base64.b64decode(next(filter(None, maps), ""))


def _text(config: TokenizerConfig, name: str) -> str:
    token = config.named_tokens(DEFAULT_SPECIAL_TOKENS[config.tokenizer_class]).get(name)
    return token.content if token else ""


def _tokens(backend: Tokenizer, config: TokenizerConfig, *names: str) -> list[Token]:
    found = []
    for name in names:
        text = _text(config, name)
        if (token_id := backend.token_to_id(text)) is None:
            raise CheckpointError(
                f"{config.folder}: the vocabulary lacks {brief(text)}, which is the {name} of this "
                f"{config.tokenizer_class}. Correct {name} in tokenizer_config.json, or copy the "
                "tokenizer's files from the original model."
            )
        found.append((text, token_id))
    return found

"""Builds the tokenizers pipeline that transformers' AutoTokenizer would, from any stored form.

transformers uses tokenizer.json as it stands only for its generic class. For the classes of Llama,
Qwen, Gemma, GPT-2 and the encoders it keeps the vocabulary, and puts its own steps around it.
"""

from dataclasses import dataclass, field

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from graft.base import mistral
from graft.base.files import damaged, read_json, read_text, read_utf8
from graft.errors import CheckpointError
from graft.text import encoder_pipelines, sentencepiece, word_rules
from graft.text.encoder_pipelines import ENCODER_MODELS, UNIGRAM_FILE, WORD_PIECE_FILE
from graft.text.gguf_vocabulary import GgufVocabulary
from graft.text.mistral_vocabulary import SPECIAL_TOKENS, read_mistral_vocabulary
from graft.text.tiktoken_model import read_tiktoken_model
from graft.text.tokenizer_config import (
    BERT,
    DEFAULT_SPECIAL_TOKENS,
    GEMMA,
    GENERIC,
    GPT2,
    KIMI,
    LLAMA,
    MPNET,
    QWEN2,
    QWEN3_5,
    ROBERTA,
    XLM_ROBERTA,
    TokenizerConfig,
)
from graft.text.tokenizer_json import read_tokenizer_json

_VOCABULARY_FILES = (
    *("tokenizer.json", "vocab.json", "tokenizer.model", "tiktoken.model"),
    *(WORD_PIECE_FILE, UNIGRAM_FILE),
)
_WORDS = {QWEN2: word_rules.QWEN2, QWEN3_5: word_rules.QWEN3_5}


@dataclass
class Pipeline:
    backend: Tokenizer
    # What the vocabulary's own file says of added and special tokens.
    added_tokens: dict[int, AddedToken] = field(default_factory=dict)
    default_special_tokens: dict[str, str] = field(default_factory=dict)
    # tokenizer.json has its own rule for BOS and EOS, which outranks add_bos_token.
    has_post_processor: bool = False


def load_pipeline(config: TokenizerConfig) -> Pipeline:
    if config.gguf is None:
        return _from_folder(config)
    stored = GgufVocabulary(config.gguf)
    if not any((config.folder / name).exists() for name in _VOCABULARY_FILES):
        return Pipeline(*stored.pipeline(), stored.special_tokens(), has_post_processor=True)
    pipeline = _from_folder(config)
    if not config.settings:
        pipeline.default_special_tokens = stored.special_tokens()
    return pipeline


def _from_folder(config: TokenizerConfig) -> Pipeline:
    folder = config.folder
    if own := mistral.vocabulary_of(folder):
        return Pipeline(*read_mistral_vocabulary(own), SPECIAL_TOKENS, has_post_processor=True)
    if (folder / "tokenizer.json").exists():
        return _from_tokenizer_json(config)
    if (folder / "tiktoken.model").exists() and config.tokenizer_class == KIMI:
        return Pipeline(*read_tiktoken_model(folder / "tiktoken.model"))
    has_merges = (folder / "vocab.json").exists() and (folder / "merges.txt").exists()
    has_sentencepiece = (folder / "tokenizer.model").exists()
    takes_word_pieces = ENCODER_MODELS.get(config.tokenizer_class) is models.WordPiece
    if takes_word_pieces and (folder / WORD_PIECE_FILE).exists():
        return _of_encoder(encoder_pipelines.from_word_piece_file(config), config)
    if config.tokenizer_class == XLM_ROBERTA and (folder / UNIGRAM_FILE).exists():
        return _of_encoder(encoder_pipelines.from_unigram_file(config), config)
    if config.tokenizer_class == ROBERTA and has_merges:
        return _of_encoder(encoder_pipelines.from_bpe(_read_bpe(config), config), config)
    if has_merges and config.tokenizer_class in (GPT2, *_WORDS):
        return _with_class_steps(_read_bpe(config), config)
    if has_sentencepiece and config.tokenizer_class in (LLAMA, GENERIC):
        return _from_sentencepiece(config)
    classes_by_form = {
        "vocab.json and merges.txt": has_merges and f"{GPT2}, {ROBERTA}, {QWEN2} or {QWEN3_5}",
        "tokenizer.model": has_sentencepiece and LLAMA,
        WORD_PIECE_FILE: (folder / WORD_PIECE_FILE).exists() and f"{BERT} or {MPNET}",
        UNIGRAM_FILE: (folder / UNIGRAM_FILE).exists() and XLM_ROBERTA,
    }
    for form, known in classes_by_form.items():
        if known:
            raise CheckpointError(
                f"{folder / 'tokenizer_config.json'}: graft reads {form} for tokenizer_class "
                f"{known}, but this is {config.tokenizer_class}. Set the class, or add a "
                "tokenizer.json."
            )
    raise CheckpointError(
        f"{folder}: has no tokenizer: no tokenizer.json, no vocab.json with merges.txt, no "
        "vocab.txt and no tokenizer.model. Copy them from the original model, or name it with "
        "--tokenizer."
    )


def _from_tokenizer_json(config: TokenizerConfig) -> Pipeline:
    path = config.folder / "tokenizer.json"
    stored = read_tokenizer_json(path)
    pad = {"pad_token": stored.padding["pad_token"]} if stored.padding else {}
    # Quantizers' calibration scripts often save the tokenizer with truncation and padding on.
    stored.no_truncation()
    stored.no_padding()
    name = config.tokenizer_class
    is_mislabelled = name == LLAMA and b'"ByteLevel"' in read_utf8(path)
    if name in ENCODER_MODELS and isinstance(stored.model, ENCODER_MODELS[name]):
        pipeline = _of_encoder(encoder_pipelines.from_stored(stored, config), config)
    elif (
        name in DEFAULT_SPECIAL_TOKENS.keys() - ENCODER_MODELS
        and isinstance(stored.model, models.BPE)
        and not is_mislabelled
    ):
        pipeline = _with_class_steps(stored.model, config)
        pipeline.backend.post_processor = stored.post_processor
    else:
        pipeline = Pipeline(stored)
    pipeline.added_tokens = stored.get_added_tokens_decoder()
    pipeline.default_special_tokens = pad | pipeline.default_special_tokens
    pipeline.has_post_processor = True
    return pipeline


def _of_encoder(backend: Tokenizer, config: TokenizerConfig) -> Pipeline:
    return Pipeline(backend, {}, DEFAULT_SPECIAL_TOKENS[config.tokenizer_class], True)


def _read_bpe(config: TokenizerConfig) -> models.BPE:
    vocab = read_json(config.folder / "vocab.json")
    path = config.folder / "merges.txt"
    text = read_text(path)
    merges = []
    for number, line in enumerate(text.split("\n"), 1):
        # Byte-level tokens hold no white space, so any kind of it separates them.
        pair = line.split()
        if not pair or line.lstrip().startswith("#version"):
            continue
        if len(pair) != 2 or not all(token in vocab for token in (*pair, "".join(pair))):
            raise damaged(path, text, f"line {number} is not two tokens that join into a third")
        merges.append((pair[0], pair[1]))
    if not merges:
        raise damaged(path, text, "has no merges")
    try:
        return models.BPE(vocab, merges)
    except (TypeError, OverflowError) as error:
        raise damaged(config.folder / "vocab.json", "", "must map tokens to ids") from error


def _from_sentencepiece(config: TokenizerConfig) -> Pipeline:
    stored = sentencepiece.SentencePieceModel(config.folder / "tokenizer.model")
    if config.tokenizer_class == LLAMA:
        pipeline = _with_class_steps(stored.bpe_ranked_by_id(), config)
        pipeline.added_tokens = stored.control_tokens() | stored.user_defined_tokens()
        return pipeline
    # A config may give a reserved piece another text.
    renamed = {i: token.content for i, token in config.added_tokens(set()).items()}
    backend = stored.native_pipeline(renamed, legacy=config.flag("legacy", True))
    return Pipeline(backend, stored.control_tokens(), stored.special_tokens())


def _with_class_steps(model: models.BPE, config: TokenizerConfig) -> Pipeline:
    name = config.tokenizer_class
    model.byte_fallback = model.fuse_unk = name in (LLAMA, GEMMA)
    model.ignore_merges = False
    model.dropout = None
    model.unk_token = "<unk>" if name == GEMMA else None
    backend = Tokenizer(model)
    prefix_space = config.flag("add_prefix_space", name == LLAMA)
    if name == LLAMA:
        scheme = "always" if config.flag("legacy", False) else "first"
        backend.pre_tokenizer = sentencepiece.metaspace(scheme if prefix_space else "never")
        backend.decoder = sentencepiece.decoder(strip_space=prefix_space)
    elif name == GEMMA:
        backend.normalizer = normalizers.Replace(" ", "\u2581")
        backend.decoder = sentencepiece.decoder(strip_space=False)
    else:
        backend.decoder = decoders.ByteLevel()
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=name == GPT2)
        backend.pre_tokenizer = to_bytes
        if name in _WORDS:
            backend.normalizer = normalizers.NFC()
            to_words = pre_tokenizers.Split(Regex(_WORDS[name]), "isolated")
            backend.pre_tokenizer = pre_tokenizers.Sequence([to_words, to_bytes])
    return Pipeline(backend, default_special_tokens=DEFAULT_SPECIAL_TOKENS[name])

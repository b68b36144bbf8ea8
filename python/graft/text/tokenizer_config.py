"""Reads tokenizer_config.json and related files, with transformers' order of precedence."""

from dataclasses import dataclass
from pathlib import Path

from tokenizers import AddedToken

from graft.base import mistral
from graft.base.files import Json, read_optional_json
from graft.base.gguf import Metadata, is_gguf
from graft.errors import CheckpointError, brief

LLAMA = "LlamaTokenizer"
QWEN2 = "Qwen2Tokenizer"
QWEN3_5 = "Qwen3_5Tokenizer"
GPT2 = "GPT2Tokenizer"
GEMMA = "GemmaTokenizer"
KIMI = "TikTokenTokenizer"
BERT = "BertTokenizer"
DISTILBERT = "DistilBertTokenizer"
MPNET = "MPNetTokenizer"
ROBERTA = "RobertaTokenizer"
XLM_ROBERTA = "XLMRobertaTokenizer"
# The generic class, which uses the tokenizer's files unchanged.
GENERIC = "TokenizersBackend"

_END_OF_TEXT = "<|endoftext|>"
_BERT_TOKENS = {f"{one}_token": f"[{one.upper()}]" for one in ("unk", "sep", "pad", "cls", "mask")}
_ROBERTA_TOKENS = {
    **dict.fromkeys(("bos_token", "cls_token"), "<s>"),
    **dict.fromkeys(("eos_token", "sep_token"), "</s>"),
    **{f"{kind}_token": f"<{kind}>" for kind in ("unk", "pad", "mask")},
}
# An empty text means that the class has no such token.
DEFAULT_SPECIAL_TOKENS = {
    LLAMA: {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    GEMMA: {f"{kind}_token": f"<{kind}>" for kind in ("bos", "eos", "unk", "pad", "mask")},
    QWEN2: dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT),
    QWEN3_5: dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT),
    GPT2: dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT) | {"pad_token": ""},
    **dict.fromkeys((BERT, DISTILBERT), _BERT_TOKENS),
    **dict.fromkeys((ROBERTA, XLM_ROBERTA), _ROBERTA_TOKENS),
    MPNET: _ROBERTA_TOKENS | {"unk_token": "[UNK]"},
}
# Tokens that the vocabulary lacks get their ids in this order.
_STANDARD_NAMES = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# For these model types, transformers ignores the tokenizer class that the checkpoint declares.
_FORCED_CLASSES = {
    **dict.fromkeys(("mistral", "mistral3", "ministral", "ministral3", "mixtral"), GENERIC),
    **dict.fromkeys(("granite", "granitemoe", "granitemoehybrid", "granitemoeshared"), GENERIC),
    **dict.fromkeys(("glm4_moe", "glm4_moe_lite", "modernbert", "olmo3", "phi3"), GENERIC),
    "qwen2": QWEN2,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), QWEN3_5),
}
_DEFAULT_CLASSES = {
    **dict.fromkeys(("bert", "distilbert"), BERT),
    "mpnet": MPNET,
    "roberta": ROBERTA,
    "xlm-roberta": XLM_ROBERTA,
    "gpt2": GPT2,
    "qwen3_5_text": QWEN3_5,
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), GEMMA),
    **dict.fromkeys(("internvl", "qwen2_moe", "qwen3", "qwen3_moe"), QWEN2),
    **dict.fromkeys(("qwen2_5_vl", "qwen3_next", "qwen3_vl", "qwen3_vl_moe"), QWEN2),
}


@dataclass(frozen=True)
class TokenizerConfig:
    folder: Path
    tokenizer_class: str
    settings: Json
    # Whether the config lists the added tokens itself, and so outranks the older files.
    lists_added_tokens: bool
    # Supplies the vocabulary and the special tokens, where the folder does not.
    gguf: Metadata | None = None

    def flag(self, name: str, default: bool) -> bool:
        value = self.settings.get(name)
        if value not in (None, True, False):
            raise self._malformed(name, value, "true or false")
        return default if value is None else bool(value)

    @property
    def gives_token_types(self) -> bool:
        """Whether transformers passes a pair's token types on to the model."""
        names = self.settings.get("model_input_names")
        if isinstance(names, list):
            return "token_type_ids" in names
        is_bert_file = (
            self.gguf is not None and self.gguf.get("general.architecture", str) == "bert"
        )
        return self.tokenizer_class == BERT or is_bert_file

    def named_tokens(self, defaults: dict[str, str]) -> dict[str, AddedToken]:
        """bos_token, eos_token and the like. An explicit null removes a default."""
        settings = defaults | self.settings
        names = [key for key in _STANDARD_NAMES if settings.get(key)]
        names += [k for k, v in settings.items() if k.endswith("_token") and isinstance(v, str)]
        named = {name: settings[name] for name in names if settings[name]}
        if isinstance(extra := settings.get("extra_special_tokens"), dict):
            named |= extra
        return {name: self._token(name, value, special=True) for name, value in named.items()}

    def unnamed_special_tokens(self) -> list[AddedToken]:
        for key in ("extra_special_tokens", "additional_special_tokens"):
            if (values := self.settings.get(key)) and isinstance(values, list):
                return [self._token(key, value, special=True) for value in values]
        return []

    def added_tokens(self, special: set[str]) -> dict[int, AddedToken]:
        """The added tokens by id. added_tokens.json has no flags, so `special` marks its texts."""
        if self.lists_added_tokens:
            key = "added_tokens_decoder"
            listed = self.settings[key]
            if not isinstance(listed, dict) or not all(map(str.isdecimal, listed)):
                raise self._malformed(key, listed, "an object whose keys are token ids")
            return {int(i): self._token(key, value) for i, value in listed.items()}
        path = self.folder / "added_tokens.json"
        ids = read_optional_json(path)
        if not all(isinstance(token_id, int) for token_id in ids.values()):
            raise CheckpointError(f"{path}: every value must be a token id. Correct the file.")
        return {
            token_id: AddedToken(text, special=text in special, normalized=text not in special)
            for text, token_id in ids.items()
        }

    def _token(self, key: str, value: object, **forced: bool) -> AddedToken:
        fields = {"content": value} if isinstance(value, str) else value
        if not isinstance(fields, dict) or not isinstance(fields.get("content"), str):
            raise self._malformed(key, value, 'a string, or an object with a string "content"')
        options = {name: fields[name] for name in TOKEN_OPTIONS if fields.get(name) is not None}
        if not all(option in (True, False) for option in options.values()):
            raise self._malformed(key, value, "a token whose options are true or false")
        options = {name: bool(option) for name, option in options.items()} | forced
        return AddedToken(fields["content"], **options)

    def _malformed(self, key: str, value: object, expected: str) -> CheckpointError:
        return CheckpointError(
            f"{self.folder / 'tokenizer_config.json'}: {key} holds {brief(value)}, but must be "
            f"{expected}. Correct it there, or in special_tokens_map.json if it comes from there."
        )


def read_tokenizer_config(folder: Path, gguf: Path | None = None) -> TokenizerConfig:
    """`folder` may be a GGUF file. `gguf` is one that stands in for the files that it lacks."""
    if is_gguf(folder):
        return TokenizerConfig(folder, GENERIC, {}, False, Metadata(folder))
    if mistral.is_vocabulary(folder):
        return TokenizerConfig(folder, GENERIC, {}, False)
    metadata = Metadata(gguf) if gguf else None
    settings = read_optional_json(folder / "tokenizer_config.json")
    lists_added_tokens = settings.get("added_tokens_decoder") is not None
    if not lists_added_tokens:
        settings |= read_optional_json(folder / "special_tokens_map.json")
    model_config = read_optional_json(folder / "config.json")
    model_type = str(metadata.model_type() if metadata else model_config.get("model_type"))
    declared = settings.get("tokenizer_class") or model_config.get("tokenizer_class")
    name = _FORCED_CLASSES.get(model_type) or declared or _DEFAULT_CLASSES.get(model_type, GENERIC)
    name = str(name).removesuffix("Fast").replace("PreTrainedTokenizer", GENERIC)
    return TokenizerConfig(folder, name, settings, lists_added_tokens, metadata)

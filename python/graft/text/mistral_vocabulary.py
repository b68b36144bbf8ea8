"""Turns Mistral's tekken.json or tokenizer.model.v* into a tokenizers pipeline."""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import pydantic
from tokenizers import AddedToken, Tokenizer, processors

from graft.base import mistral
from graft.base.files import damaged, read_text, read_utf8
from graft.text.sentencepiece import SentencePieceModel
from graft.text.tiktoken_model import ranked_pipeline, spelled

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
# Up to version 7, tekken.json need not list its special tokens.
_UNLISTED = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
_LAST_UNLISTED_VERSION = 7
_MAX_SPECIAL_TOKENS = 100_000


class _Config(pydantic.BaseModel):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int = pydantic.Field(ge=3, le=_MAX_SPECIAL_TOKENS)
    version: str = pydantic.Field(pattern=r"^v[0-9]{1,2}$")


@dataclass(slots=True)
class _Special:
    token_str: str


@dataclass(slots=True)
class _Ordinary:
    rank: int
    token_bytes: str


class Efforts(pydantic.BaseModel):
    values: list[str] = []
    default: str | None = None


class _Settings(pydantic.BaseModel):
    reasoning_effort: Efforts | None = None


class _Header(pydantic.BaseModel):
    config: _Config
    special_tokens: list[_Special] | None = None
    model_settings_builder: _Settings | None = None


class _Tekken(_Header):
    vocab: list[_Ordinary]


_Parsed = TypeVar("_Parsed", bound=_Header)


@dataclass(frozen=True)
class PromptFormat:
    """What a vocabulary's file says of the model's prompts."""

    version: int
    has_thinking: bool = False
    efforts: Efforts | None = None


def read_prompt_format(path: Path) -> PromptFormat:
    if path.name != mistral.TEKKEN:
        return PromptFormat(mistral.sentencepiece_version(path))
    header = _parse(_Header, path)
    return PromptFormat(
        int(header.config.version[1:]),
        _Special("[THINK]") in (header.special_tokens or []),
        (header.model_settings_builder or _Settings()).reasoning_effort,
    )


def read_mistral_vocabulary(path: Path) -> tuple[Tokenizer, dict[int, AddedToken]]:
    """The pipeline, which starts a text with BOS, and its special tokens."""
    if path.name == mistral.TEKKEN:
        backend, special = _read_tekken(path)
    else:
        # mistral-common encodes each text between two special tokens on its own, as `legacy` does.
        stored = SentencePieceModel(path)
        backend, special = stored.native_pipeline({}, legacy=True), stored.control_tokens()
    bos = SPECIAL_TOKENS["bos_token"]
    if (bos_id := backend.token_to_id(bos)) is None:
        raise damaged(path, "", f"has no token {bos}")
    backend.post_processor = processors.TemplateProcessing(
        f"{bos} $A", special_tokens=[(bos, bos_id)]
    )
    return backend, special


def _read_tekken(path: Path) -> tuple[Tokenizer, dict[int, AddedToken]]:
    """The special tokens come first, and then as many ordinary ones as fit the model."""
    stored = _parse(_Tekken, path)
    config = stored.config
    if stored.special_tokens is None and int(config.version[1:]) > _LAST_UNLISTED_VERSION:
        raise damaged(path, "", f"lists no special_tokens, which {config.version} must")
    listed = [token.token_str for token in stored.special_tokens or []] or list(_UNLISTED)
    num_special = config.default_num_special_tokens
    special = listed + [f"<SPECIAL_{i}>" for i in range(len(listed), num_special)]
    ordinary = stored.vocab[: max(config.default_vocab_size - num_special, 0)]
    try:
        ranks = {spelled(base64.b64decode(t.token_bytes, validate=True)): t.rank for t in ordinary}
    except ValueError as error:
        raise damaged(path, "", "has token_bytes that are not base64") from error
    is_whole = list(ranks.values()) == list(range(config.default_vocab_size - num_special))
    has_bytes = all(spelled(bytes([byte])) in ranks for byte in range(256))
    if not is_whole or not has_bytes or len({*special, *ranks}) != config.default_vocab_size:
        raise damaged(path, "", "must have every byte, and default_vocab_size different tokens")
    try:
        backend = ranked_pipeline(ranks, config.pattern, special)
    except Exception as error:  # the library raises nothing narrower
        raise damaged(path, "", f"has a pattern that cannot be used ({error})") from error
    return backend, {
        i: AddedToken(text, normalized=False, special=True) for i, text in enumerate(special)
    }


def _parse(model: type[_Parsed], path: Path) -> _Parsed:
    try:
        return model.model_validate_json(read_utf8(path))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc'])) or 'its text'}: {first['msg']}"
        raise damaged(path, read_text(path), f"is not a Tekken vocabulary ({problem})") from error

"""A checkpoint's tokenizer, giving the ids that transformers' AutoTokenizer gives."""

import copy
import functools
import math
import re
from collections.abc import Sequence
from pathlib import Path

from tokenizers import normalizers

from graft.base import heap
from graft.text.byte_level import BYTE_OF_CHARACTER
from graft.text.framing import Frame
from graft.text.pipelines import Pipeline, load_pipeline
from graft.text.tokenizer_config import TokenizerConfig, read_tokenizer_config

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Cutting a text changes fewer than this many of its last tokens. WordPiece gives up on a word of
# over 100 characters.
_UNSETTLED_TOKENS = 128
_CHARACTERS_PER_TOKEN = 8  # more than ordinary text has


class Tokenizer:
    """Encodes and decodes text with a checkpoint's tokenizer files. Thread-safe."""

    def __init__(self, source: Path, gguf: Path | None = None) -> None:
        """`source` is a folder or a GGUF file. `gguf` supplies whatever a folder lacks."""
        self.source = source.absolute()
        config = read_tokenizer_config(source, gguf)
        with heap.loading():
            pipeline = load_pipeline(config)
        self._backend = pipeline.backend
        self.special_tokens_map = _add_tokens(pipeline, config)
        self._backend.encode_special_tokens = config.flag("split_special_tokens", False)
        added = self._backend.get_added_tokens_decoder()
        self.special_token_ids = frozenset(i for i, token in added.items() if token.special)
        self.added_tokens: dict[int, str] = {i: token.content for i, token in added.items()}
        self.special_ids_by_text = {self.added_tokens[i]: i for i in self.special_token_ids}
        self.settings = config.settings | {"tokenizer_class": config.tokenizer_class}
        self.bos_token = self.special_tokens_map.get("bos_token")
        self.eos_token = self.special_tokens_map.get("eos_token")
        self.bos_token_id = self._id_of(self.bos_token)
        self.eos_token_id = self._id_of(self.eos_token)

        def wanted(flag: str, token_id: int | None) -> list[int]:
            applies = not pipeline.has_post_processor and config.flag(flag, False)
            return [token_id] if applies and token_id is not None else []

        self._prefix = wanted("add_bos_token", self.bos_token_id)
        self._suffix = wanted("add_eos_token", self.eos_token_id)
        self._gives_token_types = config.gives_token_types
        self._token_bytes: dict[int, bytes] = {}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike encode(), the batch call releases the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return self._prefix + ids + self._suffix if add_special_tokens else ids

    def encode_bare(self, texts: Sequence[str], limit: int | None = None) -> list[list[int]]:
        """Each text's ids, with no special tokens added.

        A text that has over `limit` tokens may give only its first ones, though more than `limit`.
        """
        needed = math.inf if limit is None else limit + _UNSETTLED_TOKENS
        size = None if limit is None else (limit + _UNSETTLED_TOKENS) * _CHARACTERS_PER_TOKEN
        starts = [text[:size] for text in texts]
        found = [
            one.ids for one in self._backend.encode_batch_fast(starts, add_special_tokens=False)
        ]
        for index, text in enumerate(texts):
            start = starts[index]
            while len(start) < len(text) and len(found[index]) <= needed:
                start = text[: 4 * len(start)]
                found[index] = self.encode(start, add_special_tokens=False)
        return found

    @functools.cached_property
    def frame(self) -> Frame:
        """What encode() puts around a text."""
        return self._frame_of(is_pair=False)

    @functools.cached_property
    def pair_frame(self) -> Frame:
        return self._frame_of(is_pair=True)

    @functools.cached_property
    def lowercased(self) -> "Tokenizer":
        """A copy that lowers the case of all text, as sentence-transformers' do_lower_case does."""
        lowered = copy.copy(self)
        backend = lowered._backend = copy.deepcopy(self._backend)
        steps = [normalizers.Lowercase(), backend.normalizer]
        backend.normalizer = normalizers.Sequence([one for one in steps if one is not None])
        backend.encode_special_tokens = self._backend.encode_special_tokens
        return lowered

    def encode_within_text(self, text: str) -> list[int]:
        """Encodes `text` as a continuation of other text, so that no prefix space is added."""
        # SentencePiece adds a space at the start of a text, but not after a line break.
        for lead in ("", "\n"):
            token_ids, rest = self.encode(lead + text, False), text.encode()
            start = len(token_ids)
            while rest and start and rest.endswith(last := self.token_bytes(token_ids[start - 1])):
                start, rest = start - 1, rest.removesuffix(last)
            if not rest:
                return token_ids[start:]
        return self.encode(text, False)  # a normalizer has changed the text

    def to_json(self) -> str:
        """The pipeline, in the form of tokenizer.json."""
        text: str = self._backend.to_str()
        return text

    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab(with_added_tokens=True))

    def convert_ids_to_tokens(self, token_ids: Sequence[int]) -> list[str | None]:
        """The tokens' raw vocabulary strings, not their decoded text."""
        return list(map(self._backend.id_to_token, token_ids))

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        text: str = self._backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens)
        return text

    def surely_exceeds(self, text: str, num_tokens: int) -> bool:
        """Whether `text` would exceed `num_tokens` even if every token were the longest one."""
        return len(text) > 8 * num_tokens and len(text) > self._longest_token * num_tokens

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes that a token adds in the middle of a text. They may be a partial character."""
        found = self._token_bytes.get(token_id)
        if found is None:
            found = self._token_bytes[token_id] = self._bytes_after(self._anchor, token_id)
        return found

    def first_token_bytes(self, token_id: int) -> bytes:
        """Like token_bytes(), at the start of a text, where some decoders drop a leading space."""
        return self._bytes_after([], token_id)

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def _frame_of(self, *, is_pair: bool) -> Frame:
        probe = "a" if self.encode("a", add_special_tokens=False) else self.decode(self._anchor)
        framed = self._backend.encode(probe, probe if is_pair else None)
        ids, types = framed.ids, framed.type_ids
        places = [i for i, is_added in enumerate(framed.special_tokens_mask) if not is_added]
        size = len(places) // 2 if is_pair else len(places)
        before, after = self._prefix + ids[: places[0]], ids[places[-1] + 1 :] + self._suffix
        if not is_pair:
            return Frame(before, [], after, [])
        between = self._suffix + ids[places[size - 1] + 1 : places[size]] + self._prefix
        extra = {*places[1:size], *places[size + 1 :]}
        types = [one for index, one in enumerate(types) if index not in extra]
        has_types = self._gives_token_types and not self._prefix + self._suffix
        return Frame(before, between, after, types if has_types else [])

    def _id_of(self, token: str | None) -> int | None:
        return None if token is None else self._backend.token_to_id(token)

    def _bytes_after(self, context: list[int], token_id: int) -> bytes:
        text = self.decode([*context, token_id])[len(self.decode(context)) :]
        if "\ufffd" in text:
            token = self._backend.id_to_token(token_id) or ""
            if match := _BYTE_TOKEN.fullmatch(token):
                return bytes.fromhex(match[1])
            if all(character in BYTE_OF_CHARACTER for character in token):
                return bytes(BYTE_OF_CHARACTER[character] for character in token)
        return text.encode()

    @functools.cached_property
    def _anchor(self) -> list[int]:
        """One alphanumeric token, used as left context when decoding another token."""
        for token_id in range(self._backend.get_vocab_size(with_added_tokens=False)):
            token = self._backend.id_to_token(token_id) or ""
            if token.isascii() and token.isalnum():
                return [token_id]
        return []

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._backend.get_vocab()))


def _add_tokens(pipeline: Pipeline, config: TokenizerConfig) -> dict[str, str]:
    """Registers the added and special tokens, and returns the texts of those that have a name."""
    named = config.named_tokens(pipeline.default_special_tokens)
    special = [*named.values(), *config.unnamed_special_tokens()]
    listed = config.added_tokens({token.content for token in special})
    stored = pipeline.added_tokens
    by_id = stored | listed if config.lists_added_tokens else listed | stored
    tokens = {token.content: token for _, token in sorted(by_id.items())}
    for token in special:
        tokens.setdefault(token.content, token)
    for token in named.values():
        tokens[token.content].special = True
    pipeline.backend.add_tokens(list(tokens.values()))
    return {name: token.content for name, token in named.items()}

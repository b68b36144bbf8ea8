"""Turns the texts, pairs or token ids of a pooling request into validated prompts, in bulk."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from graft.errors import InvalidRequestError, brief
from graft.runtime.input_template import InputTemplate
from graft.runtime.model import Model
from graft.runtime.prompts import Truncation, check_length, checked_text
from graft.text.framing import NO_FRAME, Frame, Side, cut, longest_first
from graft.types.inputs import Prompt
from graft.types.sampling_params import INT32_MAX, checked_integer, checked_token_ids

# Texts are tokenized this many at a time, which bounds the memory, and the wait for a refusal.
_CHUNK_TEXTS = 256
_CHUNK_CHARACTERS = 2**20
_MAX_TOTAL_LENGTHS = 16  # all of a request's texts may have this many times max_source_length
# sentence-transformers gives every model these, empty unless the checkpoint has them.
_IMPLIED_PROMPTS = {"query": "", "document": ""}
_INPUT_TYPES = (
    ("search_query", "query"),
    ("search_document", "document", "passage", "corpus"),
    ("classification",),
    ("clustering",),
)
FOREIGN_IDS = (
    " If they come from another tokenizer, send text: in LangChain, set check_embedding_ctx_length "
    "to False."
)


@dataclass(frozen=True)
class Field:
    """Where inputs came from, for errors."""

    name: str
    indexes: Sequence[int] | None = None  # of the inputs in the caller's list, if not all of it
    suffix: str = ""  # follows an item's name

    def item(self, index: int) -> str:
        number = index if self.indexes is None else self.indexes[index]
        return f"{self.name}[{number}]{self.suffix}"

    @contextlib.contextmanager
    def blamed(self, index: int, advice: str = "") -> Iterator[str]:
        """Yields an item's name for a check's message. The error's `param` is the whole field."""
        try:
            yield self.item(index)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{error}{advice}", self.name) from None


@dataclass(frozen=True)
class InputOptions:
    add_special_tokens: bool | None = None  # default: true, unless the model's template does it
    truncation: Truncation | None = None
    prompt_name: str | None = None
    cache_salt: str = ""
    max_source_length: int | None = None  # in characters or ids, before any truncation
    remedy: str = "set truncate_prompt_tokens to -1"  # how the caller asks for truncation


def truncation_of(model: Model, size: object, side: Side) -> Truncation | None:
    """Reads truncate_prompt_tokens."""
    if size is None:
        return None
    size = INT32_MAX if size == -1 else size
    size = checked_integer("truncate_prompt_tokens", size, 1, INT32_MAX)
    return Truncation(min(size, model.max_model_len), side)


def prompt_text(model: Model, name: str | None) -> str:
    """The prompt of that name in sentence-transformers' config, or else its default one."""
    prompts = _IMPLIED_PROMPTS | model.pooling.prompts
    if name is None:
        return prompts.get(model.pooling.default_prompt_name, "")
    if not isinstance(name, str) or name not in prompts:
        raise InvalidRequestError(
            f"prompt_name must be one of this model's ({', '.join(prompts)}), not {brief(name)}.",
            "prompt_name",
        )
    return prompts[name]


def prompt_name_for(model: Model, input_type: str) -> str | None:
    """The model's prompt for a kind of input, as Cohere's and other APIs name them, if any."""
    prompts = {name.lower(): name for name, text in model.pooling.prompts.items() if text}
    names = next((one for one in _INPUT_TYPES if input_type in one), None)
    if names is None and input_type not in model.pooling.prompts:
        known = dict.fromkeys([*(one[0] for one in _INPUT_TYPES), *model.pooling.prompts])
        raise InvalidRequestError(
            f"input_type must be one of {', '.join(known)}, not {brief(input_type)}.", "input_type"
        )
    if names is None:
        return input_type
    return next((prompts[name] for name in (input_type, *names) if name in prompts), None)


class InputMaker:
    def __init__(self, model: Model, options: InputOptions) -> None:
        self._model = model
        self._options = options
        self._salt = checked_text("cache_salt", options.cache_salt)
        truncation = options.truncation
        self._size = truncation.max_tokens if truncation else model.max_model_len
        self._side: Side = truncation.side if truncation else "right"

    def of_sources(self, field: Field, sources: Sequence[Any]) -> list[Prompt]:
        """Each source is a text, or token ids, to which nothing is added."""
        if all(isinstance(source, str) for source in sources):
            return self.of_texts(field, self.checked_texts(field, sources))
        numbers = field.indexes or range(len(sources))
        return [
            self.of_sources(Field(field.name, [number]), [source])[0]
            if isinstance(source, str)
            else self._of_ids(Field(field.name, [number]), source)
            for number, source in zip(numbers, sources, strict=True)
        ]

    def of_texts(self, field: Field, texts: Iterable[str]) -> list[Prompt]:
        """Takes checked texts, and puts the prompt before each."""
        model = self._model
        if template := InputTemplate.for_texts(model):
            return self.of_template(field, template, ([text] for text in texts))
        frame = self._frame(model.tokenizer.frame, by_default=True)
        prompt = prompt_text(model, self._options.prompt_name)
        if not prompt:
            return self._framed(field, texts, frame)
        (opening,) = model.tokenizer.encode_bare([prompt])
        # sentence-transformers counts the prompt's tokens alone, less a special one at their end.
        alone = frame.around(opening, [])
        num_skipped = len(alone) - bool(model.tokenizer.special_token_ids.intersection(alone[-1:]))
        return self._framed(
            field,
            (prompt + text for text in texts),
            frame,
            num_opening=len(opening),
            num_skipped=0 if model.pooling.includes_prompt else num_skipped,
        )

    def of_rendered(self, field: Field, texts: Sequence[str]) -> list[Prompt]:
        """For texts that a template has laid out. They get no prompt."""
        frame = self._frame(self._model.tokenizer.frame, by_default=False)
        return self._framed(field, self.checked_texts(field, texts), frame)

    def of_template(
        self, field: Field, template: InputTemplate, inputs: Iterable[Sequence[str]]
    ) -> list[Prompt]:
        """Each input has a checked text for each of the template's roles."""
        prompt = prompt_text(self._model, self._options.prompt_name)
        frame = self._frame(self._model.tokenizer.frame, by_default=template.adds_special_tokens)
        ending = template.ending(self._model, prompt) if self._options.truncation else []
        texts = self.bounded(field, (template.render(prompt, *one) for one in inputs))
        return self._framed(field, texts, frame, ending=ending)

    def of_pairs(
        self,
        field: Field,
        queries: Sequence[str],
        documents: Sequence[str],
        limits: tuple[int | None, int | None],
    ) -> list[Prompt]:
        """Takes checked texts: one query, or one for each document. `limits` cut either side."""
        frame = self._frame(self._model.tokenizer.pair_frame, by_default=True)
        prompt, room = prompt_text(self._model, self._options.prompt_name), self._room(frame.size)
        firsts = [ids[: limits[0]] for ids in self._encode((prompt + q for q in queries), None)]
        # Which text of a pair is the longer decides how it is cut.
        seconds = self._encode(documents, max(room, *map(len, firsts)))
        prompts = []
        for index, whole in enumerate(seconds):
            first, second = firsts[index % len(firsts)], whole[: limits[1]]
            if len(first) + len(second) > room:
                if limits[1] and len(first) < room:
                    second = second[: room - len(first)]
                else:
                    self._require_truncation(field, index, frame.size + len(first) + len(second))
                    sizes = longest_first(len(first), len(second), room)
                    first, second = (
                        cut(first, sizes[0], self._side),
                        cut(second, sizes[1], self._side),
                    )
            types = frame.token_types(len(first), len(second))
            prompts.append(self._prompt(field, index, frame.around(first, second), 0, types))
        return prompts

    def checked_texts(self, field: Field, texts: Sequence[Any]) -> Sequence[str]:
        limit = self._options.max_source_length or INT32_MAX
        for index, text in enumerate(texts):
            if not isinstance(text, str) or not text.isascii() or len(text) > limit:
                with field.blamed(index) as name:
                    check_length(name, checked_text(name, text), limit)
        return texts

    def bounded(self, field: Field, texts: Iterable[str]) -> list[str]:
        """Collects texts that each repeat some of the request, such as its query."""
        limit = _MAX_TOTAL_LENGTHS * (self._options.max_source_length or math.inf)
        collected, total = [], 0
        for text in texts:
            collected.append(text)
            if (total := total + len(text)) > limit:
                raise InvalidRequestError(
                    f"{field.name} comes to over {limit} characters, with the text that each item "
                    "repeats. Split the request.",
                    field.name,
                )
        return collected

    def _framed(
        self,
        field: Field,
        texts: Iterable[str],
        frame: Frame,
        *,
        num_opening: int = 0,
        ending: Sequence[int] = (),
        num_skipped: int = 0,
    ) -> list[Prompt]:
        """Truncation keeps the frame, a text's first `num_opening` tokens, and its `ending`."""
        room, prompts = self._size - frame.size, []
        for index, ids in enumerate(self._encode(texts, max(room, 0))):
            if len(ids) > room:
                self._require_truncation(field, index, frame.size + len(ids))
                token_ids = self._truncated(ids, frame, num_opening, ending)
            else:
                token_ids = frame.around(ids, [])
            prompts.append(self._prompt(field, index, token_ids, num_skipped))
        return prompts

    def _of_ids(self, field: Field, source: Iterable[int]) -> Prompt:
        with field.blamed(0, FOREIGN_IDS) as name:
            ids = checked_token_ids(name, source, self._model.vocab_size)
        if len(ids) > self._size:
            self._require_truncation(field, 0, len(ids))
            frame = self._model.tokenizer.frame
            inner = ids[len(frame.before) : len(ids) - len(frame.after)]
            is_framed = frame.around(inner, []) == ids
            ids = self._truncated(inner, frame) if is_framed else self._truncated(ids, NO_FRAME)
        return self._prompt(field, 0, ids)

    def _truncated(
        self, ids: list[int], frame: Frame, num_opening: int = 0, ending: Sequence[int] = ()
    ) -> list[int]:
        if self._model.base_generates and not ending:  # cut as its generation's prompts are
            return cut(frame.around(ids, []), self._size, self._side)
        if self._side == "left":
            room = self._room(frame.size + num_opening)
            return frame.around(ids[:num_opening], cut(ids, room, "left"))
        return frame.around(ids[: self._room(frame.size + len(ending))], list(ending))

    def _encode(self, texts: Iterable[str], limit: int | None) -> Iterator[list[int]]:
        tokenizer, chunk, size = self._model.tokenizer, [], 0
        limit = limit if self._side == "right" else None
        for text in texts:
            chunk.append(text)
            size += len(text)
            if len(chunk) == _CHUNK_TEXTS or size >= _CHUNK_CHARACTERS:
                yield from tokenizer.encode_bare(chunk, limit)
                chunk, size = [], 0
        yield from tokenizer.encode_bare(chunk, limit)

    def _frame(self, frame: Frame, *, by_default: bool) -> Frame:
        wanted = self._options.add_special_tokens
        return frame if (by_default if wanted is None else wanted) else NO_FRAME

    def _room(self, num_kept: int) -> int:
        if self._size <= num_kept:
            raise InvalidRequestError(
                f"truncate_prompt_tokens leaves no room for text in {self._size} tokens, since "
                f"{num_kept} special ones are always kept. Raise it.",
                "truncate_prompt_tokens",
            )
        return self._size - num_kept

    def _require_truncation(self, field: Field, index: int, num_tokens: int) -> None:
        if self._options.truncation is None:
            # Clients match on the words "maximum context length".
            raise InvalidRequestError(
                f"This model's maximum context length is {self._size} tokens, but "
                f"{field.item(index)} takes at least {num_tokens}. Shorten it, or "
                f"{self._options.remedy}.",
                "input_tokens",
            )

    def _prompt(
        self,
        field: Field,
        index: int,
        token_ids: list[int],
        num_skipped: int = 0,
        types: Sequence[int] = (),
    ) -> Prompt:
        if not token_ids:
            raise InvalidRequestError(
                f"{field.item(index)} is empty: it must hold at least one token.", field.name
            )
        num_skipped = min(num_skipped, len(token_ids) - 1)
        return Prompt(token_ids, None, self._salt, (), None, types, num_skipped)

"""transformers-compatible tokenizers for user programs. graft itself does not need them."""

# These wrappers forward transformers' arguments and results, so they are typed as Any.
# ruff: noqa: ANN401

import functools
import importlib
import importlib.util
import os
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

from graft.base.gguf import SUFFIX, is_gguf
from graft.chat.conversation import Conversation
from graft.checkpoint.hub import Hub
from graft.runtime.model import Model


def get_tokenizer(
    tokenizer_name: str | os.PathLike[str],
    *,
    tokenizer_mode: str = "auto",
    download_dir: str | None = None,
    **options: Any,
) -> Any:
    """A tokenizer of transformers, which must be installed."""
    if not _has_transformers():
        raise ModuleNotFoundError(
            "get_tokenizer() returns a tokenizer of transformers. Install transformers, or use "
            "LLM.get_tokenizer().",
            name="transformers",
        )
    name = os.fspath(tokenizer_name)
    if is_gguf(Path(name)) or name.lower().endswith(SUFFIX) or ":" in name:
        hub = Hub(download_dir, options.pop("token", None))
        path = hub.tokenizer(name, options.pop("revision", None))
        if is_gguf(path):
            return _of_gguf(path, options)
    loader = importlib.import_module("transformers").AutoTokenizer
    defaults = {"truncation_side": "left", "cache_dir": download_dir}
    return loader.from_pretrained(name, **defaults | options)


def _of_gguf(path: Path, options: dict[str, Any]) -> Any:
    """Wraps graft's own pipeline, so that the ids are those that the model is served with."""
    import tokenizers

    from graft.text.chat_template import load_chat_template
    from graft.text.tokenizer import Tokenizer

    own = Tokenizer(path)
    templates = load_chat_template(path, own.special_tokens_map).sources
    settings = {
        "tokenizer_object": tokenizers.Tokenizer.from_str(own.to_json()),
        "chat_template": templates if len(templates) > 1 else templates.get("default"),
        "truncation_side": "left",
    }
    wrapper = importlib.import_module("transformers").PreTrainedTokenizerFast
    return wrapper(**settings | own.special_tokens_map | options)


def resolve_chat_template(
    tokenizer: Any,
    chat_template: str | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    *,
    model_config: object = None,
) -> str | None:
    """The text of the template that the tokenizer would apply, or None if it has none."""
    try:
        source: str = tokenizer.get_chat_template(chat_template, tools=tools)
    except ValueError:
        return None
    return source


class ModelTokenizer:
    """A loaded model's tokenizer. Attributes it lacks come from transformers, if installed."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def encode(self, text: str, add_special_tokens: bool = True, **options: Any) -> list[int]:
        tokenizer = self._borrowed("encode with options") if options else self._model.tokenizer
        ids: list[int] = tokenizer.encode(text, add_special_tokens=add_special_tokens, **options)
        return ids

    def decode(self, token_ids: Sequence[int] | int, skip_special_tokens: bool = False) -> str:
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        return self._model.tokenizer.decode(ids, skip_special_tokens)

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        documents: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        **variables: Any,
    ) -> Any:
        """The text or token ids of a conversation. A list of conversations gives a list."""
        if variables.get("return_dict") or variables.get("return_tensors"):
            raise ValueError("This tokenizer returns only text or lists of ids, not tensors.")

        def apply(messages: Sequence[Any]) -> str | list[int]:
            text = Conversation(
                messages,
                tools,
                documents,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                template=chat_template,
                template_variables=variables,
            ).render(self._model)
            return self.encode(text, add_special_tokens=False) if tokenize else text

        return list(map(apply, conversation)) if is_batch(conversation) else apply(conversation)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._borrowed("__call__")(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        own = self._model.tokenizer
        return getattr(own if hasattr(own, name) else self._borrowed(name), name)

    def __await__(self) -> Generator[None, None, "ModelTokenizer"]:
        """AsyncLLM.get_tokenizer was a coroutine in older vLLM, and programs still await it."""
        yield from ()
        return self

    def _borrowed(self, wanted: str) -> Any:
        if not _has_transformers():
            raise AttributeError(f"graft's tokenizer has no {wanted}. Install transformers for it.")
        return self._of_transformers

    @functools.cached_property
    def _of_transformers(self) -> Any:
        args, source = self._model.args, self._model.tokenizer.source
        return get_tokenizer(
            source if is_gguf(source) else args.tokenizer or self._model.folder,
            revision=args.tokenizer_revision,
            download_dir=args.download_dir,
            token=args.hf_token,
        )


def is_batch(messages: Sequence[Any]) -> bool:
    """Whether this is a list of conversations, and not one."""
    return len(messages) > 0 and isinstance(messages[0], list | tuple)


def _has_transformers() -> bool:
    return importlib.util.find_spec("transformers") is not None

"""POST /tokenize, POST /detokenize and GET /tokenizer_info."""

import dataclasses

from graft.base.files import Json
from graft.errors import InvalidRequestError
from graft.runtime.model import Model
from graft.runtime.prompts import PromptOptions, check_length, make_prompt
from graft.server.openai.bound_request import MAX_TEXT_CHARACTERS, BoundRequest
from graft.server.openai.conversation import decode_conversation
from graft.server.openai.protocol import DetokenizeRequest, TokenizeRequest
from graft.server.transport.exchange import Exchange
from graft.types.sampling_params import INT32_MAX, checked_token_ids


class TokenizeExchange(Exchange):
    def __init__(self, bound: BoundRequest[TokenizeRequest]) -> None:
        model, token_ids = bound.target.model, _token_ids(bound)
        wants_texts = bound.request.return_token_strs
        self._reply = {
            "count": len(token_ids),
            "max_model_len": model.max_model_len,
            "tokens": token_ids,
            "token_strs": model.tokenizer.convert_ids_to_tokens(token_ids) if wants_texts else None,
        }

    def reply(self) -> Json:
        return self._reply


class DetokenizeExchange(Exchange):
    def __init__(self, bound: BoundRequest[DetokenizeRequest]) -> None:
        model, given = bound.target.model, bound.request.tokens
        check_length("tokens", given, MAX_TEXT_CHARACTERS)
        self._text = model.tokenizer.decode(checked_token_ids("tokens", given, model.vocab_size))

    def reply(self) -> Json:
        return {"prompt": self._text}


def tokenizer_info(model: Model) -> Json:
    tokenizer = model.tokenizer
    # Do not reveal file paths from the machine that saved the tokenizer.
    settings = {k: v for k, v in tokenizer.settings.items() if not k.endswith(("_file", "_path"))}
    added = tokenizer.added_tokens
    own = {"added_tokens_decoder": added, "chat_template": model.chat_template.default_source}
    return settings | tokenizer.special_tokens_map | own


def _token_ids(bound: BoundRequest[TokenizeRequest]) -> list[int]:
    """The token ids that the other routes would give the model, with no context length check."""
    request = bound.request
    if (request.prompt is None) == (request.messages is None):
        raise InvalidRequestError("Send either prompt or messages.", "prompt")
    is_chat, special = request.prompt is None, request.add_special_tokens
    special = not is_chat if special is None else special
    text = request.prompt
    if text is None:
        text = decode_conversation(request, bound.target.args).render(bound.target.model)
    check_length("prompt", text, MAX_TEXT_CHARACTERS)
    if not bound.images:
        return bound.target.model.tokenizer.encode(text, special)
    unlimited = dataclasses.replace(bound.target.model, max_model_len=INT32_MAX)
    return make_prompt(unlimited, text, PromptOptions(special), bound.images).token_ids

"""POST /tokenize, POST /detokenize and GET /tokenizer_info."""

import dataclasses

from graft.errors import InvalidRequestError
from graft.files import Json
from graft.model import Model
from graft.prompts import make_prompt
from graft.sampling_params import INT32_MAX, checked_token_ids
from graft.server.conversation import render_conversation
from graft.server.order import Order, check_length
from graft.server.protocol import DetokenizeRequest, TokenizeRequest


class TokenizeExchange:
    generations = ()

    def __init__(self, order: Order[TokenizeRequest]) -> None:
        model, token_ids = order.target.model, _token_ids(order)
        wants_texts = order.request.return_token_strs
        self._reply = {
            "count": len(token_ids),
            "max_model_len": model.max_model_len,
            "tokens": token_ids,
            "token_strs": model.tokenizer.convert_ids_to_tokens(token_ids) if wants_texts else None,
        }

    def reply(self) -> Json:
        return self._reply


class DetokenizeExchange:
    generations = ()

    def __init__(self, order: Order[DetokenizeRequest]) -> None:
        model, given = order.target.model, order.request.tokens
        check_length("tokens", given)
        self._text = model.tokenizer.decode(checked_token_ids("tokens", given, model.vocab_size))

    def reply(self) -> Json:
        return {"prompt": self._text}


def tokenizer_info(model: Model) -> Json:
    tokenizer = model.tokenizer
    # Where the files were when the tokenizer was saved is nobody's business.
    settings = {k: v for k, v in tokenizer.settings.items() if not k.endswith(("_file", "_path"))}
    added = tokenizer.added_tokens
    own = {"added_tokens_decoder": added, "chat_template": model.chat_template.default_source}
    return settings | tokenizer.special_tokens_map | own


def _token_ids(order: Order[TokenizeRequest]) -> list[int]:
    """Those that the other routes would give the model, whether they fit its context or not."""
    request = order.request
    if (request.prompt is None) == (request.messages is None):
        raise InvalidRequestError("Send either prompt or messages.", "prompt")
    is_chat, special = request.prompt is None, request.add_special_tokens
    special = not is_chat if special is None else special
    text = render_conversation(order.target, request) if is_chat else request.prompt or ""
    check_length("prompt", text)
    if not order.images:
        return order.target.model.tokenizer.encode(text, special)
    unlimited = dataclasses.replace(order.target.model, max_model_len=INT32_MAX)
    return make_prompt(unlimited, text, add_special_tokens=special, images=order.images).token_ids

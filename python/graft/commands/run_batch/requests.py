"""Reads a batch file in OpenAI's format: one request to a line."""

import codecs
import hashlib
import json
import re
from collections import Counter
from dataclasses import dataclass

from graft.base.files import Json
from graft.errors import InvalidRequestError, brief

ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/responses/input_tokens",
    "/v1/messages",
    "/v1/messages/count_tokens",
    *("/v1/embeddings", "/v2/embed", "/pooling", "/classify", "/score", "/v1/score"),
    *("/rerank", "/v1/rerank", "/v2/rerank"),
    "/generative_scoring",
    "/v1/decisions",
    "/tokenize",
    "/detokenize",
)


@dataclass(frozen=True)
class BatchLine:
    number: int  # from 1, as an editor counts
    text: str
    key: str  # identifies the request by content, so lines may be reordered

    def fields(self) -> Json:
        try:
            self.text.encode()
            fields = json.loads(self.text)
        except UnicodeError:
            raise InvalidRequestError("It is not UTF-8 text. Save the file as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)  # str(error) would always say line 1
            raise InvalidRequestError(
                f"It is not valid JSON ({cause}). Write each request on one line."
            ) from None
        if not isinstance(fields, dict):
            raise InvalidRequestError(f"It must be a JSON object, not {brief(fields)}.")
        return fields


def read_lines(data: bytes) -> list[BatchLine]:
    """Every line that is not blank. A malformed line raises only later, in fields()."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        text = data.decode("utf-8-sig", errors="surrogateescape")
    lines, repeats = [], Counter[str]()
    for number, raw in enumerate(_items_of_list(text) or re.split(r"\r\n?|\n", text), 1):
        # Files that were joined keep their byte order marks.
        if line := raw.strip().removeprefix("\ufeff"):
            digest = hashlib.sha256(line.encode(errors="surrogateescape")).hexdigest()
            repeats[digest] += 1
            lines.append(BatchLine(number, line, f"{digest}-{repeats[digest]}"))
    return lines


def checked_request(fields: Json) -> tuple[str, Json]:
    """The route and the body."""
    url, body = fields.get("url"), fields.get("body")
    if not isinstance(fields.get("custom_id"), str | int):
        raise _invalid(fields, "custom_id", "a string")
    if str(fields.get("method") or "POST").upper() != "POST":
        raise _invalid(fields, "method", "POST")
    if url not in ROUTES:
        raise _invalid(fields, "url", f"one of {', '.join(ROUTES)}")
    if not isinstance(body, dict):
        raise _invalid(fields, "body", "a JSON object")
    if body.get("stream"):
        raise InvalidRequestError("A batch cannot stream. Remove stream from the body.", "stream")
    if str(body.get("encoding_format")).startswith("bytes"):
        raise InvalidRequestError("A batch's results are JSON. Ask for base64.", "encoding_format")
    return url, body


def _invalid(fields: Json, name: str, wanted: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name} must be {wanted}, not {brief(fields.get(name))}.", name)


def _items_of_list(text: str) -> list[str]:
    """The requests of a file that was saved as one JSON list."""
    try:
        items = json.loads(text) if text.lstrip().startswith("[") else []
    except (ValueError, RecursionError):
        return []
    return [json.dumps(item) for item in items]

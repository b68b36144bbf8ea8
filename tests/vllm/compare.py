"""Sends the same requests to vLLM and to graft, and lists where the replies differ.

README.md says how to start the two servers. Replies must agree in status, fields and types. Those
to greedy requests must also agree in value. The exit status is 1 if a difference is not expected.
"""

import argparse
import json
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

import httpx
from cases import CASES, EXPECTED, Case

# Values that no two servers share. Their types are still compared.
_OWN_VALUES = {"id", "created", "message", "owned_by", "root", "version", "system_fingerprint"}
_OWN_VALUES |= {"cached_tokens", "tokenizer_class"}
_TOLERANCE = 2e-3


def reply_of(client: httpx.Client, case: Case) -> dict[str, Any]:
    response = client.request("GET" if case.body is None else "POST", case.path, json=case.body)
    kind = response.headers.get("content-type", "").partition(";")[0]
    if kind == "text/event-stream":
        events = [line.removeprefix("data: ") for line in response.text.split("\n\n") if line]
        body: Any = {"last": events[-1], "joined": joined([json.loads(e) for e in events[:-1]])}
    else:
        body = response.json() if kind == "application/json" else response.text
    return {"status": response.status_code, "type": kind, "body": body}


def joined(pieces: list[Any], key: str = "") -> Any:  # noqa: ANN401
    """A stream as one reply, since how many tokens share a chunk is a matter of timing.

    Which chunk holds a null field is too, so those are left out.
    """
    pieces = [piece for piece in pieces if piece is not None]
    if not pieces:
        return None
    if isinstance(pieces[0], dict):
        keys = dict.fromkeys(key for piece in pieces for key in piece)
        whole = {key: joined([piece.get(key) for piece in pieces], key) for key in keys}
        return {key: value for key, value in whole.items() if value is not None}
    if isinstance(pieces[0], list):
        items = [item for piece in pieces for item in piece]
        if key not in ("choices", "tool_calls"):
            return items
        indices = sorted({item["index"] for item in items})
        return [joined([item for item in items if item["index"] == i]) for i in indices]
    return "".join(pieces) if key in ("text", "content", "reasoning", "arguments") else pieces[-1]


def differences(theirs: Any, ours: Any, path: str, exact: bool) -> Iterator[str]:  # noqa: ANN401
    if type(theirs) is not type(ours):
        yield f"{path}: {theirs!a:.80} in vLLM, {ours!a:.80} in graft"
    elif isinstance(theirs, dict):
        for key in theirs | ours:
            if key == "stop_reason" and not exact:
                continue  # it depends on which end token was drawn
            if key not in theirs or key not in ours:
                yield f"{path}.{key}: only in {'vLLM' if key in theirs else 'graft'}"
            else:
                is_own = key in _OWN_VALUES and not isinstance(ours[key], dict)
                is_exact = (exact and not is_own) or key in ("status", "type", "object")
                yield from differences(theirs[key], ours[key], f"{path}.{key}", is_exact)
    elif isinstance(theirs, list):
        if exact and len(theirs) != len(ours):
            yield f"{path}: {len(theirs)} items in vLLM, {len(ours)} in graft"
        for their_item, our_item in zip(theirs, ours, strict=False):
            yield from differences(their_item, our_item, f"{path}[]", exact)
    elif exact and not is_same(theirs, ours):
        yield f"{path}: {theirs!a:.80} in vLLM, {ours!a:.80} in graft"


def is_same(theirs: object, ours: object) -> bool:
    if isinstance(theirs, float) and isinstance(ours, float):
        return math.isclose(theirs, ours, abs_tol=_TOLERANCE)
    return theirs == ours


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm_url")
    parser.add_argument("graft_url")
    args = parser.parse_args()
    clients = [
        httpx.Client(base_url=url, timeout=300, trust_env=False)
        for url in (args.vllm_url, args.graft_url)
    ]
    num_unexpected, reasons = 0, dict.fromkeys(EXPECTED.values(), 0)
    for case in CASES:
        theirs, ours = (reply_of(client, case) for client in clients)
        if theirs["status"] != ours["status"]:
            theirs, ours = ({"status": reply["status"]} for reply in (theirs, ours))
        for line in dict.fromkeys(differences(theirs, ours, f"{case.name} ", case.is_exact)):
            reason = next((why for rule, why in EXPECTED.items() if re.search(rule, line)), None)
            if reason:
                reasons[reason] += 1
            else:
                num_unexpected += 1
                print(line)
    for reason, count in reasons.items():
        print(f"{count:4} expected: {reason}")
    print(f"{len(CASES)} requests, {num_unexpected} unexpected differences")
    return 1 if num_unexpected else 0


if __name__ == "__main__":
    sys.exit(main())

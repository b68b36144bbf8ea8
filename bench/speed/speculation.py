"""Times decoding with and without n-gram speculation, on editing tasks and a trained model."""

import argparse
import json
import re
import statistics
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from bench.markdown_table import markdown_table
from graft.commands.bench.processes import unwind_on_signals
from graft.commands.bench.servers import BenchmarkError, Graft, Server, Setup, serve

CONFIG = {
    "method": "ngram",
    "num_speculative_tokens": 5,
    "prompt_lookup_max": 4,
    "prompt_lookup_min": 2,
}
PASSAGE = """\
The ferry leaves the harbour at seven every morning, and the crossing takes about fourty minutes. \
Passengers who bring a bicycle should arive early, because there is room for only twelve on the \
lower deck. Tickets are sold at the kiosk beside the lighthouse, but they can also be bought on \
board for a small extra charge. In winter the timetable depends on the wether, and the last boat \
of the day is sometimes cancelled. The captain will then post a notice on the gate, and anyone \
with a ticket will recieve a refund or a seat on the next crossing."""
RECORD = """\
{
  "name": "Harbour ferry",
  "status": "open",
  "departures": ["07:00", "09:30", "12:15", "16:45"],
  "fares": {"adult": 6.5, "child": 3.0, "bicycle": 2.0},
  "stops": ["North pier", "Lighthouse", "Fish market", "Old town"],
  "notice": "The last boat of the day is sometimes cancelled in winter."
}"""
# Each is a question and the start of its answer.
TASKS = {
    "Fix spelling": (f"Correct the spelling mistakes in this text.\n\n{PASSAGE}", ""),
    "Change a field": (
        f'```json\n{RECORD}\n```\n\nRewrite this JSON with "status": "closed".',
        "```json",
    ),
    "Nothing to copy": ("Write a short story about a lighthouse keeper.", ""),
}
# The end of a code block, or of the example adapter's JSON. What follows is no editing.
STOP = ["```", '"}']


@dataclass(frozen=True)
class Answer:
    text: str
    num_tokens: int
    tokens_per_second: float  # after the first
    num_drafted: float
    num_accepted: float


def fetch(server: Server, route: str, body: dict[str, object] | None = None) -> str:
    with server.connect() as connection:
        headers = {"Content-Type": "application/json"}
        method, text = ("POST", json.dumps(body)) if body else ("GET", None)
        connection.request(method, route, text, headers)
        return connection.getresponse().read().decode()


def count_drafts(server: Server) -> list[float]:
    """The tokens drafted and accepted so far."""
    metrics = fetch(server, "/metrics")
    return [
        sum(map(float, re.findall(rf"spec_decode_num_{kind}_tokens_total{{.*}} (.*)", metrics)))
        for kind in ("draft", "accepted")
    ]


def ask(server: Server, task: tuple[str, str], adapter: int | None, max_tokens: int) -> Answer:
    body = server.program.request_fields(server.setup, adapter)
    question, opening = task
    parts: list[dict[str, object]] = [
        {"messages": [{"role": "user", "content": question}]},
        {"prompt": opening, "add_special_tokens": False},
    ]
    tokens = [json.loads(fetch(server, "/tokenize", body | part))["tokens"] for part in parts]
    body |= {"prompt": tokens[0] + tokens[1], "max_tokens": max_tokens}
    body |= {"temperature": 0, "stop": STOP}
    before = count_drafts(server)
    *events, (_, last) = server.stream(
        body | {"stream": True, "stream_options": {"include_usage": True}}
    )
    drafted, accepted = (b - a for a, b in zip(before, count_drafts(server), strict=True))
    text = "".join(event["choices"][0]["text"] for _, event in events)
    num_tokens, seconds = last["usage"]["completion_tokens"], events[-1][0] - events[0][0]
    if not seconds:
        raise BenchmarkError(f"the answer {text!r} is too short to time")
    return Answer(text, num_tokens, (num_tokens - 1) / seconds, drafted, accepted)


def compare(rounds: list[list[Answer]]) -> list[str]:
    """Each round has the plain answer, then the speculative one."""
    if len({answer.text for pair in rounds for answer in pair}) > 1:
        raise BenchmarkError("speculation changed an answer")
    speeds = [[answer.tokens_per_second for answer in pair] for pair in rounds]
    ratios = [guessing / plain for plain, guessing in speeds]
    one = rounds[0][1]
    return [
        str(one.num_tokens),
        *(f"{statistics.median(side):.0f}" for side in zip(*speeds, strict=True)),
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{one.num_accepted:.0f} of {one.num_drafted:.0f}"
        f" ({one.num_accepted / max(1, one.num_drafted):.0%})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A trained chat model.")
    parser.add_argument("--adapter", type=Path, help="Each task is also run with this one.")
    parser.add_argument("--config", default=json.dumps(CONFIG), help="--speculative-config")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--show", action="store_true", help="Print the answers.")
    args, flags = parser.parse_known_args()  # the others go to both servers
    unwind_on_signals()

    adapters = [args.adapter] if args.adapter else []
    setup = Setup(1, 512 + args.max_tokens, len(adapters), prefix_caching=True)
    programs = [
        Graft(args.model, [*flags, *more], adapters)
        for more in ([], ["--speculative-config", args.config])
    ]
    rows = []
    with ExitStack() as stack:
        servers = [stack.enter_context(serve(program, setup)) for program in programs]
        for server in servers:
            server.complete("Warm up.", 8)
        for adapter in [None, *range(len(adapters))]:
            for title, task in TASKS.items():
                rounds = [
                    [ask(server, task, adapter, args.max_tokens) for server in servers]
                    for _ in range(args.rounds)
                ]
                name = "none" if adapter is None else args.adapter.name
                rows.append([title, name, *compare(rounds)])
                if args.show:
                    print(f"## {title}, adapter {name}\n\n{rounds[0][0].text}\n", flush=True)
    header = ["Task", "Adapter", "Tokens", "Plain (tok/s)", "Speculative (tok/s)"]
    print(markdown_table([*header, "Ratio (range)", "Guesses accepted"], rows))


if __name__ == "__main__":
    main()

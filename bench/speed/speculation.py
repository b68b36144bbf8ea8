"""Times decoding with and without speculation, on a trained model.

N-gram lookup is timed on editing tasks, and a draft model on ordinary chat.
"""

import argparse
import json
import re
import statistics
import time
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
CHAT = [
    "Why is the sky blue?",
    "I have a job interview tomorrow and I am nervous. What should I do tonight?",
    "Write a Python function that tells whether a word is a palindrome, and explain it.",
    "Write a short story about a lighthouse keeper.",
]
SAMPLED = {"temperature": 0.7, "top_p": 0.9, "seed": 1}
HEADER = [
    "Task",
    "Adapter",
    "Tokens",
    "Plain (tok/s)",
    "Speculative (tok/s)",
    "Ratio (range)",
    "Guesses accepted",
]


@dataclass(frozen=True)
class Answer:
    text: str
    num_tokens: int
    tokens_per_second: float  # after the first
    num_drafted: float
    num_accepted: float
    seconds: float  # from the request to its last token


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


def ask(
    server: Server, task: tuple[str, str], adapter: int | None, max_tokens: int, **sampling: object
) -> Answer:
    body = server.program.request_fields(server.setup, adapter)
    question, opening = task
    parts: list[dict[str, object]] = [
        {"messages": [{"role": "user", "content": question}]},
        {"prompt": opening, "add_special_tokens": False},
    ]
    tokens = [json.loads(fetch(server, "/tokenize", body | part))["tokens"] for part in parts]
    body |= {"prompt": tokens[0] + tokens[1], "max_tokens": max_tokens}
    body |= {"temperature": 0, "stop": STOP} | sampling
    before = count_drafts(server)
    start = time.perf_counter()
    *events, (_, last) = server.stream(
        body | {"stream": True, "stream_options": {"include_usage": True}}
    )
    elapsed = time.perf_counter() - start
    drafted, accepted = (b - a for a, b in zip(before, count_drafts(server), strict=True))
    text = "".join(event["choices"][0]["text"] for _, event in events)
    num_tokens, seconds = last["usage"]["completion_tokens"], events[-1][0] - events[0][0]
    if not seconds:
        raise BenchmarkError(f"the answer {text!r} is too short to time")
    return Answer(text, num_tokens, (num_tokens - 1) / seconds, drafted, accepted, elapsed)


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


def chat(server: Server, question: str, max_tokens: int, **sampling: object) -> Answer:
    return ask(server, (question, ""), None, max_tokens, stop=[], **sampling)


def in_all(answers: list[Answer]) -> Answer:
    """As one answer, whose speed includes the prefill."""
    num_tokens = sum(answer.num_tokens for answer in answers)
    seconds = sum(answer.seconds for answer in answers)
    return Answer(
        "".join(answer.text for answer in answers),
        num_tokens,
        num_tokens / seconds,
        sum(answer.num_drafted for answer in answers),
        sum(answer.num_accepted for answer in answers),
        seconds,
    )


def step_seconds(answers: list[Answer]) -> float:
    """Of a decode step, with the draft before it."""
    seconds = sum((answer.num_tokens - 1) / answer.tokens_per_second for answer in answers)
    return seconds / sum(answer.num_tokens - 1 - answer.num_accepted for answer in answers)


def size_for(speedup: float, acceptance: float, row_cost: float) -> str:
    """How many times as long as the draft's a model's step must take, at the best draft length."""
    passes = [
        (sum(acceptance**i for i in range(depth + 1)) / speedup - 1) / depth - row_cost
        for depth in range(1, 6)
    ]
    return f"{1 / max(passes):.1f}" if max(passes) > 0 else "never"


def time_draft_model(args: argparse.Namespace, flags: list[str]) -> None:
    config = {"model": args.draft} | json.loads(args.config or "{}")
    always = config | {"adaptive": False, "num_speculative_tokens": 1}
    quantized = ["--quantization", config["quantization"]] if "quantization" in config else []
    programs = [
        Graft(args.model, flags, []),
        Graft(args.model, [*flags, "--speculative-config", json.dumps(config)], []),
        Graft(args.model, [*flags, "--speculative-config", json.dumps(always)], []),
        Graft(args.draft, [*flags, *quantized], []),
    ]
    with ExitStack() as stack:
        setup = Setup(1, 512 + args.max_tokens)
        servers = [stack.enter_context(serve(program, setup)) for program in programs]
        for server in servers:
            server.complete("Warm up.", 8)

        def take_turns(some: list[Server], **sampling: object) -> list[list[Answer]]:
            turns = [[chat(one, q, args.max_tokens, **sampling) for one in some] for q in CHAT]
            return [list(answers) for answers in zip(*turns, strict=True)]

        plain, adaptive, single, alone = take_turns(servers)
        rounds = [[plain, adaptive], *(take_turns(servers[:2]) for _ in range(args.rounds - 1))]
        [sampled] = take_turns(servers[2:3], **SAMPLED)

    rows = [
        ["Chat", "none", *compare([[in_all(side) for side in pair] for pair in rounds])],
        ["Chat, always one guess", "none", *compare([[in_all(plain), in_all(single)]])],
    ]
    print(markdown_table(HEADER, rows))
    step, draft_step = step_seconds(plain), step_seconds(alone)
    row_cost = max(0.0, (step_seconds(single) - draft_step) / step - 1)
    print(
        f"\nThe model's step takes {step / draft_step:.1f} times as long as the draft's, and "
        f"verifying a guess adds {row_cost:.0%} to it. From these figures:\n"
    )
    rows = []
    for name, total in ("Greedy", in_all(single)), ("Temperature 0.7", in_all(sampled)):
        acceptance = total.num_accepted / max(1, total.num_drafted)
        sizes = [size_for(speedup, acceptance, row_cost) for speedup in (1, 1.25, 1.5)]
        rows.append([name, f"{acceptance:.0%}", *sizes])
    header = ["Sampling", "Acceptance", "Model / draft to break even", "For 1.25x", "For 1.5x"]
    print(markdown_table(header, rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A trained chat model.")
    parser.add_argument("--adapter", type=Path, help="Each task is also run with this one.")
    parser.add_argument("--config", help="--speculative-config, or with --draft more keys of it.")
    parser.add_argument("--draft", help="A smaller chat model with the same tokenizer.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--show", action="store_true", help="Print the answers.")
    args, flags = parser.parse_known_args()  # the others go to both servers
    unwind_on_signals()
    if args.draft:
        time_draft_model(args, flags)
        return

    adapters = [args.adapter] if args.adapter else []
    setup = Setup(1, 512 + args.max_tokens, len(adapters), prefix_caching=True)
    programs = [
        Graft(args.model, [*flags, *more], adapters)
        for more in ([], ["--speculative-config", args.config or json.dumps(CONFIG)])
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
    print(markdown_table(HEADER, rows))


if __name__ == "__main__":
    main()

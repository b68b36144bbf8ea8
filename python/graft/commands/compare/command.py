"""`graft compare`."""

import argparse
import dataclasses
import json
import logging
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from graft.args.engine import EngineArgs
from graft.commands.parser import CommandParser
from graft.errors import OptionError

if TYPE_CHECKING:
    from graft.commands.compare.answers import SetUp

SUMMARY = "Measure how far two checkpoints, adapters or servers differ on your prompts."

_SHARED_FLAGS = (
    "device",
    "gpu_memory_utilization",
    "lora_base_model",
    "max_model_len",
    "num_threads",
    "download_dir",
    "hf_token",
)
_GATES = {
    "--max-kl": "Highest KL, in nats a token.",
    "--min-top1": "Lowest top-1 agreement, from 0 to 1.",
    "--max-flips": "Highest share of flipped labels, from 0 to 1.",
    "--max-auroc-drop": "Most that B's AUROC may lie below A's.",
    "--min-cosine": "Lowest cosine of any prompt's two embeddings.",
    "--min-overlap": "Lowest overlap of the first --top-k neighbours or documents, from 0 to 1.",
    "--max-score-change": "Most that any document's score may change.",
}
_TASKS = ("generate", "embed", "rerank", "classify", "token_classify")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s A B --prompts FILE [flags]"
    add = parser.add_argument
    add("a", metavar="A", help="The baseline: a folder, a GGUF file, a hub id, or a server's URL.")
    add("b", metavar="B", help="The side to compare with it, in the same forms.")
    add("--json", action="store_true", help="Print the result, with every prompt's, as JSON.")
    add("--html", metavar="FILE", help="Also write a report with plots.")

    add = parser.add_argument_group("prompts").add_argument
    add(
        "--prompts",
        metavar="FILE",
        required=True,
        help="Text with a prompt on each line, or JSONL.",
    )
    add(
        "--prompt-field",
        metavar="NAME",
        help="The prompt's key. Default: prompt, messages, text, query or input.",
    )
    add("--label-field", metavar="NAME", default="label", help="The true label. Default: label.")
    add("--chat", action="store_true", help="Send each text as a user's message.")
    add("--task", choices=_TASKS, help="What to compare. Default: what the model is for.")
    add(
        "--truncate", action="store_true", help="Cut what is too long to embed, rerank or classify."
    )
    add("--limit", type=_count, metavar="N", help="Use only the first N prompts.")
    add(
        "--labels",
        nargs="+",
        default=[],
        metavar="TOKEN",
        help="Class tokens, as in ' false' ' true'.",
    )
    add(
        "--max-tokens",
        type=_count,
        metavar="N",
        help="Tokens in a reply. Default: 16; 1 with --labels.",
    )
    add(
        "--top-k",
        type=_count,
        metavar="N",
        help="Logprobs per token. Default: 256; 20 with a server. Or ranks to follow: 10.",
    )

    add = parser.add_argument_group("set-ups").add_argument
    add("--adapter", metavar="PATH", help="A PEFT folder or hub id, for both sides.")
    for side in "ab":
        name = side.upper()
        either = f"{name}'s own adapter; for a server, the name of the model to ask for."
        add(f"--adapter-{side}", f"--model-{side}", metavar="NAME", help=either)
        add(f"--flags-{side}", default="", metavar="TEXT", help=f"serve's engine flags for {name}.")
    add("--api-key", metavar="KEY", help="The key for servers. Default: OPENAI_API_KEY.")
    EngineArgs.add_some_cli_args(parser, _SHARED_FLAGS)

    add = parser.add_argument_group("gates (exit 1 if one is missed)").add_argument
    for flag, meaning in _GATES.items():
        add(
            flag,
            dest=flag,
            type=_limit if flag in ("--max-kl", "--max-score-change") else _share,
            metavar="X",
            help=meaning,
        )


def run(args: argparse.Namespace) -> int:
    from graft.commands.compare import rank_summary, summary
    from graft.commands.compare.answers import Question
    from graft.commands.compare.comparison import Comparison, compare
    from graft.commands.compare.page import write_page
    from graft.commands.compare.prompts import read_examples
    from graft.commands.compare.rankings import compare_rankings
    from graft.commands.compare.thresholds import apply_gates

    if len(args.labels) == 1 or len(set(args.labels)) < len(args.labels):
        raise OptionError("--labels needs two or more different tokens, each as its own word.")
    if args.html and not Path(os.path.expanduser(args.html)).parent.is_dir():
        raise OptionError(f"--html: the folder of {args.html} does not exist. Make it.")
    if "VLLM_LOGGING_LEVEL" not in os.environ:
        logging.getLogger("graft").setLevel(logging.WARNING)
    examples = read_examples(
        args.prompts,
        as_chat=args.chat,
        prompt_field=args.prompt_field,
        label_field=args.label_field,
    )
    a, b = _set_ups(args)
    task = args.task or _task_of(a, b, any(example.documents for example in examples))
    ranks = task in ("embed", "rerank")
    question = Question(
        examples[: args.limit],
        args.labels,
        max_tokens=args.max_tokens or (1 if args.labels else 16),
        top_k=args.top_k or (10 if ranks else 20 if _is_url(args.a) or _is_url(args.b) else 256),
        task=task,
        truncates=args.truncate,
    )
    result = compare_rankings(a, b, question) if ranks else compare(a, b, question)
    limits = {flag: limit for flag in _GATES if (limit := getattr(args, flag)) is not None}
    gates = apply_gates(result, limits)
    passed = all(gate.passed for gate in gates)
    if args.json:
        verdict = {"passed": passed, "gates": list(map(dataclasses.asdict, gates))}
        print(json.dumps(verdict | dataclasses.asdict(result), indent=2))
    elif isinstance(result, Comparison):
        print(summary.for_terminal(result, gates))
    else:
        print(rank_summary.for_terminal(result, gates))
    if args.html:
        write_page(result, gates, args.html)
    return 0 if passed else 1


def _task_of(a: "SetUp", b: "SetUp", has_documents: bool) -> str:
    # A server lists an unread adapter under its base's task, so a head on either side decides.
    known = [side.task for side in (a, b) if side.task]
    task = min(
        known, key=lambda one: (not one.endswith("classify"), one == "generate"), default=None
    )
    if has_documents and task in ("embed", "token_embed", "classify"):
        return "rerank"
    if task not in (None, *_TASKS):
        raise OptionError(
            f"The model's task is {task}, whose values can be compared only as scores. Write each "
            'line as {"query": "...", "documents": ["...", "..."]}.'
        )
    return task or "generate"


def _set_ups(args: argparse.Namespace) -> tuple["SetUp", "SetUp"]:
    from graft.commands.compare.checkpoint import Checkpoint
    from graft.commands.compare.server import Server

    sides = [
        (args.a, args.adapter_a or args.adapter, args.flags_a),
        (args.b, args.adapter_b or args.adapter, args.flags_b),
    ]
    checkpoints = [
        None if _is_url(name) else Checkpoint(*_engine_args(args, name, flags), adapter)
        for name, adapter, flags in sides
    ]

    def connect(url: str, model: str | None, flags: str) -> Server:
        if flags:
            raise OptionError("--flags-a and --flags-b are for checkpoints. A server has its own.")
        tokenizer = next((other.tokenizer() for other in checkpoints if other), None)
        labels = next((other.head_labels for other in checkpoints if other), [])
        key = args.api_key or os.environ.get("OPENAI_API_KEY")
        return Server(url, model, key, tokenizer, labels)

    return checkpoints[0] or connect(*sides[0]), checkpoints[1] or connect(*sides[1])


def _engine_args(args: argparse.Namespace, model: str, flags: str) -> tuple[EngineArgs, str]:
    """One side's EngineArgs, and its display name with its own flags (but no secrets)."""
    parser = CommandParser("graft serve", allow_abbrev=False, add_help=False)
    EngineArgs.add_cli_args(parser)
    try:
        own = vars(parser.parse_command(shlex.split(flags)))
    except ValueError as error:
        raise OptionError(f"--flags-a or --flags-b: {error}.") from error
    own = {name: value for name, value in own.items() if value is not None}
    shared = {name: getattr(args, name) for name in _SHARED_FLAGS}
    engine_args = EngineArgs(model, **(shared | own))
    shown = ", ".join(f"{name}={own[name]}" for name in engine_args.shown() if name in own)
    return engine_args, f"{model} [{shown}]" if shown else model


def _is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _limit(text: str, highest: float = 1e9) -> float:
    try:
        if 0 <= float(text) <= highest:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to {highest:g}")


def _share(text: str) -> float:
    return _limit(text, 1)

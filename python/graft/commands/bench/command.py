"""`graft bench`."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from graft.args.engine import EngineArgs
from graft.commands.bench.processes import unwind_on_signals
from graft.commands.bench.results import GRAFT, Results, number, spread
from graft.commands.bench.workloads import WORKLOADS, Sizes
from graft.commands.parser import add_model_arguments
from graft.commands.screen import columns, counted, hanging
from graft.errors import OptionError
from graft.server.args import ServerArgs

SUMMARY = "Time a model's server on this machine, beside the machine's limits."

_VLLM_COMMANDS = ("serve", "latency", "throughput", "startup", "sweep", "mm-processor")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [flags]"
    parser.epilog = "Without --lora-modules it times 8 random adapters of rank 16."
    add_model_arguments(parser, _model_name)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        metavar="NAME",
        help=f"Any of {', '.join(WORKLOADS)}. Default: all.",
    )
    parser.add_argument(
        "--rounds", type=int, default=3, metavar="N", help="Runs of each workload. Default: 3."
    )
    parser.add_argument("--json", action="store_true", help="Print every run, as JSON.")
    ServerArgs.add_some_cli_args(parser, ["lora_modules"])
    EngineArgs.add_cli_args(parser)


def _model_name(text: str) -> str:
    if text in _VLLM_COMMANDS:
        raise argparse.ArgumentTypeError(
            f"`bench {text}` is vLLM's. `graft bench MODEL` starts a server, and measures its "
            "throughput (--workloads base), latency (--workloads prefill decode) and start. For "
            "your own traffic, point `vllm bench serve --base-url URL` at `graft serve`. A folder "
            f"of this name is ./{text}"
        )
    return text


def run(args: argparse.Namespace) -> int:
    from graft.commands.bench.rounds import Entrant, Rounds, progress
    from graft.commands.bench.timed_model import TimedModel

    if args.rounds < 1:
        raise OptionError(f"--rounds must be at least 1, not {args.rounds}.")
    engine_args, adapters = EngineArgs.from_cli_args(args), args.lora_modules or []
    if adapters and engine_args.enable_lora is False:
        raise OptionError("--lora-modules cannot go with --no-enable-lora. Leave one out.")
    timed_model = TimedModel(engine_args, [module.path for module in adapters], Sizes())
    names = args.workloads or list(WORKLOADS)
    needs_adapters = any(WORKLOADS[name].setup(Sizes()).num_adapters for name in names)
    unwind_on_signals()
    with tempfile.TemporaryDirectory(prefix="graft-bench-") as folder:
        if needs_adapters and not adapters and engine_args.enable_lora is not False:
            progress("Writing random adapters")
            timed_model.add_random_adapters(Path(folder))
        results = Results(timed_model.name, timed_model.sizes)
        entrant = Entrant(GRAFT, timed_model.program, args.rounds, _distinct(names, results.sizes))
        progress("Measuring the machine's limits and the model's work")
        try:
            Rounds(timed_model, results).run([entrant])
        finally:
            if results.runs:  # even after a failure or an interrupt
                print(json.dumps(results.as_json(), indent=2) if args.json else _table(results))
    return 0


def _distinct(names: list[str], sizes: Sizes) -> list[str]:
    """Drops duplicate workloads: with few adapters, some of the bursts are identical."""
    ordered = [name for name in WORKLOADS if name in names]
    return list({WORKLOADS[name].title(sizes): name for name in reversed(ordered)}.values())


def _table(results: Results) -> str:
    rows = [["Workload", "Median", "Range", "Ceiling", "Share"]]
    for name, row in results.measured_rows().items():
        values = results.values(name)
        rows.append(
            [row.label, number(median(values)), spread(values), *results.ceiling_cells(name)]
        )
    rounds = counted(max(run.round for run in results.runs), "round")
    notes = [f"{results.model}, {rounds}.", *results.notes()]
    return "\n".join([*columns(rows), "", *(line for note in notes for line in hanging("", note))])

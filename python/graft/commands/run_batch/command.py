"""`graft run-batch`."""

import argparse
import asyncio
import json
import logging
import os
import random
import signal
import sys
from typing import TYPE_CHECKING

from graft import _core
from graft.args.engine import EngineArgs
from graft.base.files import Json
from graft.commands import local_server
from graft.commands.parser import add_model_arguments
from graft.commands.run_batch.journal import CPU, Journal
from graft.commands.run_batch.requests import BatchLine, read_lines
from graft.commands.screen import printable
from graft.errors import OptionError

if TYPE_CHECKING:
    from graft.server.context import Context
    from graft.server.metrics import Metrics

logger = logging.getLogger(__name__)

SUMMARY = "Answer a file of requests in OpenAI's batch format. An interrupted run resumes."

# Options that may differ when a run resumes. They change no answer, apart from device rounding.
_TUNING = (
    "data_parallel_external_lb",
    "data_parallel_rank",
    "data_parallel_size",
    "data_parallel_size_local",
    "device",
    "download_dir",
    "enable_log_requests",
    "enable_prefix_caching",
    "enforce_eager",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "long_prefill_token_threshold",
    "lora_memory_bytes",
    "max_cpu_loras",
    "max_loras",
    "max_num_batched_tokens",
    "max_num_seqs",
    "num_threads",
    "otlp_traces_endpoint",
    "replica_silence_seconds",
    "replica_step_seconds",
    "scheduling_policy",
    "speculative_config",
)
# Version 0.1.0 left these values out of its journals. They decide only which lines are refused.
_UNRECORDED = {
    "runner": ("auto", "generate", "pooling"),
    "convert": ("auto", "none", "classify"),
    "task": ("auto", "generate", "classify"),
}
_MAX_FAILURES_LOGGED = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -i INPUT -o OUTPUT --model MODEL [flags]"
    add = parser.add_argument
    add("-i", "--input-file", required=True, metavar="INPUT", help="A file, or a URL to GET.")
    add("-o", "--output-file", required=True, metavar="OUTPUT", help="A file, or a URL to PUT.")
    add("--output-tmp-dir", metavar="FOLDER", help="Where results wait for a URL or a pipe.")
    add("--enable-metrics", action="store_true", help="Serve Prometheus metrics meanwhile.")
    add("--host", "--url", dest="metrics_host", default="0.0.0.0", help="The metrics' address.")
    add("--port", dest="metrics_port", type=int, default=8000, help="The metrics' port.")
    add_model_arguments(parser)
    local_server.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from graft.commands.run_batch.files import Output, explained, is_pipe, read_input

    output = Output(args.output_file, args.input_file, args.output_tmp_dir)
    lines = read_lines(read_input(args.input_file))
    if is_pipe(args.input_file):
        output.add_input_digest("".join(line.key for line in lines).encode())
    if not lines:  # an empty input, as from a failed export, must not overwrite earlier results
        raise OptionError("The input holds no request. Check --input-file.")
    with explained("write", str(output.journal_path)):
        output.journal_path.parent.mkdir(parents=True, exist_ok=True)
        journal = Journal(output.journal_path, _settings(args))
    with journal:
        pending = [line for line in lines if line.key not in journal]
        if len(pending) < len(lines):
            logger.info("Resuming: %d of %d lines are done.", len(lines) - len(pending), len(lines))
            # Change the seed, or unseeded requests would repeat the earlier run's random numbers.
            args.seed = random.Random(f"{args.seed} {len(pending)}").getrandbits(64)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _leave)
        if pending:
            _answer(args, pending, len(lines), journal)
        output.write(journal.results([line.key for line in lines]))
        _report(lines, journal)
        journal.clear()
    return 0


def _settings(args: argparse.Namespace) -> Json:
    engine = EngineArgs.from_cli_args(args)
    settings = engine.shown() | {name: getattr(args, name) for name in local_server.REPLY_FLAGS}
    ignored = {*_TUNING, *engine.without_effect()}
    ignored |= {name for name, values in _UNRECORDED.items() if settings.get(name) in values}
    return {name: value for name, value in settings.items() if name not in ignored}


def _metrics(context: "Context", args: argparse.Namespace) -> "Metrics":
    from prometheus_client import start_http_server

    from graft.server.metrics import Metrics

    metrics = Metrics(context)
    if args.enable_metrics:
        try:
            server, _ = start_http_server(args.metrics_port, args.metrics_host, metrics.registry)
        except (OSError, OverflowError) as error:
            raise OptionError(f"Cannot serve metrics: {error}. Check --host and --port.") from error
        logger.info(
            "Serving metrics at http://%s:%d/metrics", args.metrics_host, server.server_port
        )
    return metrics


def _answer(
    args: argparse.Namespace, pending: list[BatchLine], total: int, journal: Journal
) -> None:
    from tqdm import tqdm

    from graft.commands.run_batch.files import explained
    from graft.commands.run_batch.runner import run_lines

    def record(line: BatchLine, result: Json) -> None:
        with explained("write", str(journal.path)):
            journal.add(line.key, result)
        bar.update()

    context = local_server.load(args)
    with explained("write", str(journal.path)):
        _note_device(context.model.engine.info, journal)
    metrics, done = _metrics(context, args), total - len(pending)
    with tqdm(desc="Running batch", unit="req", initial=done, total=total, mininterval=1) as bar:
        asyncio.run(run_lines(context, metrics, pending, record))


def _note_device(info: _core.EngineInfo, journal: Journal) -> None:
    device = f"{info.gpu_name} ({info.instruction_set})" if info.gpu_name else CPU
    if (first := journal.record_device(device)) != device:
        logger.warning(
            "This batch began on the %s and continues on the %s, which rounds differently, so its "
            "answers may differ from those of one whole run. To start again, delete %s.",
            first,
            device,
            journal.path,
        )


def _leave(number: int, _: object) -> None:
    """Exits at once. The journal is always recoverable, so no cleanup is needed."""
    os.write(sys.stderr.fileno(), b"\nInterrupted. Run the same command again to resume.\n")
    os._exit(128 + number)


def _report(lines: list[BatchLine], journal: Journal) -> None:
    num_failed = 0
    for line, result in zip(lines, journal.results([line.key for line in lines]), strict=True):
        if error := json.loads(result)["error"]:
            num_failed += 1
            if num_failed <= _MAX_FAILURES_LOGGED:
                message = error["error"]["message"].removeprefix(f"Line {line.number}: ")
                logger.warning("Line %d: %s", line.number, printable(message, is_prose=True))
    logger.info("%d lines were answered, and %d failed.", len(lines) - num_failed, num_failed)

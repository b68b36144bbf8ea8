"""Loads a Model: the engine, its tokenizer and chat template, and an empty adapter store."""

import gc
import importlib
import json
import logging
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakSet

from graft import _core
from graft.adapters.loader import Loader
from graft.adapters.rebasing import Rebaser
from graft.adapters.residency import Budget
from graft.adapters.store import AdapterStore
from graft.args import vllm_variables
from graft.args.cpu_binding import bind_this_thread
from graft.args.engine import EngineArgs
from graft.base import mistral
from graft.base.gguf import is_gguf
from graft.checkpoint.draft import with_local_draft
from graft.checkpoint.generation_config import load_sampling_defaults
from graft.checkpoint.sentence_config import read_template_variables, transformer_folder
from graft.images.loader import ImageLoader
from graft.parsers.detection import BY_TEMPLATE
from graft.runtime.activity import Activity
from graft.runtime.model import Model
from graft.runtime.tasks import task_names
from graft.runtime.tracing import start_tracing

if TYPE_CHECKING:
    from graft.adapters.text_assets import TextAssetCache

logger = logging.getLogger(__name__)

# The adapter store of each model that holds GPU memory. Finished requests refer to their model from
# reference cycles, so a dropped model keeps that memory until the garbage collector runs.
_stores_on_gpu: WeakSet[AdapterStore] = WeakSet()


def load_model(args: EngineArgs, meanwhile: Callable[[], object] = lambda: None) -> Model:
    """Loads the weights on another thread while this one loads the rest and calls `meanwhile`."""
    began = time.monotonic()
    args.log_unused()
    vllm_variables.log_unread()
    start_tracing(args)
    if _stores_on_gpu:
        gc.collect()
    hub, folder = args.hub(), args.fetch_model()
    if args.config_format == "mistral" and not (folder / mistral.PARAMS).exists():
        logger.warning("--config-format mistral is not acted on: %s has no params.json.", folder)
    with ThreadPoolExecutor(1, "graft-load") as pool:
        options = args.engine_options(folder)
        if config := args.speculative_config:
            config = with_local_draft(config, hub, lambda: _find_tokenizer(args, folder))
            options.speculative_config = json.dumps(config) if config else ""
        loading = pool.submit(_start_engine, options)
        try:
            text_assets = load_text_assets(args, folder)
            defaults = load_sampling_defaults(
                _home_of_defaults(options), args.generation_config, args.override_generation_config
            )
            meanwhile()
        except _core.GraftError:
            loading.result()  # if the folder is not a model, the engine's error is clearer
            raise
        engine = loading.result()

    info = engine.info
    for note in info.notes:
        logger.info("%s", note)
    for warning in info.warnings:
        logger.warning("%s", warning)
    if defaults.values:
        logger.info("Sampling defaults from the generation config: %s", defaults.values)
    logger.info(
        "graft %s loaded the model in %.1f s: device %s, %s kernels, %d threads, %.0f MiB of KV "
        "cache, sequences of up to %d tokens.",
        *(_core.__version__, time.monotonic() - began, info.gpu_name or info.device),
        *(info.instruction_set, info.num_threads, info.kv_cache_bytes / 2**20, info.max_model_len),
    )
    loader = Loader(engine, hub, Rebaser(engine, hub, args, folder), text_assets)
    budget = Budget(
        args.lora_memory_bytes if info.lora_memory_bytes is None else info.lora_memory_bytes,
        args.max_cpu_loras or math.inf,
        evicts_before_reading=info.device == "cuda",
    )
    adapters = AdapterStore(loader, budget, enabled=args.enable_lora is not False)
    if info.device == "cuda":
        _stores_on_gpu.add(adapters)
    tokenizer, tasks = text_assets.base.tokenizer, task_names(info.tasks)
    if not (generates := "generate" in tasks):
        importlib.import_module("numpy")  # or the first request would wait for it
    return Model(
        engine=engine,
        tokenizer=tokenizer.lowercased if info.pooling.do_lower_case else tokenizer,
        chat_template=text_assets.base.chat_template,
        formats=text_assets.base.formats,
        adapters=adapters,
        defaults=defaults,
        vocab_size=info.vocab_size,
        max_model_len=info.max_model_len,
        max_logprobs=info.vocab_size if args.max_logprobs == -1 else args.max_logprobs,
        args=args,
        folder=folder,
        images=ImageLoader(
            engine,
            args.image_limits(),
            is_switched_off=args.language_model_only,
            takes_projector=is_gguf(folder),
        ),
        activity=Activity(engine),
        tasks=tasks,
        pooling=info.pooling,
        base_generates=generates,
        saved_template_variables=None if generates else read_template_variables(folder),
    )


def _home_of_defaults(options: _core.EngineOptions) -> Path:
    """The generation config beside a given config outranks the model's."""
    if options.hf_config_path.name:
        given = options.hf_config_path
        folder = given if given.is_dir() else given.parent
        if (folder / "generation_config.json").exists():
            return folder
    return options.model


def _start_engine(options: _core.EngineOptions) -> _core.Engine:
    bind_this_thread()  # the engine counts this thread's CPUs, and its own threads inherit them
    return _core.Engine(options)


def _find_tokenizer(args: EngineArgs, model: Path) -> Path:
    folder = transformer_folder(model)
    is_its_own = not args.tokenizer and not args.tokenizer_revision
    if is_its_own and (is_gguf(model) or folder != model):
        return folder
    revision = args.tokenizer_revision or (None if args.tokenizer else args.revision)
    return args.hub().tokenizer(os.fspath(args.tokenizer or args.model), revision)


def load_text_assets(args: EngineArgs, model: Path) -> "TextAssetCache":
    """`model` is the folder or the GGUF file that `args.model` resolves to."""
    from graft.adapters.text_assets import TextAssetCache, TextAssets, formats_of
    from graft.text.chat_template import has_chat_template, load_chat_template
    from graft.text.tokenizer import Tokenizer

    folder = _find_tokenizer(args, model)
    tokenizer = Tokenizer(folder)
    if is_gguf(model) and not has_chat_template(folder):
        folder = model
    override = None if args.chat_template is None else os.fspath(args.chat_template)
    template = load_chat_template(folder, tokenizer.special_tokens_map, override)
    formats = formats_of(tokenizer, template)
    if args.reasoning_parser == BY_TEMPLATE:
        formats.require_template("reasoning_parser", "reasoning")
    return TextAssetCache(TextAssets(folder.absolute(), tokenizer, template, formats), override)

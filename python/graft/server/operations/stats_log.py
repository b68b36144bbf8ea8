"""A line in the log every few seconds, while the engine has work."""

import asyncio
import logging
import time
from typing import NoReturn

from graft import _core

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 10.0


async def log_stats(engine: _core.Engine) -> NoReturn:
    num_blocks = max(1, engine.info.num_blocks)
    while True:
        before, start = engine.stats(), time.monotonic()
        await asyncio.sleep(INTERVAL_SECONDS)
        now, seconds = engine.stats(), time.monotonic() - start
        if now.num_running or now.num_steps != before.num_steps:
            logger.info(
                "%.1f tokens/s computed, %.1f generated; %d running, %d waiting; KV cache %.1f%%",
                (now.num_computed_tokens - before.num_computed_tokens) / seconds,
                (now.num_generated_tokens - before.num_generated_tokens) / seconds,
                now.num_running,
                now.num_waiting,
                100 * now.num_used_blocks / num_blocks,
            )

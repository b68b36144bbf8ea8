"""vLLM's environment variables: those that graft reads, and a word in the log for the others."""

import logging
import os

logger = logging.getLogger(__name__)

_READ = """
    ALLOW_LONG_MAX_MODEL_LEN ALLOW_RUNTIME_LORA_UPDATING API_KEY CPU_KVCACHE_SPACE
    CPU_OMP_THREADS_BIND HTTP_TIMEOUT_KEEP_ALIVE IMAGE_FETCH_TIMEOUT LOGGING_LEVEL
    LORA_RESOLVER_CACHE_DIR MAX_IMAGE_PIXELS MAX_MEDIA_DOWNLOAD_SIZE_MB MEDIA_URL_ALLOW_REDIRECTS
    MODEL_REDIRECT_PATH PLUGINS SERVER_DEV_MODE
"""

# They ask for something that a client or an operator would miss. The rest tune vLLM's runtime.
_UNMET = {
    "graft downloads only from Hugging Face. Download the model, and name its folder.": """
        USE_MODELSCOPE""",
    "A request must name a served model. Add its name to --served-model-name.": """
        SKIP_MODEL_NAME_VALIDATION""",
    "graft's limits on a request are fixed.": """
        CHAT_TEMPLATE_FUEL CHAT_TEMPLATE_RENDER_TIMEOUT HTTP_MAX_REQUEST_BODY_SIZE
        MAX_BAD_WORDS_TOTAL_TOKENS MAX_COMPLETION_PROMPTS MAX_N_SEQUENCES MAX_NUM_BAD_WORDS
        MAX_STOP_STRINGS MAX_STOP_TOKEN_IDS MAX_TOKENIZE_TOKENS REGEX_COMPILATION_TIMEOUT_S""",
    "Use --limit-mm-per-prompt, --max-image-bytes and --max-image-pixels.": """
        MAX_MEDIA_PREPROCESSING_BYTES MAX_MEDIA_REQUEST_DECODE_BYTES
        MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB""",
    "Use --num-threads or VLLM_CPU_OMP_THREADS_BIND.": "CPU_NUM_OF_RESERVED_CPU",
    "Use --lora-modules or --lora-dir.": "LORA_RESOLVER_HF_REPO_LIST",
    "graft logs to stderr, at the level of VLLM_LOGGING_LEVEL.": """
        LOG_STATS_INTERVAL LOGGING_CONFIG_PATH LOGGING_PREFIX LOGGING_STREAM
        REQUEST_BODY_LOG_LEVEL""",
    "graft lacks that feature.": """
        ENABLE_COHERE_API ENABLE_RESPONSES_API_STORE MEDIA_CACHE MEDIA_CONNECTOR
        STRICT_QUANT_SCHEME""",
}
_OFF = ("", "0", "false")


def log_unread() -> None:
    """Names the variables that are set and have no effect. Their values may be secrets."""
    prefix = "VLLM_"
    remedies = {prefix + name: why for why, names in _UNMET.items() for name in names.split()}
    read = {prefix + name for name in _READ.split()}
    unread = sorted(name for name in os.environ if name.startswith(prefix) and name not in read)
    if unread:
        logger.info("These variables have no effect in graft: %s", ", ".join(unread))
    for name in unread:
        if name in remedies and os.environ[name].strip().lower() not in _OFF:
            logger.warning("%s is not acted on. %s", name, remedies[name])

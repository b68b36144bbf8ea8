"""Whether a tokenizer fits the embeddings that it is used with."""

from collections.abc import Iterator, Sequence

from graft.commands.check.findings import Finding
from graft.commands.screen import counted, quoted
from graft.text.tokenizer import Tokenizer

# Embeddings are padded to a round size, by a few hundred rows.
_MAX_PADDING_SHARE = 0.05
_MAX_PADDING_ROWS = 256
# Some working models have a few more tokens in the tokenizer than rows in the embeddings.
_MAX_STRAY_TOKENS = 16


def vocabulary_findings(
    tokenizer: Tokenizer, num_rows: int, eos_token_ids: Sequence[int], adapter: str | None = None
) -> Iterator[Finding]:
    def finding(code: str, cause: str) -> Finding:
        remedy = (
            "Save the adapter with the tokenizer and the embeddings that it was trained with."
            if adapter
            else "Use the tokenizer that the model was trained with; --tokenizer names another."
        )
        return Finding(code, "tokenizer", f"{cause} {remedy}", adapter)

    ids = set(tokenizer.vocabulary().values())
    sizes = f"The tokenizer has {counted(len(ids), 'token')} and the embeddings {num_rows:,}"
    beyond = sorted(token_id for token_id in ids if token_id >= num_rows)
    plain_ends = [i for i in eos_token_ids if not _may_end_a_reply(tokenizer, i, ids)]
    if beyond:
        example = quoted(tokenizer.token_text(beyond[0]))
        cause = f"{sizes}, so a prompt with {example} cannot be served."
        is_wrong = len(set(beyond) - tokenizer.special_token_ids) > _MAX_STRAY_TOKENS
        yield finding("tokenizer-mismatch" if is_wrong else "tokenizer-doubtful", cause)
    elif num_rows - len(ids) > max(_MAX_PADDING_SHARE * num_rows, _MAX_PADDING_ROWS):
        yield finding("tokenizer-doubtful", f"{sizes}, which is more than padding explains.")
    elif plain_ends:
        text = quoted(tokenizer.token_text(plain_ends[0]))
        cause = (
            f"The config ends a reply at id {plain_ends[0]}, which this tokenizer reads as {text}."
        )
        yield finding("tokenizer-doubtful", cause)


def _may_end_a_reply(tokenizer: Tokenizer, token_id: int, ids: set[int]) -> bool:
    """Accepts any token that starts with "<": some tokenizers do not mark EOS as special."""
    if token_id not in ids:
        return token_id < 0
    return token_id in tokenizer.special_token_ids or tokenizer.token_text(token_id)[:1] == "<"

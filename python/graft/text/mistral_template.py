"""The chat template of a model that has only Mistral's own tokenizer file.

Such a file has no template, only a version. This one writes what mistral-common does for each.
"""

import json
from pathlib import Path

from graft.base.files import read_text
from graft.text.mistral_vocabulary import read_prompt_format

_VERSIONS = (1, 2, 3, 7, 11, 13, 15)


def mistral_template(vocabulary: Path) -> str:
    stored = read_prompt_format(vocabulary)
    if stored.version not in _VERSIONS:
        problem = f"graft lacks version {stored.version} of Mistral's prompts. Use --chat-template."
        return f"{{{{ raise_exception({json.dumps(problem)}) }}}}"
    efforts = stored.efforts
    # Parsers are chosen by the markers that a template mentions, so these two are set here.
    settings = {
        "version": stored.version,
        "calls_marker": "[TOOL_CALLS]" if stored.version > 1 else "",
        "think_markers": ["[THINK]", "[/THINK]"] if stored.has_thinking else [],
        "efforts": efforts.values if efforts else [],
        "default_effort": (efforts and efforts.default) or "",
    }
    lines = [f"{{% set {name} = {json.dumps(value)} %}}" for name, value in settings.items()]
    return "\n".join([*lines, read_text(Path(__file__).with_name("mistral_template.jinja"))])

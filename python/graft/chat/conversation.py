"""Messages and template options, and the prompt text that they become."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graft.runtime.model import Model


@dataclass(frozen=True)
class Conversation:
    """Messages and tools are in the form that Hugging Face chat templates take."""

    messages: Sequence[Any]
    tools: Sequence[Any] | None = None  # that the prompt shows
    documents: Sequence[Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template: str | None = None  # replaces the model's
    template_variables: Mapping[str, Any] | None = None
    content_format: str = "auto"

    def render(self, model: Model) -> str:
        template = model.chat_template
        if self.template is not None:
            template = template.overridden(self.template)
        return template.render(
            self.messages,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            tools=self.tools,
            documents=self.documents,
            variables=self.template_variables,
            image_tokens=model.images.tokens,
            content_format=self.content_format,
        )

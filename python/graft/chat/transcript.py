"""Builds the messages of a chat template from a conversation that arrives as a list of items."""

from dataclasses import dataclass, field

from graft.base.files import Json


@dataclass(frozen=True)
class ImagePart:
    url: str
    where: str  # its place in the request, for errors


Part = str | ImagePart


@dataclass
class _Message:
    role: str
    parts: list[Part] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    fields: Json = field(default_factory=dict)

    def for_template(self) -> Json:
        texts = [part for part in self.parts if isinstance(part, str)]
        content: str | list[Json] = "\n".join(texts)
        if len(texts) < len(self.parts):
            content = [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                for part in self.parts
            ]
        reasoning = {"reasoning": "\n".join(self.reasoning)} if self.reasoning else {}
        return {"role": self.role, "content": content} | reasoning | self.fields


class Transcript:
    """Neighbouring items of one role become one message, since many templates need alternation."""

    def __init__(self, *, takes_later_system_messages: bool) -> None:
        self._takes_later_system_messages = takes_later_system_messages
        self._messages: list[_Message] = []
        self._call_names: dict[str, str] = {}
        # Few templates show a tool's images, so they follow the run of results as the user's.
        self._result_images: list[Part] = []

    def add(self, role: str, parts: list[Part]) -> None:
        """`role` is system, user or assistant."""
        parts = [part for part in parts if part]
        if not parts and role != "user":
            return
        last = self._messages[-1].role if self._messages else "system"
        if role == "system" and last != "system" and not self._takes_later_system_messages:
            # Moving it to the front would change the prompt's start, and miss the prefix cache.
            if last == "tool":
                return self._extend_result(parts)
            role = "user"
        self._current(role).parts += parts

    def add_reasoning(self, text: str) -> None:
        if text:
            self._current("assistant").reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        self._call_names[call_id] = name
        function = {"name": name, "arguments": arguments}
        calls = self._current("assistant").fields.setdefault("tool_calls", [])
        calls.append({"id": call_id, "type": "function", "function": function})

    def add_result(self, call_id: str, parts: list[Part]) -> None:
        fields = {"tool_call_id": call_id}
        if name := self._call_names.get(call_id):
            fields["name"] = name
        self._messages.append(_Message("tool", fields=fields))
        self._extend_result(parts)

    @property
    def ends_with_answer(self) -> bool:
        """Whether the last message is the assistant's text, which a reply can continue."""
        if not self._messages:
            return False
        last = self._messages[-1]
        return last.role == "assistant" and bool(last.parts) and not last.fields

    def finish(self) -> tuple[list[Json], dict[str, object]]:
        """The messages, and the URLs of their images in order, by their places in the request."""
        self._place_result_images()
        parts = (part for message in self._messages for part in message.parts)
        urls: dict[str, object] = {p.where: p.url for p in parts if isinstance(p, ImagePart)}
        return [message.for_template() for message in self._messages], urls

    def _current(self, role: str) -> _Message:
        self._place_result_images()
        if not self._messages or self._messages[-1].role != role:
            self._messages.append(_Message(role))
        return self._messages[-1]

    def _extend_result(self, parts: list[Part]) -> None:
        self._messages[-1].parts += [part for part in parts if isinstance(part, str)]
        self._result_images += [part for part in parts if isinstance(part, ImagePart)]

    def _place_result_images(self) -> None:
        if self._result_images:
            self._messages.append(_Message("user", self._result_images))
            self._result_images = []

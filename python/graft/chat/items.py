"""Groups a reply's events into items: runs of reasoning, runs of text, and tool calls."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from graft.parsers import CallArguments, CallBroken, CallStart, Content, Event, Reasoning


@dataclass(frozen=True)
class Item:
    index: int
    kind: Literal["reasoning", "text", "call"]
    text: str = ""  # of a call, its arguments: a JSON object
    name: str = ""
    call_id: str = ""
    is_cut: bool = False  # by the limit on tokens


@dataclass(frozen=True)
class ItemUpdate:
    """The item's text is empty at its start, the new piece in a delta, and whole at its end."""

    stage: Literal["start", "delta", "end"]
    item: Item


class ItemReader:
    """At most one item is open at a time.

    A call is held back until it is known to be whole. Clients run every call that they are sent,
    and a stream cannot take one back.
    """

    def __init__(self, new_call_id: Callable[[str, int], str]) -> None:
        self.items: list[Item] = []  # those that have ended
        self._new_call_id = new_call_id
        self._num_calls = 0
        self._open: Item | None = None
        self._pieces: list[str] = []

    def read(self, events: Iterable[Event]) -> Iterator[ItemUpdate]:
        for event in events:
            match event:
                case Reasoning(text) | Content(text) if text:
                    yield from self._extend(event)
                case CallStart(_, name):
                    yield from self.end_item()
                    self._open = Item(len(self.items), "call", name=name)
                case CallArguments(_, text):
                    self._pieces.append(text)
                case CallBroken():
                    self._open, self._pieces = None, []

    def end_item(self, *, is_cut: bool = False) -> Iterator[ItemUpdate]:
        """Ends the open item, if there is one."""
        if self._open is None:
            return
        item = replace(self._open, text="".join(self._pieces), is_cut=is_cut)
        self._open, self._pieces = None, []
        if item.kind == "call":
            call_id = self._new_call_id(item.name, self._num_calls)
            item = replace(item, call_id=call_id, is_cut=False)
            self._num_calls += 1
            yield ItemUpdate("start", replace(item, text=""))
            yield ItemUpdate("delta", item)
        self.items.append(item)
        yield ItemUpdate("end", item)

    def _extend(self, event: Reasoning | Content) -> Iterator[ItemUpdate]:
        kind: Literal["reasoning", "text"] = "text" if isinstance(event, Content) else "reasoning"
        if self._open is None or self._open.kind != kind:
            yield from self.end_item()
            self._open = Item(len(self.items), kind)
            yield ItemUpdate("start", self._open)
        self._pieces.append(event.text)
        yield ItemUpdate("delta", Item(self._open.index, kind, event.text))

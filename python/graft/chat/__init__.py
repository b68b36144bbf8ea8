"""One chat turn, independent of any API: messages in; reasoning, content and tool calls out."""

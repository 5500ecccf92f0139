"""The engine's events, as pieces and as a whole reply."""

import json
import uuid
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from . import _native

if TYPE_CHECKING:
    from typing_extensions import Self


@dataclass
class ToolCall:
    """A call of a tool that the model asks for."""

    name: str
    json: str = ""
    """The arguments as the model wrote them. If the reply was cut short, so may they be."""
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}")

    @property
    def arguments(self) -> dict[str, Any]:
        parsed: dict[str, Any] = json.loads(self.json or "{}")
        return parsed


@dataclass
class Usage:
    """What a request took. The cached tokens are those of the prompt that were not read again."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    reply_tokens: int = 0
    prompt_seconds: float = 0
    reply_seconds: float = 0


@dataclass
class Reply:
    """What a model answered."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    usage: Usage = field(default_factory=Usage)
    tokens: list[int] = field(default_factory=list, repr=False)
    logprobs: list[float] = field(default_factory=list, repr=False)
    """Each token's, if the request had `logprobs`."""
    top_logprobs: list[dict[int, float]] = field(default_factory=list, repr=False)
    """At each place, those of the likeliest tokens."""

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the chat."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.json}}
            for call in self.tool_calls
        ]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in more.items() if value}

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Piece:
    """More of the answer, or of the reasoning before it."""

    text: str = ""
    reasoning: str = ""


class Stream(Iterator[Piece]):
    """A reply's pieces as they come. Closing or dropping it cancels the request, and so does Ctrl-C."""

    def __init__(self, events: _native.Events) -> None:
        self._events, self._pieces = events, deque[Piece]()
        self.reply = Reply()
        """All that has come so far. At the end it has the calls of tools, the reason and the usage."""

    def __next__(self) -> Piece:
        while not self._pieces:
            try:
                events = self._events.take()
            except BaseException:
                self.close()
                raise
            if not events:
                raise StopIteration
            for event in events:
                self._add(*event)
        return self._pieces.popleft()

    def _add(self, kind: str, *fields: Any) -> None:
        reply = self.reply
        match kind, fields:
            case "token", (token, found):
                reply.tokens.append(token)
                if found:
                    reply.logprobs.append(found[0])
                    reply.top_logprobs.append(dict(found[1]))
            case "text", (text,):
                reply.text += text
                self._pieces.append(Piece(text=text))
            case "reasoning", (text,):
                reply.reasoning += text
                self._pieces.append(Piece(reasoning=text))
            case "call", (name,):
                reply.tool_calls.append(ToolCall(name))
            case "arguments", (index, text):
                reply.tool_calls[index].json += text
            case "finish", (reason, tokens, seconds):
                reply.finish_reason, reply.usage = reason, Usage(*tokens, *seconds)
                self._events.close()

    def result(self) -> Reply:
        """Waits for the end, and gives the whole reply."""
        deque(self, maxlen=0)
        return self.reply

    def close(self) -> None:
        self._events.close()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

"""A language model or an encoder."""

import json
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import InvalidError
from ._files import Path
from ._progress import Progress, show
from ._replies import Reply, Stream
from ._tuning import Step, TuningOptions, show_step

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Messages = Sequence[Mapping[str, Any]]


class Options(TypedDict, total=False):
    """How a reply is made. Sampling is the model's own, except for what is given."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: dict[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    schema: Mapping[str, Any] | str | type | None
    """A JSON schema, its text, or a Pydantic class."""
    regex: str | None
    grammar: str | None
    """In Lark's syntax."""
    logprobs: int | None
    """Gives each token's log-probability, and those of so many of the likeliest."""


class ChatOptions(Options, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    """In OpenAI's form, as are the next two."""
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    think: bool | None


class Model:
    """A GGUF file, a folder of safetensors, or `hf:OWNER/REPO[@REVISION][:TYPE]`, on the best device or those named.

    Threads may share it: their requests are batched together, and reuse each other's prefixes.
    """

    def __init__(
        self,
        name: Path,
        *,
        device: str | Sequence[str] | None = None,
        adapter: Path | None = None,
        context_length: int | None = None,
        threads: int | None = None,
        gpu_layers: int | None = None,
        cache_type: Literal["f16", "q8_0", "q4_0"] = "f16",
        speculate: bool = True,
        progress: Progress = show,
    ) -> None:
        self._loading = {
            "devices": device.split(",") if isinstance(device, str) else list(device or []),
            "adapter": adapter,
            "context_length": context_length,
            "threads": threads,
            "gpu_layers": gpu_layers,
            "cache_type": cache_type,
            "speculate": speculate,
        }
        self.path = _native.locate(name, progress)
        """The GGUF file."""
        self._lock = threading.Lock()
        self._engine: _native.Engine | None = None
        self._encoder: _native.Encoder | None = None
        self.devices = (self._encoding() if _native.is_encoder(self.path) else self._decoding()).devices
        """The names of those that it computes on."""

    def _decoding(self) -> _native.Engine:
        with self._lock:
            self._engine = self._engine or _native.Engine(self.path, self._loading)
            return self._engine

    def _encoding(self) -> _native.Encoder:
        with self._lock:
            self._encoder = self._encoder or _native.Encoder(self.path, self._loading)
            return self._encoder

    @cached_property
    def tokenizer(self) -> _native.Tokenizer:
        return _native.Tokenizer(self.path)

    @overload
    def chat(  # type: ignore[overload-overlap]
        self, messages: str | Messages, *, stream: Literal[False] = False, **options: "Unpack[ChatOptions]"
    ) -> Reply: ...
    @overload
    def chat(self, messages: str | Messages, *, stream: Literal[True], **options: "Unpack[ChatOptions]") -> Stream: ...
    @overload
    def chat(self, messages: Sequence[str | Messages], **options: "Unpack[ChatOptions]") -> list[Reply]: ...
    def chat(self, messages: Any, *, stream: bool = False, **options: Any) -> Reply | Stream | list[Reply]:
        """The assistant's next turn after a user's text or a list of messages. A list of those is answered at once."""
        think = options.pop("think", None)
        more = {key: options.pop(key) for key in _CHAT_ONLY if key in options}
        is_one = isinstance(messages, str) or any(isinstance(item, Mapping) for item in messages)
        chats = [messages] if is_one else messages
        chats = [[{"role": "user", "content": chat}] if isinstance(chat, str) else chat for chat in chats]
        prompts = [(json.dumps({"messages": chat} | more), think) for chat in chats]
        return self._reply(prompts, is_one, stream, options)

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: str | Sequence[int], *, stream: Literal[False] = False, **options: "Unpack[Options]"
    ) -> Reply: ...
    @overload
    def generate(
        self, prompt: str | Sequence[int], *, stream: Literal[True], **options: "Unpack[Options]"
    ) -> Stream: ...
    @overload
    def generate(self, prompt: Sequence[str | Sequence[int]], **options: "Unpack[Options]") -> list[Reply]: ...
    def generate(self, prompt: Any, *, stream: bool = False, **options: Any) -> Reply | Stream | list[Reply]:
        """Continues a text or a list of tokens, with no template. A list of those is continued at once.

        Control tokens in the text are read as such, so give `chat` what users type.
        """
        is_one = isinstance(prompt, str) or any(isinstance(item, int | np.integer) for item in prompt)
        return self._reply([prompt] if is_one else list(prompt), is_one, stream, options)

    def _reply(
        self, prompts: Sequence[object], is_one: bool, stream: bool, options: dict[str, Any]
    ) -> Reply | Stream | list[Reply]:
        if stream and not is_one:
            raise InvalidError("a stream has one prompt: call once for each, and they are batched all the same")
        options = _complete(options, Options)
        if isinstance(options["stop"], str):
            options["stop"] = [options["stop"]]
        if not isinstance(schema := options["schema"], str | None):
            options["schema"] = json.dumps(schema.model_json_schema() if isinstance(schema, type) else schema)  # type: ignore[attr-defined]
        streams = [Stream(events) for events in self._decoding().submit(prompts, options)]
        if stream:
            return streams[0]
        try:
            replies = [own.result() for own in streams]
        finally:
            # A traceback would keep them running.
            for own in streams:
                own.close()
        return replies[0] if is_one else replies

    def embed(self, texts: str | Sequence[str]) -> NDArray[np.float32]:
        """A unit vector for a text, or a row for each of a list."""
        encoder = self._encoding()
        return (
            encoder.embed([texts]) if isinstance(texts, str) else encoder.embed(list(texts)).reshape(-1, encoder.width)
        )

    def rerank(self, query: str, documents: Sequence[str]) -> NDArray[np.float32]:
        """A score for each document, in their order. Higher answers the query better."""
        return self._encoding().rerank(query, [documents] if isinstance(documents, str) else list(documents))

    def finetune(
        self,
        data: Path | Iterable[Mapping[str, Any]],
        output: Path,
        *,
        progress: Callable[[Step], object] = show_step,
        **options: "Unpack[TuningOptions]",
    ) -> list[Step]:
        """Trains a LoRA adapter on a file or on entries like its lines, and writes it for `Model(.., adapter=output)`.

        After Ctrl-C, or an exception in `progress`, the same call goes on from a checkpoint beside `output`.
        """
        given, steps = _complete(options, TuningOptions), []

        def hear(*fields: Any) -> None:
            steps.append(Step(*fields))
            progress(steps[-1])

        # The trainer loads the model in a way of its own, and may need the room.
        self.close()
        source = data if isinstance(data, str | os.PathLike) else [json.dumps(entry) for entry in data]
        _native.finetune(self.path, self._loading, source, output, given, hear)
        return steps

    def close(self) -> None:
        """Frees its memory, once its streams have ended. Using it again loads it again."""
        with self._lock:
            self._engine = self._encoder = None

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Model({str(self.path)!r}, device={','.join(self.devices)!r})"


_CHAT_ONLY = ChatOptions.__annotations__.keys() - Options.__annotations__.keys()


def _complete(given: Mapping[str, Any], kind: type) -> dict[str, Any]:
    """Every key of a typed dictionary, with None for those that were not given."""
    known = kind.__annotations__
    if unknown := sorted(given.keys() - known.keys()):
        raise TypeError(f"there is no option {unknown[0]!r}; the options are {', '.join(known)}")
    return dict.fromkeys(known) | dict(given)

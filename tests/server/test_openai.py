"""OpenAI's client and its Agents SDK. The client checks each response against its own types."""

import asyncio
import json
import subprocess
from typing import Literal

import agents
import openai
import pydantic
import pytest

# The client says so of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

QUESTION = "What is the capital of France?"
CHAT = {"model": "any", "messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 60}
RESPONSE = {"model": "any", "input": QUESTION, "temperature": 0, "max_output_tokens": 60}


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


def connect(server, kind=openai.OpenAI, key="none"):
    return kind(base_url=f"{server.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture
def client(server):
    with connect(server) as connected:
        yield connected


def test_models(client):
    (model,) = client.models.list()
    assert model.id == "HuggingFaceTB/SmolLM2-135M-Instruct:f16" and client.models.retrieve(model.id) == model
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another")


def test_a_chat_is_what_the_command_says_whole_and_streamed(client, program):
    command = [program, "run", f"hf:{client.models.list().data[0].id}", "-p", QUESTION, "--temp", "0"]
    said = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stdout.strip()
    whole = client.chat.completions.create(**CHAT)
    assert "Paris" in said and (whole.choices[0].message.content, whole.choices[0].finish_reason) == (said, "stop")
    with client.chat.completions.stream(**CHAT, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == said and streamed.usage.total_tokens == whole.usage.total_tokens


def test_a_second_turn_reads_only_its_tail(client):
    first = client.chat.completions.create(**CHAT)
    messages = [*CHAT["messages"], first.choices[0].message, {"role": "user", "content": "And of Italy?"}]
    second = client.chat.completions.create(**CHAT | {"messages": messages})
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_chats_at_once_keep_their_own_code_words(server):
    words = ["banana", "tiger", "purple", "window"]

    async def ask_all():
        async with connect(server, openai.AsyncOpenAI) as client:
            prompts = [f"The code word is {word}. Again, the code word is" for word in words]
            return await asyncio.gather(
                *(client.completions.create(model="any", prompt=own, temperature=0, max_tokens=3) for own in prompts)
            )

    for word, reply in zip(words, asyncio.run(ask_all()), strict=True):
        assert word in reply.choices[0].text


def test_a_chat_is_held_to_a_schema_and_has_log_probabilities(client):
    choice = client.chat.completions.parse(**CHAT, response_format=Place, logprobs=True, top_logprobs=3).choices[0]
    assert isinstance(choice.message.parsed, Place)
    assert "".join(own.token for own in choice.logprobs.content) == choice.message.content
    assert all(own.logprob <= own.top_logprobs[0].logprob <= 0 for own in choice.logprobs.content)


def test_a_streamed_call_is_parsed(client):
    with client.chat.completions.stream(
        **CHAT, tools=[openai.pydantic_function_tool(Place)], tool_choice="required"
    ) as it:
        choice = it.get_final_completion().choices[0]
    assert choice.finish_reason == "tool_calls" and isinstance(
        choice.message.tool_calls[0].function.parsed_arguments, Place
    )


def test_completions_stop_before_a_string(client):
    request = {"model": "any", "prompt": "1, 2, 3, 4,", "temperature": 0, "stop": ", 7"}
    choice = client.completions.create(**request, logprobs=2).choices[0]
    assert (choice.text, choice.finish_reason, choice.logprobs.text_offset[:2]) == (" 5, 6", "stop", [0, 1])
    # The client's type for a chunk is that of a whole completion, whose finish_reason may not be null.
    with openai.OpenAI(base_url=client.base_url, api_key="none") as lenient:
        chunks = lenient.completions.create(**request, stream=True, echo=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == "1, 2, 3, 4, 5, 6"


def test_responses_whole_streamed_and_parsed(client):
    whole = client.responses.create(**RESPONSE, store=False, include=["reasoning.encrypted_content"])
    assert whole.status == "completed" and "Paris" in whole.output_text
    with client.responses.stream(**RESPONSE) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert deltas == events[-1].response.output_text == whole.output_text
    assert isinstance(client.responses.parse(**RESPONSE, text_format=Place).output_parsed, Place)


def test_a_custom_tool_in_a_namespace_streams_and_its_output_is_read(client):
    tool = {
        "type": "custom",
        "name": "go",
        "format": {"type": "grammar", "syntax": "regex", "definition": "Paris|Rome"},
    }
    tools = [{"type": "namespace", "name": "trains", "description": "Travel.", "tools": [tool]}]
    with client.responses.stream(**RESPONSE, tools=tools, tool_choice="required") as stream:
        (call,) = stream.get_final_response().output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "trains", "go") and call.input in [
        "Paris",
        "Rome",
    ]
    output = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "You are there."}
    turns = {"input": [{"role": "user", "content": QUESTION}, call, output], "max_output_tokens": 4}
    assert client.responses.create(**RESPONSE | turns, tools=tools, tool_choice="none").output_text


def test_errors_have_their_class_and_their_field(client):
    with pytest.raises(openai.BadRequestError) as raised:
        client.responses.create(**RESPONSE, previous_response_id="resp_1")
    assert raised.value.param == "previous_response_id"
    schema = {"name": "word", "schema": {"type": "string", "pattern": "("}}
    with pytest.raises(openai.BadRequestError, match="pattern"):
        client.chat.completions.create(**CHAT, response_format={"type": "json_schema", "json_schema": schema})
    for header in [{"Origin": "https://site.example"}, {"Host": "site.example"}]:
        with pytest.raises(openai.PermissionDeniedError):
            client.chat.completions.create(**CHAT, extra_headers=header)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_an_agent_calls_a_tool_and_answers(server, api, is_streamed):
    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def weather(city: Literal["Paris", "Rome"]) -> str:
        """The weather in a city."""
        asked.append(city)
        return "It is sunny."

    class Once(agents.AgentHooks):
        async def on_tool_end(self, context, agent, tool, result):
            # So small a model would call for ever.
            agent.model_settings.tool_choice = "none"

    async def run():
        async with connect(server, openai.AsyncOpenAI) as client:
            settings = agents.ModelSettings(
                temperature=0, max_tokens=200, tool_choice="required", extra_body={"stop": "."}
            )
            model = api("any", client)
            agent = agents.Agent(
                "a", tools=[weather], model=model, model_settings=settings, hooks=Once(), reset_tool_choice=False
            )
            if not is_streamed:
                return await agents.Runner.run(agent, "What is the weather in Paris?")
            result = agents.Runner.run_streamed(agent, "What is the weather in Paris?")
            assert [event async for event in result.stream_events()]
            return result

    result = asyncio.run(run())
    kinds = [item.type for item in result.new_items]
    assert asked == ["Paris"] and kinds == ["tool_call_item", "tool_call_output_item", "message_output_item"]
    assert result.final_output


def test_embeddings_in_both_encodings(serve):
    texts = ["A cat sleeps.", "A kitten is napping.", "Interest rates rose."]
    with connect(serve(model="hf:sentence-transformers/all-MiniLM-L6-v2")) as strict:
        floats = [
            own.embedding for own in strict.embeddings.create(model="any", input=texts, encoding_format="float").data
        ]
        # By default it asks for base64, which its own type for a vector does not allow.
        with openai.OpenAI(base_url=strict.base_url, api_key="none") as client:
            decoded = client.embeddings.create(model="any", input=texts)
            assert [own.embedding for own in decoded.data] == [pytest.approx(own, abs=1e-6) for own in floats]
            same, near, far = (sum(a * b for a, b in zip(floats[0], own, strict=True)) for own in floats)
            assert same == pytest.approx(1, abs=1e-4) and near > 0.5 > far and decoded.usage.prompt_tokens > 15

            with pytest.raises(openai.BadRequestError, match=r"input\[1\].* makes 602 tokens"):
                client.embeddings.create(model="any", input=["a", "a " * 600])
            assert (
                client.embeddings.create(
                    model="any", input="a " * 600, extra_body={"truncate": True}
                ).usage.total_tokens
                == 256
            )
            with pytest.raises(openai.BadRequestError, match="dimensions"):
                client.embeddings.create(model="any", input="a", dimensions=8)
            with pytest.raises(openai.BadRequestError, match="writes no text"):
                client.chat.completions.create(**CHAT)


def test_reranking_gives_the_commands_scores_best_first(serve, program):
    model, documents = (
        "hf:cross-encoder/ms-marco-MiniLM-L6-v2",
        ["Pandas eat.", "Paris is France's capital.", "Rome is old."],
    )
    command = [program, "rerank", model, "-p", QUESTION, "-f", "-"]
    scores = json.loads(subprocess.check_output(command, input="\n".join(documents), text=True))
    with connect(serve(model=model)) as client:
        body = {"query": QUESTION, "documents": documents, "top_n": 2, "return_documents": True}
        best, second = client.post("/rerank", body=body, cast_to=object)["results"]
    assert (best["index"], best["document"]["text"]) == (1, documents[1])
    assert [best["relevance_score"], second["relevance_score"]] == pytest.approx(sorted(scores)[:0:-1], abs=1e-4)

"""Anthropic's client, which checks each response against its own types."""

import json

import anthropic
import pytest

ASKED = {"model": "any", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
MESSAGE = ASKED | {"max_tokens": 60, "extra_body": {"temperature": 0}}
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}


@pytest.fixture
def client(server):
    with anthropic.Anthropic(
        base_url=server.url, api_key="none", max_retries=0, _strict_response_validation=True
    ) as own:
        yield own


def test_a_message_whole_streamed_and_counted(client):
    system = [{"type": "text", "text": "Answer briefly.", "cache_control": {"type": "ephemeral"}}]
    whole = client.messages.create(**MESSAGE, system=system, metadata={"user_id": "u"})
    assert whole.stop_reason == "end_turn" and "Paris" in whole.content[0].text
    with client.messages.stream(**MESSAGE, system=system) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
        usage = stream.get_final_message().usage
    count = client.messages.count_tokens(**ASKED, system=system).input_tokens
    assert (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens) == (
        count,
        whole.usage.output_tokens,
    )


def test_a_tool_is_used_and_its_result_is_read(client):
    tools = [{"name": "weather", "description": "The weather in a city.", "input_schema": CITY}]
    with client.messages.stream(**MESSAGE, tools=tools, tool_choice={"type": "tool", "name": "weather"}) as stream:
        first = stream.get_final_message()
    call = first.content[-1]
    assert (first.stop_reason, call.name) == ("tool_use", "weather") and call.input["city"] in ["Paris", "Rome"]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "It is sunny."}]}
    turns = [*ASKED["messages"], {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = client.messages.create(
        **MESSAGE | {"messages": turns, "max_tokens": 8}, tools=tools, tool_choice={"type": "none"}
    )
    assert [block.type for block in second.content] == ["text"] and second.usage.cache_read_input_tokens >= 64


def test_a_stop_sequence_and_a_format(client):
    stopped = client.messages.create(**MESSAGE, stop_sequences=["Paris"])
    assert (stopped.stop_reason, stopped.stop_sequence) == (
        "stop_sequence",
        "Paris",
    ) and "Paris" not in stopped.content[0].text
    schema = CITY | {"additionalProperties": False}
    held = client.messages.create(**MESSAGE, output_config={"format": {"type": "json_schema", "schema": schema}})
    assert list(json.loads(held.content[0].text)) == ["city"]


def test_the_model_is_listed_and_an_image_is_refused(client):
    assert [model.display_name for model in client.models.list()] == ["HuggingFaceTB/SmolLM2-135M-Instruct:f16"]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\].type"):
        client.messages.create(**MESSAGE | {"messages": [{"role": "user", "content": [image]}]})

"""Calls of tools with the real templates of our families: the prompt is Transformers', and its calls parse back.

They run the example `reply` of `tensorite-text`, which `cargo test --workspace` builds, or the one that `REPLY` names.
`PEER` names llama.cpp's folder, for its templates.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import gguf
import pytest
import tokenizers
import transformers
from test_templates import ROOT, assistant, call, result, tool, user, without_clock

REPLY = os.environ.get("REPLY", ROOT / "target/debug/examples/reply")
MARKS = r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]+\]|</?(?:think|tool_call|arg_key|arg_value)>"
ENDS = ["</s>", "<end_of_turn>", "[e~[", "<|observation|>", "<SPECIAL_12>"]

# These list tools, and print calls and results.
WHOLE = """
GLM-4.6 GLM-4.7-Flash LFM2.5-8B-A1B LFM3 MiniMax-M2 Mistral-Small-3.2-24B-Instruct-2506 NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
NVIDIA-Nemotron-Nano-v2 NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use NousResearch-Hermes-3-Llama-3.1-8B-tool_use
Qwen-QwQ-32B Qwen-Qwen2.5-7B-Instruct Qwen-Qwen3-0.6B Qwen3-Coder Qwen3.5-4B deepseek-ai-DeepSeek-V3.2 google-gemma-4-31B-it
ibm-granite-granite-4.0 ibm-granite-granite-4.1 meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct
meta-llama-Llama-3.3-70B-Instruct mistralai-Ministral-3-14B-Reasoning-2512 mistralai-Mistral-Nemo-Instruct-2407
openai-gpt-oss-120b unsloth-mistral-Devstral-Small-2507
"""
# These do not, so the messages make up for it. Each has the text with which its calls start.
PARTIAL = {
    "HuggingFaceTB-SmolLM3-3B": "<tool_call>",
    "LFM2-8B-A1B": "<|tool_call_start|>",
    "LFM2.5-Instruct": "<|tool_call_start|>",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "<tool_call>",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "<｜tool▁calls▁begin｜>",
    "deepseek-ai-DeepSeek-V3.1": "<｜tool▁calls▁begin｜>",
    "google-gemma-2-2b-it": "<tool_call>",
    "ibm-granite-granite-3.3-2B-Instruct": "<|tool_call|>",
    "microsoft-Phi-3.5-mini-instruct": "<tool_call>",
}

STYLE = {
    "type": "object",
    "description": "How",
    "properties": {"wide": {"type": "boolean"}, "unit": {"type": "string"}},
}
TOOLS = [
    tool(
        "write",
        text={"type": "string", "description": "What"},
        code={"type": "string", "description": "Digits"},
        points={"type": "array", "description": "Where", "items": {"type": "number"}},
        style=STYLE,
        force={"type": "boolean", "description": "Whether"},
    ),
    tool("now"),
]
THINKING = {"enable_thinking": True, "thinking": True}
ARGUMENTS = {
    "text": '  Köln, "北京" <b> {x}',
    "code": "12",
    "points": [1, -2.5],
    "style": {"wide": False, "unit": "cm"},
    "force": True,
}


def source(name):
    return (Path(os.environ["PEER"]) / f"source/vendor/llama.cpp/models/templates/{name}.jinja").read_text()


def exchange(name):
    """A question, calls, and their results."""
    calls = [("write", ARGUMENTS), ("now", {})][: 1 if name.startswith(("meta-llama", "openai")) else 2]
    reply = assistant(
        "", reasoning_content="Why", thinking="Why", tool_calls=[call(at, *it) for at, it in enumerate(calls)]
    )
    return calls, [user("Rain?"), reply, *(result(at, it[0], f"Result{at}") for at, it in enumerate(calls))]


class Model:
    """A template, with a vocabulary of bytes and of its marks as control tokens or as text."""

    def __init__(self, name, are_controls, folder):
        self.source, self.path = source(name), folder / "vocabulary.gguf"
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        core = tokenizers.Tokenizer(tokenizers.models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
        self.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
        marks = sorted(set(re.findall(MARKS, self.source + PARTIAL.get(name, ""))) - set(ENDS))
        writer = gguf.GGUFWriter(self.path, "llama")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(["<s>", *ENDS, *marks, *alphabet, "ĀĀ"])
        kinds = [3 if are_controls or re.search(r"\|", mark) else 4 for mark in marks]
        writer.add_token_types([3] * (1 + len(ENDS)) + kinds + [1] * 257)
        writer.add_token_merges(["Ā Ā"])
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(1)
        writer.add_array("tokenizer.ggml.eos_token_ids", list(range(1, 1 + len(ENDS))))
        writer.add_add_bos_token(False)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def theirs(self, messages, opens=True):
        options = {"tools": TOOLS, "chat_template": self.source, "tokenize": False, "add_generation_prompt": opens}
        return self.tokenizer.apply_chat_template(messages, **options, **THINKING)

    def ours(self, messages, **more):
        """The messages go in as OpenAI's clients send them."""
        messages = json.loads(json.dumps(messages))
        for message in messages:
            message.pop("name", None)
            for own in message.get("tool_calls", []):
                message["content"], own["function"]["arguments"] = None, json.dumps(own["function"]["arguments"])
        more |= {"chat_template": self.source, "chat_template_kwargs": THINKING}
        line = json.dumps({"messages": messages, "tools": TOOLS, **more})
        found = json.loads(
            subprocess.run([REPLY, self.path], input=line.encode(), stdout=subprocess.PIPE, check=True).stdout
        )
        assert "error" not in found, found
        return found | {"calls": [(name, json.loads(arguments)) for name, arguments in found["calls"]]}


@pytest.mark.parametrize("are_controls", [False, True])
@pytest.mark.parametrize("name", WHOLE.split())
def test_a_chat_with_tools_renders_as_in_transformers_and_parses_back(name, are_controls, tmp_path):
    model, (calls, messages) = Model(name, are_controls, tmp_path), exchange(name)
    for chat in [messages[:1], messages, [*messages, assistant("No."), user("Sure?")]]:
        assert without_clock(model.ours(chat)["prompt"]) == without_clock(model.theirs(chat))

    opening, turn = (model.theirs(messages[:count], opens=count == 1).rpartition("Rain?")[2] for count in (1, 2))
    # A prompt may open the reasoning where a finished turn has none.
    is_unopened = not turn.startswith(opening)
    reply = "</think>" * is_unopened + turn.removeprefix(opening.rpartition("<think>")[0] if is_unopened else opening)
    found = model.ours(messages[:1], reply=reply)
    assert (found["calls"], found["text"], found["refused"]) == (calls, "", None), reply
    assert found["reasoning"] == ("Why" if "Why" in reply else "")


@pytest.mark.parametrize("name", PARTIAL)
def test_the_messages_make_up_for_what_a_template_lacks(name, tmp_path):
    model, (calls, messages) = Model(name, True, tmp_path), exchange(name)
    before, _, after = model.ours([{"role": "system", "content": "Be brief."}, *messages])["prompt"].rpartition("Rain?")
    assert "Be brief." in before and "Digits" in before and "Result0" in after and "Result1" in after
    found = model.ours(messages[:1], reply=after[after.index(PARTIAL[name]) :], parallel_tool_calls=True)
    assert (found["calls"], found["text"], found["refused"]) == (calls, "", None)


@pytest.mark.parametrize("name", [*WHOLE.split(), *PARTIAL])
def test_instructions_anywhere_in_a_chat_are_read_in_their_order(name, tmp_path):
    """Coding agents open with several, and add more after results and between turns."""
    first, second, third, fourth = ({"role": "system", "content": f"Rule{number}"} for number in range(4))
    messages = [
        first,
        second | {"role": "developer"},
        *exchange(name)[1],
        third,
        assistant("No."),
        user("Sure?"),
        user("Say."),
        fourth,
    ]
    prompt = Model(name, True, tmp_path).ours(messages)["prompt"]
    # Mistral Nemo prints the opening ones before the last question.
    assert "Rule0" in prompt and "Rule1" in prompt
    assert re.findall(r"Rule[23]|Result0|Sure", prompt) == ["Result0", "Rule2", "Sure", "Rule3"]


# Left out are those whose prompt opens a reasoning that they never print, and that training therefore has no place for.
@pytest.mark.parametrize("name", [own for own in [*WHOLE.split(), *PARTIAL] if not re.search("Nano-v2|QwQ|R1", own)])
def test_training_teaches_calls_after_the_prompt_and_in_the_form_that_serving_has(name, tmp_path):
    calls, (question, reply, *_) = exchange(name)
    found = Model(name, True, tmp_path).ours([question], reply=reply, parallel_tool_calls=True)
    assert (found["calls"], found["text"], found["refused"]) == (calls, "", None)

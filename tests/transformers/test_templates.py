"""Chat templates against Transformers: real ones, the cases of `crates/jinja`, and each operation on each kind of value.

They run the example `prompt` of `tensorite-text`, which `cargo test --workspace` builds, or the one that `PROMPT` names.
`PEER` names llama.cpp's folder, for its templates.
`UPDATE_CASES=1` writes Transformers' results into the file of cases.
"""

import itertools
import json
import os
import random
import re
import subprocess
from pathlib import Path

import gguf
import pytest
import tokenizers
import transformers

ROOT = Path(__file__).parents[2]
PROMPT = os.environ.get("PROMPT", ROOT / "target/debug/examples/prompt")
CASES = ROOT / "crates/jinja/tests/jinja/cases.txt"
CONTROL = r"<\|[\w:]+\|>|<｜[\w▁]+｜>|<(?:start|end)_of_turn>|\[/?INST\]"


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(number, name, arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(number, name, content):
    return {"role": "tool", "tool_call_id": f"call0000{number}", "name": name, "content": content}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": "Is 1 < 2 & 'é'?", "parameters": parameters}}


SYSTEM = {"role": "system", "content": "Be <b>rief.\n"}
TOOLS = [
    tool("weather", city={"type": "string", "description": 'A "name"', "enum": ["Köln", "北京"], "default": "Köln"}),
    tool(
        "plot",
        points={"type": "array", "description": "Where", "items": {"type": "number", "minimum": 1e-7}},
        style={"type": "object", "description": "How", "properties": {"wide": {"type": "boolean", "default": True}}},
        scale={"type": ["number", "null"], "description": "Two\nlines", "default": None, "maximum": 1e16},
    ),
]
WEATHER = call(1, "weather", {"city": "Köln"})
PLOT = call(2, "plot", {"points": [1, 2.0, 0.1], "style": {"wide": False, "it's": 'a "b"\n'}, "scale": None})
TURNS = [user(" Is 1 < 2? "), assistant("Yes.\n"), user("And 🦙\r\n3?")]
THOUGHTS = [user("a"), assistant("One", reasoning_content="Why"), user("b"), assistant("Two", thinking="Hm\n")]
CALLS = [user("Rain?"), assistant("", tool_calls=[WEATHER]), result(1, "weather", '{"rain": true}')]
BOTH = [
    assistant("Wait.", reasoning="Both", tool_calls=[WEATHER, PLOT]),
    result(1, "weather", "no"),
    result(2, "plot", ""),
]
CHATS = [
    {"messages": [user("Hi")]},
    {"messages": [SYSTEM, *TURNS]},
    {"messages": [{"role": "developer", "content": "Rhyme."}, *TURNS]},
    {"messages": [user("a"), user(""), assistant("")]},
    {"messages": [user([{"type": "text", "text": "Look: "}, {"type": "text", "text": "here"}])]},
    {"messages": [user("a /no_think"), assistant("<think>\nWhy\n</think>\n\nSo"), user("b")]},
    {"messages": THOUGHTS, "add_generation_prompt": False},
    {"messages": [*THOUGHTS, user("c")]},
    *({"messages": TURNS, "chat_template_kwargs": {"enable_thinking": on, "thinking": on}} for on in (True, False)),
    {"messages": TURNS, "chat_template_kwargs": {"reasoning_effort": "high", "date_string": "1 May"}},
    {"messages": TURNS, "documents": [{"title": "T", "text": "Some\ntext", "doc_id": 1}]},
    {"messages": TURNS, "tools": []},
    {"messages": [SYSTEM, *TURNS], "tools": TOOLS},
    {"messages": CALLS, "tools": TOOLS},
    {"messages": [*CALLS, assistant("It rains."), user("And?"), *BOTH], "tools": TOOLS},
    {"messages": [user("?"), assistant(None, tool_calls=[call(1, "weather", '{"city": "Köln"}')])], "tools": TOOLS},
]


@pytest.fixture(scope="module")
def real():
    folder = Path(os.environ["PEER"]) / "source/vendor/llama.cpp/models/templates"
    templates = {path.stem: path.read_text() for path in sorted(folder.glob("*.jinja"))}
    assert len(templates) >= 80
    return templates


@pytest.fixture(scope="module")
def tokenizer(real):
    """Bytes, and the control tokens of all templates."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<pad>", *sorted(set(re.findall(CONTROL, "".join(real.values()))))])
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names)


@pytest.fixture(scope="module")
def ours(tokenizer, tmp_path_factory):
    """What the example says of each chat."""
    path = tmp_path_factory.mktemp("templates") / "vocabulary.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*tokenizer.convert_ids_to_tokens(range(len(tokenizer))), "ĀĀ"])
    writer.add_token_types([1] * 256 + [3] * (len(tokenizer) - 256) + [1])
    # The writer takes no empty list.
    writer.add_token_merges(["Ā Ā"])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_pad_token_id(tokenizer.pad_token_id)
    writer.add_add_bos_token(False)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    def run(chats):
        lines = "".join(json.dumps(chat) + "\n" for chat in chats).encode()
        done = subprocess.run([PROMPT, path], input=lines, stdout=subprocess.PIPE, check=True)
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


@pytest.fixture(scope="module")
def theirs(tokenizer):
    """Transformers' prompt for a chat, or None if the template fails."""

    def run(chat):
        options = {"add_generation_prompt": True} | chat | chat.get("chat_template_kwargs", {})
        options.pop("chat_template_kwargs", None)
        try:
            return tokenizer.apply_chat_template(options.pop("messages"), tokenize=False, **options)
        except Exception:  # noqa: BLE001 (a template can raise any)
            return None

    return run


def without_clock(prompt):
    return prompt and re.sub(r"\d\d:\d\d(:\d\d)?", "", prompt)


def test_real_templates_give_the_same_prompts_and_fail_alike(real, ours, theirs, tokenizer):
    chats = {(name, at): chat | {"chat_template": real[name]} for name in real for at, chat in enumerate(CHATS)}
    wrong, working = {}, set()
    for (place, chat), found in zip(chats.items(), ours(chats.values()), strict=True):
        expected = theirs(chat)
        if without_clock(found.get("prompt")) != without_clock(expected):
            wrong[place] = (found.get("prompt", found.get("error")), expected)
        elif expected is not None:
            working.add(place[0])
            if found["tokens"] != tokenizer.encode(re.sub("^(<s>)+", "<s>", found["prompt"])):
                wrong[place] = "other tokens"
    assert not wrong, "\n".join(f"{place}: {pair!r}" for place, pair in wrong.items())
    # The others, which speak or translate, refuse a chat.
    assert len(working) >= 75


@pytest.mark.parametrize("exchanges", [2, 20])
def test_each_reply_is_learnt_after_the_prompt_that_transformers_gives(real, ours, theirs, tokenizer, exchanges):
    messages = []
    for at in range(exchanges):
        messages += [user(f"{at}?"), assistant(f"Reply{at}.", reasoning_content=f"Thought{at}." if at % 2 else None)]
    chats = {name: {"messages": messages, "chat_template": template} for name, template in real.items()}
    wrong, checked = {}, 0
    for (name, chat), found in zip(chats.items(), ours(chats.values()), strict=True):
        if theirs(chat) is None:
            continue
        if "error" in found["transcripts"]:
            wrong[name] = found["transcripts"]
            continue
        replies = [(it["tokens"], reply) for it in found["transcripts"] for reply in it["replies"]]
        assert len(replies) == exchanges, name
        for at, (tokens, reply) in enumerate(replies):
            before, learnt = (
                tokenizer.decode(part) for part in (tokens[: reply["start"]], tokens[reply["start"] : reply["end"]])
            )
            prompt = re.sub("^(<s>)+", "<s>", theirs(chat | {"messages": messages[: 2 * at + 1]}))
            whole = theirs(chat | {"messages": messages[: 2 * at + 2], "add_generation_prompt": False})
            words = [word for word in (f"Thought{at}.", f"Reply{at}.") if word in whole]
            # Some prompts open the reasoning, and a finished turn does not. That is learnt as the template has it.
            is_as_finished = (
                prompt.startswith(before) and whole.startswith(before + learnt) and not whole.startswith(prompt)
            )
            is_placed = without_clock(before) == without_clock(prompt) or is_as_finished
            if not is_placed or f"{at}?" not in before or not all(word in learnt for word in words):
                wrong[name] = (at, before[-80:], prompt[-80:], learnt)
        checked += 1
    assert not wrong, "\n".join(f"{place}: {pair!r}" for place, pair in wrong.items())
    assert checked >= 70


def test_the_cases_of_the_interpreter_hold_what_transformers_gives(theirs):
    lines = CASES.read_text().splitlines()
    fresh = []
    for line in lines:
        template = line.partition("  ⇒  ")[0]
        prompt = theirs({"messages": [user("hi")], "chat_template": template.replace("⏎", "\n")})
        is_case = line and not line.startswith("//")
        fresh.append(f"{template}  ⇒  {json.dumps(prompt, ensure_ascii=False)}" if is_case else line)
    if os.environ.get("UPDATE_CASES"):
        CASES.write_text("\n".join(fresh) + "\n")
    else:
        assert lines == fresh


VALUES = r"""
nothing; none; true; 0; 3; -7; 2.5; -0.125; 1e21; 1e-5; ''; 'a'; '12'; '-1.5e1'; ' Ab,c  dß\n\ne-f '; "it's <é🦙>\t\x00";
'%s|{}'; '<b>'|safe; []; [3, 1, 2, 1]; ['b', 'A', 'a']; [[1, 'x'], [0, 'y']]; [{'a': 2, 'b': none}, {'a': 1}]; (1, 'a'); {};
{'b': 1, 'a': [true, 2.0], 'items': 'x'}; {2: 1, none: 0}; range(1, 8, 3); {'a': 1}.items(); {'a': 1}.keys(); [2, 0]|select;
namespace(a=1)
"""
OPERATIONS = r"""
X; not X; -X; +X; X.a; X['a']; X['items']; X[0]; X[-1]; X.1; X[1:]; X[::-2]; X[-9:2]; X|abs; X|attr('a'); X|batch(2, 0)|list;
X|capitalize; X|center(9); X|default(1); X|d(1, true); X|dictsort; X|dictsort(false, 'value', true); X|e; X|first; X|float;
X|forceescape; X|format(1); X|groupby('a'); X|indent; X|indent('>', true, true); X|int; X|int(5, 16); X|items|list; X|join;
X|join(', ', 'a'); X|last; X|length; X|list; X|lower; X|map('string')|list; X|map(attribute='b', default=9)|list; X|max;
X|min(attribute='a'); X|reject('odd')|list; X|rejectattr('b')|list; X|selectattr('a', 'in', [1])|list; X|replace('a', 1);
X|replace('', '-', 2); X|reverse|list; X|round; X|round(1, 'floor'); X|round(-1); X|safe + '<'; X|slice(3, 0)|list; X|sort;
X|sort(true, true); X|sort(attribute='a'); X|string; X|sum; X|sum('a', 1); X|title; X|tojson; X|tojson(true, 2);
X|tojson(indent=0); X|tojson(sort_keys=true, separators=(',', ':')); X|trim; X|trim(' Af'); X|truncate(5, leeway=0);
X|unique|list; X|upper; X|string|urlencode; X|wordcount; X is boolean; X is callable; X is defined; X is divisibleby 3; X is escaped;
X is even; X is false; X is float; X is integer; X is iterable; X is lower; X is mapping; X is none; X is number;
X is sameas true; X is sequence; X is string; X is upper; X.split(); X.split(None, 1); X.split(',', 1); X.rsplit(None, 1);
X.rsplit(' ', 2); X.splitlines(); X.splitlines(true); X.partition(' '); X.rpartition('z'); X.removeprefix(' A');
X.removesuffix('2'); X.strip(); X.lstrip(' bA'); X.rstrip(); X.startswith(('a', '1')); X.endswith('b', 0, 3); X.find('b');
X.rfind('', 1); X.find('', 5); X.index('a'); X.count('a'); X.count(1); X.replace(' ', '_', 2); X.title(); X.swapcase();
X.casefold(); X.center(6, '*'); X.ljust(3); X.rjust(3, '.'); X.zfill(8); X.isalnum(); X.isalpha(); X.isascii(); X.isdigit();
X.isspace(); X.istitle(); X.isidentifier(); X.isprintable(); X.expandtabs(4); X.format('<'); X.get('a'); X.get('z', 1);
X.keys(); X.values()|list; X.copy(); X.append(1); X.update({}); X.pop(); '-'.join(X); dict(X); dict(X, z=1); range(X)|list;
'%s %r' % (X, X); '%5.2f|%+d|%g|%-4s|' % (X, X, X, X); '%05x' % X; '{} {!r}'.format(X, X); '{:>6}'.format(X);
'{:,.2f}'.format(X); '{:08.3e}'.format(X); '{0:^7}|{0:.3}'.format(X); {X: 1}; [X]
"""
OPERATORS = ["+", "-", "*", "/", "//", "%", "~", "==", "<", ">=", "in", "and", "or"]


def entries(text):
    return re.split(r";\s", text.strip())


def test_each_operation_on_each_value_gives_the_same_text(ours, theirs):
    # Jinja is more lenient with constants than with variables.
    values = entries(VALUES)
    sources = [f"{{% set X = {x} %}}{{{{ {operation} }}}}" for x in values for operation in entries(OPERATIONS)]
    # We refuse a dict's keys as a set, and a generator as a key.
    operands = [value for value in values if not value.endswith(("s()", "select"))]
    pairs = random.Random(0).sample(list(itertools.product(operands, OPERATORS, operands)), 3000)
    sources += [f"{{% set X, Y = {x}, {y} %}}{{{{ X {operator} Y }}}}" for x, operator, y in pairs]
    chats = [{"messages": [user("hi")], "chat_template": source} for source in sources]
    wrong = {}
    for source, chat, found in zip(sources, chats, ours(chats), strict=True):
        expected = theirs(chat)
        # Python prints the addresses of some objects.
        has_address = re.search("(?i)0x[0-9a-f]{8}", expected or "") or "select %}{{ X|wordcount" in source
        if expected is not None and not has_address and found.get("prompt") != expected:
            wrong[source] = (found.get("prompt", found.get("error")), expected)
    assert not wrong, "\n".join(f"{place}: {pair!r}" for place, pair in wrong.items())

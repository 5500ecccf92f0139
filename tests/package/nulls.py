"""Rewrites a C test so that each call that must succeed is first made with each of its pointers null."""

import re

# The pointers that may be null, beside every `options`.
OPTIONAL = {
    ("tensorite_model_load", "context"),
    ("tensorite_engine_new", "context"),
    ("tensorite_tokenizer_encode_chat", "jinja"),
    ("tensorite_rope", "factors"),
    ("tensorite_attention", "mask"),
    *(("tensorite_attention_with", name) for name in ("mask", "sinks", "pages")),
    ("tensorite_linear_attention", "rates"),
}


def declarations(header: str) -> dict[str, list[str]]:
    """The parameters of each function that returns a status."""
    found = re.findall(r"^tensorite_status (tensorite_\w+)\(([^;]*)\);", header, re.MULTILINE)
    return {name: split(parameters) for name, parameters in found}


def split(text: str) -> list[str]:
    """At the commas that are outside brackets and strings."""
    parts, depth = [""], 0
    for piece in re.findall(r'"[^"]*"|.', " ".join(text.split())):
        depth += (piece in ("(", "{")) - (piece in (")", "}"))
        if piece == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += piece
    return [part.strip() for part in parts]


def with_nulls(source: str, header: str) -> str:
    functions = declarations(header)

    def expand(call: re.Match[str]) -> str:
        function, arguments, checks = call[1], split(call[2]), []
        for index, (parameter, argument) in enumerate(zip(functions[function], arguments, strict=True)):
            name = re.findall(r"\w+", parameter)[-1]
            if "*" in parameter and argument != "NULL" and name != "options" and (function, name) not in OPTIONAL:
                nulled = ", ".join([*arguments[:index], "NULL", *arguments[index + 1 :]])
                checks.append(f'NULL_IS_NAMED({function}({nulled}), "{name}")')
        # One statement, with the same line numbers.
        return ", ".join([*checks, call[0]])

    return re.sub(r"\bOK\((tensorite_\w+)\(([^;]*)\)\);", expand, source)

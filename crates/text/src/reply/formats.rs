//! How each family marks its reasoning and its calls of tools, as [patterns](super::pattern).

use crate::{Tokenizer, tokenizer::THOUGHT_MARKS};

/// The marks of reasoning, which comes before all else.
pub(crate) struct Thought {
    /// A template that spells this has these marks.
    hint: &'static str,
    /// So has a model with these control tokens, if there are any.
    tokens: &'static [&'static str],
    pub(super) open: &'static str,
    pub(super) close: &'static str,
    /// Marks around the answer that follows.
    pub(super) wrappers: &'static [&'static str],
    pub(super) headers: Option<Headers>,
}

/// In Harmony, every part of a reply is a message with a header, and ends as reasoning does.
pub(super) struct Headers {
    /// Comes before each header but the first.
    pub(super) next: &'static str,
    pub(super) answer: &'static str,
    /// Starts text that comes before a call.
    pub(super) aside: &'static str,
    /// What else a model without a grammar may write for an answer.
    pub(super) loose_answers: [&'static str; 2],
    /// And for a message to any recipient, such as the tools that it was trained with.
    pub(super) loose_calls: [&'static str; 3],
}

impl Headers {
    /// Those after which text is for the user.
    pub(super) fn of_text(&self) -> impl Iterator<Item = &'static str> {
        [self.next, self.answer, self.aside].into_iter().chain(self.loose_answers)
    }
}

const THINK: Thought =
    Thought { hint: "think>", tokens: &[], open: "<think>", close: "</think>", wrappers: &[], headers: None };

const THOUGHTS: [Thought; 5] = [
    // gpt-oss
    Thought {
        hint: "<|channel|>analysis",
        tokens: &["<|start|>", "<|channel|>", "<|message|>", "<|end|>"],
        open: "<|channel|>analysis<|message|>",
        close: "<|end|>",
        wrappers: &[],
        headers: Some(Headers {
            next: "<|start|>assistant",
            answer: "<|channel|>final<|message|>",
            aside: "<|channel|>commentary<|message|>",
            loose_answers: ["<|channel|>final json<|message|>", "<|channel|>final <|constrain|>$any<|message|>"],
            loose_calls: [
                "to=$name$any<|message|>",
                "<|channel|>commentary to=$name$any<|message|>",
                "<|channel|>analysis to=$name$any<|message|>",
            ],
        }),
    },
    // Gemma 4
    Thought {
        hint: THOUGHT_MARKS[0],
        tokens: &THOUGHT_MARKS,
        open: "<|channel>thought",
        close: THOUGHT_MARKS[1],
        ..THINK
    },
    // Mistral
    Thought { hint: "[THINK]", open: "[THINK]", close: "[/THINK]", ..THINK },
    // Granite 3
    Thought { hint: "<response></response>", wrappers: &["<response>", "</response>"], ..THINK },
    THINK,
];

impl Thought {
    /// The marks that a model's vocabulary or its template's source shows.
    pub(crate) fn of(tokenizer: &Tokenizer, source: &str) -> Option<&'static Self> {
        let has_all = |all: &[&str]| !all.is_empty() && all.iter().all(|own| tokenizer.control_token(own).is_some());
        THOUGHTS.iter().find(|thought| source.contains(thought.hint) || has_all(thought.tokens))
    }

    pub(crate) fn has_headers(&self) -> bool {
        self.headers.is_some()
    }

    pub(super) fn patterns(&self) -> impl Iterator<Item = &'static str> {
        let headers = self.headers.iter().flat_map(Headers::of_text);
        [self.open, self.close].into_iter().chain(self.wrappers.iter().copied()).chain(headers)
    }
}

/// The marks of calls, which end a reply.
pub(crate) struct Calls {
    /// Comes before the first call.
    pub(super) open: &'static str,
    /// The ways to write one call. Prompts get the first.
    pub(super) forms: &'static [&'static str],
    /// Parts two calls, if there can be two.
    pub(super) between: Option<&'static str>,
    /// Follows the last call.
    pub(super) close: &'static str,
    pub(super) arguments: Arguments,
    /// Whether a call looks so much like text that it counts only where a reply starts.
    pub(super) leads: bool,
    /// Whether the template takes only ids of nine letters and digits.
    pub(crate) has_short_ids: bool,
    /// Shows the format in the source of a template that lists tools but does not print calls.
    pub(crate) hint: Option<&'static str>,
}

/// How a call's arguments are written.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Arguments {
    Json,
    /// As `(city='Köln', days=[1, 2], metric=True)`.
    Python,
    /// As JSON with bare keys, and with strings that stand unescaped between two of this mark.
    Bare(&'static str),
    /// Each between tags. A string stands unescaped, and any other value is JSON.
    Tagged {
        string: &'static str,
        other: &'static str,
        /// Whether a line end comes before and after each value.
        is_framed: bool,
    },
}

/// That of Hermes, which Qwen2.5, Qwen3, Granite 4 and SmolLM3 share. Models without a format are asked to use it.
pub(crate) const GENERAL: Calls = Calls {
    open: "",
    forms: &["<tool_call>\n{\"name\": \"$name\", \"arguments\": $arguments}\n</tool_call>"],
    between: Some("\n"),
    close: "",
    arguments: Arguments::Json,
    leads: false,
    has_short_ids: false,
    hint: None,
};

const LIST: Calls =
    Calls { forms: &["{\"name\": \"$name\", \"arguments\": $arguments}"], between: Some(", "), close: "]", ..GENERAL };

const fn tagged(pattern: &'static str, is_framed: bool) -> Arguments {
    Arguments::Tagged { string: pattern, other: pattern, is_framed }
}

/// A template has the first of these in which it prints a call.
pub(crate) const CALLS: [Calls; 16] = [
    GENERAL,
    // Qwen3-Coder, Qwen3.5, Nemotron 3
    Calls {
        forms: &["<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>"],
        arguments: tagged("<parameter=$key>$value</parameter>", true),
        ..GENERAL
    },
    // GLM
    Calls {
        forms: &["<tool_call>$name$arguments</tool_call>"],
        arguments: tagged("<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>", false),
        ..GENERAL
    },
    // MiniMax-M2
    Calls {
        open: "<minimax:tool_call>\n",
        forms: &["<invoke name=\"$name\">\n$arguments</invoke>"],
        close: "\n</minimax:tool_call>",
        arguments: tagged("<parameter name=\"$key\">$value</parameter>", false),
        ..GENERAL
    },
    // DeepSeek-V3 and R1
    Calls {
        open: "<｜tool▁calls▁begin｜>",
        forms: &["<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>"],
        close: "<｜tool▁calls▁end｜>",
        ..GENERAL
    },
    // DeepSeek-V3.1
    Calls {
        open: "<｜tool▁calls▁begin｜>",
        forms: &["<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>"],
        between: Some(""),
        close: "<｜tool▁calls▁end｜>",
        ..GENERAL
    },
    // DeepSeek-V3.2
    Calls {
        open: "<｜DSML｜function_calls>\n",
        forms: &["<｜DSML｜invoke name=\"$name\">\n$arguments</｜DSML｜invoke>"],
        close: "\n</｜DSML｜function_calls>",
        arguments: Arguments::Tagged {
            string: "<｜DSML｜parameter name=\"$key\" string=\"true\">$value</｜DSML｜parameter>",
            other: "<｜DSML｜parameter name=\"$key\" string=\"false\">$value</｜DSML｜parameter>",
            is_framed: false,
        },
        ..GENERAL
    },
    // Gemma 4
    Calls {
        forms: &["<|tool_call>call:$name$arguments<tool_call|>"],
        between: Some(""),
        arguments: Arguments::Bare("<|\"|>"),
        ..GENERAL
    },
    // gpt-oss. Its template writes the first form, and the model mostly the last.
    Calls {
        forms: &[
            "to=functions.$name<|channel|>commentary json<|message|>$arguments",
            "to=functions.$name<|channel|>commentary <|constrain|>json<|message|>$arguments",
            "<|channel|>commentary to=functions.$name json<|message|>$arguments",
            "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
        ],
        between: None,
        leads: true,
        ..GENERAL
    },
    // Mistral Nemo, and Mistral 7B from version 0.3
    Calls {
        open: "[TOOL_CALLS] [",
        forms: &["{\"name\": \"$name\", \"arguments\": $arguments, \"id\": \"$id\"}", LIST.forms[0]],
        has_short_ids: true,
        ..LIST
    },
    // Mistral Small 3.2
    Calls {
        forms: &["[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments", "[TOOL_CALLS]$name[ARGS]$arguments"],
        between: Some(""),
        has_short_ids: true,
        ..GENERAL
    },
    // Ministral 3, Devstral
    Calls { forms: &["[TOOL_CALLS]$name[ARGS]$arguments"], between: Some(""), ..GENERAL },
    // Nemotron Nano 2
    Calls { open: "<TOOLCALL>[", close: "]</TOOLCALL>", ..LIST },
    // Granite 3
    Calls { open: "<|tool_call|>[", hint: Some("<|tool_call|>"), ..LIST },
    // LFM2
    Calls {
        open: "<|tool_call_start|>[",
        forms: &["$name$arguments"],
        close: "]<|tool_call_end|>",
        arguments: Arguments::Python,
        hint: Some("List of tools: "),
        ..LIST
    },
    // Llama 3. The spaces cut it where JSON is cut, so that a grammar can take an answer in JSON beside it.
    Calls {
        forms: &[
            "{ \"name\" : \"$name\", \"parameters\": $arguments}",
            "{ \"type\" : \"function\" , \"name\" : \"$name\", \"parameters\": $arguments}",
            "<|python_tag|>{\"name\": \"$name\", \"parameters\": $arguments}",
            "<|python_tag|>{\"type\": \"function\", \"name\": \"$name\", \"parameters\": $arguments}",
        ],
        between: None,
        leads: true,
        ..GENERAL
    },
];

impl Calls {
    /// What each form has before and after its arguments.
    pub(super) fn halves(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        self.forms.iter().map(|form| form.split_once("$arguments").expect("each form has arguments"))
    }

    pub(super) fn patterns(&self) -> impl Iterator<Item = &'static str> {
        let arguments = match self.arguments {
            Arguments::Json | Arguments::Python => "",
            Arguments::Bare(pattern) | Arguments::Tagged { string: pattern, .. } => pattern,
        };
        [self.open, self.close, arguments].into_iter().chain(self.forms.iter().copied())
    }
}

/// What a tagged argument has before and after its value.
pub(super) fn around_value(pattern: &str) -> (&str, &str) {
    pattern.split_once("$value").expect("each argument has a value")
}

//! Calls of tools and reasoning, in each family's format. `tests/transformers/test_tools.py` has the real templates.

mod held;
mod parsed;
mod prompts;

use crate::{strings, tokenizer, with};
use serde_json::{Value, json};
use tensorite_base::Result;
use tensorite_gguf::Metadata;
use tensorite_text::{Chat, ChatTemplate, Grammar, Prompt, ReplyEvent, Tokenizer};

struct Family {
    /// Its marks, which a model may have as control tokens or as text.
    marks: &'static str,
    /// How its template prints the call `c`, whose function is `f`.
    call: &'static str,
    /// Calls `write` with [`arguments`], and then `now` if the format has two calls.
    reply: &'static str,
}

const HERMES: Family = Family {
    marks: "<tool_call> </tool_call> <think> </think>",
    call: r#"{# </think> #}<tool_call>{{ f | tojson }}</tool_call>"#,
    reply: "<tool_call>\n{\"name\": \"write\", \"arguments\": JSON}\n</tool_call>\n<tool_call>{\"name\":\"now\",\"arguments\":{}}</tool_call>",
};

const XML: Family = Family {
    marks: HERMES.marks,
    call: "{# </think> #}<tool_call><function={{ f.name }}>{% for k, v in f.arguments.items() %}<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>",
    reply: "<tool_call>\n<function=write>\n<parameter=lines>\n[1, 2]\n</parameter>\n<parameter=text>\nTEXT\n</parameter>\n<parameter=force>\nTrue\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
};

const LFM2: Family = Family {
    marks: "<|tool_call_start|> <|tool_call_end|>",
    call: "{# List of tools: #}",
    reply: r#"<|tool_call_start|>[write(text='  é "a\\b" }\'\n', lines=[1, 2], force=True), now()]<|tool_call_end|>"#,
};

const LLAMA: Family = Family {
    marks: "<|python_tag|>",
    call: r#"{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}"#,
    reply: r#"{"name": "write", "parameters": JSON}"#,
};

const HARMONY: Family = Family {
    marks: "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|return|> <|call|>",
    call: "{# <|channel|>analysis #} to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}",
    reply: "<|channel|>commentary to=functions.write <|constrain|>json<|message|>JSON",
};

const MISTRAL: Family = Family {
    marks: "[TOOL_CALLS] [CALL_ID] [ARGS] [THINK] [/THINK]",
    call: "{# [THINK] #}[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}",
    reply: "[TOOL_CALLS]write[CALL_ID]abcdefghi[ARGS]JSON[TOOL_CALLS]now[ARGS]{}",
};

const DEEPSEEK: &str =
    "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>";

const GLM: Family = Family {
    marks: "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> <think> </think>",
    call: "{# <think> #}<tool_call>{{ f.name }}{% for k, v in f.arguments.items() %}<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>",
    reply: "<tool_call>write\n<arg_key>text</arg_key>\n<arg_value>TEXT</arg_value><arg_key>force</arg_key><arg_value>true</arg_value><arg_key>lines</arg_key><arg_value>[1,2]</arg_value>\n</tool_call><tool_call>now</tool_call>",
};

const MINIMAX: Family = Family {
    marks: "<minimax:tool_call> </minimax:tool_call>",
    call: r#"<minimax:tool_call><invoke name="{{ f.name }}">{% for k, v in f.arguments.items() %}<parameter name="{{ k }}">{{ v }}</parameter>{% endfor %}</invoke></minimax:tool_call>"#,
    reply: "<minimax:tool_call>\n<invoke name=\"write\">\n<parameter name=\"text\">TEXT</parameter>\n<parameter name=\"lines\">[1, 2]</parameter>\n<parameter name=\"force\">true</parameter>\n</invoke>\n<invoke name=\"now\">\n</invoke>\n</minimax:tool_call>",
};

const DEEPSEEK_V3: Family = Family {
    marks: DEEPSEEK,
    call: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name + '\n```json\n' + f.arguments }}```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    reply: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>write\n```json\nJSON\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
};

const DEEPSEEK_V3_1: Family = Family {
    marks: DEEPSEEK,
    call: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ f.arguments | tojson }}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    reply: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>write<｜tool▁sep｜>JSON<｜tool▁call▁end｜><｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
};

const DEEPSEEK_V3_2: Family = Family {
    marks: "｜DSML｜ <think> </think>",
    call: r#"{# <think> #}<｜DSML｜function_calls><｜DSML｜invoke name="{{ f.name }}">{% for k, v in f.arguments.items() %}<｜DSML｜parameter name="{{ k }}" string="true">{{ v }}</｜DSML｜parameter>{% endfor %}</｜DSML｜invoke></｜DSML｜function_calls>"#,
    reply: "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"write\">\n<｜DSML｜parameter name=\"text\" string=\"true\">TEXT</｜DSML｜parameter>\n<｜DSML｜parameter name=\"lines\" string=\"false\">[1, 2]</｜DSML｜parameter>\n<｜DSML｜parameter name=\"force\" string=\"false\">true</｜DSML｜parameter>\n</｜DSML｜invoke>\n<｜DSML｜invoke name=\"now\">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
};

const GEMMA4: Family = Family {
    marks: "<|tool_call> <tool_call|> <|\"|> <|channel> <channel|>",
    call: "{# <|channel> #}<|tool_call>call:{{ f.name }}{{ '{' }}{% for k, v in f.arguments.items() %}{{ k }}:<|\"|>{{ v }}<|\"|>{% endfor %}}<tool_call|>",
    reply: "<|tool_call>call:write{force:true,lines:[1,2],text:<|\"|>TEXT<|\"|>}<tool_call|><|tool_call>call:now{}<tool_call|>",
};

const MISTRAL_NEMO: Family = Family {
    marks: "[TOOL_CALLS]",
    call: "[TOOL_CALLS][{{ dict(f, id=c.id) | tojson }}]",
    reply: r#"[TOOL_CALLS][{"name": "write", "arguments": JSON, "id": "abcdefghi"}, {"name": "now", "arguments": {}}]"#,
};

const MINISTRAL: Family = Family {
    marks: "[TOOL_CALLS] [ARGS]",
    call: "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
    reply: "[TOOL_CALLS]write[ARGS]JSON[TOOL_CALLS]now[ARGS]{}",
};

const NEMOTRON2: Family = Family {
    marks: "<TOOLCALL>",
    call: "<TOOLCALL>[{{ f | tojson }}]</TOOLCALL>",
    reply: r#"<TOOLCALL>[{"name": "write", "arguments": JSON}, {"name": "now", "arguments": {}}]</TOOLCALL>"#,
};

const GRANITE3: Family = Family {
    marks: "<|tool_call|> <think> </think>",
    call: "{# <|tool_call|> <think></think><response></response> #}",
    reply: r#"<|tool_call|>[{"name": "write", "arguments": JSON}, {"name": "now", "arguments": {}}]"#,
};

const FAMILIES: [Family; 16] = [
    HERMES,
    XML,
    LFM2,
    LLAMA,
    HARMONY,
    MISTRAL,
    GLM,
    MINIMAX,
    DEEPSEEK_V3,
    DEEPSEEK_V3_1,
    DEEPSEEK_V3_2,
    GEMMA4,
    MISTRAL_NEMO,
    MINISTRAL,
    NEMOTRON2,
    GRANITE3,
];

const TEXT: &str = "  é \"a\\b\" }'\n";

fn arguments() -> Value {
    json!({"text": TEXT, "lines": [1, 2], "force": true})
}

fn tool(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

fn tools() -> Value {
    let properties = json!({
        "text": {"type": "string"}, "lines": {"type": "array", "items": {"type": "integer"}}, "force": {"type": "boolean"},
    });
    json!([tool("write", json!({"type": "object", "properties": properties, "required": ["text"]})), {"name": "now"}])
}

const END: u32 = 256;

/// Bytes, the end of a turn, control tokens, and tokens of text.
fn vocabulary(controls: &str, texts: &[&str]) -> Tokenizer {
    let bytes = (0..=255).map(|byte| (format!("<0x{byte:02X}>"), 6));
    let controls = ["<|im_end|>"].into_iter().chain(controls.split_whitespace()).map(|mark| (mark.into(), 3));
    let texts = [&["▁"], texts].concat().into_iter().map(|text| (text.into(), 1));
    let (tokens, types): (Vec<String>, Vec<i32>) = bytes.chain(controls).chain(texts).unzip();
    let metadata = with(with(Metadata::default(), "model", "llama"), "add_space_prefix", false);
    tokenizer(&with(with(metadata, "tokens", strings(tokens)), "token_type", types))
}

impl Family {
    fn template(&self) -> ChatTemplate {
        let calls = format!("{{% for c in m.tool_calls %}}{{% set f = c.function %}}{}{{% endfor %}}", self.call);
        let turns =
            format!("{{% for m in messages %}}{{{{ m.role }}}}: {{{{ m.content }}}}{calls}<|im_end|>{{% endfor %}}");
        // In two parts, so that the source does not show the mark.
        let opening = "{{ '<thi' ~ 'nk>\n' if opens }}";
        ChatTemplate::new(&format!("{{{{ tools | tojson }}}}{turns}{opening}")).unwrap()
    }

    /// For a request with these fields, which has one message unless they say otherwise.
    fn prompt(&self, tokenizer: &Tokenizer, mut request: Value, answer: Option<&Grammar>) -> Result<Prompt> {
        request.as_object_mut().unwrap().entry("messages").or_insert(json!([{"role": "user", "content": "<think>"}]));
        self.template().prompt(tokenizer, &Chat::from_json(&request.to_string())?, answer)
    }

    fn reply(&self) -> String {
        self.reply.replace("JSON", &arguments().to_string()).replace("TEXT", TEXT)
    }

    /// Its tokens, with its marks as control tokens and as text. Harmony's and DeepSeek's are never text.
    fn vocabularies(&self) -> [Tokenizer; 2] {
        let texts = Vec::from_iter(self.marks.split(' '));
        let controls = if [HARMONY.marks, DEEPSEEK].contains(&self.marks) { self.marks } else { "" };
        [vocabulary(self.marks, &[]), vocabulary(controls, if controls.is_empty() { &texts } else { &[] })]
    }
}

fn encode(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
    let tokens = tokenizer.encode_prompt(text).unwrap();
    tokens[usize::from(tokenizer.start_token().is_some())..].into()
}

/// A reply's events, joined.
#[derive(Debug, Default, PartialEq)]
struct Reply {
    reasoning: String,
    text: String,
    calls: Vec<(String, String)>,
}

impl Reply {
    fn of(prompt: &Prompt, tokenizer: &Tokenizer, tokens: &[u32]) -> Self {
        let (mut parser, mut reply) = (prompt.parser.clone(), Self::default());
        let events = Vec::from_iter(tokens.iter().flat_map(|&token| parser.push(tokenizer, token)));
        for event in events.into_iter().chain(parser.finish(tokenizer)) {
            match event {
                ReplyEvent::Reasoning(text) => reply.reasoning += &text,
                ReplyEvent::Text(text) => reply.text += &text,
                ReplyEvent::ToolCall { index, name } if index == reply.calls.len() => {
                    reply.calls.push((name, "".into()))
                }
                ReplyEvent::Arguments { index, json } => reply.calls[index].1 += &json,
                event => panic!("{event:?}"),
            }
        }
        assert_eq!(parser.calls(), reply.calls.len());
        reply
    }

    fn calls(&self) -> Vec<(&str, Value)> {
        let parsed = |json| serde_json::from_str(json).unwrap_or_else(|error| panic!("{error}: {self:?}"));
        self.calls.iter().map(|(name, json)| (&**name, parsed(json))).collect()
    }
}

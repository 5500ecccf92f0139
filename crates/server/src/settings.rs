//! From the fields that all the APIs share to a request of the engine.

use crate::error::{Refusal, Result};
use crate::fields::Fields;
use serde_json::{Map, Value, json};
use tensorite_engine::{Chat, Engine, Grammar, Processor, Prompt, Request, SamplerOptions};
use tensorite_text::Tokenizer;

const MOST_BIASES: usize = 4096;

/// Other servers' ways to choose tokens.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("mirostat", "0"),
    ("typical_p", "1"),
    ("tfs_z", "1"),
    ("top_a", "0"),
    ("top_n_sigma", "-1"),
    ("dry_multiplier", "0"),
    ("xtc_probability", "0"),
    ("dynatemp_range", "0"),
    ("samplers", "[]"),
    ("use_beam_search", "false"),
    ("min_tokens", "0"),
    ("stop_token_ids", "[]"),
    ("bad_words", "[]"),
    ("allowed_token_ids", "null"),
    ("include_stop_str_in_output", "false"),
    ("continue_final_message", "false"),
    ("chat_template", "null"),
    ("lora", "[]"),
    ("structured_outputs", "null"),
    ("guided_json", "null"),
    ("guided_regex", "null"),
    ("guided_choice", "null"),
    ("guided_grammar", "null"),
];

pub(crate) struct Generator {
    pub(crate) engine: Engine,
    sampling: SamplerOptions,
    pub(crate) thinks: Option<bool>,
    turn_ends: Vec<u32>,
}

/// How a request asks the model to reason.
#[derive(Default)]
pub(crate) struct Thinking {
    pub(crate) is_on: Option<bool>,
    pub(crate) effort: Option<String>,
}

impl Thinking {
    /// OpenAI's APIs have one field for both.
    pub(crate) fn of_effort(fields: &mut Fields, name: &str) -> Result<Self> {
        let effort = fields.take::<String>(name)?;
        let level = match effort.as_deref() {
            None | Some("none") => None,
            Some("minimal" | "low") => Some("low"),
            Some("medium") => Some("medium"),
            Some("high" | "xhigh" | "max") => Some("high"),
            Some(other) => return Err(fields.unknown(name, other, "none, minimal, low, medium, high, xhigh and max")),
        };
        Ok(Self { is_on: effort.map(|_| level.is_some()), effort: level.map(String::from) })
    }
}

impl Generator {
    pub(crate) fn new(engine: Engine, sampling: SamplerOptions, thinks: Option<bool>) -> Self {
        let ends = |own: &Tokenizer| (0..own.vocabulary_size() as u32).filter(|&id| own.ends_turn(id)).collect();
        let turn_ends = engine.processor().map(Processor::tokenizer).map(ends).unwrap_or_default();
        Self { engine, sampling, thinks, turn_ends }
    }

    pub(crate) fn processor(&self) -> Result<&Processor> {
        let lacking = || Refusal::invalid("the model has no vocabulary: send token ids to /v1/completions");
        self.engine.processor().ok_or_else(lacking)
    }

    /// `chat` has the form of OpenAI's chat completions, and `fields` may add to its template's variables.
    pub(crate) fn chat(&self, mut chat: Value, thinking: Thinking, fields: &mut Fields) -> Result<Prompt> {
        self.processor()?;
        let mut variables: Map<_, _> = fields.take("chat_template_kwargs")?.unwrap_or_default();
        variables.extend(thinking.effort.map(|effort| ("reasoning_effort".into(), effort.into())));
        let by_variable = ["enable_thinking", "thinking"].iter().find_map(|&name| variables.get(name)?.as_bool());
        chat["chat_template_kwargs"] = variables.into();
        let mut chat = Chat::from_json(&chat.to_string())?;
        by_variable.or(thinking.is_on).or(self.thinks).into_iter().for_each(|thinks| chat.set_thinking(thinks));
        Ok(Prompt::Chat(chat))
    }

    /// Each API has its names for the reply's `limits` and its `stop` strings. The prompt is left to the caller.
    pub(crate) fn request(&self, fields: &mut Fields, limits: &[&str], stop: &str) -> Result<Request> {
        fields.refuse(UNSUPPORTED)?;
        let mut request = Request::new(Prompt::Tokens(Vec::new()));
        for name in limits {
            // llama.cpp's clients send -1 for no limit.
            let limit = fields.within(name, -1..=i64::MAX)?.and_then(|limit| usize::try_from(limit).ok());
            request.max_tokens = request.max_tokens.or(limit);
        }
        request.stop = match fields.peek(stop) {
            Value::String(_) => vec![fields.need(stop)?],
            _ => fields.take(stop)?.unwrap_or_default(),
        };
        request.stop.retain(|stop| !stop.is_empty());
        request.sampling = Some(self.sampling(fields)?);
        if let Some(schema) = fields.take::<Value>("json_schema")? {
            hold(&mut request, fields, "json_schema", Grammar::json_schema(&schema.to_string()))?;
        }
        for (name, compile) in [("regex", Grammar::regex as fn(&str) -> _), ("grammar", Grammar::lark)] {
            if let Some(source) = fields.take::<String>(name)?.filter(|source| !source.is_empty()) {
                hold(&mut request, fields, name, compile(&source))?;
            }
        }
        Ok(request)
    }

    fn sampling(&self, fields: &mut Fields) -> Result<SamplerOptions> {
        let mut options = self.sampling.clone();
        for (name, option, range) in [
            ("temperature", &mut options.temperature, 0.0..=100.0),
            ("top_p", &mut options.top_p, 0.0..=1.0),
            ("min_p", &mut options.min_p, 0.0..=1.0),
            ("presence_penalty", &mut options.presence_penalty, -2.0..=2.0),
            ("frequency_penalty", &mut options.frequency_penalty, -2.0..=2.0),
        ] {
            *option = fields.within(name, range)?.unwrap_or(*option);
        }
        for name in ["repeat_penalty", "repetition_penalty"] {
            options.repeat_penalty = fields.within(name, 0.01..=100.0)?.unwrap_or(options.repeat_penalty);
        }
        let mut count = |name| fields.within(name, -1..=i64::MAX).map(|count| count.map(usize::try_from));
        options.top_k = count("top_k")?.map_or(options.top_k, |count| count.unwrap_or(0));
        options.repeat_window = count("repeat_last_n")?.map_or(options.repeat_window, |own| own.unwrap_or(usize::MAX));
        // For llama.cpp's clients, -1 is no seed.
        let seed = fields.within::<i128>("seed", i64::MIN.into()..=u64::MAX.into())?;
        options.seed = seed.filter(|&seed| seed != -1).map(|seed| seed as u64);
        if fields.flag("ignore_eos")? {
            options.banned.extend(&self.turn_ends);
        }
        let biases: Map<_, _> = fields.take("logit_bias")?.unwrap_or_default();
        if biases.len() > MOST_BIASES {
            return Err(fields.error("logit_bias", format!("has {} tokens; the limit is {MOST_BIASES}", biases.len())));
        }
        for (token, bias) in biases {
            let size = self.processor()?.tokenizer().vocabulary_size();
            let id = token.parse().ok().filter(|&id: &u32| (id as usize) < size);
            let wrong = || fields.error("logit_bias", format!("must give ids below {size} a bias from -100 to 100"));
            let (id, bias) = id.zip(bias.as_f64().filter(|bias| bias.abs() <= 100.0)).ok_or_else(wrong)?;
            options.logit_bias.push((id, bias as f32));
        }
        Ok(options)
    }
}

/// Holds the answer to the object `name` of `fields`: OpenAI's `response_format`, or its like in the other APIs.
pub(crate) fn hold_to_format(request: &mut Request, fields: &mut Fields, name: &str) -> Result<()> {
    let mut format = fields.object(name)?;
    let schema = format.object("json_schema")?.take::<Value>("schema")?.or(format.take("schema")?);
    let schema = match (format.take::<String>("type")?.as_deref(), schema) {
        (None | Some("text"), None) => return Ok(()),
        (Some("json_object" | "json_schema"), Some(schema)) => schema,
        (Some("json_object"), None) => json!({"type": "object"}),
        (Some("json_schema"), None) => return Err(fields.error(name, "has no \"schema\"")),
        (other, _) => {
            return Err(format.unknown("type", other.unwrap_or_default(), "text, json_object and json_schema"));
        }
    };
    hold(request, fields, name, Grammar::json_schema(&schema.to_string()))
}

fn hold(request: &mut Request, fields: &Fields, name: &str, grammar: tensorite::Result<Grammar>) -> Result<()> {
    let grammar = grammar.map_err(|error| fields.error(name, format!("cannot be followed: {error}")))?;
    match request.grammar.replace(grammar) {
        Some(_) => Err(fields.error(name, "cannot be given with another schema or grammar")),
        None => Ok(()),
    }
}

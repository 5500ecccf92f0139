//! The library, as a program calls it. The command's tests cover the options and the checkpoints.

#[allow(dead_code)]
#[path = "../../cli/tests/commands/fixture.rs"]
mod fixture;

use serde_json::{Value, json};
use std::{fs, ops::ControlFlow, path::PathBuf};
use tempfile::TempDir;
use tensorite::{ErrorKind, Registry, Result, gguf::Gguf};
use tensorite_tuning::{Data, Options, Progress, finetune};

const TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role[0] }}{{ m.content }}<|im_end|>{% endfor %}\
                        {% if add_generation_prompt %}<|im_start|>a{% endif %}";

struct Model(TempDir);

impl Model {
    fn new(template: &str) -> Self {
        let (model, mut metadata) = (Self(TempDir::new().unwrap()), fixture::base());
        metadata.insert("tokenizer.chat_template", template);
        metadata.insert("tokenizer.ggml.eos_token_id", 258u32);
        fixture::write_gguf(&model.path("model"), &metadata, fixture::Weights::Random(1));
        model
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn train(
        &self,
        entry: &Value,
        mut options: Options,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<()> {
        options.placement.context.stream.threads = Some(1.try_into().unwrap());
        let (gguf, data) = (Gguf::open(self.path("model"))?, Data::new("data", entry.to_string()));
        finetune(gguf, &Registry::built_in(), data, &self.path("adapter"), &options, progress)
    }

    /// The tokens that a step reads, those that count, and their loss, which tells one example from another.
    #[track_caller]
    fn lesson(&self, entry: Value) -> (usize, usize, f64) {
        let mut found = None;
        let note = |progress| {
            if let Progress::Step(step) = progress {
                found = Some((step.tokens, step.loss.tokens, step.loss.sum));
            }
            ControlFlow::Continue(())
        };
        self.train(&entry, steps(1), note).unwrap();
        found.unwrap()
    }
}

fn steps(count: usize) -> Options {
    let mut options = Options::default();
    options.steps = Some(count);
    options
}

fn say(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn from(speaker: &str, value: &str) -> Value {
    json!({"from": speaker, "value": value})
}

#[test]
fn a_run_that_is_stopped_within_a_step_goes_on_to_the_same_bytes() {
    let (model, entry, mut options) = (Model::new(TEMPLATE), json!({"text": "Rivers run to the sea."}), steps(5));
    (options.accumulate, options.ctx_size) = (2, Some(8));
    model.train(&entry, options.clone(), |_| ControlFlow::Continue(())).unwrap();
    let expected = fs::read(model.path("adapter")).unwrap();
    fs::remove_file(model.path("adapter")).unwrap();

    let mut batches = 0;
    let stop = |progress| {
        batches += usize::from(progress == Progress::Batch);
        if batches == 6 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    assert_eq!(model.train(&entry, options.clone(), stop).unwrap_err().kind(), ErrorKind::Interrupted);
    assert!(!model.path("adapter").exists());
    let refused = model.train(&entry, steps(6), |_| ControlFlow::Continue(())).unwrap_err().to_string();
    assert!(refused.ends_with("(`restart` starts anew): it was made with `steps` 5, not 6"), "{refused}");

    let mut seen = Vec::new();
    let note = |progress| {
        seen.push(progress);
        ControlFlow::Continue(())
    };
    model.train(&entry, options, note).unwrap();
    assert!(matches!(seen[0], Progress::Started(start) if start.resumed == 2), "{seen:?}");
    assert!(fs::read(model.path("adapter")).unwrap() == expected && !model.path("adapter.checkpoint").exists());
}

#[test]
fn every_form_of_a_chat_is_the_same_lesson() {
    let model = Model::new(TEMPLATE);
    let messages = [("system", "Be"), ("user", "a"), ("assistant", "b"), ("user", "Add\n\n1 2"), ("assistant", "3")];
    let messages = messages.map(|(role, content)| say(role, content));
    let turns = [from("human", "a"), from("gpt", "b"), from("human", "Add\n\n1 2"), from("gpt", "3")];
    let whole = model.lesson(json!({"messages": messages}));
    for entry in [
        json!({"system": "Be", "conversations": turns, "tools": "", "id": 7}),
        json!({"conversations": ([&[from("system", "Be")], &turns[..]].concat())}),
        json!({"system": "Be", "history": [["a", "b"]], "instruction": "Add", "input": "1 2", "output": "3", "text": "x"}),
        json!({"prompt": messages[..2], "completion": messages[2..]}),
    ] {
        assert_eq!(model.lesson(entry.clone()), whole, "{entry}");
    }
    let short = model.lesson(json!({"messages": messages[1..3]}));
    assert_eq!(model.lesson(json!({"prompt": "a", "completion": "b"})), short);
    assert_eq!(model.lesson(json!({"instruction": "a", "input": "", "output": "b"})), short);

    // Each reply has a letter and the end of its turn.
    let (last, mut weighed) = (model.lesson(json!({"prompt": messages[..4], "completion": messages[4..]})), messages);
    weighed[2]["weight"] = 0.into();
    assert_eq!(model.lesson(json!({"messages": weighed})), last);
    assert_eq!((whole.1, last.1, last.0), (4, 2, whole.0));
}

#[test]
fn a_model_with_no_template_learns_a_completion_and_its_end() {
    let model = Model::new("");
    let (read, counted, _) = model.lesson(json!({"prompt": "1+2=", "completion": "3"}));
    assert_eq!((read, counted), (6, 2));
    let alpaca = model.lesson(json!({"instruction": "Add", "input": "1 2", "output": "3"}));
    assert_eq!(alpaca, model.lesson(json!({"prompt": "Add\n\n1 2\n\n", "completion": "3"})));
    assert_eq!(
        model.lesson(json!({"instruction": "a", "output": "b", "text": "abc"})),
        model.lesson(json!({"text": "abc"}))
    );
}

#[test]
fn calls_are_learnt_in_the_form_that_the_server_reads() {
    let (model, function) = (Model::new(TEMPLATE), json!({"name": "f", "arguments": {"a": 1}}));
    let call = json!({"id": "c", "type": "function", "function": {"name": "f", "arguments": r#"{"a": 1}"#}});
    let exchange =
        |calling: Value, result: Value| json!([say("user", "Go"), calling, result, say("assistant", "Done")]);
    let modern = exchange(
        json!({"role": "assistant", "content": null, "tool_calls": [call]}),
        json!({"role": "tool", "tool_call_id": "c", "content": "42"}),
    );
    let written = exchange(
        say("assistant", "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>"),
        say("user", "<tool_response>\n42\n</tool_response>"),
    );
    let plain = model.lesson(json!({"messages": written}));
    assert_eq!(model.lesson(json!({"messages": modern})), plain);

    let offered = model.lesson(json!({"messages": modern, "tools": [{"type": "function", "function": {"name": "f"}}]}));
    assert!(offered.0 > plain.0 + 100 && offered.1 == plain.1);
    let older = exchange(json!({"role": "assistant", "function_call": function}), say("function", "42"));
    assert_eq!(model.lesson(json!({"messages": older, "functions": [{"name": "f"}]})), offered);
    let shared = exchange(from("function_call", &function.to_string()), from("observation", "42"));
    assert_eq!(model.lesson(json!({"conversations": shared, "tools": r#"[{"name": "f"}]"#})), offered);
}

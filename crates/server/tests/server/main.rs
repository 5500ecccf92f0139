//! The server on loopback, over tiny models.

mod apis;
#[allow(dead_code)]
#[path = "../../../cli/tests/commands/fixture.rs"]
mod fixture;
mod guards;

use fixture::Weights;
use serde_json::{Value, json};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::{thread, time::Duration};
use tensorite::gguf::{Gguf, Metadata};
use tensorite::{Device, Registry};
use tensorite_engine::{Engine, EngineOptions, Hooks, Processor, SamplerOptions};
use tensorite_models::Model;
use tensorite_server::{Access, Options, Served, Server};
use tokio::sync::mpsc;

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";

struct Setup {
    metadata: Metadata,
    weights: Weights,
    is_damaged: bool,
    device: Device,
    hooks: Hooks,
    options: Options,
}

impl Default for Setup {
    fn default() -> Self {
        let access = Access::new(Ipv4Addr::LOCALHOST.into(), None, Vec::new(), &[]).unwrap();
        Self {
            metadata: fixture::chat(),
            weights: Weights::Scripted,
            is_damaged: false,
            device: Registry::built_in().device("cpu").unwrap(),
            hooks: Hooks::default(),
            options: Options { name: "tiny".into(), access, places: 8, timeout: Duration::from_secs(600) },
        }
    }
}

impl Setup {
    fn start(self) -> Running {
        let folder = tempfile::tempdir().unwrap();
        match self.is_damaged {
            true => fixture::write_damaged(&folder.path().join("model")),
            false => fixture::write_gguf(&folder.path().join("model"), &self.metadata, self.weights),
        }
        let (gguf, mut options) = (Gguf::open(folder.path().join("model")).unwrap(), EngineOptions::default());
        (options.context.batch, options.context.stream.threads) = (64, Some(1.try_into().unwrap()));
        (options.sequences, options.speculate) = (2, false);
        let (model, processor) = (Model::load(&gguf, &self.device).unwrap(), Processor::from_gguf(gguf.metadata()));
        let engine = Engine::with_hooks(model, processor.ok(), options, self.hooks).unwrap();
        let served = Served::Generator { engine: engine.clone(), sampling: SamplerOptions::default(), thinks: None };
        let server = Server::bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap().listen(served, self.options).unwrap();
        let (address, (stop, mut stops)) = (server.address(), mpsc::unbounded_channel());
        let thread = thread::spawn(move || server.run(async || _ = stops.recv().await));
        Running { address, engine, stop, thread }
    }
}

/// Dropping it ends the server.
struct Running {
    address: SocketAddr,
    engine: Engine,
    stop: mpsc::UnboundedSender<()>,
    thread: thread::JoinHandle<bool>,
}

struct Response {
    status: u16,
    head: String,
    body: String,
}

impl Running {
    fn connect(&self, text: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.write_all(text.as_bytes()).unwrap();
        stream
    }

    /// In HTTP/1.0 a response comes without chunks, and ends with its connection.
    fn begin(&self, path: &str, body: &Value) -> TcpStream {
        let body = body.to_string();
        self.connect(&format!(
            "POST {path} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        ))
    }

    fn post(&self, path: &str, body: &Value) -> Response {
        finish(self.begin(path, body))
    }

    fn ask(&self, line: &str, headers: &str) -> Response {
        finish(self.connect(&format!("{line} HTTP/1.0\r\n{headers}\r\n\r\n")))
    }

    fn metric(&self, name: &str) -> f64 {
        let (text, start) = (self.ask("GET /metrics", "Host: localhost").body, format!("tensorite_{name} "));
        text.lines().find_map(|line| line.strip_prefix(&start)).unwrap().parse().unwrap()
    }
}

fn finish(mut stream: TcpStream) -> Response {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    let (head, body) = text.split_once("\r\n\r\n").unwrap();
    Response { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
}

impl Response {
    #[track_caller]
    fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    fn events(&self) -> Vec<Value> {
        assert_eq!(self.status, 200, "{}", self.body);
        let data = self.body.lines().filter_map(|line| line.strip_prefix("data: "));
        data.filter(|&data| data != "[DONE]").map(|data| serde_json::from_str(data).unwrap()).collect()
    }

    #[track_caller]
    fn refuses(&self, status: u16, words: &str) {
        let body: Value = serde_json::from_str(&self.body).unwrap();
        let says = body["error"]["message"].as_str().is_some_and(|message| message.contains(words));
        assert!(self.status == status && says, "{} {body} lacks {status} or {words}", self.status);
    }
}

fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

/// A request that each API for chats takes.
fn hello(more: Value) -> Value {
    let messages = json!([{"role": "user", "content": "hi"}]);
    with(json!({"messages": messages, "input": "hi", "max_tokens": 2000}), more)
}

/// The texts at `pointer` in each event, as one.
fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

fn wait_until(mut holds: impl FnMut() -> bool) {
    while !holds() {
        thread::sleep(Duration::from_millis(2));
    }
}

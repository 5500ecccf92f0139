//! A hub on the loopback interface, which serves the private repository `o/r` and can be told to fail.
//!
//! As on the real one, a request for weights is sent on to a store at another address.

use crate::Sandbox;
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;
use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
};

pub(super) const TOKEN: &str = "test-token";

pub(super) type Files = Vec<(String, Vec<u8>)>;

/// What is wrong with an answer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    /// Half of the body that was announced.
    CutShort,
    /// Half of the body, with no length.
    CutUnannounced,
    /// A login page, with status 200.
    WebPage,
    /// The body's second half is zeros.
    Zeroed,
    TooLong,
    Status(u16),
    /// The connection is closed with no answer.
    HangUp,
    /// Half of the body, and then nothing until the client leaves.
    Stall,
}

/// The target of a fault that is not a file's contents: the list of files, and any file's headers.
pub(super) const LISTING: &str = "<listing>";
pub(super) const HEADERS: &str = "<headers>";

#[derive(Default)]
pub(super) struct State {
    commits: BTreeMap<String, Files>,
    refs: BTreeMap<String, String>,
    store: String,
    /// As some mirrors do.
    pub(super) hides_listing: bool,
    pub(super) ignores_ranges: bool,
    /// Its target, and how many answers it still spoils.
    pub(super) fault: Option<(Fault, &'static str, usize)>,
    pub(super) requests: usize,
    /// Each file whose contents were asked for, and from which byte.
    pub(super) sent: Vec<(String, usize)>,
    pub(super) store_saw_token: bool,
}

#[derive(Clone)]
pub(super) struct Mock(Arc<Mutex<State>>);

impl Mock {
    /// Serves the files as the branch `main`, and gives the sandbox the address and the token.
    pub(super) fn new(sandbox: &mut Sandbox, files: Files) -> Self {
        let mock = Self(Arc::default());
        mock.state().store = mock.listen();
        mock.publish("main", files);
        sandbox.set("HF_ENDPOINT", mock.listen());
        sandbox.set("HF_TOKEN", TOKEN);
        mock
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Moves a branch to a new commit, and gives that.
    pub(super) fn publish(&self, branch: &str, files: Files) -> String {
        let mut state = self.state();
        let commit = format!("{:a<40}", state.commits.len());
        state.commits.insert(commit.clone(), files);
        state.refs.insert(branch.into(), commit.clone());
        commit
    }

    /// The names of the files that were sent since the last call.
    pub(super) fn sent(&self) -> Vec<String> {
        self.state().sent.drain(..).map(|(name, _)| name).collect()
    }

    fn listen(&self) -> String {
        let (listener, mock) = (TcpListener::bind("127.0.0.1:0").unwrap(), self.clone());
        let address = format!("http://{}", listener.local_addr().unwrap());
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let mock = mock.clone();
                // A client may hang up early.
                thread::spawn(move || mock.serve(stream).ok());
            }
        });
        address
    }

    fn serve(&self, mut stream: TcpStream) -> io::Result<()> {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let request = Request(lines.collect());
        let (Answer { mut status, mut headers, mut body, .. }, fault) = {
            let mut state = self.state();
            let answer = state.answer(&request);
            let fault = state.fault.as_mut().filter(|(_, target, left)| *target == answer.target && *left > 0);
            let fault = fault.map(|(fault, _, left)| {
                *left -= 1;
                *fault
            });
            (answer, fault)
        };
        let (mut length, half) = (Some(body.len()), body.len() / 2);
        match fault {
            Some(Fault::CutShort | Fault::Stall) => body.truncate(half),
            Some(Fault::CutUnannounced) => (length, body) = (None, body[..half].into()),
            Some(Fault::Zeroed) => body[half..].fill(0),
            Some(Fault::TooLong) => (length, body) = (None, body.repeat(2)),
            Some(Fault::WebPage) => {
                (status, headers, body) = (200, String::new(), b"<html>Please log in</html>".into());
                length = Some(body.len());
            }
            Some(Fault::Status(code)) => {
                (status, headers, body, length) = (code, "Retry-After: 1\r\n".into(), Vec::new(), Some(0));
            }
            Some(Fault::HangUp) => return Ok(()),
            None => {}
        }
        headers.extend(length.map(|length| format!("Content-Length: {length}\r\n")));
        write!(stream, "HTTP/1.1 {status} -\r\n{headers}Connection: close\r\n\r\n")?;
        stream.write_all(if request.is_head() { &[] } else { &body })?;
        if fault == Some(Fault::Stall) {
            io::copy(&mut stream, &mut io::sink())?;
        }
        Ok(())
    }
}

struct Request(Vec<String>);

impl Request {
    fn is_head(&self) -> bool {
        self.0.first().is_some_and(|line| line.starts_with("HEAD "))
    }

    fn path(&self) -> &str {
        self.0.first().and_then(|line| line.split([' ', '?']).nth(1)).unwrap_or_default()
    }

    fn header(&self, name: &str) -> Option<&str> {
        let mut fields = self.0.iter().filter_map(|line| line.split_once(": "));
        fields.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }
}

#[derive(Default)]
struct Answer {
    status: u16,
    headers: String,
    body: Vec<u8>,
    /// What a fault must name to spoil it.
    target: String,
}

impl State {
    fn answer(&mut self, request: &Request) -> Answer {
        self.requests += 1;
        let login = request.header("authorization");
        let is_store = request.header("host") == self.store.strip_prefix("http://");
        self.store_saw_token |= is_store && login.is_some();
        let answer = match request.path().splitn(6, '/').collect::<Vec<_>>()[1..] {
            // A second hop on one host must not bring the token back.
            ["first", "r", "store", commit, name] => Some(redirect(&format!("/second/r/store/{commit}/{name}"))),
            ["second", "r", "store", commit, name] => self.file(request, commit, name, true),
            _ if login != Some(&format!("Bearer {TOKEN}")) => Some(Answer { status: 401, ..Answer::default() }),
            ["api", "models", "o", "r", rest] if !self.hides_listing => self.listing(rest),
            ["o", "r", "resolve", revision, name] => self.file(request, revision, name, false),
            _ => None,
        };
        answer.unwrap_or(Answer { status: 404, ..Answer::default() })
    }

    fn commit(&self, revision: &str) -> Option<(&String, &Files)> {
        self.commits.get_key_value(self.refs.get(&revision.replace("%2F", "/")).map_or(revision, String::as_str))
    }

    fn listing(&self, path: &str) -> Option<Answer> {
        let (commit, files) = self.commit(path.strip_prefix("revision/")?)?;
        let files: Vec<_> = files.iter().map(|(name, _)| json!({"rfilename": name})).collect();
        let body = json!({"id": "o/r", "sha": commit, "siblings": files}).to_string().into();
        Some(Answer { status: 200, body, target: LISTING.into(), ..Answer::default() })
    }

    fn file(&mut self, request: &Request, revision: &str, path: &str, is_store: bool) -> Option<Answer> {
        let (commit, files) = self.commit(revision)?;
        let (name, bytes) = files.iter().find(|(name, _)| *name == path.replace("%20", " "))?;
        let (tag, mut answer) = (tag(name, bytes), Answer { status: 200, ..Answer::default() });
        let mut sent = None;
        if is_large(name) && !is_store {
            answer = redirect(&format!("{}/first/r/store/{commit}/{path}", self.store));
            answer.headers += &format!("X-Linked-Etag: \"{tag}\"\r\nX-Linked-Size: {}\r\n", bytes.len());
        } else {
            let range = request.header("range").filter(|_| !self.ignores_ranges);
            let from = range.map_or(0, |range| range.split(['=', '-']).nth(1).unwrap().parse().unwrap());
            answer.status = if range.is_some() { 206 } else { 200 };
            answer.headers = format!("ETag: \"{}\"\r\n", if is_store { "the store's own" } else { &tag });
            answer.body = bytes[from..].into();
            if !request.is_head() {
                (answer.target, sent) = (name.clone(), Some((name.clone(), from)));
            }
        }
        if !is_store {
            answer.headers += &format!("X-Repo-Commit: {commit}\r\n");
            answer.target = if request.is_head() { HEADERS.into() } else { answer.target };
        }
        self.sent.extend(sent);
        Some(answer)
    }
}

fn redirect(to: &str) -> Answer {
    Answer { status: 302, headers: format!("Location: {to}\r\n"), ..Answer::default() }
}

fn is_large(name: &str) -> bool {
    name.ends_with(".gguf") || name.ends_with(".safetensors")
}

/// A large file's SHA-256, or another's id in git.
pub(super) fn tag(name: &str, bytes: &[u8]) -> String {
    let blob = || digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat());
    let hash = if is_large(name) { digest(&SHA256, bytes) } else { blob() };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

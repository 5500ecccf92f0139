//! `hf:` models against a small hub on the loopback interface, and folders of safetensors.

use crate::{
    fixture::{Weights, bare, safetensors, write_gguf, write_split_gguf},
    *,
};
use serde_json::json;
use std::{
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

/// Serves the private repository `o/r`.
#[derive(Default)]
struct Hub {
    files: Vec<(String, Vec<u8>)>,
    hides_listing: bool,
    /// The address that downloads are sent on to, as the real hub's large files are.
    store: Option<String>,
    /// Whether the next download breaks off half way.
    breaks: bool,
    /// Each file that was sent, and from which byte.
    sent: Vec<(String, usize)>,
}

impl Hub {
    fn serve(self, sandbox: &mut Sandbox) -> Arc<Mutex<Self>> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        sandbox.endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub = Arc::new(Mutex::new(self));
        let shared = Arc::clone(&hub);
        thread::spawn(move || listener.incoming().for_each(|stream| shared.lock().unwrap().answer(stream.unwrap())));
        hub
    }

    fn answer(&mut self, mut stream: TcpStream) {
        let request = read_request(&stream);
        let header = |start| request.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(start)?.to_owned()));
        let path = request[0].split(' ').nth(1).unwrap().replace("%20", " ");
        let file = self.files.iter().find(|(name, _)| path == format!("/o/r/resolve/main/{name}"));
        let (status, body) = match file {
            _ if header("authorization: ").as_deref() != Some("bearer test-token") => (401, Vec::new()),
            Some(_) if self.store.is_some() => return redirect(&stream, self.store.as_ref().unwrap()),
            Some((name, bytes)) => {
                let from = header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
                self.sent.push((name.clone(), from));
                (if from > 0 { 206 } else { 200 }, bytes[from..].to_vec())
            }
            None if path == "/api/models/o/r" && !self.hides_listing => {
                let files: Vec<_> = self.files.iter().map(|(name, _)| json!({"rfilename": name})).collect();
                (200, json!({"siblings": files}).to_string().into())
            }
            None => (404, Vec::new()),
        };
        let len = body.len();
        let head = format!("HTTP/1.1 {status} -\r\nContent-Length: {len}\r\nETag: \"1\"\r\nConnection: close\r\n\r\n");
        let sent = if file.is_some() && std::mem::take(&mut self.breaks) { len / 2 } else { len };
        // A client that is about to resume hangs up early.
        let _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
    }
}

fn read_request(stream: &TcpStream) -> Vec<String> {
    BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect()
}

fn redirect(mut stream: &TcpStream, to: &str) {
    write!(stream, "HTTP/1.1 302 -\r\nLocation: {to}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n").unwrap();
}

#[test]
fn the_token_does_not_follow_a_redirect_to_another_host() {
    let mut sandbox = Sandbox::new();
    write_gguf(&sandbox.path("whole"), &bare(), Weights::Random(1));
    let (whole, listener) = (sandbox.read("whole"), TcpListener::bind("localhost:0").unwrap());
    let store = Some(format!("http://localhost:{}/first", listener.local_addr().unwrap().port()));
    Hub { files: vec![("m.gguf".into(), Vec::new())], store, ..Hub::default() }.serve(&mut sandbox);
    // The second hop stays on one host, which must not bring the token back.
    let store = thread::spawn(move || {
        let (first, _) = listener.accept().unwrap();
        let mut seen = read_request(&first);
        redirect(&first, "/second");
        let (mut second, _) = listener.accept().unwrap();
        seen.extend(read_request(&second));
        write!(second, "HTTP/1.1 200 -\r\nContent-Length: {}\r\n\r\n", whole.len()).unwrap();
        second.write_all(&whole).unwrap();
        seen.join("\n")
    });
    sandbox.logits("hf:o/r --tokens 1");
    let seen = store.join().unwrap();
    assert!(seen.contains("GET /second") && !seen.contains("test-token"), "{seen}");
}

#[test]
fn the_weights_of_another_family_are_not_fetched() {
    for hides_listing in [false, true] {
        let (mut sandbox, mut files) = (Sandbox::new(), safetensors(Weights::Random(3)));
        files[0].1 = json!({"model_type": "mamba"}).to_string().into();
        let hub = Hub { files, hides_listing, ..Hub::default() }.serve(&mut sandbox);
        sandbox.fails("logits hf:o/r --tokens 1 -o x", 1, "model_type is \"mamba\"");
        assert_eq!(hub.lock().unwrap().sent, [("config.json".into(), 0)]);
    }
}

#[test]
fn gguf_files_are_fetched_by_type_and_then_run_offline() {
    let mut sandbox = Sandbox::new();
    write_gguf(&sandbox.path("whole"), &bare(), Weights::Random(1));
    let parts = ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"];
    write_split_gguf([&sandbox.path(parts[0]), &sandbox.path(parts[1])], &bare(), Weights::Random(2));
    let mut files = vec![("my m-Q4_K_M.gguf".into(), sandbox.read("whole")), ("../m-F16.gguf".into(), Vec::new())];
    files.extend(parts.map(|part| (format!("big/{part}"), sandbox.read(part))));
    let hub = Hub { files, ..Hub::default() }.serve(&mut sandbox);

    sandbox.fails("logits hf:o/r:q2_k --tokens 1 -o x", 1, "one of: F16, Q4_K_M, Q8_0");
    sandbox.fails("logits hf:o/r:f16 --tokens 1 -o x", 1, "outside the repository");
    sandbox.fails("logits hf:o/other --tokens 1 -o x", 1, "hf:o/other: fetching config.json: the hub answered 404");
    let expected = ["whole", parts[0]].map(|file| sandbox.logits(&format!("{file} --tokens 1,2")));
    for _ in ["online", "offline"] {
        assert_eq!(["hf:o/r", "hf:o/r:q8_0"].map(|name| sandbox.logits(&format!("{name} --tokens 1,2"))), expected);
        sandbox.endpoint = "offline:".into();
    }
    assert_eq!(sandbox.logits("hf:o/r:Q4_K_M --tokens 1,2"), expected[0]);
    assert_eq!(hub.lock().unwrap().sent.len(), 3);
    sandbox.fails("logits hf:o/other --tokens 1 -o x", 1, "cannot reach");
}

#[test]
fn a_broken_download_resumes() {
    let mut sandbox = Sandbox::new();
    write_gguf(&sandbox.path("whole"), &bare(), Weights::Random(1));
    let whole = sandbox.read("whole");
    let hub = Hub { files: vec![("m.gguf".into(), whole.clone())], breaks: true, ..Hub::default() }.serve(&mut sandbox);
    sandbox.fails("logits hf:o/r --tokens 1 -o x", 1, "cut short");
    assert!(!sandbox.path("cache/hub/o/r/m.gguf").exists());
    sandbox.logits("hf:o/r --tokens 1");
    assert!(sandbox.read("cache/hub/o/r/m.gguf") == whole);
    assert_eq!(hub.lock().unwrap().sent.last().unwrap().1, whole.len() / 2);
}

#[test]
fn safetensors_need_no_listing_and_convert_starts_from_them() {
    for hides_listing in [false, true] {
        let mut sandbox = Sandbox::new();
        Hub { files: safetensors(Weights::Random(3)), hides_listing, ..Hub::default() }.serve(&mut sandbox);
        assert!(sandbox.succeeds("logits hf:o/r --tokens 1 -o x").stderr.contains("Converting r to q8_0"));
        sandbox.endpoint = "offline:".into();
        assert_eq!(sandbox.succeeds("logits hf:o/r --tokens 1 -o x").stderr, "");
        sandbox.succeeds("convert hf:o/r exact.gguf --type f32");
        let exact = sandbox.logits("exact.gguf --tokens 1,2");
        assert_eq!(exact, sandbox.logits("hf:o/r:f32 --tokens 1,2"));
        assert_ne!(exact, sandbox.logits("hf:o/r --tokens 1,2"));
        sandbox.fails("logits hf:o/r:q9 --tokens 1 -o x", 1, "q9");
    }
}

#[test]
fn a_changed_folder_is_converted_again() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("m")).unwrap();
    let logits = [4, 5].map(|seed| {
        safetensors(Weights::Random(seed)).iter().for_each(|(name, bytes)| sandbox.write(&format!("m/{name}"), bytes));
        sandbox.logits("m --tokens 1")
    });
    assert_ne!(logits[0], logits[1]);
    let home = fs::read_dir(sandbox.path("cache/converted")).unwrap().next().unwrap().unwrap().path();
    assert_eq!(fs::read_dir(home).unwrap().filter(|file| file.as_ref().unwrap().file_name() != "lock").count(), 1);
}
